import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue

from stampbus._internal.formatting import format_error
from stampbus.app.app import App
from stampbus.concurrency.django_connections import is_django_configured
from stampbus.concurrency.threads import (
    MonitoredThread,
    find_monkey_patcher,
    listen_for_thread_failures,
    report_thread_failure,
)
from stampbus.config import Config
from stampbus.errors import ConfigError, StampbusError
from stampbus.events import EventDispatcher, MessageFailedEvent, StopReason, WorkerStartedEvent, WorkerStoppedEvent
from stampbus.scheduler import run_scheduler
from stampbus.stamps import to_name_tuple
from stampbus.worker.batch_collector import BatchCollector
from stampbus.worker.capacity import Capacity
from stampbus.worker.circuit_breaker import CircuitBreakers
from stampbus.worker.delivery_queue import DeliveryQueue
from stampbus.worker.executor import Executor
from stampbus.worker.limits import AttemptCounts, Limits
from stampbus.worker.outcome import log_failure
from stampbus.worker.process.context import ProcessContext
from stampbus.worker.process.signals import handle_stop_signals
from stampbus.worker.receiver import Receiver, ReceiverContext
from stampbus.worker.republisher import Republisher
from stampbus.worker.subscriber import maintain_subscriptions

logger = logging.getLogger("stampbus")

_SUPERVISE_SECONDS = 0.2
_STALLED_SECONDS = 60
_FAILURE_GRACE_SECONDS = 5
"""How long a worker waits for its handlers and acknowledgements after one of its threads has failed."""
_LISTENER_GRACE_SECONDS = 2
"""How long it waits for listeners when a handler that cannot be cancelled may be blocking the event loop."""


class Worker:
    """Consumes `transports`, earlier ones first, or all transports if none is named.

    `limit` counts attempts, `failure_limit` failed attempts, `memory_limit` bytes and `time_limit` seconds.
    `sleep` is the poll interval for a broker that cannot push. `status_port` serves probes and metrics.
    """

    def __init__(
        self,
        app: App,
        transports: str | Iterable[str] = (),
        *,
        concurrency: int = 1,
        limit: int | None = None,
        failure_limit: int | None = None,
        memory_limit: int | None = None,
        time_limit: float | None = None,
        sleep: float = 0.1,
        status_port: int | None = None,
        _process_context: ProcessContext | None = None,
    ) -> None:
        if concurrency < 1:
            raise ConfigError(f"concurrency must be >= 1, got {concurrency}")
        if not sleep > 0:
            raise ConfigError(f"sleep must be > 0 seconds, got {sleep}")
        self.counts = AttemptCounts()
        self.reloader = app.reloader
        self._transport_names = list(dict.fromkeys(to_name_tuple(transports)))
        _validate_transport_names(self._transport_names, self.reloader.get_runtime().config)
        self._status_port = status_port

        events = self._events = EventDispatcher()
        self.monitoring_events = EventDispatcher()
        """For stampbus's own listeners, added before `run`. They also receive the events of a suspect process."""
        context = _process_context or ProcessContext()
        self._is_suspect_process = context.get_parent_source is not None
        if not self._is_suspect_process:
            events.add_listener(WorkerStartedEvent, _log_start)
        events.add_listener(MessageFailedEvent, log_failure)
        Limits(limit, failure_limit, memory_limit, time_limit).add_listeners(
            self.monitoring_events, self.counts, self.stop
        )

        self.circuit_breakers = CircuitBreakers(events, self.monitoring_events)
        capacity = self._capacity = Capacity(concurrency, limit, context.shared_attempt_limit)
        queue = self._queue = DeliveryQueue(capacity)
        self._receiver_context = ReceiverContext(
            capacity,
            Republisher(self.reloader),
            events,
            self.circuit_breakers,
            sleep,
            queue.notify_leases_flushed,
            context.get_parent_source,
        )
        self._suspects = None
        if command := context.suspect_command:
            from stampbus.worker.suspects.runner import SuspectRunner

            self._suspects = SuspectRunner(command, queue, self.counts, events, self.monitoring_events)
        batches = self._batches = BatchCollector()
        self._executors = [
            Executor(queue, batches, self.counts, events, self._suspects, is_suspect_process=self._is_suspect_process)
            for _ in range(concurrency)
        ]
        self._uses_main_thread = self._has_dependencies = False

        # Only the supervisor writes these, once it has started.
        self._applied_runtime: object = None
        self._open_receivers: tuple[Receiver, ...] = ()
        self._running_executors = set(self._executors)
        self._supervised_at = time.monotonic()
        self._supervisor_queue: SimpleQueue[Executor | None] = SimpleQueue()
        """Wakes the supervisor, with an executor if that has exited."""

        self._is_stop_requested = False
        self._automatic_stop_reason: StopReason | None = None
        self._failure_lock = threading.Lock()
        self._thread_error: BaseException | None = None
        self._shutdown_deadline = math.inf

    def run(self, *, handle_signals: bool = True) -> StopReason:
        """Consume until `stop`, a limit or, with `handle_signals`, SIGTERM or SIGINT. A worker runs once.

        Raises StampbusError if the event loop or one of the worker's threads terminates with an exception.
        """
        if library := find_monkey_patcher("threading", "socket", "select", "time"):
            raise ConfigError(
                f"A worker cannot run in a process that {library} has monkey-patched: it needs operating system "
                "threads. Apply the patch in the web server's entry point, not in a module that the worker imports."
            )
        with ExitStack() as stack:
            stack.enter_context(listen_for_thread_failures(self._handle_thread_failure))
            if handle_signals:
                stack.enter_context(handle_stop_signals(self.stop))
            if self._status_port is not None:
                from stampbus.worker.monitoring.status import WorkerStatus
                from stampbus.worker.monitoring.status_server import serve_status

                stack.enter_context(serve_status(WorkerStatus(self), self._status_port))
            self._events.include_listeners(self.monitoring_events)
            self._events.include_listeners(self.reloader.get_runtime().events)
            self._open_dependencies(stack)
            if not self._is_suspect_process:
                stack.enter_context(maintain_subscriptions(self.reloader.get_runtime, self._transport_names))
                stack.enter_context(run_scheduler(self.reloader.get_runtime, self._transport_names))
            if is_django_configured():
                has_async_handlers = self.reloader.get_runtime().registry.handlers.has_async
                for executor in self._executors:
                    executor.manage_django_connections(has_async_handlers=has_async_handlers)
            self._apply_config()
            self._events.emit(WorkerStartedEvent(tuple(receiver.endpoint.name for receiver in self._queue.receivers)))
            self._run_threads()
            reason = self.stop_reason or StopReason.REQUESTED
            self._call_after_handlers(partial(self._events.emit, WorkerStoppedEvent(reason)))
        if error := self._thread_error:
            if isinstance(error, StampbusError):
                raise error
            raise StampbusError(
                f"The worker stopped because one of its threads failed: {format_error(error)}"
            ) from error
        return self.stop_reason or reason

    def stop(self, reason: StopReason = StopReason.REQUESTED) -> None:
        """Release the messages that have not started, and finish the others. Safe in any thread or signal handler."""
        if reason is StopReason.REQUESTED:
            self._is_stop_requested = True
        elif self._automatic_stop_reason is None:  # If two threads race here, either reason is true.
            self._automatic_stop_reason = reason
        self._capacity.close()
        self._supervisor_queue.put(None)

    @property
    def stop_reason(self) -> StopReason | None:
        return StopReason.REQUESTED if self._is_stop_requested else self._automatic_stop_reason

    @property
    def has_timed_out_handler(self) -> bool:
        """Whether a handler that exceeded `handler_timeout` could not be cancelled."""
        return any(executor.is_timed_out for executor in self._executors)

    @property
    def is_live(self) -> bool:
        is_supervised = time.monotonic() - self._supervised_at < _STALLED_SECONDS
        return self._thread_error is None and (
            self.stop_reason is not None or is_supervised or not self._has_dependencies
        )

    @property
    def is_starting(self) -> bool:
        """Whether its app-scoped dependencies have yet to open. It holds no message until then."""
        return not self._has_dependencies

    @property
    def is_ready(self) -> bool:
        return self._has_dependencies and self._thread_error is None and not self._is_stop_requested

    def count_leased_messages(self) -> dict[str, int]:
        """Return the counts by transport name."""
        counts: Counter[str] = Counter()
        for receiver in self._open_receivers:
            counts[receiver.endpoint.name] += receiver.leases.leased_count
        return counts

    def _open_dependencies(self, stack: ExitStack) -> None:
        runtime, holder = self.reloader.get_runtime(), ExitStack()
        holder.enter_context(runtime.registry.dependencies.app_scope.hold_open())
        stack.callback(self._call_after_handlers, holder.close)
        runtime.injector.open_app_scope()
        self._supervised_at, self._has_dependencies = time.monotonic(), True

    def _call_after_handlers(self, function: Callable[[], None]) -> None:
        """Limit the wait if a handler may be blocking the event loop, which `function` may need."""
        if self.has_timed_out_handler or self._thread_error:
            _start_thread(function).join(_LISTENER_GRACE_SECONDS)
        else:
            function()

    def _run_threads(self) -> None:
        # Handlers expect the thread that imported them, but a handler that may be abandoned must not block it.
        self._uses_main_thread = not self._has_handler_timeout()
        targets = [partial(self._run_executor, executor) for executor in self._executors]
        for target in targets[self._uses_main_thread :]:
            _start_thread(target)
        if self._uses_main_thread:
            supervisor = _start_thread(self._run_supervisor)
            _run_monitored(targets[0])
            supervisor.join()
        else:
            _run_monitored(self._run_supervisor)

    def _run_executor(self, executor: Executor) -> None:
        try:
            executor.run()
        finally:
            self._supervisor_queue.put(executor)

    def _handle_thread_failure(self, error: BaseException) -> None:
        with self._failure_lock:
            if self._thread_error is None:
                self._thread_error, self._shutdown_deadline = error, time.monotonic() + _FAILURE_GRACE_SECONDS
        self.stop(StopReason.THREAD_FAILURE)
        self._capacity.notify_executors(self._capacity.concurrency)

    def _has_handler_timeout(self) -> bool:
        return any(receiver.endpoint.spec.options.handler_timeout for receiver in self._queue.receivers)

    def _run_supervisor(self) -> None:
        _run_monitored(self._supervise_until_stopped)
        try:
            self._shut_down()
        finally:
            for receiver in self._open_receivers:
                receiver.abort()
            self._receiver_context.republisher.close()

    def _supervise_until_stopped(self) -> None:
        while not self._capacity.is_closed:
            self._supervise_executors()
            if not self._capacity.is_closed:
                self._apply_config()
                if self._uses_main_thread and self._has_handler_timeout():
                    self.stop(StopReason.RECONFIGURED)

    def _supervise_executors(self) -> None:
        with suppress(Empty):
            timeout = _SUPERVISE_SECONDS
            while True:
                if exited_executor := self._supervisor_queue.get(timeout=timeout):
                    self._running_executors.discard(exited_executor)
                timeout = 0
        self._supervised_at = time.monotonic()
        for executor in list(self._running_executors):
            executor.enforce_timeout()
            if self._capacity.is_closed:
                executor.release_scheduled_attempt()
            if executor.is_timed_out:
                self._running_executors.remove(executor)
                self.stop(StopReason.STUCK_HANDLER)

    def _shut_down(self) -> None:
        level = logging.DEBUG if self._is_suspect_process else logging.INFO
        logger.log(level, "Stopping, because %s", self.stop_reason)
        self._queue.replace_receivers([])
        self._wait_for_executors()
        listener_deadline = time.monotonic() + _LISTENER_GRACE_SECONDS
        for thread in filter(None, [executor.timeout_thread for executor in self._executors]):
            thread.join(max(0, listener_deadline - time.monotonic()))
        while batch := self._batches.pop_due(force=True):  # Left only if no executor remains.
            batch.receiver.release([attempt.delivery for attempt in batch.attempts])
        for receiver in self._open_receivers:
            if self._running_executors:
                receiver.abort()  # An abandoned executor may never complete its delivery.
            while not receiver.wait_until_closed(_SUPERVISE_SECONDS) and time.monotonic() < self._shutdown_deadline:
                pass

        if self._suspects and not self._thread_error:
            self._suspects.close()

    def _wait_for_executors(self) -> None:
        """After a timeout, abandon the executors that run no handler: they may wait for a blocked event loop."""
        listener_deadline = time.monotonic() + _LISTENER_GRACE_SECONDS
        while self._running_executors and time.monotonic() < min(self._shutdown_deadline, listener_deadline):
            self._supervise_executors()
            if not self.has_timed_out_handler or self._find_busy_executors():
                listener_deadline = time.monotonic() + _LISTENER_GRACE_SECONDS
        for executor in self._running_executors - self._find_busy_executors():
            executor.abandon()

    def _find_busy_executors(self) -> set[Executor]:
        is_blocked = any(executor.is_timed_out and executor.is_blocking_loop for executor in self._executors)
        return {
            executor for executor in self._running_executors if executor.is_running_handler(is_loop_blocked=is_blocked)
        }

    def _apply_config(self) -> None:
        """Replace the receiver of a transport whose DSN or options have changed. The old one completes its messages."""
        self._open_receivers = tuple(receiver for receiver in self._open_receivers if not receiver.wait_until_closed(0))
        if (runtime := self.reloader.get_runtime()) is self._applied_runtime:
            return
        self._applied_runtime, configured_names = runtime, runtime.config.work_transports
        current_receivers = {receiver.endpoint: receiver for receiver in self._queue.receivers}
        names = [name for name in self._transport_names or configured_names if name in configured_names]
        receivers = []
        for name in names:
            if not (receiver := current_receivers.get(runtime.endpoints[name])):
                receiver = Receiver(name, runtime, self._receiver_context)
                receiver.start()
                self._open_receivers += (receiver,)
            receiver.configure(runtime, has_lowest_priority=name == names[-1])
            if not self._is_suspect_process:
                self.circuit_breakers.configure_breaker(name, runtime.config.transports[name].circuit_breaker)
            receivers.append(receiver)
        for name in {endpoint.name for endpoint in current_receivers} - set(configured_names):
            logger.warning("The transport %r was removed from the configuration, and is not consumed without it", name)
        self._queue.replace_receivers(receivers)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = MonitoredThread(target=target, name="stampbus-worker")
    thread.start()
    return thread


def _run_monitored(target: Callable[[], None]) -> None:
    """Run `target` on the calling thread as a `MonitoredThread` would."""
    try:
        target()
    except BaseException as error:
        report_thread_failure(error)


def _log_start(event: WorkerStartedEvent) -> None:
    logger.info("Consuming %s", ", ".join(event.transport_names))


def _validate_transport_names(names: list[str], config: Config) -> None:
    if not config.work_transports and not names:
        raise ConfigError("There is no transport to consume. Add one under `transports` in stampbus.yaml.")
    for name in names:
        if name in config.failure_transports:
            raise ConfigError(f"{name!r} is a failure transport. Resend its messages with `stampbus failed retry`.")
        config.validate_queue(name)
