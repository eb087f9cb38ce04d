"""Reconciles one MessageTransport: its Deployment, replica count and status."""

import logging
import time
from datetime import UTC, datetime, timedelta

from stampbus.transports import Depth
from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionError, ConditionFailure
from stampbus_operator.api.v1alpha1 import Json, MessageApp, MessageTransport
from stampbus_operator.api.v1alpha1.base import Condition
from stampbus_operator.api.v1alpha1.transport import TransportStatus
from stampbus_operator.cluster import status
from stampbus_operator.cluster.cache import get_annotations
from stampbus_operator.cluster.kinds import DEPLOYMENT, TRANSPORT
from stampbus_operator.cluster.owned_object import OwnedObject, is_owned_by
from stampbus_operator.controllers.environment import EnvironmentDigests
from stampbus_operator.controllers.state import AppState
from stampbus_operator.controllers.worker_pods import WorkerPods
from stampbus_operator.planning import (
    autoscaling,
    degradation,
    environment_sources,
    field_ownership,
    manifests,
    pod_status,
)

logger = logging.getLogger(__name__)

_IDLE_PERIOD_SECONDS = 30
_COUNTS_INTERVAL_SECONDS = 2
"""The minimum interval between status writes that change only counts."""

_UNRESPONSIVE_SECONDS = 15
_AGE_TOLERANCE_SECONDS = 5
_DEGRADED_RETENTION_SECONDS = 60


class TransportController:
    def __init__(self, app_state: AppState, resource: str, environment_digests: EnvironmentDigests) -> None:
        self._app_state = app_state
        self._environment_digests = environment_digests
        self._resource = resource
        self._deployment = OwnedObject(app_state.api, DEPLOYMENT)
        self._last_valid_deployment = OwnedObject(app_state.api, DEPLOYMENT)
        self._worker_pods = WorkerPods(app_state.api, app_state.services.http, app_state.key, resource)
        app_state.worker_pods[resource] = self._worker_pods
        self._history: autoscaling.History = ()
        self._degraded: Condition | None = None
        self._attempts_reported_at = self._all_answered_at = time.monotonic()
        self._last_status_write: tuple[float, object] = (0.0, None)
        self.loop = app_state.start_loop(resource, self._reconcile, _IDLE_PERIOD_SECONDS)

    def stop(self) -> None:
        self.loop.stop()
        self._app_state.worker_pods.pop(self._resource)
        self._app_state.consumer_digests.pop(self._resource, None)

    @property
    def _live_deployment(self) -> Json | None:
        deployment = self._app_state.list_objects(DEPLOYMENT).get(
            names.get_deployment_name(self._app_state.key.name, self._resource)
        )
        # A user's own Deployment may have the name and the app's label.
        consumer_label = deployment and deployment["spec"]["selector"].get("matchLabels", {}).get(names.CONSUMER_LABEL)
        return deployment if consumer_label == self._resource else None

    async def _reconcile(self) -> None:
        app_state = self._app_state
        await self._worker_pods.refresh()
        body = app_state.list_objects(TRANSPORT).get(self._resource)
        if not body or not (validation := app_state.get_validation(body)):
            return
        transport, condition_failure = MessageTransport.model_validate(body), validation.condition_failure
        if transport.paused and field_ownership.is_owned_only_by_kubectl(body, names.PAUSED):
            # Flux removes the fields that only kubectl owns. kubectl can still remove a field with a second owner.
            annotation = {names.PAUSED: get_annotations(body)[names.PAUSED]}
            await app_state.api.apply(TRANSPORT, body, {"metadata": {"annotations": annotation}})
        name = app_state.applied.get_transport_name(self._resource) if app_state.applied else None
        consumed = self._build_consumed_condition(transport, name)

        if app_state.app and name and consumed.status == "True":
            try:
                rejection = await self._reconcile_deployment(app_state.app, transport, name)
            except ConditionError as error:
                rejection = error.condition_failure
            condition_failure = condition_failure or rejection
        elif (live := self._live_deployment) and (
            # A restored Deployment has no owner, and its app may be restored next.
            name or (not app_state.app and is_owned_by(live, transport.metadata.uid))
        ):
            await app_state.api.delete(DEPLOYMENT, live)

        if self._worker_pods.pods or (self._live_deployment and self._live_deployment["spec"]["replicas"]):
            self.loop.requeue()
        await self._write_status(body, name, condition_failure, consumed)

    def _build_consumed_condition(self, transport: MessageTransport, name: str | None) -> Condition:
        """Whether the transport has a Deployment, and who decides its replicas."""
        config, consumer = self._app_state.transport_monitors.config, transport.spec.consumer
        if name is None:
            return Condition(type="Consumed", status="Unknown", reason="NotConfigured")
        if name not in config.work_transports or not consumer.enabled:
            reason = "FailureTransport" if name in config.failure_transports else "Disabled"
            if name in config.transports and config.transports[name].is_external:
                reason = "SendOnly"
            return Condition(type="Consumed", status="False", reason=reason, message="it has no consumers")
        if transport.paused:
            return status.build_condition(
                "Consumed", None, "Paused", f"consumers are stopped while {names.PAUSED} is true"
            )
        if not consumer.autoscale:
            return status.build_condition("Consumed", None, "ScaledElsewhere", "the operator does not set the replicas")
        return status.build_condition("Consumed", None, "Autoscaled", "the replicas follow the queue's depth")

    async def _reconcile_deployment(
        self, app: MessageApp, transport: MessageTransport, name: str
    ) -> ConditionFailure | None:
        consumer, deployment = transport.spec.consumer, names.get_deployment_name(app.name, transport.name)
        # A Deployment whose labels were removed is not in the cache, but its replicas still count.
        live = self._live_deployment or await self._app_state.api.get(DEPLOYMENT, app.metadata.namespace, deployment)
        current_replicas = live["spec"]["replicas"] if live else 0
        replicas_before_pause = get_annotations(live).get(names.REPLICAS_BEFORE_PAUSE) if live else None
        manual_replicas = current_replicas if live else max(1, consumer.min_replicas)
        if transport.paused:
            replicas, self._history, replicas_before_pause = 0, (), replicas_before_pause or str(manual_replicas)
        elif consumer.autoscale:
            replicas, replicas_before_pause = await self._autoscale(transport, name, current_replicas), ""
        else:
            replicas = (
                int(replicas_before_pause)
                if replicas_before_pause and replicas_before_pause.isdecimal()
                else manual_replicas
            )
            self._history, replicas_before_pause = (), ""

        live_annotations = get_annotations(live["spec"]["template"]) if live else {}
        references = environment_sources.list_source_references(manifests.build_pod_template(app, transport, name))
        if (environment_digest := await self._environment_digests.compute_digest(references)) is None:
            environment_digest = manifests.get_environment_digest(live_annotations.get(names.CONSUMER_DIGEST, ""))
        consumer_digest = manifests.compute_consumer_digest(transport, environment_digest)
        self._app_state.consumer_digests[self._resource] = consumer_digest
        restarted_at = live_annotations.get(manifests.RESTARTED_AT, "")
        desired = manifests.build_deployment(app, transport, name, replicas, restarted_at, consumer_digest)
        if replicas_before_pause:
            desired["metadata"]["annotations"] = {names.REPLICAS_BEFORE_PAUSE: replicas_before_pause}
        rejection = await self._write_deployment(desired, live)
        if replicas != current_replicas:
            logger.info("%s: %s scaled from %d to %d replicas", self._app_state.key, name, current_replicas, replicas)
        return rejection

    async def _write_deployment(self, desired: Json, live: Json | None) -> ConditionFailure | None:
        """If the pod template is rejected, keep scaling and pausing the Deployment with its last valid template."""
        try:
            await self._deployment.reconcile(desired, live)
        except ConditionError as error:
            if not self._live_deployment or not live:
                raise
            scaled = desired | {"spec": desired["spec"] | {"template": live["spec"]["template"]}}
            await self._last_valid_deployment.reconcile(scaled, live)
            return error.condition_failure
        return None

    async def _autoscale(self, transport: MessageTransport, name: str, replicas: int) -> int:
        consumer, depth = transport.spec.consumer, self._get_depth(name)
        transport_monitors = self._app_state.transport_monitors
        read_at, limited = (
            transport_monitors.queue_monitors[name].read_at,
            transport_monitors.config.transports[name].rate_limit is not None,
        )
        load = depth and self._worker_pods.compute_load(depth, read_at, consumer.pod_concurrency, rate_limited=limited)
        desired_replicas, self._history = autoscaling.compute_replicas(
            consumer, replicas, load, self._history, time.monotonic()
        )
        desired_replicas = max(desired_replicas, int(self._app_state.validation_transport == self._resource))
        return (
            replicas
            if depth and desired_replicas < replicas and not await self._worker_pods.protect_busy_pods(depth)
            else desired_replicas
        )

    def _get_depth(self, name: str | None) -> Depth | None:
        monitor = self._app_state.transport_monitors.queue_monitors.get(name or "")
        return monitor.depth if monitor else None

    async def _write_status(
        self, body: Json, name: str | None, condition_failure: ConditionFailure | None, consumed: Condition
    ) -> None:
        transport_monitors, depth, live = (
            self._app_state.transport_monitors,
            self._get_depth(name),
            self._live_deployment,
        )
        monitor = transport_monitors.queue_monitors.get(name or "")
        topic_names = transport_monitors.config.transports[name].subscriptions if name and monitor else {}
        is_subscribing = topic_names and self._app_state.subscribed_config is not self._app_state.applied
        if is_subscribing or (monitor and not depth and not monitor.error):
            # The subscriptions or the first depth query have not finished, so the previous status is kept.
            self.loop.requeue()
            if not condition_failure:
                return
        unreachable = self._check_broker(name)
        topic_error = next(filter(None, map(self._app_state.topic_errors.get, topic_names)), None)
        condition_failure = condition_failure or unreachable or topic_error or self._check_pods(live)
        ready = ("Paused", consumed.message) if consumed.reason == "Paused" else ()
        conditions = [status.build_condition("Ready", condition_failure, *ready), consumed]
        if monitor:
            conditions.append(status.build_condition("BrokerReachable", unreachable))
        if topic_names and not is_subscribing:
            conditions.append(status.build_condition("Subscribed", topic_error))
        if depth:
            conditions.append(_build_keys_blocked_condition(depth))
        if live:
            conditions.append(status.build_condition("RolledOut", self._app_state.check_rollout(self._resource)))
            conditions.append(self._update_degraded_condition())

        now, fingerprint = time.monotonic(), (conditions, body["metadata"]["generation"])
        if fingerprint == self._last_status_write[1] and now - self._last_status_write[0] < _COUNTS_INTERVAL_SECONDS:
            self.loop.requeue()
            return
        report = TransportStatus(
            conditions=conditions,
            queue=monitor and monitor.endpoint.spec.options.queue_name,
            ready=depth and depth.ready,
            in_flight=depth and self._worker_pods.count_in_flight(depth),
            oldest_ready_at=_get_oldest_ready_at(body, monitor.oldest_age)
            if monitor and depth and depth.ready
            else None,
            delayed=depth and depth.delayed,
            parked=depth and depth.parked,
            blocked_keys=depth and depth.blocked_keys,
            failed=transport_monitors.count_failures(name) if name and monitor else None,
            replicas=live["spec"]["replicas"] if live else 0,
            ready_replicas=live.get("status", {}).get("readyReplicas", 0) if live else 0,
        )
        if await status.write_status(self._app_state.api, TRANSPORT, body, report):
            self._last_status_write = (now, fingerprint)

    def _update_degraded_condition(self) -> Condition:
        """Without workers, the condition is kept for as long as their last reports would have applied."""
        reports, now = self._worker_pods.attempts_reports, time.monotonic()
        if reports:
            self._attempts_reported_at = now
        if reports or not self._degraded or now - self._attempts_reported_at > _DEGRADED_RETENTION_SECONDS:
            self._degraded = degradation.build_degraded_condition(reports, self._degraded)
        return self._degraded

    def _check_broker(self, name: str | None) -> ConditionFailure | None:
        monitor = self._app_state.transport_monitors.queue_monitors.get(name or "")
        return (
            ConditionFailure("BrokerUnreachable", f"the replicas are held: {monitor.error}")
            if monitor and monitor.error
            else None
        )

    def _check_pods(self, live: Json | None) -> ConditionFailure | None:
        pods, now = self._worker_pods.active_pods, time.monotonic()
        if not any(worker.is_unresponsive for worker in pods):
            self._all_answered_at = now
        # Errors of a pod that a rollout is replacing do not apply to the current spec.
        current = self._app_state.list_current_pods()
        for worker in (candidate for candidate in pods if candidate.pod["metadata"]["name"] in current):
            if condition_failure := pod_status.get_start_failure(worker.pod):
                return condition_failure
            if worker.report and worker.report.config.error:
                return ConditionFailure("ConfigRejected", worker.report.config.error)
        if live and (rejection := status.get_conditions(live).get("ReplicaFailure")) and live["spec"]["replicas"]:
            return ConditionFailure("PodsCannotStart", rejection.get("message", ""))
        if now - self._all_answered_at > _UNRESPONSIVE_SECONDS:
            message = (
                f"a consumer does not answer on port {names.STATUS_PORT}, so it counts as busy. Check NetworkPolicies"
            )
            return ConditionFailure("WorkersUnreachable", message)
        return None


def _build_keys_blocked_condition(depth: Depth) -> Condition:
    if not depth.blocked_keys:
        return Condition(type="KeysBlocked", status="False", reason="NoKeyBlocked")
    message = (
        "ordering keys wait for their failures to be retried or discarded. Run: kubectl get failedmessages -o wide"
    )
    return Condition(type="KeysBlocked", status="True", reason="OrderedMessageFailed", message=message)


def _get_oldest_ready_at(body: Json, age: float | None) -> str:
    """Keep the previous timestamp while it is within the measurement's error, so that it causes no status write."""
    ready_at, previous = datetime.now(UTC) - timedelta(seconds=age or 0), body.get("status", {}).get("oldestReadyAt")
    if previous and abs((ready_at - datetime.fromisoformat(previous)).total_seconds()) < _AGE_TOLERANCE_SECONDS:
        return str(previous)
    return formatting.format_timestamp(ready_at)
