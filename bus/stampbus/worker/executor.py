import asyncio
import math
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING

from stampbus.concurrency.attempt_state import AttemptState, AttemptTask, current_caller
from stampbus.concurrency.django_connections import AttemptConnections
from stampbus.concurrency.greenlet_bridge import get_background_loop, get_loop_result, run_in_greenlet
from stampbus.concurrency.threads import MonitoredThread
from stampbus.errors import DeferredDispatchError, HandlerFailedError, HandlerTimeoutError, JobCancelledError
from stampbus.events import EventDispatcher
from stampbus.handlers.batch import BatchSlotStamp
from stampbus.worker.attempt import Attempt, Republish
from stampbus.worker.attempt_runner import has_only_async_handlers, run_attempt
from stampbus.worker.batch_collector import BatchCollector, handle_batch
from stampbus.worker.crash_recovery import mark_running
from stampbus.worker.delivery_queue import DeliveryQueue
from stampbus.worker.error_policy import plan_republishes
from stampbus.worker.limits import AttemptCounts
from stampbus.worker.outcome import emit_outcome
from stampbus.worker.receiver import Receiver

if TYPE_CHECKING:
    from stampbus.worker.suspects.runner import SuspectRunner

_Admitted = tuple[Receiver, Attempt]
"""An attempt for which capacity has been acquired."""
_Execution = tuple[Receiver, Sequence[Attempt], float, AttemptState]
"""One running attempt or a batch of them, with its start time."""

_CANCEL_GRACE_SECONDS = 2
_LOOP_ITERATION_SECONDS = 0.01
"""How long the executors together may go on starting attempts before the event loop gets an iteration."""
_MIN_TASK_SECONDS = 0.002
_ISOLATION_CRASH_COUNT = 3
"""After this many crashes the worker holds no other message: a child's death may be killing the whole container."""


class Executor:
    """Runs one attempt at a time: on its thread, or in a task on the background loop for `async def` handlers."""

    def __init__(
        self,
        queue: DeliveryQueue,
        batches: BatchCollector,
        counts: AttemptCounts,
        events: EventDispatcher,
        suspects: "SuspectRunner | None",
        *,
        is_suspect_process: bool,
    ) -> None:
        self.is_timed_out = False
        """Its handler exceeded `handler_timeout` and cannot be cancelled, or such a handler blocks its event loop."""
        self.timeout_thread: threading.Thread | None = None
        """Completes the attempts of such a handler."""
        self._queue = queue
        self._capacity = queue.capacity
        self._batches = batches
        self._counts = counts
        self._events = events
        self._suspects = suspects
        self._is_suspect_process = is_suspect_process
        self._is_waiting_for_child = False
        self._context = copy_context()
        self._dispatch_attempt, self._dispatch_batch = run_attempt, handle_batch
        self._state = self._bind_new_state()
        self._task: AttemptTask | None = None

        # The supervisor competes with the executor for these. The thread that resets a field owns its attempts.
        self._claim_lock = threading.Lock()
        self._execution: _Execution | None = None
        self._scheduled: tuple[_Admitted, float] | None = None
        """The attempt that has not started, and when its task was scheduled (infinity while it waits for batches)."""

    @property
    def is_blocking_loop(self) -> bool:
        return (task := self._task) is not None and asyncio.current_task(task.get_loop()) is task

    def is_running_handler(self, *, is_loop_blocked: bool) -> bool:
        """Return False in a listener, and in a task that cannot resume."""
        if self._is_waiting_for_child:
            return True
        if is_loop_blocked and self._task:
            return False
        return (execution := self._execution) is not None and execution[3].timeout_started_at != math.inf

    def manage_django_connections(self, *, has_async_handlers: bool) -> None:
        """Close stale connections around each attempt. Call before `run`."""
        connections = AttemptConnections()
        if has_async_handlers:
            connections.bind_context(self._context)
        self._dispatch_attempt = partial(connections.run_attempt, run_attempt)
        self._dispatch_batch = partial(connections.run_attempt, handle_batch)

    def run(self) -> None:
        capacity, batches, admitted = self._capacity, self._batches, None
        while True:
            if not admitted:
                notification_count = capacity.notification_count
                if batches.pending:
                    self._run_batches(force=not capacity.is_accepting)
                admitted = self._queue.poll()
            if not admitted:
                if not capacity.is_closed:
                    capacity.wait_for_notification(notification_count, batches.get_seconds_until_due())
                    # Executors wake one another, so that handlers that never block keep few threads competing.
                    if admitted := self._queue.poll():
                        capacity.notify_executors()
                elif not batches.pending:
                    return
            elif admitted[1].is_after_crash and self._run_after_crash(admitted):
                admitted = None
            elif has_only_async_handlers(admitted[1]):
                admitted = self._run_on_loop(admitted)
            else:
                self._run_attempt(admitted)
                admitted = None

    def enforce_timeout(self) -> None:
        """Called by the supervisor. Cancel a task that exceeds `handler_timeout`, and abandon a thread that does."""
        if not (execution := self._execution):
            return
        _, attempts, _, state = execution
        timeout, timeout_started_at = attempts[0].endpoint.spec.options.handler_timeout, state.timeout_started_at
        if timeout is None or (overdue_seconds := time.monotonic() - timeout_started_at - timeout) < 0:
            return
        if (task := self._task) and overdue_seconds < _CANCEL_GRACE_SECONDS:
            task.get_loop().call_soon_threadsafe(self._cancel_task, execution, timeout_started_at)
        elif task and not state.has_timed_out and _is_blocked_by_other_attempt(task):
            self.abandon()
            self.is_timed_out = True
        elif (duration := self._claim_execution(execution)) is not None:
            # Not on the supervisor's thread: an async listener would wait for the event loop, which may be blocked.
            errors = [_create_timeout_error(attempt) for attempt in attempts]
            fail_attempts = partial(self._complete_attempts, execution[0], attempts, errors, duration)
            self.timeout_thread = MonitoredThread(target=fail_attempts, name="stampbus-timeout")
            self.timeout_thread.start()
            self._release_scheduled(math.inf)
            self.is_timed_out = True

    def release_scheduled_attempt(self) -> None:
        """Called by the supervisor during shutdown. Release an attempt that a blocked event loop does not start."""
        self._release_scheduled(time.monotonic() - _CANCEL_GRACE_SECONDS)

    def abandon(self) -> None:
        """Called by the supervisor. Release the deliveries of an executor that is blocked by another's handler."""
        self._release_scheduled(math.inf)
        if (execution := self._execution) and self._claim_execution(execution) is not None:
            execution[0].release([attempt.delivery for attempt in execution[1]])

    def _release_scheduled(self, scheduled_by: float) -> None:
        if admitted := self._claim_scheduled(scheduled_by):
            receiver, attempt = admitted
            receiver.release([attempt.delivery])
            self._capacity.release()
            self.is_timed_out = True

    def _run_attempt(self, admitted: _Admitted) -> None:
        receiver, attempt = admitted
        # A message that has failed or crashed before joins no batch, where it could fail the others.
        if attempt.runtime.registry.handlers.has_batches and attempt.frame.header.keys().isdisjoint(
            ("attempts", "crashes")
        ):
            attempt.batch_slot = BatchSlotStamp()
        state, task = self._state, self._task
        execution = self._execution = receiver, (attempt,), state.begin_attempt(), state
        if task:
            task.attempt_state = state
            if run := attempt.workflow_run:
                run.cancel_handler = partial(task.get_loop().call_soon_threadsafe, self._cancel_job, execution)
        # In a copy of the context, so that no variable that a handler sets reaches the next message.
        error = self._context.copy().run(self._dispatch_attempt, attempt, self._events)
        if task:
            task.attempt_state = None
        if state.has_timed_out:
            self._state = self._bind_new_state()  # A thread of the cancelled attempt may still use the old one.
            is_job_cancelled = attempt.workflow_run and attempt.workflow_run.is_skipped
            if error and not is_job_cancelled and not isinstance(error, HandlerFailedError | DeferredDispatchError):
                error = _create_timeout_error(attempt, error)
        if (duration := self._claim_execution(execution)) is not None:
            receiver.prefetch.attempt_durations.append(duration)
            if attempt.batch_slot and error is None and attempt.is_waiting_for_batch:
                self._batches.add(receiver, attempt)
            else:
                emit_outcome(self._events, attempt, self._complete_attempt(receiver, attempt, error), duration)
        del error  # Its traceback holds this frame, which would make a reference cycle.

    def _run_batches(self, *, force: bool) -> None:
        while batch := self._batches.pop_due(force=force):
            self._capacity.acquire_for_batch()
            state = self._state
            state.restart_timeout()
            execution = self._execution = batch.receiver, batch.attempts, state.timeout_started_at, state
            errors = self._context.copy().run(self._dispatch_batch, batch.attempts, state.restart_timeout, self._events)
            if (duration := self._claim_execution(execution)) is not None:
                batch.receiver.prefetch.batch_durations.append(duration)
                self._complete_attempts(batch.receiver, batch.attempts, errors, duration)

    def _run_after_crash(self, admitted: _Admitted) -> bool:
        """Return False if the message is to run like any other."""
        if self._is_suspect_process:
            return False
        header = admitted[1].frame.header
        if header.get("crashes", 0) < _ISOLATION_CRASH_COUNT and self._run_in_child(admitted):
            return True
        if header.get("suspect"):
            self._run_isolated(admitted)
        return bool(header.get("suspect"))

    def _run_in_child(self, admitted: _Admitted) -> bool:
        """Return False if no child process can run the message."""
        self._is_waiting_for_child = True
        try:
            return self._suspects is not None and self._suspects.run_attempt(*admitted)
        finally:
            self._is_waiting_for_child = False

    def _run_isolated(self, admitted: _Admitted) -> None:
        receiver, attempt = admitted
        self._scheduled = admitted, math.inf
        self._run_batches(force=True)
        if not self._claim_scheduled(math.inf):
            return  # A batch exceeded `handler_timeout`, and the supervisor has released the delivery.
        with self._queue.isolate_delivery(receiver, attempt.delivery) as is_isolated:
            if is_isolated:
                with mark_running(attempt):
                    if attempt.frame.header.get("crashes", 0) >= _ISOLATION_CRASH_COUNT and self._run_in_child(
                        admitted
                    ):
                        return
                    (self._run_on_loop if has_only_async_handlers(attempt) else self._run_attempt)(admitted)

    def _claim_execution(self, execution: _Execution) -> float | None:
        """End `execution` and return its duration, or return None if another thread has ended it."""
        with self._claim_lock:
            if self._execution is not execution:
                return None
            self._execution = None
        self._capacity.release()
        return time.monotonic() - execution[2]

    def _complete_attempts(
        self, receiver: Receiver, attempts: Sequence[Attempt], errors: Sequence[BaseException | None], duration: float
    ) -> None:
        """Complete all before the first event, so that a listener that blocks delays none."""
        outcomes = list(map(partial(self._complete_attempt, receiver), attempts, errors))
        for attempt, republishes in zip(attempts, outcomes, strict=True):
            emit_outcome(self._events, attempt, republishes, duration)

    def _complete_attempt(
        self, receiver: Receiver, attempt: Attempt, error: BaseException | None
    ) -> Sequence[Republish]:
        if error is not None:
            attempt.is_circuit_open = not receiver.circuit_breaker.is_closed
        republishes = plan_republishes(attempt, error)
        if republishes or attempt.workflow_run or "claim" in attempt.frame.header:
            receiver.complete_attempt(attempt, republishes)
        else:
            receiver.leases.settle(attempt.delivery)
        if republishes and republishes[0].is_requeue:
            self._counts.record_requeue()
            self._queue.refund_attempt()
        else:
            self._counts.record_attempt(error is not None and bool(republishes))
        return republishes

    def _bind_new_state(self) -> AttemptState:
        state = AttemptState()
        self._context.run(current_caller.set, state)
        return state

    def _run_on_loop(self, admitted: _Admitted) -> _Admitted | None:
        """Run `admitted` and the async attempts after it. Return the first attempt that needs this thread, if any."""
        loop, result = get_background_loop(), Future[_Admitted | None]()
        self._scheduled = admitted, time.monotonic()
        loop.call_soon_threadsafe(self._start_task, result)
        return get_loop_result(result, loop)

    def _start_task(self, result: Future[_Admitted | None]) -> None:
        self._task = AttemptTask(run_in_greenlet(self._run_in_task, result), loop=asyncio.get_running_loop())

    def _run_in_task(self, result: Future[_Admitted | None]) -> None:
        """Attempts share a task, which is costly to create, until a handler keeps a reference that could cancel it."""
        try:
            admitted, task = self._claim_scheduled(time.monotonic()), self._task
            assert task
            deadline = time.monotonic() + max(_MIN_TASK_SECONDS, _LOOP_ITERATION_SECONDS / self._capacity.concurrency)
            reference_counts = sys.getrefcount(task), weakref.getweakrefcount(task)
            while admitted:
                self._run_attempt(admitted)
                admitted = None if self._batches.pending else self._queue.poll()
                if not admitted or admitted[1].is_after_crash or not has_only_async_handlers(admitted[1]):
                    break
                is_referenced = (sys.getrefcount(task), weakref.getweakrefcount(task)) != reference_counts
                if is_referenced or task.cancelling() or time.monotonic() > deadline:
                    self._scheduled = admitted, time.monotonic()
                    self._start_task(result)
                    return
        except BaseException as error:
            result.set_exception(error)
        else:
            self._task = None
            result.set_result(admitted)

    def _claim_scheduled(self, scheduled_by: float) -> _Admitted | None:
        with self._claim_lock:
            if not (scheduled := self._scheduled) or scheduled[1] > scheduled_by:
                return None
            self._scheduled = None
            return scheduled[0]

    def _cancel_job(self, execution: _Execution) -> None:
        """Only a handler is interrupted, and not the commit or the sends that follow it."""
        state = execution[3]
        if self._task and self._execution is execution and state.is_in_handler and not state.has_timed_out:
            state.record_timeout(JobCancelledError("The job was cancelled while its handler was running"))
            self._task.cancel_for_timeout()

    def _cancel_task(self, execution: _Execution, timeout_started_at: float) -> None:
        _, attempts, _, state = execution
        is_current = self._execution is execution and state.timeout_started_at == timeout_started_at
        if self._task and is_current and not state.timeout_error:
            state.record_timeout(_create_timeout_error(attempts[0]))
            self._task.cancel_for_timeout()


def _is_blocked_by_other_attempt(task: AttemptTask) -> bool:
    running_task = asyncio.current_task(task.get_loop())
    return isinstance(running_task, AttemptTask) and running_task is not task


def _create_timeout_error(attempt: Attempt, cause: BaseException | None = None) -> HandlerTimeoutError:
    timeout = attempt.endpoint.spec.options.handler_timeout
    error = HandlerTimeoutError(f"The handler exceeded handler_timeout ({timeout:g} s)")
    error.__cause__ = cause
    return error
