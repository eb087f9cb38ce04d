"""The operator's Prometheus metrics. There is a fixed number of series for each transport."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from stampbus_operator.api import names
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.kinds import DEPLOYMENT, TRANSPORT
from stampbus_operator.cluster.status import get_conditions
from stampbus_operator.controllers.state import AppState

_LABELS = ["namespace", "app", "transport"]


class OperatorMetrics(Collector):
    def __init__(self, api: Api, get_apps: Callable[[], Iterable[AppState]]) -> None:
        self._api = api
        self._get_apps = get_apps

    def collect(self) -> Iterator[Metric]:
        up = _create_gauge("broker_up", "Whether the operator can read the queue")
        messages = _create_gauge("queue_messages", "Messages in the queue", "state")
        age = _create_gauge("queue_oldest_message_age_seconds", "How long the oldest ready message has waited")
        failed = _create_gauge("failed_messages", "Failures, by the transport on which they failed")
        blocked_keys = _create_gauge("queue_blocked_keys", "Ordering keys that a failure blocks")
        degraded = _create_gauge("transport_degraded", "Whether most attempts fail, or the circuit breaker is open")
        replicas = _create_gauge("consumer_replicas", "Consumer pods", "state")

        for app_state in self._get_apps():
            for name, monitor in app_state.transport_monitors.queue_monitors.items():
                labels = [*app_state.key, name]
                _add_sample(up, labels, monitor.error is None)
                if monitor.endpoint.spec.holds_failures or not app_state.applied:
                    _add_sample(failed, labels, app_state.transport_monitors.count_orphaned_failures(name))
                    continue
                resource = app_state.applied.queues[name].resource
                _add_sample(failed, labels, app_state.transport_monitors.count_failures(name))
                if depth := monitor.depth:
                    worker_in_flight = sum(
                        report.in_flight_count for report in app_state.get_worker_reports(resource).values()
                    )
                    _add_sample(messages, [*labels, "ready"], depth.ready)
                    _add_sample(
                        messages,
                        [*labels, "in_flight"],
                        worker_in_flight if depth.in_flight is None else depth.in_flight,
                    )
                    _add_sample(messages, [*labels, "delayed"], depth.delayed)
                    _add_sample(messages, [*labels, "parked"], depth.parked)
                    _add_sample(blocked_keys, labels, depth.blocked_keys)
                    _add_sample(age, labels, monitor.oldest_age)
                deployment = app_state.list_objects(DEPLOYMENT).get(
                    names.get_deployment_name(app_state.key.name, resource)
                )
                if deployment and app_state.applied.get_transport_name(resource) == name:
                    conditions = get_conditions(app_state.list_objects(TRANSPORT).get(resource, {}))
                    _add_sample(degraded, labels, conditions.get("Degraded", {}).get("status") == "True")
                    _add_sample(replicas, [*labels, "wanted"], deployment["spec"]["replicas"])
                    _add_sample(replicas, [*labels, "ready"], deployment.get("status", {}).get("readyReplicas", 0))

        yield from (up, messages, age, failed, blocked_keys, degraded, replicas)
        yield GaugeMetricFamily(
            "stampbus_operator_leader", "Whether this operator holds the Lease", self._api.is_leader()
        )
        yield CounterMetricFamily("stampbus_operator_api_writes", "Requests to change an object", self._api.writes)


def _create_gauge(name: str, documentation: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"stampbus_{name}", documentation, labels=[*_LABELS, *labels])


def _add_sample(family: GaugeMetricFamily, labels: list[str], value: float | None) -> None:
    if value is not None:
        family.add_metric(labels, value)
