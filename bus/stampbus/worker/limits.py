"""Stops a worker at its limits. No limit interrupts a running handler."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from stampbus.errors import ConfigError
from stampbus.events import (
    EventDispatcher,
    MessageFailedEvent,
    MessageHandledEvent,
    MessageRelayedEvent,
    MessageRequeuedEvent,
    MessageSkippedEvent,
    StopReason,
    WorkerStartedEvent,
    WorkerStoppedEvent,
)

_MEMORY_CHECK_SECONDS = 0.01


class AttemptCounts:
    """`finished` includes `failed`, but not `requeued`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.finished = self.failed = self.requeued = 0

    def record_attempt(self, has_failed: bool) -> None:
        with self._lock:
            self.finished += 1
            self.failed += has_failed

    def record_requeue(self) -> None:
        with self._lock:
            self.requeued += 1

    def add_counts(self, finished_count: int, failed_count: int, requeued_count: int) -> None:
        with self._lock:
            self.finished += finished_count
            self.failed += failed_count
            self.requeued += requeued_count

    def get_snapshot(self) -> tuple[int, int, int]:
        with self._lock:
            return self.finished, self.failed, self.requeued


@dataclass
class Limits:
    limit: int | None = None
    failure_limit: int | None = None
    memory_limit: int | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not value > 0:
                raise ConfigError(f"{name} must be > 0, got {value}")
        self._next_memory_check_at = 0.0

    def add_listeners(self, events: EventDispatcher, counts: AttemptCounts, stop: Callable[[StopReason], None]) -> None:
        def check_limits(_: object) -> None:
            if reason := self._find_reached_limit(counts):
                stop(reason)

        if self.limit or self.memory_limit:
            # Memory is checked after a message, so that a worker always makes progress before it stops for it.
            for event_class in (MessageHandledEvent, MessageRelayedEvent, MessageRequeuedEvent, MessageSkippedEvent):
                events.add_listener(event_class, check_limits)
        events.add_listener(MessageFailedEvent, check_limits)
        if self.time_limit:
            timer = threading.Timer(min(self.time_limit, threading.TIMEOUT_MAX), stop, [StopReason.TIME_LIMIT])
            timer.daemon = True
            events.add_listener(WorkerStartedEvent, lambda _: timer.start())
            events.add_listener(WorkerStoppedEvent, lambda _: timer.cancel())

    def _find_reached_limit(self, counts: AttemptCounts) -> StopReason | None:
        if self.limit and counts.finished >= self.limit:
            return StopReason.MESSAGE_LIMIT
        if self.failure_limit and counts.failed >= self.failure_limit:
            return StopReason.FAILURE_LIMIT
        if self.memory_limit and time.monotonic() >= self._next_memory_check_at:
            import psutil

            if psutil.Process().memory_info().rss > self.memory_limit:
                return StopReason.MEMORY_LIMIT
            self._next_memory_check_at = time.monotonic() + _MEMORY_CHECK_SECONDS
        return None
