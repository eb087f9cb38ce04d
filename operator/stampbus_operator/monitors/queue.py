"""One thread per queue polls its depth. A failure queue is also scanned when its depth changes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from stampbus._internal.formatting import format_error, get_error_message
from stampbus.admin.failures import Failures
from stampbus.config import Config
from stampbus.errors import StampbusError
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Depth
from stampbus_operator.monitors.thread_starter import start_in_background
from stampbus_operator.planning import failed_messages
from stampbus_operator.planning.autoscaling import WAKE_AHEAD_SECONDS

logger = logging.getLogger(__name__)

_MAX_DEPTH_AGE_SECONDS = 5
_SETUP_DELAY_SECONDS = 10
_RESCAN_SECONDS = 30
_SCAN_TIME_FRACTION = 1 / 4
"""A scan reads the whole queue. Scans may use this fraction of the time, accumulated over at most a minute."""
_SCAN_BUDGET_WINDOW_SECONDS = 60
_POLL_SECONDS = 1.0

_MAX_CONCURRENT_POLLS = 4
"""For each broker. Without a limit, hundreds of threads starve the event loop of the GIL when CPU is scarce."""
_PERMIT_TIMEOUT_SECONDS = 3
"""After this long a poll runs without a permit, so that every queue of an unresponsive broker reports its error."""

_running_monitors: set["QueueMonitor"] = set()
_permits_by_broker: WeakValueDictionary[object, threading.Semaphore] = WeakValueDictionary()


class IdlePolling(NamedTuple):
    """An empty queue is polled less often as the number of queues grows, which bounds the operator's CPU usage."""

    min_seconds: float
    max_seconds: float
    queues_per_second: int

    def compute_interval(self, queue_count: int) -> float:
        return min(max(queue_count / self.queues_per_second, self.min_seconds), self.max_seconds)


class QueueMonitor:
    idle_polling = IdlePolling(min_seconds=1, max_seconds=2, queues_per_second=400)

    def __init__(self, endpoint: Endpoint, on_change: Callable[[], None]) -> None:
        self.endpoint = endpoint
        self.error: str | None = None
        """Why the broker cannot be read. A single transient error, such as a dropped connection, is not reported."""
        self._on_change = on_change
        self._poll_interval = _POLL_SECONDS
        self._depth: Depth | None = None
        self.read_at = self._backlog_shrank_at = self._nonempty_at = time.monotonic()
        self._stopped = threading.Event()
        self._permits = _permits_by_broker.setdefault(
            tuple(endpoint.spec.dsn.hosts), threading.Semaphore(_MAX_CONCURRENT_POLLS)
        )
        # RabbitMQ logs an error whenever a missing queue is counted. It is created once the resources have settled,
        # because a transport that turns out to hold failures needs another type of queue.
        needs_setup = endpoint.spec.dsn.scheme.startswith("amqp") and endpoint.spec.options.auto_setup
        self._set_up_at = self.read_at + _SETUP_DELAY_SECONDS if needs_setup else math.inf

    @property
    def depth(self) -> Depth | None:
        """The last depth, or None if it is stale."""
        max_age = max(_MAX_DEPTH_AGE_SECONDS, 2 * self._poll_interval)
        return self._depth if time.monotonic() - self.read_at < max_age else None

    @property
    def messages(self) -> int | None:
        depth = self.depth
        return depth and depth.ready + (depth.in_flight or 0) + (depth.delayed or 0) + depth.parked

    @property
    def empty_for(self) -> float:
        # A broker that cannot count delayed messages may deliver one at any time. A failure queue has none.
        is_count_complete = self._depth and (self._depth.delayed is not None or self.endpoint.spec.holds_failures)
        return self.read_at - self._nonempty_at if is_count_complete and self.messages == 0 else 0

    @property
    def oldest_age(self) -> float | None:
        """The age of the oldest message or, if the broker does not report it, the time since the backlog shrank."""
        depth = self.depth
        return depth and (self.read_at - self._backlog_shrank_at if depth.oldest_age is None else depth.oldest_age)

    def start(self) -> None:
        _running_monitors.add(self)
        thread = threading.Thread(target=self._run, name=f"monitor-{self.endpoint.name}", daemon=True)
        start_in_background(thread.start, self._stopped)

    def stop(self) -> None:
        _running_monitors.discard(self)
        self._stopped.set()

    def _run(self) -> None:
        last_reason, notified_state = None, None
        with closing(self.endpoint):
            while not self._stopped.is_set():
                try:
                    self._poll()
                    last_reason = self.error = None
                except Exception as error:
                    logger.debug("Reading %s failed", self.endpoint.name, exc_info=True)
                    reason = get_error_message(error) if isinstance(error, StampbusError) else format_error(error)
                    is_persistent = last_reason is not None or time.monotonic() - self.read_at > _MAX_DEPTH_AGE_SECONDS
                    # Messages can vary between attempts and each change is a write, so a new reason must occur twice.
                    if reason == last_reason or (is_persistent and not self.error):
                        self.error = reason
                    self._depth, self._nonempty_at, last_reason = None, time.monotonic(), reason
                if notified_state != (notified_state := self._get_observed_state()):
                    self._on_change()
                self._stopped.wait(self._poll_interval)

    def _poll(self) -> None:
        if time.monotonic() > self._set_up_at:
            self._set_up_at = math.inf
            self.endpoint.setup()
        has_permit = self._permits.acquire(timeout=_PERMIT_TIMEOUT_SECONDS)
        try:
            started_at, depth, now = time.monotonic(), self.endpoint.get_depth(), time.monotonic()
        finally:
            if has_permit:
                self._permits.release()
        is_empty = not (depth.ready or depth.in_flight or depth.delayed or depth.parked)
        period = self.idle_polling.compute_interval(len(_running_monitors)) if is_empty else _POLL_SECONDS
        # A database counts row by row, so a deep queue is counted less often.
        self._poll_interval = max(period, min(4 * (now - started_at), _MAX_DEPTH_AGE_SECONDS / 2))
        if self._depth is None or not 0 < self._depth.ready <= depth.ready:
            self._backlog_shrank_at = now
        if not is_empty:
            self._nonempty_at = now
        self._depth, self.read_at = depth, now

    def _get_observed_state(self) -> object:
        depth = self._depth
        due_soon = depth and depth.next_due is not None and depth.next_due <= WAKE_AHEAD_SECONDS
        return (
            self.error,
            depth and (depth.ready, depth.in_flight, depth.delayed, depth.parked, depth.blocked_keys),
            due_soon,
        )


class FailureQueueMonitor(QueueMonitor):
    idle_polling = IdlePolling(min_seconds=1.5, max_seconds=10, queues_per_second=100)

    def __init__(self, endpoint: Endpoint, config: Config, on_change: Callable[[], None]) -> None:
        super().__init__(endpoint, on_change)
        self.summary: failed_messages.FailureSummary | None = None
        queue_config = replace(config, transports={endpoint.name: config.transports[endpoint.name]})
        self._failures = Failures({endpoint.name: endpoint}, queue_config)
        self._browse_lock = threading.Lock()
        self._scanned_count: int | None = None
        self._scanned_at = self._scan_duration = 0.0
        self._next_scan_allowed_at = -math.inf

    @property
    def messages(self) -> int | None:
        # On RabbitMQ, messages that someone is browsing are missing from the depth.
        return self.summary.total if self.summary and not self.error else None

    @contextmanager
    def lock_for_update(self, ids: Collection[str] = ()) -> Iterator[None]:
        """Exclude scans while the queue is modified. `ids` are then dropped, so their resources are not recreated."""
        with self._browse_lock:
            self._scanned_count = None
            yield
            if self.summary and ids:
                self.summary = self.summary._replace(
                    newest=[failure for failure in self.summary.newest if failure.id not in ids]
                )

    def _poll(self) -> None:
        with self._browse_lock:
            super()._poll()
            count, started_at = super().messages, time.monotonic()
            is_stale = started_at - self._scanned_at >= max(_RESCAN_SECONDS, 100 * self._scan_duration)
            if (
                count != self._scanned_count or (is_stale and (count or self.messages))
            ) and started_at >= self._next_scan_allowed_at:
                self.summary, self._scanned_count = failed_messages.summarize_failures(self._failures.find()), count
                self._scanned_at = time.monotonic()
                self._scan_duration = self._scanned_at - started_at
                self._next_scan_allowed_at = (
                    max(self._next_scan_allowed_at, started_at - _SCAN_BUDGET_WINDOW_SECONDS)
                    + self._scan_duration / _SCAN_TIME_FRACTION
                )

    def _get_observed_state(self) -> object:
        return self.error, self._scanned_at
