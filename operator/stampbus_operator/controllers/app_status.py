"""The status of an app and of its routes."""

import time
from datetime import datetime

from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.api.v1alpha1.app import AppStatus, Stranded
from stampbus_operator.api.v1alpha1.route import RouteStatus, Unmatched
from stampbus_operator.cluster import status
from stampbus_operator.cluster.kinds import APP, DEPLOYMENT, ROUTE, TOPIC, TRANSPORT
from stampbus_operator.config.applied import AppliedConfig
from stampbus_operator.config.orphaned_queues import get_queue_entry
from stampbus_operator.controllers.state import AppState
from stampbus_operator.planning import failed_messages, pod_status

_HEARTBEAT_SECONDS = 60


async def write_app_and_route_statuses(app_state: AppState) -> None:
    for body in app_state.list_objects(ROUTE).values():
        if validation := app_state.get_validation(body):
            await status.write_status(
                app_state.api, ROUTE, body, _build_route_status(app_state, body, validation.condition_failure)
            )
    for body in app_state.list_objects(APP).values():
        if validation := app_state.get_validation(body):
            await status.write_status(
                app_state.api, APP, body, _build_app_status(app_state, body, validation.condition_failure)
            )


def _build_route_status(app_state: AppState, body: Json, condition_failure: ConditionFailure | None) -> RouteStatus:
    routing_report = app_state.applied and app_state.applied.routing_report
    suggestions = routing_report.unmatched if routing_report else {}
    unmatched = [
        Unmatched(message=name, nearest=suggestions[name]) for name in body["spec"]["messages"] if name in suggestions
    ]
    hints = (f"{item.message} (did you mean {item.nearest}?)" if item.nearest else item.message for item in unmatched)
    no_match = ConditionFailure("NoSuchMessage", f"the workers know no {', '.join(hints)}") if unmatched else None
    conditions = [status.build_condition("Ready", condition_failure or no_match)]
    if routing_report:
        conditions.append(status.build_condition("Matched", no_match))
    return RouteStatus(conditions=conditions, unmatched=unmatched or None)


def _build_app_status(app_state: AppState, body: Json, condition_failure: ConditionFailure | None) -> AppStatus:
    applied, transport_monitors = app_state.applied, app_state.transport_monitors
    observed_at = _refresh_timestamp(body.get("status", {}).get("observedAt"))
    if applied is None:
        return AppStatus(conditions=[status.build_condition("Ready", condition_failure)], observed_at=observed_at)

    # Until a queue has been read, as after a restart, the previous counts are kept.
    previous = AppStatus.model_validate(body.get("status", {}))
    summaries = transport_monitors.summaries.values()
    stranded = _list_stranded_queues(app_state, applied, previous.stranded or [])
    stranded_failure = (
        ConditionFailure("MessagesStranded", " ".join(entry.advice for entry in stranded)) if stranded else None
    )
    start_failure = next(filter(None, map(pod_status.get_start_failure, app_state.list_current_pods().values())), None)
    consumers = [
        deployment
        for deployment in app_state.list_objects(DEPLOYMENT).values()
        if names.CONSUMER_LABEL in deployment["metadata"]["labels"]
    ]
    return AppStatus(
        conditions=[
            status.build_condition("Ready", condition_failure or start_failure or _find_unready_resource(app_state)),
            status.build_condition("NothingStranded", stranded_failure),
            status.build_condition("RolledOut", app_state.check_rollout()),
        ],
        observed_at=observed_at,
        revision=app_state.revision,
        transports=sum(not queue.orphan_reason for queue in applied.queues.values()),
        replicas=sum(deployment["spec"]["replicas"] for deployment in consumers),
        failed=sum(summary.total for summary in summaries) if transport_monitors.are_all_scanned else previous.failed,
        top_errors=(failed_messages.rank_errors(summaries) or None)
        if transport_monitors.are_all_scanned
        else previous.top_errors,
        unrouted_messages=(applied.routing_report.unrouted or None) if applied.routing_report else None,
        stranded=stranded or None,
    )


def _refresh_timestamp(timestamp: str | None) -> str:
    is_recent = timestamp and 0 <= time.time() - datetime.fromisoformat(timestamp).timestamp() < _HEARTBEAT_SECONDS
    return timestamp if timestamp and is_recent else formatting.format_timestamp()


def _find_unready_resource(app_state: AppState) -> ConditionFailure | None:
    for kind, reason in ((TRANSPORT, "TransportNotReady"), (TOPIC, "TopicNotReady")):
        for name, body in sorted(app_state.list_objects(kind).items()):
            ready = status.get_conditions(body).get("Ready", {})
            # A resource that is still waiting for the app is about to be reconciled again.
            if ready.get("status") == "False" and ready["reason"] not in ("AppNotFound", "AppNotReady"):
                return ConditionFailure(reason, f"{name} has {ready['reason']}: {ready['message']}")
    return None


def _list_stranded_queues(app_state: AppState, applied: AppliedConfig, previous: list[Stranded]) -> list[Stranded]:
    config, entries = app_state.transport_monitors.config, []
    for name, monitor in sorted(app_state.transport_monitors.queue_monitors.items()):
        origin = get_queue_entry(name, applied, config)
        if not origin.orphan_reason or monitor.messages == 0 or (monitor.error and config.transports[name].is_implicit):
            continue
        if monitor.messages is None and not monitor.error:
            entries += [entry for entry in previous if entry.transport == name]
            continue
        spec, successor = monitor.endpoint.spec, applied.get_transport_name(origin.resource)
        queue_name = spec.options.queue_name
        description = f"The MessageTransport {origin.resource} was {origin.orphan_reason}, and the queue {queue_name}"
        if monitor.error:
            command = (
                f"kubectl annotate --overwrite messageapp {app_state.key.name} {names.FORGET}={origin.removal_token}"
            )
            advice = (
                f"{description} cannot be read ({monitor.error}). To remove it from the configuration, run: {command}"
            )
        elif spec.holds_failures:
            advice = f"{description} still holds failures. Retry or discard them: kubectl get failedmessages"
        else:
            command = f"stampbus move {name} {successor or 'TRANSPORT'}"
            advice = f"{description} has no consumer. In a pod of the app, run: {command}"
        entries.append(
            Stranded(
                transport=name,
                ticket=origin.removal_token,
                messages=monitor.messages,
                advice=formatting.format_name(advice, 1000),
            )
        )
    return entries
