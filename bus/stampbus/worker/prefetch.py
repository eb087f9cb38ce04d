import math
import time
from collections import deque

from stampbus.transports.base import BATCH_COUNT
from stampbus.worker.capacity import Capacity

_PREFETCH_SECONDS = 0.1
_GROWTH_FACTOR = 4
_MAX_STALL_CHECK_SECONDS = 0.05


class PrefetchController:
    """Sizes a fetch to the number of messages that the worker handles in `_PREFETCH_SECONDS`.

    That is capped at `_GROWTH_FACTOR` times the number handled recently, so only a backlog gets large fetches.
    Executors append to the two queues of durations. The receiver's lock serializes the methods.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._prefetch_count = 0
        self._throughput_count = 0.0
        """The number of messages that busy executors would finish in `_PREFETCH_SECONDS`."""
        self._recent_count = 0.0
        """The number of finished messages, decaying exponentially with `_PREFETCH_SECONDS` as time constant."""
        self._measured_at = time.monotonic()
        self._stalled_seconds = self._stall_checked_at = 0.0
        self._last_started_count = 0
        self.attempt_durations: deque[float] = deque()
        self.batch_durations: deque[float] = deque()

    def compute_prefetch_count(self) -> int:
        if self.attempt_durations:
            finished_count, busy_seconds = self._pop_sample()
            now = time.monotonic()
            decay = math.exp((self._measured_at - now) / _PREFETCH_SECONDS)
            self._recent_count, self._measured_at = self._recent_count * decay + finished_count, now
            rate = self._capacity.concurrency * finished_count / max(busy_seconds, 1e-9)
            self._throughput_count = rate * _PREFETCH_SECONDS
            self._prefetch_count = int(min(self._throughput_count, self._recent_count * _GROWTH_FACTOR, BATCH_COUNT))
        return self._prefetch_count

    def compute_low_watermark(self, fetched_count: int) -> int:
        """Return the buffer size below which to fetch again, so that fetching overlaps with handling."""
        return int(min(self.compute_prefetch_count(), self._throughput_count / 2, 2 * (fetched_count - 1)))

    def measure_stall(self, buffered_count: int) -> float:
        """Return for how many seconds deliveries have been buffered while no executor has started an attempt."""
        now, capacity = time.monotonic(), self._capacity
        is_saturated = capacity.running_count >= capacity.concurrency
        if buffered_count and is_saturated and capacity.started_count == self._last_started_count:
            # The cap keeps a pause of the whole process from counting as a slow handler.
            self._stalled_seconds += min(now - self._stall_checked_at, _MAX_STALL_CHECK_SECONDS)
        else:
            self._stalled_seconds = 0
        self._stall_checked_at, self._last_started_count = now, capacity.started_count
        return self._stalled_seconds

    def suspend_prefetch(self) -> None:
        """Prefetch nothing until another message has finished."""
        self._pop_sample()
        self._prefetch_count = 0

    def reset(self) -> None:
        self.suspend_prefetch()
        self._recent_count = 0.0

    def _pop_sample(self) -> tuple[int, float]:
        """Return the attempt count and the busy seconds since the last call."""
        durations = [self.attempt_durations.popleft() for _ in range(len(self.attempt_durations))]
        batch_seconds = sum(self.batch_durations.popleft() for _ in range(len(self.batch_durations)))
        return len(durations), sum(durations) + batch_seconds
