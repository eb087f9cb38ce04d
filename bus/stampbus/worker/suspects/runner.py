"""Decides whether a message runs in the suspect process, and what that process's death means for the message."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable

from stampbus._internal.formatting import format_error
from stampbus.errors import WorkerCrashedError
from stampbus.events import EventDispatcher, MessageEvent
from stampbus.transports.keyed.base import KeyedDelivery
from stampbus.worker.attempt import Attempt, Republish
from stampbus.worker.delivery_queue import DeliveryQueue
from stampbus.worker.error_policy import plan_attributed_crash
from stampbus.worker.limits import AttemptCounts
from stampbus.worker.outcome import emit_failures, emit_outcome
from stampbus.worker.process.child import Command, describe_exit
from stampbus.worker.receiver import Receiver
from stampbus.worker.suspects.memory_monitor import MemoryExhaustion
from stampbus.worker.suspects.process import State, SuspectProcess
from stampbus.worker.suspects.protocol import Report, RunRequest

logger = logging.getLogger("stampbus")

_BUSY_TIMEOUT_SECONDS = 1
"""How long a message occupies an executor while the child runs another."""
_LOCK_CHECK_SECONDS = 0.05
_MAX_REQUEUE_DELAY_SECONDS = 15
_START_RETRY_SECONDS = 60
_REPEATED_CRASH_GROWTH_RATIO = 0.25


class SuspectRunner:
    """Keeps at most one child, which runs one message at a time and is reused until it is idle."""

    def __init__(
        self,
        command: Command,
        queue: DeliveryQueue,
        counts: AttemptCounts,
        events: EventDispatcher,
        monitoring_events: EventDispatcher,
    ) -> None:
        self._command = command
        self._queue = queue
        self._capacity = queue.capacity
        self._counts = counts
        self._events, self._monitoring_events = events, monitoring_events
        self._process_lock = threading.Lock()
        self._process: SuspectProcess | None = None
        self._keyed_delivery: KeyedDelivery | None = None
        """The delivery that the child is running, if it has keys."""
        self._next_start_at = -math.inf

    def run_attempt(self, receiver: Receiver, attempt: Attempt) -> bool:
        """Complete the delivery and release its capacity, or return False if the caller must run it itself."""
        if time.monotonic() < self._next_start_at or _has_memory_transport(attempt):
            return False
        started_at = time.monotonic()
        if self._acquire_process_lock():
            try:
                complete_delivery = self._run_in_child(receiver, attempt)
            finally:
                self._process_lock.release()
            if not complete_delivery:
                return False
            complete_delivery()
        elif attempt.frame.header.get("suspect"):
            self._requeue_delivery(receiver, attempt)
        else:
            return False
        receiver.prefetch.attempt_durations.append(time.monotonic() - started_at)
        self._capacity.release()
        return True

    def close(self) -> None:
        if process := self._process:
            process.close()

    def _acquire_process_lock(self) -> bool:
        """The time that the child takes to start does not count toward `_BUSY_TIMEOUT_SECONDS`."""
        waiting_since, timeout = time.monotonic(), 0.0
        while not self._process_lock.acquire(timeout=timeout):
            process, timeout = self._process, _LOCK_CHECK_SECONDS
            if not process or process.state is State.STARTING or process.is_stopping:
                waiting_since = time.monotonic()
            elif max(time.monotonic() - waiting_since, self._get_running_seconds()) > _BUSY_TIMEOUT_SECONDS:
                return False
        return True

    def _get_running_seconds(self) -> float:
        return process.seconds_in_state if (process := self._process) and process.state is State.RUNNING else 0

    def _run_in_child(self, receiver: Receiver, attempt: Attempt) -> Callable[[], None] | None:
        """Return the function that completes the delivery, to be called without the lock."""

        def release_delivery() -> None:
            receiver.release([attempt.delivery])
            self._queue.refund_attempt()

        if self._capacity.is_closed:
            return release_delivery
        if not (process := self._ensure_process()):
            return None
        keyed = self._keyed_delivery = attempt.delivery if isinstance(attempt.delivery, KeyedDelivery) else None
        key_lease = keyed.receipt if keyed else None
        request = RunRequest(
            attempt.endpoint.name,
            attempt.delivery.id,
            attempt.delivery.payload,
            receiver.circuit_breaker.is_closed,
            key_lease,
        )
        if process.run_delivery(request, lambda: self._capacity.is_closed):
            return (lambda: receiver.leases.settle(attempt.delivery)) if process.was_settled else release_delivery

        self._process, exhaustion = None, process.memory_exhaustion
        assert process.exit_code is not None
        if process.state is not State.RUNNING:
            if process.completed_count or self._capacity.is_closed:
                return release_delivery
            self._record_start_failure("ran out of memory" if exhaustion else describe_exit(process.exit_code))
            return None
        if exhaustion and exhaustion.other_growth > exhaustion.child_growth:
            return lambda: self._requeue_delivery(receiver, attempt)
        if exhaustion and not _is_caused_by_message(exhaustion, attempt):
            return None
        cause = _describe_exhaustion(exhaustion) if exhaustion else describe_exit(process.exit_code)
        error = WorkerCrashedError(f"The child process that was handling only this message {cause}")
        return lambda: self._fail_attempt(receiver, attempt, error)

    def _ensure_process(self) -> SuspectProcess | None:
        if (process := self._process) and (process.is_stopping or process.exit_code is not None):
            process.close()
            self._process = None
        if not self._process and time.monotonic() >= self._next_start_at:
            try:
                self._process = SuspectProcess(self._command, self._apply_report)
            except OSError as error:
                self._record_start_failure(f"raised {format_error(error)}")
            else:
                logger.info("Started child process %d for messages that were held at a crash", self._process.pid)
        return self._process

    def _record_start_failure(self, cause: str) -> None:
        self._next_start_at = time.monotonic() + _START_RETRY_SECONDS
        logger.warning(
            "The child process for crash suspects %s at start-up. For %d s, suspects run in the worker's own process.",
            cause,
            _START_RETRY_SECONDS,
        )

    def _apply_report(self, report: Report) -> None:
        self._counts.add_counts(report.finished_count, report.failed_count, report.requeued_count)
        for _ in range(report.requeued_count):
            self._queue.refund_attempt()
        if isinstance(report.subject, MessageEvent):
            self._monitoring_events.emit(report.subject)
        elif isinstance(report.subject, KeyedDelivery) and (delivery := self._keyed_delivery):
            delivery.replacement, delivery.blocks_key = report.subject.replacement, report.subject.blocks_key

    def _requeue_delivery(self, receiver: Receiver, attempt: Attempt) -> None:
        delay = min(max(1, self._get_running_seconds() / 4), _MAX_REQUEUE_DELAY_SECONDS) * random.uniform(0.5, 1)
        republishes = [Republish(attempt.endpoint, attempt.frame, delay, is_requeue=True)]
        receiver.complete_attempt(attempt, republishes)
        self._counts.record_requeue()
        self._queue.refund_attempt()
        emit_outcome(self._events, attempt, republishes, 0)

    def _fail_attempt(self, receiver: Receiver, attempt: Attempt, error: WorkerCrashedError) -> None:
        attempt.is_circuit_open = not receiver.circuit_breaker.is_closed
        republishes = plan_attributed_crash(attempt, error)
        receiver.complete_attempt(attempt, republishes)
        self._counts.record_attempt(has_failed=True)
        emit_failures(self._events, attempt, republishes)


def _has_memory_transport(attempt: Attempt) -> bool:
    """What a child sent to such a transport would be lost at its exit."""
    return any(endpoint.spec.dsn.scheme == "in-memory" for endpoint in attempt.runtime.endpoints.values())


def _is_caused_by_message(exhaustion: MemoryExhaustion, attempt: Attempt) -> bool:
    """Return False if mostly the second copy of the app filled the memory: the message may fit without it."""
    header = attempt.frame.header
    has_crashed_before = header.get("crashes", 0) > 1 or header.get("error", {}).get("type") == "WorkerCrashedError"
    ratio = _REPEATED_CRASH_GROWTH_RATIO if has_crashed_before else 1
    return exhaustion.child_growth >= exhaustion.child_baseline * ratio


def _describe_exhaustion(exhaustion: MemoryExhaustion) -> str:
    return (
        f"ran out of memory: it was killed after allocating {exhaustion.child_growth >> 20} MiB for the message, "
        f"under a cgroup memory limit of {exhaustion.limit >> 20} MiB"
    )
