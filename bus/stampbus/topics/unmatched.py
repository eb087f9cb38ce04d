"""Counts and logs the publications that match no subscription."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from stampbus._internal.fork import register_fork_reset
from stampbus.errors import TransportError
from stampbus.transports import Store
from stampbus.transports.store import PERMANENT_TTL, read_value

logger = logging.getLogger("stampbus")

_LOG_INTERVAL_SECONDS = 60
_MAX_LOGGED_NAMES = 10
_FLUSH_DELAY_SECONDS = 0.5
_MAX_FLUSH_ATTEMPTS = 20


class UnmatchedCounter:
    """The total is in the store. A timer writes it, because a publisher's transaction may hold SQLite's write lock."""

    _timer: threading.Timer | None

    def __init__(self, topic_name: str, get_store: Callable[[], Store], key: str) -> None:
        self._topic_name = topic_name
        self._get_store = get_store
        self._key = key
        self._logged_names: set[str] = set()
        self._interval_end = 0.0
        self._reset_process_state()
        register_fork_reset(self, UnmatchedCounter._reset_process_state)

    def record_publications(self, wire_names: Sequence[str]) -> None:
        with self._lock:
            self._pending_count += len(wire_names)
            if time.monotonic() >= self._interval_end:
                self._interval_end, self._logged_names = time.monotonic() + _LOG_INTERVAL_SECONDS, set()
            new_names = sorted({*wire_names} - self._logged_names)[: _MAX_LOGGED_NAMES - len(self._logged_names)]
            self._logged_names.update(new_names)
            if not self._timer:
                self._timer = threading.Timer(_FLUSH_DELAY_SECONDS, self.flush_count)
                self._timer.name, self._timer.daemon = "stampbus-unmatched", False
                with suppress(RuntimeError):  # No thread can start during interpreter shutdown.
                    self._timer.start()
        for wire_name in new_names:
            logger.warning(
                "No subscription to the topic %r matches %.200r, so no queue received it. This is logged at most once "
                "in %d s, and `stampbus stats` shows the total.",
                self._topic_name,
                wire_name,
                _LOG_INTERVAL_SECONDS,
            )

    def flush_count(self) -> None:
        """Add the pending count to the total. After an error, it stays pending until the next flush."""
        with self._flush_lock:
            with self._lock:
                if self._timer:
                    self._timer.cancel()
                count, self._timer = self._pending_count, None
            with suppress(TransportError):
                if count and self._add_to_total(count):
                    with self._lock:
                        self._pending_count -= count

    def read_total(self) -> int:
        self.flush_count()
        return _parse_count(read_value(self._get_store(), self._key).value)

    def _add_to_total(self, count: int) -> bool:
        value = ""
        for _ in range(_MAX_FLUSH_ATTEMPTS):
            total = str(_parse_count(value) + count)
            is_set, value, _now = self._get_store().compare_and_set(self._key, value, total, PERMANENT_TTL)
            if is_set:
                return True
        return False

    def _reset_process_state(self) -> None:
        self._lock = threading.RLock()
        self._flush_lock = threading.RLock()
        self._pending_count = 0
        self._timer = None


def _parse_count(value: str) -> int:
    return int(value) if value.isdecimal() else 0
