"""The worker's side: sends its status to the supervisor."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from prometheus_client.core import Metric

from stampbus.concurrency.threads import MonitoredThread
from stampbus.events import MessageFailedEvent, StopReason, WorkerStartedEvent
from stampbus.telemetry.worker_report import WorkerReport
from stampbus.worker import Worker
from stampbus.worker.monitoring.status import WorkerStatus
from stampbus.worker.process.child import Channel

_REPORT_SECONDS = 1


class ReportRequest:
    pass


class StatusReport(NamedTuple):
    document: WorkerReport
    metrics: list[Metric]
    is_live: bool
    is_ready: bool
    failed_count: int
    stop_reason: StopReason | None


@contextmanager
def report_to_supervisor(worker: Worker, channel: Channel, *, has_failure_limit: bool) -> Iterator[None]:
    """Report at the start, every `_REPORT_SECONDS`, on request, and at the end of the block."""
    status, report_lock = WorkerStatus(worker), threading.Lock()
    thread = MonitoredThread(target=lambda: serve_requests(), name="stampbus-reporter")

    def send_report(_event: object = None) -> None:
        with report_lock:  # Keeps the reports in order, so that no counter decreases.
            document, metrics = status.build_document(), list(status.collect())
            channel.send(
                StatusReport(
                    document, metrics, status.is_live, status.is_ready, worker.counts.failed, worker.stop_reason
                )
            )

    def serve_requests() -> None:
        with suppress(EOFError):
            while True:
                channel.receive(_REPORT_SECONDS)
                send_report()

    worker.monitoring_events.add_listener(WorkerStartedEvent, send_report)
    worker.monitoring_events.add_listener(WorkerStartedEvent, lambda _: thread.start())
    if has_failure_limit:
        worker.monitoring_events.add_listener(MessageFailedEvent, send_report)
    try:
        yield
    finally:
        if thread.ident is not None:
            send_report()
