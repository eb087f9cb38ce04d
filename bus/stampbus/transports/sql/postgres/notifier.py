"""Wakes workers once the application's transactions have committed.

A transaction that executes NOTIFY holds a server-wide lock throughout its commit, so such commits cannot share a WAL
flush. Instead a thread polls for the end of the transactions, and sends one notification for all that have ended.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from weakref import WeakSet

from stampbus.errors import TransportError

_MIN_POLL_INTERVAL = 0.002
_MAX_POLL_INTERVAL = 0.04
_MAX_TRACKING_SECONDS = 60
"""Workers find the messages of a longer transaction by polling, as they do after any lost notification."""

_notifiers: "WeakSet[CommitNotifier]" = WeakSet()
# Also held during a fork, so that a child inherits no lock of libpq or OpenSSL from a notifier's thread.
_flush_lock = threading.RLock()


class CommitNotifier:
    def __init__(self, notify_ended: Callable[[str, Sequence[str]], Iterable[str]]) -> None:
        """`notify_ended(queue, xids)` returns the transactions that have ended, and notifies if there are any."""
        self._notify_ended = notify_ended
        self._lock = threading.RLock()
        self._expiry_times: dict[tuple[str, str], float] = {}
        """By queue and transaction id."""
        self._is_running = False
        self._process_id = os.getpid()
        _notifiers.add(self)

    def track_transaction(self, queue: str, xid: str) -> None:
        with self._lock:
            self._expiry_times[queue, xid] = time.monotonic() + _MAX_TRACKING_SECONDS
            if not self._is_running:
                with suppress(RuntimeError):  # The interpreter is shutting down.
                    threading.Thread(target=self._poll_transactions, name="stampbus-notifier", daemon=True).start()
                    self._is_running = True

    def close(self) -> None:
        """Notify for the transactions that have ended, and stop tracking the others."""
        if self._expiry_times and self._process_id == os.getpid():
            with _flush_lock:
                self._flush_notifications()
                self._expiry_times.clear()

    def _poll_transactions(self) -> None:
        interval = _MIN_POLL_INTERVAL
        while True:
            time.sleep(interval)
            interval = min(2 * interval, _MAX_POLL_INTERVAL)
            with self._lock:
                # The thread outlasts a pause between transactions, so that it limits the rate of notifications.
                if not self._expiry_times and interval == _MAX_POLL_INTERVAL:
                    self._is_running = False
                    return
            with _flush_lock:
                self._flush_notifications()

    def _flush_notifications(self) -> None:
        xids_by_queue: dict[str, list[str]] = {}
        for (queue, xid), expiry_time in self._expiry_times.copy().items():
            if time.monotonic() < expiry_time:
                xids_by_queue.setdefault(queue, []).append(xid)
            else:
                self._expiry_times.pop((queue, xid), None)
        try:
            for queue, xids in xids_by_queue.items():
                for xid in self._notify_ended(queue, xids):
                    self._expiry_times.pop((queue, xid), None)
        except TransportError:
            self._expiry_times.clear()


@atexit.register
def _close_notifiers() -> None:
    for notifier in list(_notifiers):
        notifier.close()


def _reset_after_fork() -> None:
    global _flush_lock
    _flush_lock = threading.RLock()


os.register_at_fork(
    before=lambda: _flush_lock.acquire(),
    after_in_parent=lambda: _flush_lock.release(),
    after_in_child=_reset_after_fork,
)
