"""Maintains FailedMessage resources for an app's newest failures, and performs their annotated actions."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, get_args

from stampbus._internal.formatting import get_error_message
from stampbus.admin.failures import Failure, FailureFilter, Failures
from stampbus.errors import StampbusError
from stampbus_operator.api import formatting, names
from stampbus_operator.api.v1alpha1 import Json, MessageApp
from stampbus_operator.api.v1alpha1.failed_message import Action
from stampbus_operator.cluster import status
from stampbus_operator.cluster.cache import get_annotations
from stampbus_operator.cluster.client import ApiError
from stampbus_operator.cluster.kinds import APP, FAILED
from stampbus_operator.cluster.owned_object import is_owned_by
from stampbus_operator.controllers.reconcile_loop import run_in_own_thread
from stampbus_operator.controllers.state import AppState
from stampbus_operator.monitors.queue import FailureQueueMonitor
from stampbus_operator.planning import failed_messages

_MAX_WRITES_PER_RECONCILE = 50
"""The maximum number of FailedMessage writes per second for each app."""


class ActionGroup(NamedTuple):
    action: str
    failure_transport: str
    transport: str


class FailedMessageController:
    def __init__(self, app_state: AppState) -> None:
        self._app_state = app_state
        self._action_tasks: dict[ActionGroup, asyncio.Task[None]] = {}
        self.loop = app_state.start_loop("failed messages", self._reconcile, period=60)

    def stop(self) -> None:
        self.loop.stop()
        for task in self._action_tasks.values():
            task.cancel()

    async def _reconcile(self) -> None:
        app_state = self._app_state
        if app_state.app and app_state.applied:
            await self._start_actions()
            await self._sync_resources(app_state.app)

    async def _sync_resources(self, app: MessageApp) -> None:
        app_state, transport_monitors = self._app_state, self._app_state.transport_monitors
        summaries, existing = transport_monitors.summaries, app_state.list_objects(FAILED)
        # Keep the resources of queues that have not been read yet, and those with a pending action.
        unread = transport_monitors.failure_monitors.keys() - summaries.keys()
        kept = {
            name
            for name, body in existing.items()
            if body["spec"]["failureTransport"] in unread or names.ACTION in get_annotations(body)
        }
        limit = app.spec.failed_messages.limit
        named = self._name_failures(failed_messages.select_failures(summaries), existing)
        desired = dict(islice((item for item in named if item[0] not in kept), max(0, limit - len(kept))))

        with_payload = app.spec.failed_messages.include_payload
        stale = [
            body
            for name, body in existing.items()
            if name not in kept
            if name not in desired
            or ("payload" in body["spec"]) != with_payload
            or not is_owned_by(body, app.metadata.uid)
        ]
        missing = [name for name in desired if name not in existing]
        deletions = stale[: _MAX_WRITES_PER_RECONCILE // 2 if missing else _MAX_WRITES_PER_RECONCILE]
        creations = missing[
            : min(_MAX_WRITES_PER_RECONCILE - len(deletions), max(0, limit - len(existing) + len(deletions)))
        ]
        await asyncio.gather(*(app_state.api.delete(FAILED, body) for body in deletions))
        await asyncio.gather(
            *(
                app_state.api.create(FAILED, failed_messages.build_failed_message(app, *desired[name], name))
                for name in creations
            )
        )
        if len(deletions) + len(creations) < len(stale) + len(missing):
            await asyncio.sleep(1)
            self.loop.wake()

    def _name_failures(
        self, failures: list[tuple[str, Failure]], existing: dict[str, Json]
    ) -> Iterator[tuple[str, tuple[str, Failure]]]:
        """Yield each failure with its resource name. One that has a resource keeps that name."""
        app, cache = self._app_state.key, self._app_state.api.cache
        existing_names = {
            (body["spec"]["failureTransport"], body["spec"]["id"]): name for name, body in existing.items()
        }
        seen_ids = set()
        for queue, failure in failures:
            is_id_taken = failure.id in seen_ids or cache.get(FAILED, app.namespace, failure.id) is not None
            seen_ids.add(failure.id)
            name = failed_messages.get_resource_name(app.name, queue, failure, is_id_taken=is_id_taken)
            yield existing_names.get((queue, failure.id), name), (queue, failure)

    async def _start_actions(self) -> None:
        groups = defaultdict(list)
        for body in self._app_state.list_objects(FAILED).values():
            if (action := get_annotations(body).get(names.ACTION)) is not None:
                groups[ActionGroup(action, body["spec"]["failureTransport"], body["spec"]["transport"])].append(body)

        config = self._app_state.transport_monitors.config
        for group, bodies in groups.items():
            if group.action not in get_args(Action):
                await self._reject_action(bodies, f"{names.ACTION} must be retry or discard")
            elif group.failure_transport not in config.failure_transports:
                await self._reject_action(bodies, f"{group.failure_transport!r} is not a failure transport of the app")
            elif group.action == "retry" and group.transport not in config.work_transports:
                await self._reject_action(
                    bodies, f"there is no transport {group.transport!r}. Use a FailedMessageRetry with `to`"
                )
            elif group not in self._action_tasks:
                # A separate task, so that an unresponsive broker does not delay other brokers' failures.
                self._action_tasks[group] = asyncio.create_task(self._run_action(group, bodies))

    async def _run_action(self, group: ActionGroup, bodies: list[Json]) -> None:
        app_state, ids = self._app_state, {body["spec"]["id"] for body in bodies}
        try:
            monitor = app_state.transport_monitors.failure_monitors[group.failure_transport]
            failures = app_state.transport_monitors.get_failures(group.failure_transport)
            try:
                done = await run_in_own_thread(_perform_action, group.action, ids, monitor, failures)
            except StampbusError as error:
                await self._reject_action(bodies, get_error_message(error))
                return
            for body in bodies:
                await app_state.api.delete(FAILED, body)
            for app in app_state.list_objects(APP).values():
                reason = "Retried" if group.action == "retry" else "Discarded"
                await status.record_event(app_state.api, app, reason, f"{done} failed message(s) of {group.transport}")
        except ApiError:
            # The annotation remains, and repeating the action on a removed failure has no effect.
            await asyncio.sleep(1)
        finally:
            del self._action_tasks[group]
            self.loop.wake()

    async def _reject_action(self, bodies: list[Json], reason: str) -> None:
        api, reason = self._app_state.api, formatting.format_line(reason)
        for body in bodies:
            await api.annotate(FAILED, body, {names.ACTION: None, names.REFUSED: reason})
        await status.record_event(
            api, bodies[0], "ActionRefused", f"{len(bodies)} failure(s) remain: {reason}", warning=True
        )


def _perform_action(action: str, ids: set[str], monitor: FailureQueueMonitor, failures: Failures) -> int:
    with monitor.lock_for_update(ids):
        progress = (failures.retry if action == "retry" else failures.remove)(FailureFilter(ids=ids))
        if progress.skipped:
            raise StampbusError("; ".join(progress.skipped))
        return progress.done
