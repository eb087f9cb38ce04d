"""Merges an app's resources into its applied configuration."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from stampbus.errors import ConfigError
from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionError, ConditionFailure
from stampbus_operator.api.v1alpha1 import Json, MessageApp, MessageRoute, MessageTopic, MessageTransport
from stampbus_operator.cluster.kinds import APP, ROUTE, TOPIC, TRANSPORT
from stampbus_operator.config.applied import AppliedConfig, Rejection, RoutingReport
from stampbus_operator.config.merge import AppResources, ConditionFailures, list_resource_keys, merge_resources
from stampbus_operator.config.orphaned_queues import find_removable_queues
from stampbus_operator.controllers.config_writer import ConfigWriter
from stampbus_operator.controllers.secrets import read_secrets
from stampbus_operator.controllers.state import AppState, ValidationResult
from stampbus_operator.planning import manifests, pod_status

logger = logging.getLogger(__name__)

_RELOAD_GRACE_SECONDS = 5
"""For this long after a change, a worker's error may refer to the previous configuration."""

_RESTORE_GRACE_SECONDS = 300
"""For this long after a restore has created the app, its other resources may be missing without being deleted."""

_MAX_UNROUTED_MESSAGES = 200


class ConfigController:
    def __init__(self, app_state: AppState, on_change: Callable[[], None]) -> None:
        self._app_state = app_state
        self._on_change = on_change
        self._writer = ConfigWriter(app_state)
        self._applied = AppliedConfig()
        self._condition_failures: ConditionFailures = {}
        self._parsed: tuple[object, AppResources] | None = None
        self._last_merge_input: object = None
        self._awaited: frozenset[tuple[str, str]] = frozenset()
        self._restore_deadline = 0.0

    async def reconcile(self) -> None:
        app_state = self._app_state
        before = (app_state.app, app_state.applied, app_state.validations, app_state.validation_transport)
        bodies = [body for kind in (APP, TRANSPORT, TOPIC, ROUTE) for body in app_state.list_objects(kind).values()]
        if app_state.list_objects(APP):
            condition_failures = await self._apply_resources(self._parse_resources(bodies))
        else:
            self._reset()
            missing = ConditionFailure("AppNotFound", f"there is no MessageApp {app_state.key.name}")
            condition_failures = {_get_resource_key(body): missing for body in bodies}
        app_state.validations = {
            _get_resource_key(body): ValidationResult(
                body["metadata"]["uid"], body["metadata"]["generation"], condition_failures.get(_get_resource_key(body))
            )
            for body in bodies
        }
        if before != (app_state.app, app_state.applied, app_state.validations, app_state.validation_transport):
            self._on_change()
        if app_state.applied:
            await self._writer.refresh_pods()

    def _parse_resources(self, bodies: list[Json]) -> AppResources:
        versions = [[body["metadata"].get(key) for key in ("uid", "generation", "annotations")] for body in bodies]
        if not self._parsed or self._parsed[0] != versions:
            transports = [MessageTransport.model_validate(body) for body in bodies if body["kind"] == TRANSPORT.name]
            routes = [MessageRoute.model_validate(body) for body in bodies if body["kind"] == ROUTE.name]
            topics = [MessageTopic.model_validate(body) for body in bodies if body["kind"] == TOPIC.name]
            app = MessageApp.model_validate(bodies[0])
            self._parsed = (versions, AppResources(app, transports, routes, {}, topics))
        return self._parsed[1]

    async def _apply_resources(self, desired: AppResources) -> ConditionFailures:
        app_state, app = self._app_state, desired.app
        if not app_state.app or app_state.app.metadata.uid != app.metadata.uid:
            self._reset()
            self._applied = await self._writer.load_applied_config(app)
            self._restore_deadline = time.monotonic() + _RESTORE_GRACE_SECONDS * self._writer.is_restored
            self._awaited = frozenset(
                [(TRANSPORT.name, queue.resource) for queue in self._applied.queues.values()]
                + [(TOPIC.name, topic.resource) for topic in self._applied.topics.values()]
                + [(ROUTE.name, name) for name in self._applied.routes]
            )
        app_state.app = app

        refs = {ref for transport in desired.transports for ref in transport.secret_refs}
        refs |= {ref for topic in desired.topics for ref in topic.secret_refs}
        is_restoring = time.monotonic() < self._restore_deadline
        self._awaited = self._awaited - list_resource_keys(desired) if is_restoring else frozenset()
        secrets = await read_secrets(app_state.api, app_state.key.namespace, refs)
        desired = desired._replace(secrets=secrets, awaited=self._awaited)
        applied, removable_queues = self._apply_worker_reports(desired), self._find_removable_queues(app)
        if removed := applied.former_subscriptions.keys() & app_state.removed_subscriptions:
            records = {key: record for key, record in applied.former_subscriptions.items() if key not in removed}
            applied = applied.copy_with(former_subscriptions=records)
        if self._last_merge_input != (desired, applied, removable_queues):
            self._applied, self._condition_failures = merge_resources(desired, applied, removable_queues)
            self._last_merge_input = (desired, self._applied, removable_queues)

        try:
            if self._applied.buses is None:
                raise ConditionError(*self._condition_failures[APP.name, app.name])
            app_state.revision = await self._writer.write_config(app, self._applied)
        except ConditionError as error:
            blocked = ConditionFailure("AppNotReady", f"the MessageApp {app.name} is not ready: {error}")
            dependents = {
                _get_resource_key(body): blocked
                for kind in (TRANSPORT, TOPIC, ROUTE)
                for body in app_state.list_objects(kind).values()
            }
            return dependents | {(APP.name, app.name): error.condition_failure}

        if app_state.applied is not self._applied:
            app_state.transport_monitors.apply_config(self._applied)
            app_state.applied = self._applied
        app_state.validation_transport = self._select_validation_transport(desired)
        return self._condition_failures

    def _reset(self) -> None:
        app_state = self._app_state
        for name, monitor in app_state.transport_monitors.queue_monitors.items():
            if monitor.messages:
                queue = monitor.endpoint.spec.options.queue_name
                logger.warning(
                    "%s was deleted; %s message(s) of %s remain in %s", app_state.key, monitor.messages, name, queue
                )
        if app_state.app:
            app_state.transport_monitors.close()
            self._writer = ConfigWriter(app_state)
        app_state.app = app_state.applied = app_state.validation_transport = self._last_merge_input = None

    def _find_removable_queues(self, app: MessageApp) -> set[str]:
        removal_tokens = {name.strip() for name in app.metadata.annotations.get(names.FORGET, "").split(",")}
        empty_for = {
            name: monitor.empty_for for name, monitor in self._app_state.transport_monitors.queue_monitors.items()
        }
        return find_removable_queues(
            self._applied, removal_tokens, empty_for, unchanged_for=time.monotonic() - self._writer.changed_at[0]
        )

    def _apply_worker_reports(self, desired: AppResources) -> AppliedConfig:
        """Record workers' reports on messages and middleware. Rejected buses are rolled back to the last valid ones."""
        app_state, applied, app = self._app_state, self._applied, desired.app
        input_digest = _compute_input_digest(app, applied)
        if app_state.applied is not applied or (
            applied.routing_report and applied.routing_report.input_digest == input_digest
        ):
            return applied
        # Another image may know other messages and middleware than the app's.
        ignored = {item.name for item in desired.transports if item.spec.consumer.image} - {
            app_state.validation_transport
        }
        current = {
            name: pod
            for name, pod in app_state.list_current_pods().items()
            if pod["metadata"]["labels"].get(names.CONSUMER_LABEL) not in ignored
        }
        reports = [
            report
            for group in app_state.worker_pods.values()
            for pod, report in group.reports.items()
            if pod in current
        ]
        for report in reports:
            if report.config.revision == app_state.revision and not report.config.error:
                routing_report = RoutingReport(
                    input_digest=input_digest,
                    buses=applied.buses or {},
                    unmatched={
                        entry.route: entry.nearest and formatting.format_name(entry.nearest)
                        for entry in report.unmatched_routes
                        if entry.route in applied.routing
                    },
                    unrouted=[
                        formatting.format_name(name)
                        for name in sorted(report.unrouted_messages)[:_MAX_UNROUTED_MESSAGES]
                    ],
                )
                return applied.copy_with(routing_report=routing_report)

        changed_at, changed_timestamp = self._writer.changed_at
        errors = [pod_status.get_config_error(pod, started_after=changed_timestamp) for pod in current.values()]
        if time.monotonic() - changed_at > _RELOAD_GRACE_SECONDS:
            errors += [report.config.error for report in reports]
        if (
            (error := next(filter(None, errors), None))
            and applied.routing_report
            and applied.routing_report.buses != applied.buses
        ):
            rejection = Rejection(generation=app.metadata.generation, error=formatting.format_line(error, 500))
            restored = applied.copy_with(
                buses=applied.routing_report.buses, rejection=rejection, serial=applied.serial + 1
            )
            # A schedule may depend on one of the new buses.
            with suppress(ConfigError):
                restored.resolve()
                return restored
        return applied

    def _select_validation_transport(self, desired: AppResources) -> str | None:
        """Select the transport that keeps one consumer until a worker has reported on this configuration.

        A transport whose only route is wrong gets no message, so no worker would start and report the error.
        """
        app_state, applied = self._app_state, self._applied
        if applied.routing_report and applied.routing_report.input_digest == _compute_input_digest(
            desired.app, applied
        ):
            return None
        candidates = [
            transport.name
            for transport in desired.transports
            if transport.spec.consumer.enabled and transport.spec.consumer.autoscale and not transport.paused
            if (name := applied.get_transport_name(transport.name))
            in app_state.transport_monitors.config.work_transports
            if not app_state.transport_monitors.queue_monitors[name].error
        ]
        with_own_image = {transport.name for transport in desired.transports if transport.spec.consumer.image}
        return min(
            candidates,
            key=lambda name: (
                name in with_own_image,
                name != app_state.validation_transport,
                not app_state.get_worker_reports(name),
                name,
            ),
            default=None,
        )


def _compute_input_digest(app: MessageApp, applied: AppliedConfig) -> str:
    return names.compute_digest(manifests.compute_app_digest(app), applied.buses, applied.routing)


def _get_resource_key(body: Json) -> tuple[str, str]:
    return body["kind"], body["metadata"]["name"]
