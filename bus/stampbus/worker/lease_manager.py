import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.threads import MonitoredThread
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Delivery, SupportsLeaseRenewal, SupportsPause

_FLUSH_SECONDS = 0.02
_IDLE_FLUSH_SECONDS = 0.25


class DeliverySource(Protocol):
    """The part of a transport that a receiver uses. In a suspect process, the parent worker provides it."""

    @property
    def has_blocking_fetch(self) -> bool: ...
    @property
    def is_handling_keys(self) -> bool: ...
    def fetch(self, limit: int, wait: float) -> list[Delivery]: ...
    def settle(self, deliveries: Sequence[Delivery]) -> None: ...
    def release(self, deliveries: Sequence[Delivery]) -> None: ...


class LeaseManager:
    """Renews, settles and releases one transport's deliveries in batches, on the lease thread.

    That thread calls `before_flush`, which may release deliveries or request a pause, and `after_flush`.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        source: DeliverySource,
        before_flush: Callable[[], None],
        after_flush: Callable[[], None],
    ) -> None:
        self._transport = source
        self._renewal_interval = endpoint.spec.options.redeliver_timeout / 3
        self._before_flush, self._after_flush = before_flush, after_flush
        self._backoff = Backoff(f"acknowledge messages on {endpoint.name!r}")
        self._renewed_at = time.monotonic()
        self._pending_settlements: deque[Delivery] = deque()
        self._pending_releases: deque[Delivery] = deque()
        self._flush_requested = threading.Event()
        self._is_closed = False
        self._thread = MonitoredThread(target=self._run, name=f"stampbus-leases-{endpoint.name}")

        self._lock = threading.Lock()
        self._leased: set[Delivery] = set()
        self._flushing_count = 0
        self._has_fetched_since_pause = False
        self._is_pause_pending = False

    @property
    def leased_count(self) -> int:
        with self._lock:
            return len(self._leased)

    @property
    def incomplete_count(self) -> int:
        """The number of leased deliveries that were passed to neither `settle` nor `release`."""
        with self._lock:
            pending_count = len(self._pending_settlements) + len(self._pending_releases) + self._flushing_count
            return len(self._leased) - pending_count

    @property
    def is_reading_ahead(self) -> bool:
        """Whether the transport may hold messages that `fetch` has not returned."""
        with self._lock:
            return self._has_fetched_since_pause or self._is_pause_pending

    @property
    def has_pending_settlements(self) -> bool:
        return bool(self._pending_settlements)

    @property
    def is_failing(self) -> bool:
        return bool(self._backoff)

    def holds_only(self, deliveries: Collection[Delivery | None]) -> bool:
        with self._lock:
            return self._leased.issubset(deliveries)

    def start(self) -> None:
        self._thread.start()

    def add(self, deliveries: Iterable[Delivery]) -> None:
        with self._lock:
            was_idle = not self._leased
            self._leased.update(deliveries)
        if was_idle:
            self.flush_now()  # Ends the wait of `_IDLE_FLUSH_SECONDS`.

    def settle(self, delivery: Delivery) -> None:
        self._pending_settlements.append(delivery)

    def release(self, deliveries: Iterable[Delivery]) -> None:
        for delivery in deliveries:
            self._pending_releases.append(delivery)

    def record_fetch(self) -> None:
        with self._lock:
            self._has_fetched_since_pause = True

    def request_pause(self) -> None:
        with self._lock:
            self._is_pause_pending |= self._has_fetched_since_pause
            self._has_fetched_since_pause = False

    def flush_now(self) -> None:
        self._flush_requested.set()

    def close(self) -> None:
        """Flush once more. If that fails, the deliveries are redelivered when their leases expire."""
        self._is_closed = True
        self.flush_now()
        self._thread.join()

    def _run(self) -> None:
        is_last_flush = False
        while not is_last_flush:
            self._flush_requested.wait(_FLUSH_SECONDS if self.leased_count else _IDLE_FLUSH_SECONDS)
            self._flush_requested.clear()
            is_last_flush = self._is_closed
            try:
                self._flush()
            except Exception as error:
                delay = self._backoff.record_failure(error)
                time.sleep(0 if self._is_closed else min(delay, self._renewal_interval))
            else:
                # Only a complete flush counts. If renewing succeeds and settling fails, the delay must still grow.
                self._backoff.reset()
                self._after_flush()

    def _flush(self) -> None:
        self._before_flush()
        if (now := time.monotonic()) - self._renewed_at > self._renewal_interval:
            with self._lock:
                leased = list(self._leased)
            if leased and isinstance(self._transport, SupportsLeaseRenewal):
                self._transport.renew(leased)
            self._renewed_at = now
        self._flush_pending(self._pending_settlements, self._transport.settle)
        # Pause first, or a broker that pushes would deliver the released messages to this worker again.
        if self._is_pause_pending:
            if isinstance(self._transport, SupportsPause):
                self._transport.pause()
            with self._lock:
                self._is_pause_pending = False
        self._flush_pending(self._pending_releases, self._transport.release)
        if not self.leased_count:
            self._renewed_at = time.monotonic()

    def _flush_pending(self, pending: deque[Delivery], operation: Callable[[list[Delivery]], None]) -> None:
        with self._lock:
            batch = [pending.popleft() for _ in range(len(pending))]
            self._flushing_count = len(batch)
        if not batch:
            return
        try:
            operation(batch)
        except Exception:
            with self._lock:
                pending.extend(batch)
                self._flushing_count = 0
            raise
        with self._lock:
            self._leased.difference_update(batch)
            self._flushing_count = 0
