"""One worker's status document, probes and metrics."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol

from prometheus_client.core import Metric

from stampbus.app.reloader import RuntimeReloader
from stampbus.app.runtime import Runtime
from stampbus.events import EventDispatcher
from stampbus.telemetry.worker_report import AttemptsReport, ConfigReport, UnmatchedRouteReport, WorkerReport
from stampbus.worker.circuit_breaker import CircuitBreakers, add_outcome_listener
from stampbus.worker.limits import AttemptCounts
from stampbus.worker.monitoring.metrics import WorkerMetrics
from stampbus.worker.monitoring.recent_attempts import RecentAttempts, merge_attempts_reports


class MonitoredWorker(Protocol):
    reloader: RuntimeReloader
    counts: AttemptCounts
    monitoring_events: EventDispatcher
    circuit_breakers: CircuitBreakers

    @property
    def is_live(self) -> bool: ...
    @property
    def is_ready(self) -> bool: ...
    def count_leased_messages(self) -> dict[str, int]: ...


class WorkerStatus:
    """A `StatusSource`. Create it before the worker runs, because it adds listeners."""

    def __init__(self, worker: MonitoredWorker) -> None:
        self._worker = worker
        self._metrics = WorkerMetrics(worker.reloader.get_runtime().registry.types)
        self._metrics.add_listeners(worker.monitoring_events)
        self._recent_attempts = RecentAttempts()
        add_outcome_listener(worker.monitoring_events, self._recent_attempts.record_event)

    @property
    def is_live(self) -> bool:
        return self._worker.is_live

    @property
    def is_ready(self) -> bool:
        return self._worker.is_ready

    def build_document(self) -> WorkerReport:
        worker = self._worker
        runtime, in_flight = worker.reloader.get_runtime(), worker.count_leased_messages()
        unmatched_routes, unrouted_messages = _build_routing_report(runtime)
        return WorkerReport(
            in_flight=in_flight,
            transports={name: self._build_attempts_report(name) for name in in_flight},
            handled=worker.counts.finished,
            config=ConfigReport(revision=runtime.config.revision, error=worker.reloader.reload_error),
            unmatched_routes=unmatched_routes,
            unrouted_messages=unrouted_messages,
        )

    def collect(self) -> Iterable[Metric]:
        self._metrics.initialize_series(self._worker.reloader.get_runtime(), self._worker.count_leased_messages())
        return self._metrics.collect()

    def _build_attempts_report(self, transport_name: str) -> AttemptsReport:
        breaker = self._worker.circuit_breakers.get_breaker(transport_name)
        return self._recent_attempts.build_report(transport_name, breaker.state if breaker.config else None)


def merge_documents(documents: list[WorkerReport]) -> WorkerReport:
    """Combine the documents of several processes. A configuration's revision is reported once all have applied it."""
    in_flight: Counter[str] = Counter()
    for document in documents:
        in_flight.update(document.in_flight)
    configs = [document.config for document in documents]
    return WorkerReport(
        in_flight=in_flight,
        transports={
            name: merge_attempts_reports([other.transports[name] for other in documents if name in other.transports])
            for name in in_flight
        },
        handled=sum(document.handled for document in documents),
        config=ConfigReport(
            revision=configs[0].revision if len({config.revision for config in configs}) == 1 else None,
            error=next((config.error for config in configs if config.error), None),
        ),
        unmatched_routes=documents[0].unmatched_routes,
        unrouted_messages=documents[0].unrouted_messages,
    )


@lru_cache(maxsize=1)
def _build_routing_report(runtime: Runtime) -> tuple[list[UnmatchedRouteReport], list[str]]:
    """Return the routes that match no message class, and the wire names of the classes that have no route."""
    return (
        [UnmatchedRouteReport(**unmatched._asdict()) for unmatched in runtime.router.find_unmatched_routes()],
        sorted(map(runtime.registry.types.get_wire_name, runtime.router.find_unrouted_classes())),
    )
