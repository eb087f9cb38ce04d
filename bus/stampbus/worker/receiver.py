import enum
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from stampbus.app.runtime import Runtime
from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.concurrency.threads import MonitoredThread, report_thread_failure
from stampbus.errors import TransportError
from stampbus.events import EventDispatcher
from stampbus.jobs.steps import delete_claimed_bodies
from stampbus.transports import Delivery
from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT
from stampbus.worker.attempt import Attempt, Republish, decode_delivery
from stampbus.worker.capacity import Capacity
from stampbus.worker.circuit_breaker import CircuitBreakers, CircuitState
from stampbus.worker.claimed_bodies import release_body
from stampbus.worker.error_policy import plan_crash_recovery
from stampbus.worker.jobs.outcome_writer import OutcomeWriter
from stampbus.worker.jobs.tracker import JobTracker, WorkflowRun
from stampbus.worker.jobs.workflows import has_workflow, plan_workflow
from stampbus.worker.key_outcomes import record_outcome
from stampbus.worker.keyed_source import KeyedSource
from stampbus.worker.lease_manager import DeliverySource, LeaseManager
from stampbus.worker.outcome import emit_failures
from stampbus.worker.prefetch import PrefetchController
from stampbus.worker.rate_limit import RateLimiter, create_rate_limiter
from stampbus.worker.republisher import Republisher

_IDLE_WAIT_SECONDS = 0.5
_IDLE_AFTER_SECONDS = 0.1
_PREFETCH_TIMEOUT_SECONDS = 0.6
_STALL_TIMEOUT_SECONDS = 0.15
_BACKPRESSURE_SECONDS = 0.02
_CLOSE_CHECK_SECONDS = 0.01


class ReceiverState(enum.Enum):
    STANDBY = enum.auto()
    """No executor has requested a fetch."""
    REQUESTED = enum.auto()
    FETCHING = enum.auto()
    EMPTY = enum.auto()
    """The last fetch returned nothing, and the next needs no request. Later receivers may be served."""
    WATCHING = enum.auto()
    """As EMPTY, during that next fetch."""
    RETIRED = enum.auto()
    """It fetches no more, and closes when its deliveries are complete."""


@dataclass(frozen=True)
class ReceiverContext:
    """What the receivers of a worker share."""

    capacity: Capacity
    republisher: Republisher
    events: EventDispatcher
    circuit_breakers: CircuitBreakers
    poll_interval: float
    notify_leases_flushed: Callable[[], None]
    get_parent_source: Callable[[str], DeliverySource] | None


class Receiver:
    """Fetches from one transport into a buffer, on the fetch thread, when executors request it."""

    def __init__(self, transport_name: str, runtime: Runtime, context: ReceiverContext) -> None:
        self.endpoint = runtime.endpoints[transport_name]
        get_source = context.get_parent_source
        self._source: DeliverySource = get_source(transport_name) if get_source else KeyedSource(self.endpoint)
        self._runtime = runtime
        self._context = context
        self._capacity = context.capacity
        self.circuit_breaker = context.circuit_breakers.get_breaker(transport_name)
        self._has_lowest_priority = False
        self._was_last_message_isolated = False
        """Isolated messages come in runs, during which they are fetched one at a time."""
        self._is_aborted = False
        self._buffer: deque[Delivery] = deque()
        self._backoff = Backoff(f"fetch from {transport_name!r}")
        self._thread = MonitoredThread(target=self._run, name=f"stampbus-fetch-{transport_name}")
        self._job_tracker = JobTracker(self.endpoint, lambda count: islice(self._buffer.copy(), count))
        self._outcome_writer = OutcomeWriter(context.republisher.submit)
        self.prefetch = PrefetchController(context.capacity)
        self.leases = LeaseManager(
            self.endpoint, self._source, self._release_stale_prefetch, context.notify_leases_flushed
        )

        self._state_changed = threading.Condition()
        self._state = ReceiverState.STANDBY
        self._low_watermark = 0
        self._fetched_at = self._delivered_at = 0.0
        self._unused_token_count = 0
        self._republishing_sizes: dict[Delivery, int] = {}

    @property
    def is_empty(self) -> bool:
        return self._state in (ReceiverState.EMPTY, ReceiverState.WATCHING)

    @property
    def is_retired(self) -> bool:
        return self._state is ReceiverState.RETIRED

    def start(self) -> None:
        self.endpoint.acquire()
        self.leases.start()
        self._thread.start()

    def configure(self, runtime: Runtime, *, has_lowest_priority: bool) -> None:
        """`runtime` is the latest one that has this receiver's endpoint."""
        self._runtime, self._has_lowest_priority = runtime, has_lowest_priority

    def retire(self) -> None:
        with self._state_changed:
            self._state = ReceiverState.RETIRED
        self.notify()

    def abort(self) -> None:
        """Close without waiting for incomplete deliveries, which are redelivered when their leases expire."""
        self._is_aborted = True

    def wait_until_closed(self, timeout: float) -> bool:
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def notify(self) -> None:
        """Wake the fetch and lease threads after `Capacity.is_accepting` or `is_retired` has changed."""
        with self._state_changed:
            self._state_changed.notify()
        self.leases.flush_now()

    def pop_delivery(self) -> Delivery | None:
        """The caller must pass the delivery to `leases.settle`, `complete_attempt` or `release`."""
        try:
            delivery = self._buffer.popleft()
        except IndexError:
            delivery = None
        if delivery is None or len(self._buffer) < self._low_watermark:
            self._request_fetch()
        return delivery

    def create_attempt(self, delivery: Delivery) -> Attempt:
        attempt = decode_delivery(self._runtime, self.endpoint, delivery)
        self._was_last_message_isolated = "suspect" in attempt.frame.header and attempt.frame.header["suspect"]
        if "workflow" in attempt.frame.header:
            attempt.workflow_run = WorkflowRun(self._job_tracker)
        return attempt

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """Return deliveries that have not started to the broker."""
        self.leases.release(deliveries)
        with self._state_changed:
            self._unused_token_count += len(deliveries)
        self.leases.flush_now()

    def holds_only(self, delivery: Delivery | None) -> bool:
        """Return whether a crash would redeliver no other message of this transport, as far as the brokers allow."""
        if self.leases.is_failing or self._backoff:
            return True
        with self._state_changed:
            is_failing = self._context.republisher.is_failing or self._outcome_writer.backoff
            unsendable = list(self._republishing_sizes) if is_failing else []
            # Waiting for a fetch on an empty queue would delay every isolated message by `_IDLE_WAIT_SECONDS`.
            may_receive = self.leases.is_reading_ahead and self._state is not ReceiverState.WATCHING
            return not may_receive and self.leases.holds_only({delivery, *unsendable})

    def complete_attempt(self, attempt: Attempt, republishes: Sequence[Republish]) -> None:
        """Settle the delivery once `republishes`, any next step and the outcome of any job are confirmed."""
        delivery, size_in_bytes = attempt.delivery, 0
        outcome = plan_workflow(attempt, republishes) if attempt.workflow_run or has_workflow(republishes) else None

        def settle_delivery() -> None:
            if "claim" in attempt.frame.header:
                release_body(attempt, republishes)
            if outcome and outcome.unused_claim_keys:
                run_blocking(delete_claimed_bodies, outcome.unused_claim_keys, attempt.runtime.endpoints)
            with self._state_changed:
                if self._republishing_sizes.pop(delivery, None) is not None:
                    self.leases.settle(delivery)

        on_sent: Callable[[], None] = settle_delivery
        if outcome:
            republishes = outcome.republishes
            on_sent = partial(self._outcome_writer.submit, attempt, outcome.updates, settle_delivery)
            for update in outcome.updates:
                size_in_bytes += len(update.value)
        for republish in republishes:
            size_in_bytes += republish.frame.body_size
        with self._state_changed:
            self._republishing_sizes[delivery] = size_in_bytes
            if republishes and republishes[0].is_requeue:
                self._unused_token_count += 1
                self._state_changed.notify()
        self._context.republisher.submit(record_outcome(self.endpoint, delivery, republishes), on_sent)

    def _request_fetch(self) -> None:
        with self._state_changed:
            if self._state is not ReceiverState.STANDBY or len(self._buffer) >= max(1, self._low_watermark):
                if not self._buffer and self._source.is_handling_keys and self.leases.has_pending_settlements:
                    self.leases.flush_now()  # That admits the next message of each key.
                return
            self._state, self._low_watermark = ReceiverState.REQUESTED, 0
        self.notify()  # This also flushes: a broker that pushes sends more only once it has the acknowledgements.

    def _run(self) -> None:
        try:
            while self._run_fetch_cycle():
                pass
        except BaseException as error:
            report_thread_failure(error)  # Before `_close`, which waits for the worker to retire this receiver.
        self._close()

    def _run_fetch_cycle(self) -> bool:
        """Wait for a request, fetch and buffer. Return False when the receiver is retired."""
        capacity = self._capacity
        with self._state_changed:
            self._state_changed.wait_for(
                lambda: self.is_retired or (self._state is not ReceiverState.STANDBY and capacity.is_accepting)
            )
            if self.is_retired:
                return False
            was_empty = self.is_empty
            self._state = ReceiverState.WATCHING if was_empty else ReceiverState.FETCHING
            self.leases.record_fetch()
            is_idle = was_empty and time.monotonic() - self._delivered_at >= _IDLE_AFTER_SECONDS
            limit = self._compute_fetch_limit(is_idle=is_idle)
            sizes = self._republishing_sizes
            has_backlog = len(sizes) > 2 * BATCH_COUNT or sum(sizes.values()) > 2 * BATCH_BYTES

        # Later receivers are not served until this one is known to be empty.
        may_wait = self._source.has_blocking_fetch and (was_empty or self._has_lowest_priority)
        wait = (_IDLE_WAIT_SECONDS if is_idle else _IDLE_AFTER_SECONDS) if may_wait else 0
        deliveries, delay = ([], _BACKPRESSURE_SECONDS) if has_backlog else self._fetch(limit, wait)

        self._buffer_deliveries(deliveries, was_idle=is_idle)
        # After a change to STANDBY, an executor that is about to wait must poll again, or none would request a fetch.
        if deliveries or not was_empty or not self.is_empty:
            self._capacity.notify_executors()
        if not capacity.is_accepting:
            self.leases.flush_now()
        with self._state_changed:
            if delay and self.is_empty:
                self._state_changed.wait_for(lambda: self.is_retired or self._unused_token_count, delay)
        return True

    def _compute_fetch_limit(self, *, is_idle: bool) -> int:
        if self._was_last_message_isolated:
            return 1
        capacity = self._capacity
        # Messages that arrive in an idle queue may be slower than the earlier ones, so none is prefetched.
        prefetch_count = 0 if is_idle else self.prefetch.compute_prefetch_count()
        limit = max(prefetch_count, capacity.concurrency - capacity.running_count)
        return int(max(1, min(limit, BATCH_COUNT, capacity.remaining_count - len(self._buffer))))

    def _buffer_deliveries(self, deliveries: list[Delivery], *, was_idle: bool) -> None:
        with self._state_changed:
            now = time.monotonic()
            if deliveries:
                self._delivered_at = now
            if deliveries or not self._buffer:
                self._fetched_at = now
            if was_idle:
                self.prefetch.suspend_prefetch()
            self._low_watermark = self.prefetch.compute_low_watermark(len(deliveries))
            if not self.is_retired:
                # Watching is useless while every executor is busy. The next idle one requests a fetch.
                should_watch = self._state is ReceiverState.FETCHING or self._capacity.idle_count or self._backoff
                self._state = ReceiverState.EMPTY if should_watch and not deliveries else ReceiverState.STANDBY
            self._buffer.extend(deliveries)

    def _fetch(self, limit: int, wait: float) -> tuple[list[Delivery], float]:
        """Return the deliveries to buffer, and the seconds to wait before the next fetch if there are none."""
        limiter = self._create_rate_limiter()
        self._refund_tokens(limiter)
        if self.circuit_breaker.state is not CircuitState.CLOSED:
            if not self.circuit_breaker.begin_probe(has_leases=self.leases.leased_count > 0):
                return [], _IDLE_AFTER_SECONDS
            limit = 1
        try:
            token_count, delay = limiter.get_available_tokens() if limiter else (limit, 0)
            deliveries = self._source.fetch(min(limit, token_count), wait) if token_count else []
        except Exception as error:
            return [], self._backoff.record_failure(error)
        self._backoff.reset()
        if not deliveries:
            return [], min(delay, _IDLE_WAIT_SECONDS) or (
                0 if self._source.has_blocking_fetch else self._context.poll_interval
            )
        self.leases.add(deliveries)
        deliveries = self._recover_redelivered(deliveries)
        return self._apply_rate_limit(deliveries, limiter) if limiter and deliveries else (deliveries, 0)

    def _recover_redelivered(self, deliveries: list[Delivery]) -> list[Delivery]:
        """Record crashes at once, since a release would clear `redelivered`. Return the other deliveries."""
        if not (redelivered := [delivery for delivery in deliveries if delivery.redelivered]):
            return deliveries
        # Isolated messages run one at a time, which would slow a fast or concurrent worker after any lost node.
        isolation_threshold = 1 if self._capacity.concurrency == 1 and len(redelivered) == 1 else 2
        for delivery in redelivered:
            attempt = decode_delivery(self._runtime, self.endpoint, delivery)
            republishes = [plan_crash_recovery(attempt, isolation_threshold)]
            self.complete_attempt(attempt, republishes)
            emit_failures(self._context.events, attempt, republishes)
        return [delivery for delivery in deliveries if not delivery.redelivered]

    def _create_rate_limiter(self) -> RateLimiter | None:
        """A parent worker has already acquired the token for each delivery that it supplies."""
        return None if self._context.get_parent_source else create_rate_limiter(self.endpoint.name, self._runtime)

    def _apply_rate_limit(self, deliveries: list[Delivery], limiter: RateLimiter) -> tuple[list[Delivery], float]:
        try:
            token_count, delay = limiter.acquire_tokens(len(deliveries)), 0.0
        except TransportError as error:
            token_count, delay = 0, self._backoff.record_failure(error)
        self.leases.release(deliveries[token_count:])
        self.leases.flush_now()
        return deliveries[:token_count], delay

    def _release_stale_prefetch(self) -> None:
        limiter, stale_deliveries = self._create_rate_limiter(), []
        with self._state_changed:
            # Tokens are acquired at the fetch, so the time until the start is the error of a rate limit.
            timeout = _STALL_TIMEOUT_SECONDS if limiter and self._buffer else _PREFETCH_TIMEOUT_SECONDS
            is_stalled = self.prefetch.measure_stall(len(self._buffer)) > _STALL_TIMEOUT_SECONDS
            is_stale = is_stalled or time.monotonic() - self._fetched_at > timeout
            is_paused = self.circuit_breaker.state is CircuitState.OPEN
            if is_stale or is_paused or self.is_retired or not self._capacity.is_accepting:
                with suppress(IndexError):  # Executors pop concurrently.
                    while True:
                        stale_deliveries.append(self._buffer.popleft())
                if stale_deliveries:
                    self.prefetch.reset()
                if self._state not in (ReceiverState.FETCHING, ReceiverState.WATCHING):
                    self.leases.request_pause()
        if stale_deliveries:
            self.release(stale_deliveries)
            self._capacity.notify_executors()
        self._refund_tokens(limiter)

    def _refund_tokens(self, limiter: RateLimiter | None) -> None:
        """Refund the tokens of messages that were released or requeued without an attempt."""
        with self._state_changed:
            token_count, self._unused_token_count = self._unused_token_count, 0
        if token_count and limiter:
            limiter.refund_tokens(token_count)

    def _is_in_use(self) -> bool:
        """Return whether the receiver is not retired, or has deliveries in its buffer, in executors or in batches."""
        with self._state_changed:
            return not self.is_retired or self.leases.incomplete_count > len(self._republishing_sizes)

    def _close(self) -> None:
        # A fetch that overlapped with `retire` has resumed the transport's read-ahead.
        self.leases.record_fetch()
        while self._is_in_use() and not self._is_aborted:
            time.sleep(_CLOSE_CHECK_SECONDS)
        deadline = time.monotonic() + self.endpoint.spec.options.timeout
        while self.leases.leased_count and time.monotonic() < deadline:
            self.leases.flush_now()
            time.sleep(_CLOSE_CHECK_SECONDS)
        with self._state_changed:
            self.leases.release(self._republishing_sizes)
            self._republishing_sizes.clear()
        self._outcome_writer.close()
        self.leases.close()
        self.endpoint.release()
