"""Polls an unused keyed queue on another server in the background, so that an outage there delays no plain message."""

import threading
import time

from stampbus.concurrency.backoff import Backoff
from stampbus.transports.keyed.base import KeyedQueue

_REPLY_TIMEOUT_SECONDS = 0.005


class StoreProbe:
    def __init__(self, queue: KeyedQueue, store_label: str, interval_seconds: float) -> None:
        self._queue = queue
        self._interval_seconds = interval_seconds
        self._backoff = Backoff(f"poll {store_label}")
        self._thread: threading.Thread | None = None
        self._poll_at = 0.0
        self._has_found_messages = False

    def has_found_messages(self) -> bool:
        """Return whether any poll has found a message. Until then, start a poll if one is due."""
        is_polling = self._thread and self._thread.is_alive()
        if not (self._has_found_messages or is_polling) and time.monotonic() >= self._poll_at:
            self._thread = threading.Thread(target=self._poll, name="stampbus-store-probe", daemon=True)
            self._thread.start()
            self._thread.join(_REPLY_TIMEOUT_SECONDS)
        return self._has_found_messages

    def _poll(self) -> None:
        delay = 0.0
        try:
            depth = self._queue.depth()
        except Exception as error:
            delay = self._backoff.record_failure(error)
        else:
            self._has_found_messages = bool(depth.ready or depth.in_flight or depth.delayed or depth.blocked_keys)
            self._backoff.reset()
        self._poll_at = time.monotonic() + max(delay, self._interval_seconds)
