"""A synchronous worker for one app. It runs the attempts and the error policy of the real one."""

import time
from collections.abc import Iterator
from contextvars import copy_context
from copy import copy
from typing import NamedTuple, cast

from stampbus.app.app import App
from stampbus.app.runtime import Runtime
from stampbus.events import EventDispatcher, MessageFailedEvent
from stampbus.retry import MultiplierRetryStrategy
from stampbus.serialization.error_records import get_causes
from stampbus.testing.brokers import SimulatedQueue
from stampbus.transports import Delivery
from stampbus.worker.attempt import Attempt, decode_delivery
from stampbus.worker.attempt_runner import run_attempt
from stampbus.worker.claimed_bodies import release_body
from stampbus.worker.error_policy import plan_republishes
from stampbus.worker.jobs.outcome_writer import write_now
from stampbus.worker.jobs.tracker import JobTracker, WorkflowRun
from stampbus.worker.jobs.workflows import plan_workflow
from stampbus.worker.key_outcomes import record_outcome
from stampbus.worker.outcome import emit_outcome, log_failure
from stampbus.worker.republisher import send_now


class SimulatedWorker:
    """The app's endpoints must be those of SimulatedBrokers."""

    def __init__(self, app: App) -> None:
        self.runtime = _remove_jitter(app.reloader.get_runtime())
        self._events = EventDispatcher()
        self._events.add_listener(MessageFailedEvent, log_failure)
        self._events.include_listeners(self.runtime.events)

    def iterate_consumers(self) -> Iterator["Consumer"]:
        for name in self.runtime.config.work_transports:
            yield Consumer(self, name, cast(SimulatedQueue, self.runtime.endpoints[name].transport))

    def complete_attempt(self, attempt: Attempt) -> BaseException | None:
        """Run `attempt` and settle its delivery. Return the handler's error if a message has failed finally."""
        started_at = time.monotonic()
        if "workflow" in attempt.frame.header:
            attempt.workflow_run = WorkflowRun(JobTracker(attempt.endpoint))
        try:
            error = copy_context().run(run_attempt, attempt, self._events)
            republishes = plan_republishes(attempt, error)
            outcome = plan_workflow(attempt, republishes)
            send_now(record_outcome(attempt.endpoint, attempt.delivery, outcome.republishes))
            write_now(attempt, outcome.updates, send_now)
            if "claim" in attempt.frame.header:
                release_body(attempt, republishes)
        finally:
            cast(SimulatedQueue, attempt.endpoint.transport).complete(attempt.delivery)
        emit_outcome(self._events, attempt, republishes, time.monotonic() - started_at)
        if error is not None and any(republish.is_failure for republish in republishes):
            return get_causes(error)[0]
        return None


class Consumer(NamedTuple):
    """One app's transport."""

    worker: SimulatedWorker
    transport_name: str
    queue: SimulatedQueue

    def create_attempt(self, delivery: Delivery) -> Attempt:
        runtime = self.worker.runtime
        return decode_delivery(runtime, runtime.endpoints[self.transport_name], delivery)

    def has_handler(self, delivery: Delivery) -> bool:
        attempt, registry = self.create_attempt(delivery), self.worker.runtime.registry
        message_class = registry.types.find_cached(attempt.frame.header["type"])
        return bool(message_class and registry.handlers.find(message_class, attempt.bus_name, self.transport_name))


def _remove_jitter(runtime: Runtime) -> Runtime:
    """Return a copy whose retries become due in the same order in every run."""
    runtime = copy(runtime)
    runtime.retry_strategies = {
        name: MultiplierRetryStrategy(strategy.config.model_copy(update={"jitter": 0}))
        if type(strategy) is MultiplierRetryStrategy
        else strategy
        for name, strategy in runtime.retry_strategies.items()
    }
    return runtime
