from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp

from stampbus.telemetry.worker_report import WorkerReport
from stampbus_operator.api import names
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json, MessageApp
from stampbus_operator.cluster.cache import AppKey, get_annotations
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.kinds import DEPLOYMENT, POD, Kind
from stampbus_operator.config.applied import AppliedConfig
from stampbus_operator.controllers.reconcile_loop import ReconcileLoop
from stampbus_operator.controllers.worker_pods import WorkerPods
from stampbus_operator.monitors.transports import TransportMonitors
from stampbus_operator.planning import manifests, pod_status


class Services(NamedTuple):
    api: Api
    http: aiohttp.ClientSession
    loops: set[ReconcileLoop]


class ValidationResult(NamedTuple):
    """The result of merging one generation of a resource into the configuration."""

    uid: str
    generation: int
    condition_failure: ConditionFailure | None


@dataclass
class AppState:
    """The state that the controllers of one app share."""

    key: AppKey
    services: Services
    transport_monitors: TransportMonitors
    app: MessageApp | None = None
    applied: AppliedConfig | None = None
    """The configuration that is mounted in pods."""
    revision: str = ""
    validations: dict[tuple[str, str], ValidationResult] = field(default_factory=dict)
    worker_pods: dict[str, WorkerPods] = field(default_factory=dict)
    """By MessageTransport name."""
    consumer_digests: dict[str, str] = field(default_factory=dict)
    """The desired value of the pod annotation CONSUMER_DIGEST, by MessageTransport name."""
    validation_transport: str | None = None
    """The MessageTransport that keeps a consumer until a worker has reported on this configuration."""
    subscribed_config: AppliedConfig | None = None
    """The last configuration whose subscriptions were written, except to the topics in `topic_errors`."""
    topic_errors: dict[str, ConditionFailure] = field(default_factory=dict)
    removed_subscriptions: set[str] = field(default_factory=set)
    """The keys of `applied.former_subscriptions` that need no further removal."""

    @property
    def api(self) -> Api:
        return self.services.api

    def start_loop(self, name: str, reconcile: Callable[[], Awaitable[Any]], period: float) -> ReconcileLoop:
        return ReconcileLoop(f"{self.key} {name}", reconcile, period, self.services.loops)

    def list_objects(self, kind: Kind) -> dict[str, Json]:
        """Return the app's objects of `kind` that are not being deleted."""
        cached = self.api.cache.list_objects(self.key, kind)
        return {name: body for name, body in cached.items() if "deletionTimestamp" not in body["metadata"]}

    def get_worker_reports(self, resource: str) -> dict[str, WorkerReport]:
        """Return the last report of each pod of the MessageTransport `resource`."""
        return self.worker_pods[resource].reports if resource in self.worker_pods else {}

    def get_validation(self, body: Json) -> ValidationResult | None:
        """Return None until this generation has been merged."""
        metadata = body["metadata"]
        validation = self.validations.get((body["kind"], metadata["name"]))
        return (
            validation
            if validation and (validation.uid, validation.generation) == (metadata["uid"], metadata["generation"])
            else None
        )

    def list_current_pods(self) -> dict[str, Json]:
        """Return the consumer pods that run the current image and environment."""
        return {
            name: pod
            for name, pod in self.list_objects(POD).items()
            if names.APP_DIGEST in get_annotations(pod) and not self._is_outdated(pod)
        }

    def check_rollout(self, resource: str | None = None) -> ConditionFailure | None:
        """Check the consumers of the MessageTransport `resource`, or all. A terminating pod may still take messages."""
        templates = [deployment["spec"]["template"] for deployment in self.list_objects(DEPLOYMENT).values()]
        # An evicted pod is not deleted, and the user's own pods have no digest.
        pods = [pod for pod in self.api.cache.list_objects(self.key, POD).values() if not pod_status.has_ended(pod)]
        if any(
            names.APP_DIGEST in get_annotations(body)
            and resource in (None, _get_consumer_label(body))
            and self._is_outdated(body)
            for body in (*templates, *pods)
        ):
            return ConditionFailure(
                "RollingOut", "consumers with an earlier image or environment may still take messages"
            )
        return None

    def _is_outdated(self, pod: Json) -> bool:
        annotations = get_annotations(pod)
        consumer_digest = annotations.get(names.CONSUMER_DIGEST, "")
        return (annotations[names.APP_DIGEST], consumer_digest) != (
            self.app and manifests.compute_app_digest(self.app),
            self.consumer_digests.get(_get_consumer_label(pod), consumer_digest),
        )


def _get_consumer_label(pod: Json) -> str:
    return str(pod["metadata"].get("labels", {}).get(names.CONSUMER_LABEL, ""))
