"""The child's side: receives deliveries from the parent, and reports their outcomes."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from stampbus.concurrency.threads import MonitoredThread
from stampbus.envelope import Envelope
from stampbus.errors import StampbusError
from stampbus.events import (
    MessageEvent,
    MessageFailedEvent,
    MessageHandledEvent,
    MessageRelayedEvent,
    MessageRequeuedEvent,
    MessageSkippedEvent,
)
from stampbus.transports import Delivery
from stampbus.transports.keyed.base import KeyedDelivery
from stampbus.worker.process.child import Channel
from stampbus.worker.suspects.protocol import Progress, Report, RunRequest
from stampbus.worker.worker import Worker

_OUTCOME_TIMEOUT_SECONDS = 1


class ParentSource:
    """A `DeliverySource` for one transport. The parent renews the lease, and settles or releases the delivery."""

    has_blocking_fetch = True
    is_handling_keys = False

    def __init__(self, send_report: Callable[[Progress | KeyedDelivery], None]) -> None:
        self.deliveries: SimpleQueue[Delivery] = SimpleQueue()
        self.outcome_reported = threading.Event()
        self._send_report = send_report
        self._has_reported_ready = False

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        if not self._has_reported_ready:
            self._has_reported_ready = True
            self._send_report(Progress.READY)
        try:
            delivery = self.deliveries.get(timeout=wait)
        except Empty:
            return []
        self.outcome_reported.clear()
        self._send_report(Progress.FETCHED)
        return [delivery]

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        # The parent's limits and circuit breaker must have the outcome before it starts another attempt.
        self.outcome_reported.wait(_OUTCOME_TIMEOUT_SECONDS)
        for delivery in deliveries:
            if isinstance(delivery, KeyedDelivery):
                self._send_report(replace(delivery, payload=b""))
        self._send_report(Progress.SETTLED)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._send_report(Progress.RELEASED)


class ParentClient:
    _worker: Worker

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sources: dict[str, ParentSource] = {}
        self._report_lock = threading.Lock()
        self._reported_counts = (0, 0, 0)

    def get_source(self, transport_name: str) -> ParentSource:
        return self._sources.setdefault(transport_name, ParentSource(self._send_report))

    def attach_worker(self, worker: Worker) -> None:
        self._worker = worker
        for event_class in (
            MessageHandledEvent,
            MessageFailedEvent,
            MessageRelayedEvent,
            MessageRequeuedEvent,
            MessageSkippedEvent,
        ):
            worker.monitoring_events.add_listener(event_class, self._forward_event)
        MonitoredThread(target=self._receive_requests, name="stampbus-parent").start()

    def _receive_requests(self) -> None:
        with suppress(EOFError):
            while isinstance(request := self._channel.receive(), RunRequest):
                breaker = self._worker.circuit_breakers.get_breaker(request.transport_name)
                breaker.copy_parent_state(is_closed=request.is_circuit_closed)
                delivery_class = KeyedDelivery if request.key_lease else Delivery
                delivery = delivery_class(request.delivery_id, request.payload, receipt=request.key_lease)
                self.get_source(request.transport_name).deliveries.put(delivery)
        self._worker.stop()

    def _forward_event(self, event: MessageEvent) -> None:
        """Omit the application's objects, which may not be picklable. The parent's metrics and limits need none."""
        if isinstance(event, MessageHandledEvent):
            event = replace(event, envelope=Envelope(None))
        elif isinstance(event, MessageFailedEvent):
            error = StampbusError(event.next_header["error"]["message"])
            event = replace(event, envelope=None, error=error, next_header=dict(event.next_header))
        self._send_report(replace(event, header=dict(event.header)))
        self.get_source(event.transport_name).outcome_reported.set()

    def _send_report(self, subject: Progress | MessageEvent | KeyedDelivery) -> None:
        with self._report_lock:
            previous_counts = self._reported_counts
            counts = self._reported_counts = self._worker.counts.get_snapshot()
            increases = (count - previous for count, previous in zip(counts, previous_counts, strict=True))
            self._channel.send(Report(subject, *increases))
