"""Runs the messages of one DeduplicateStamp key one at a time, and frees the key when each of them starts."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakKeyDictionary

from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.concurrency.threads import MonitoredThread
from stampbus.errors import ConfigError, StampbusError, TransportError
from stampbus.sending.deduplication import UniqueKey
from stampbus.serialization.frame import get_timestamp
from stampbus.stamps import DEFAULT_UNIQUE_TTL
from stampbus.worker.attempt import Attempt, Republish

logger = logging.getLogger("stampbus")

_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 15
_RENEWAL_CHECK_SECONDS = 0.25

_store_backoff = Backoff("lock the keys of unique messages")


class KeyLockedError(StampbusError):
    """The message cannot start yet. This is not a failed attempt."""


class _LockRenewer:
    """One thread renews all locks, and ends when there are none. It holds them weakly, so none outlives its attempt."""

    def __init__(self) -> None:
        self._due_times: WeakKeyDictionary[UniqueKey, float] = WeakKeyDictionary()
        self._mutex = threading.Lock()
        self._thread: threading.Thread | None = None

    def add(self, key: UniqueKey) -> None:
        with self._mutex:
            self._due_times[key] = time.monotonic() + key.options.redeliver_timeout / 3
            if not self._thread or not self._thread.is_alive():
                self._thread = MonitoredThread(target=self._run, name="stampbus-unique-locks")
                self._thread.start()

    def remove(self, key: UniqueKey) -> None:
        with self._mutex:
            self._due_times.pop(key, None)

    def _run(self) -> None:
        while self._renew_due_locks():
            time.sleep(_RENEWAL_CHECK_SECONDS)

    def _renew_due_locks(self) -> bool:
        with self._mutex:
            if not self._due_times:
                self._thread = None
                return False
            now = time.monotonic()
            due_keys = [key for key, due_time in self._due_times.items() if due_time <= now]
            self._due_times.update({key: now + key.options.redeliver_timeout / 3 for key in due_keys})
        for key in due_keys:
            with suppress(TransportError):  # The lock outlasts five renewals that fail.
                key.renew_lock()
        return True


_renewer = _LockRenewer()


def acquire_key(attempt: Attempt) -> None:
    """Raise KeyLockedError while another message with the key has started, or the store is unreachable."""
    try:
        if not (key := _get_key(attempt)):
            return
        if not run_blocking(key.acquire_lock):
            raise KeyLockedError
        run_blocking(key.release)
    except ConfigError:
        return  # Only the producer has a store. That is logged when the attempt ends.
    except TransportError as error:
        _store_backoff.record_failure(error)
        raise KeyLockedError from error
    _store_backoff.reset()
    attempt.unique_key = key
    _renewer.add(key)


def requeue_locked(attempt: Attempt) -> Republish:
    waited_seconds = (get_timestamp() - attempt.frame.header.get("due_at", get_timestamp())) / 1000
    delay = min(max(_MIN_DELAY_SECONDS, waited_seconds / 10), _MAX_DELAY_SECONDS)
    return Republish(attempt.endpoint, attempt.frame, delay, is_requeue=True)


def keep_key_for_retry(attempt: Attempt, delay: float) -> None:
    def keep_key(key: UniqueKey) -> None:
        key.keep_lock_for_retry(delay)
        # A retry skips the handlers that have succeeded, so it replaces a duplicate only if there are none.
        if not attempt.frame.header.get("handled"):
            key.mark_queued(delay + attempt.frame.header.get("unique_ttl", DEFAULT_UNIQUE_TTL))

    _end_attempt(attempt, keep_key)


def release_key(attempt: Attempt) -> None:
    """Call when the message has been handled or has finally failed."""

    def release_lock(key: UniqueKey) -> None:
        if not attempt.unique_key:
            key.release()  # No handler has started in this attempt.
        key.release_lock()

    _end_attempt(attempt, release_lock)


def _end_attempt(attempt: Attempt, update: Callable[[UniqueKey], None]) -> None:
    try:
        if key := attempt.unique_key or _get_key(attempt):
            _renewer.remove(key)
            run_blocking(update, key)
    except ConfigError as error:
        logger.error("A unique key stays reserved until its ttl expires, since this worker lacks the store: %s", error)
    except TransportError as error:
        _store_backoff.record_failure(error)


def _get_key(attempt: Attempt) -> UniqueKey | None:
    header = attempt.frame.header
    if "unique" not in header or "deferred" in header:  # A deferred message has yet to be sent and to reserve its key.
        return None
    return attempt.runtime.get_unique_key(attempt.endpoint.name, header["unique"], header["id"])
