"""The current workers, and their combined status."""

import threading
import time
from collections.abc import Iterable

from prometheus_client.core import Metric
from prometheus_client.samples import Sample

from stampbus.cli.supervisor.reporter import StatusReport
from stampbus.cli.supervisor.worker_process import WorkerProcess
from stampbus.telemetry.worker_report import WorkerReport
from stampbus.worker.monitoring.status import merge_documents

_REPORT_TIMEOUT_SECONDS = 0.5


class PoolReport(WorkerReport):
    processes: int


class WorkerPool:
    """A `StatusSource`. It keeps the last counts of each worker that has exited, so that no counter decreases."""

    def __init__(self) -> None:
        self.is_stopping = False
        self.processes: tuple[WorkerProcess, ...] = ()
        self._lock = threading.Lock()
        self._exited_metrics: list[Metric] = []
        self._exited_handled_count = self._exited_failed_count = 0

    @property
    def is_live(self) -> bool:
        return all(process.is_live for process in self.processes)

    @property
    def is_ready(self) -> bool:
        return not self.is_stopping and any(report.is_ready for report in self._get_reports())

    def add_process(self, process: WorkerProcess) -> None:
        with self._lock:
            self.processes += (process,)

    def remove_process(self, process: WorkerProcess) -> None:
        with self._lock:
            self.processes = tuple(other for other in self.processes if other is not process)
            if report := process.report:
                cumulative_metrics = [metric for metric in report.metrics if metric.type != "gauge"]
                self._exited_metrics = _sum_metrics([self._exited_metrics, cumulative_metrics])
                self._exited_handled_count += report.document.handled
                self._exited_failed_count += report.failed_count

    def count_failed_attempts(self) -> int:
        with self._lock:
            return self._exited_failed_count + sum(report.failed_count for report in self._get_reports())

    def build_document(self) -> PoolReport | None:
        self._refresh_reports()
        with self._lock:
            if not (reports := self._get_reports()):
                return None
            document = merge_documents([report.document for report in reports])
            document.handled += self._exited_handled_count
            return PoolReport(**dict(document), processes=len(reports))

    def collect(self) -> Iterable[Metric]:
        self._refresh_reports()
        with self._lock:
            return _sum_metrics([self._exited_metrics, *(report.metrics for report in self._get_reports())])

    def _get_reports(self) -> list[StatusReport]:
        return [process.report for process in self.processes if process.report]

    def _refresh_reports(self) -> None:
        """A worker that does not answer in time is represented by its previous report."""
        processes, deadline = self.processes, time.monotonic() + _REPORT_TIMEOUT_SECONDS
        for process in processes:
            process.request_report()
        for process in processes:
            process.wait_for_report(deadline)


def _sum_metrics(collections: Iterable[list[Metric]]) -> list[Metric]:
    """Add the samples that have the same name and labels. A gauge is the broker's, so one sample of it is kept."""
    families: dict[str, Metric] = {}
    samples: dict[str, dict[object, Sample]] = {}
    for metrics in collections:
        for metric in metrics:
            families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
            totals = samples.setdefault(metric.name, {})
            for sample in metric.samples:
                key = sample.name, *sample.labels.items()
                is_added = key in totals and metric.type != "gauge"
                totals[key] = sample._replace(value=totals[key].value + sample.value) if is_added else sample
    for name, family in families.items():
        family.samples = list(samples[name].values())
    return list(families.values())
