"""Runs a FailedMessageRetry. It selects only failures before its recorded cut-off, so it can restart at any point."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

from pydantic import ValidationError

from stampbus._internal.formatting import format_violations, get_error_message, get_violations
from stampbus.admin.failures import FailureFilter, Failures, Progress
from stampbus.config import Config
from stampbus.errors import ConfigError, TransportError
from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import FailedMessageRetry, Json
from stampbus_operator.api.v1alpha1.failed_message import RetrySpec, RetryStatus
from stampbus_operator.cluster import status
from stampbus_operator.cluster.kinds import APP, RETRY, TRANSPORT
from stampbus_operator.controllers.reconcile_loop import run_in_own_thread
from stampbus_operator.controllers.state import AppState
from stampbus_operator.monitors.queue import FailureQueueMonitor
from stampbus_operator.planning.retry_execution import Result, is_recorded, load_execution

_TIME_SLICE_SECONDS = 3
"""A job releases the failure queue at this interval, so that scans, annotations and the CLI can access it."""

_OUTAGE_RETRY_SECONDS = 5


def _build_filter(spec: RetrySpec, cutoff: datetime) -> FailureFilter:
    return FailureFilter(**spec.filter.model_dump(exclude={"until"}), until=min(cutoff, spec.filter.until or cutoff))


class _TimeSliceExpiredError(Exception):
    pass


class RetryJob:
    def __init__(self, app_state: AppState, body: Json) -> None:
        previous = RetryStatus.model_validate(body.get("status", {}))
        self._app_state = app_state
        self._body = body
        self._execution = load_execution(body)
        self._is_cutoff_recorded = asyncio.Event()
        self._phase: Literal["Pending", "Running", "Succeeded", "Failed"] = previous.phase or "Pending"
        self._matched = self._reported_matched = previous.matched
        self._processed = previous.processed or 0
        self._condition_failure: ConditionFailure | None = None
        self._outage: ConditionFailure | None = None
        self._processed_config: Config | None = None
        self._remaining_by_queue: dict[str, int] = {}
        """The failure queues completed under that configuration, and the number of matches remaining in each."""
        self._skipped: Counter[str] = Counter()
        self._resolved_filter: FailureFilter | None = None
        self._stopped = threading.Event()
        self._task = asyncio.create_task(self._run())
        self._loop = app_state.start_loop(f"retry {body['metadata']['name']}", self._write_status, period=1)
        self._task.add_done_callback(lambda _: self._loop.wake())

    def stop(self) -> None:
        self._stopped.set()
        self._task.cancel()
        self._loop.stop()

    async def _write_status(self) -> None:
        if self._task.done() and not self._execution.result:
            error = self._task.exception()
            self._execution.result = Result(
                phase="Failed" if error else "Succeeded",
                matched=self._matched,
                processed=self._processed,
                error=formatting.format_line(get_error_message(error), 1000) if error else None,
            )
        if not await self._record_execution():
            return
        if result := self._execution.result:
            self._phase, self._matched, self._processed = result.phase, result.matched, result.processed
            self._condition_failure = None if result.error is None else ConditionFailure("Failed", result.error)
        ready = status.build_condition(
            "Ready", self._condition_failure, self._phase, f"{self._phase}: {self._matched or 0} matched"
        )
        conditions = [ready, status.build_condition("Complete", None)] if self._phase == "Succeeded" else [ready]
        report = RetryStatus(phase=self._phase, matched=self._matched, processed=self._processed, conditions=conditions)
        await status.write_status(self._app_state.api, RETRY, self._body, report)
        self._reported_matched = report.matched

    async def _record_execution(self) -> bool:
        """Return False if the resource was deleted."""
        api, metadata = self._app_state.api, self._body["metadata"]
        latest = api.cache.get(RETRY, metadata["namespace"], metadata["name"]) or self._body
        if not is_recorded(latest, self._execution) and not await api.annotate(
            RETRY, self._body, {names.EXECUTION: self._execution.model_dump_json()}
        ):
            return False
        self._is_cutoff_recorded.set()
        return True

    async def _run(self) -> None:
        if self._execution.result:
            return
        await self._is_cutoff_recorded.wait()
        try:
            retry = FailedMessageRetry.model_validate(self._body)
        except ValidationError as error:
            raise ConfigError(format_violations(get_violations(error))) from None
        failure_filter = _build_filter(retry.spec, self._execution.cutoff)
        await asyncio.sleep(min(1, ((failure_filter.until or datetime.now(UTC)) - datetime.now(UTC)).total_seconds()))
        was_unblocked = True
        while True:
            config, blocking_condition = self._app_state.transport_monitors.config, self._get_blocking_condition()
            if retry.spec.to is not None and was_unblocked and not blocking_condition:
                config.validate_work_queue(retry.spec.to, "spec.to")
            outage = await self._process_queues(retry.spec, failure_filter)
            self._condition_failure = blocking_condition or outage
            # Resources that are applied together arrive one by one, and the next may hold the failures.
            if was_unblocked and not self._condition_failure and config is self._app_state.transport_monitors.config:
                break
            was_unblocked = not blocking_condition
            await asyncio.sleep(_OUTAGE_RETRY_SECONDS if outage else 1)
        if self._skipped:
            reasons = (f"{count} remain, because {reason}" for reason, count in self._skipped.most_common(3))
            raise ConfigError("; ".join(reasons))

    def _get_blocking_condition(self) -> ConditionFailure | None:
        """Return why the job cannot finish. Without every transport, it would succeed with failures unprocessed."""
        app_state, app = self._app_state, self._app_state.key.name
        if not app_state.list_objects(APP):
            return ConditionFailure("AppNotFound", f"there is no MessageApp {app}")
        if not app_state.applied:
            return ConditionFailure("AppNotReady", f"the MessageApp {app} has no configuration yet")
        if unapplied := sorted(
            name for name in app_state.list_objects(TRANSPORT) if not app_state.applied.get_transport_name(name)
        ):
            return ConditionFailure("AppNotReady", f"waiting for the MessageTransport {unapplied[0]} to be ready")
        if not app_state.transport_monitors.config.failure_transports:
            return ConditionFailure("AppNotReady", f"the MessageApp {app} has no transport that keeps failures")
        return None

    async def _process_queues(self, spec: RetrySpec, failure_filter: FailureFilter) -> ConditionFailure | None:
        """Process the queues of all reachable brokers. Return the outage that blocks the others, if any."""
        config = self._app_state.transport_monitors.config
        if config is not self._processed_config:
            self._processed_config, self._remaining_by_queue, self._skipped = config, {}, Counter()
        if spec.to is not None and spec.to not in config.work_transports:
            return None
        self._outage = None
        failure_filter = await self._resolve_filter(failure_filter, config)

        counts_by_queue: dict[str, Counter[str | None]] = {}
        for queue in (name for name in config.failure_transports if name not in self._remaining_by_queue):
            with self._record_outage():
                counts_by_queue[queue] = await run_in_own_thread(
                    _count_by_transport, *self._get_queue_access(queue), failure_filter
                )
        if counts_by_queue:
            remaining = sum(self._remaining_by_queue.values()) + sum(
                origins.total() for origins in counts_by_queue.values()
            )
            self._matched = max(self._matched or 0, self._processed + remaining)
            if not spec.dry_run and not self._outage:
                # Progress from just before the operator last stopped may not have been reported.
                self._processed = self._matched - remaining
        # After a restart, the failures that were already processed can no longer be counted.
        while self._reported_matched != self._matched:
            self._loop.wake()
            await asyncio.sleep(0.1)

        for queue, origins in counts_by_queue.items():
            if spec.dry_run:
                self._remaining_by_queue[queue] = origins.total()
                continue
            self._phase = "Running"
            # Process each destination separately, so that an unreachable broker does not block the others.
            if spec.action == "retry" and spec.to is None and len(origins) > 1:
                for origin in (name for name in config.work_transports if name in origins):
                    with self._record_outage():
                        await self._process_queue(queue, spec, replace(failure_filter, transport=origin))
            with self._record_outage():
                skipped = await self._process_queue(queue, spec, failure_filter)
                self._remaining_by_queue[queue] = skipped.total()
                self._skipped += skipped
        return self._outage

    async def _resolve_filter(self, failure_filter: FailureFilter, config: Config) -> FailureFilter:
        """Resolve a short type name once, over all queues, so that the whole job takes one type."""
        if self._resolved_filter or not failure_filter.has_short_type:
            return self._resolved_filter or failure_filter
        type_names: set[str] = set()
        for queue in config.failure_transports:
            with self._record_outage():
                type_names |= await run_in_own_thread(
                    _collect_type_names, *self._get_queue_access(queue), failure_filter
                )
        if type_names:
            self._resolved_filter = failure_filter.resolve_type(type_names)
        return self._resolved_filter or failure_filter

    @contextmanager
    def _record_outage(self) -> Iterator[None]:
        try:
            yield
        except TransportError as error:
            self._outage = self._outage or ConditionFailure(
                "BrokerUnreachable", f"the job will be retried: {get_error_message(error)}"
            )

    async def _process_queue(self, queue: str, spec: RetrySpec, failure_filter: FailureFilter) -> Counter[str]:
        """Return the number of skipped failures, by reason."""
        while True:
            progress = await run_in_own_thread(
                self._process_time_slice, *self._get_queue_access(queue), spec, failure_filter
            )
            if not progress or progress.done:
                await asyncio.sleep(max(0.1, 1 / spec.rate) if spec.rate else 0.1)
            if progress:
                return progress.skipped

    def _get_queue_access(self, queue: str) -> tuple[FailureQueueMonitor, Failures]:
        transport_monitors = self._app_state.transport_monitors
        if not (monitor := transport_monitors.failure_monitors.get(queue)):
            raise TransportError(f"the failure transport {queue!r} was removed from the configuration")
        if monitor.error:
            raise TransportError(f"the failure transport {queue!r} cannot be read: {monitor.error}")
        return monitor, transport_monitors.get_failures(queue)

    def _process_time_slice(
        self, monitor: FailureQueueMonitor, failures: Failures, spec: RetrySpec, failure_filter: FailureFilter
    ) -> Progress | None:
        """Process failures for one time slice. Return None if the slice expired before the end."""
        before, deadline = self._processed, None

        def record_progress(progress: Progress) -> None:
            nonlocal deadline
            self._processed, self._condition_failure = before + progress.done, self._outage
            # The slice starts at the first batch, because reaching the first match can take long.
            deadline = deadline or time.monotonic() + _TIME_SLICE_SECONDS
            is_stopped = self._stopped.is_set() or not self._app_state.api.is_leader()
            if is_stopped or time.monotonic() + 1 / (spec.rate or 1000) > deadline:
                raise _TimeSliceExpiredError

        try:
            with monitor.lock_for_update():
                if self._stopped.is_set():
                    return None
                if spec.action == "discard":
                    return failures.remove(failure_filter, on_progress=record_progress)
                return failures.retry(failure_filter, to=spec.to, rate=spec.rate, on_progress=record_progress)
        except _TimeSliceExpiredError:
            return None


def _collect_type_names(monitor: FailureQueueMonitor, failures: Failures, failure_filter: FailureFilter) -> set[str]:
    with monitor.lock_for_update():
        return failure_filter.collect_type_names(failures.find())


def _count_by_transport(
    monitor: FailureQueueMonitor, failures: Failures, failure_filter: FailureFilter
) -> Counter[str | None]:
    with monitor.lock_for_update():
        return Counter(failure.transport for failure in failures.find(failure_filter))
