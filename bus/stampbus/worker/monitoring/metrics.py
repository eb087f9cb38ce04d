"""A worker's Prometheus metrics, recorded by listeners."""

import threading
import time
from bisect import bisect_left
from collections.abc import Collection, Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from stampbus.app.runtime import Runtime
from stampbus.events import (
    EventDispatcher,
    MessageEvent,
    MessageFailedEvent,
    MessageHandledEvent,
    MessageRelayedEvent,
    MessageRequeuedEvent,
)
from stampbus.serialization.message_types import MessageTypes
from stampbus.worker.monitoring.key_metrics import BlockedKeyGauge

_BUCKET_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0, 3600.0)
_BUCKET_LABELS = (*map(str, _BUCKET_SECONDS), "+Inf")
_LABELS = ("transport", "type")
_UNKNOWN_TYPE = "(unknown)"
_COUNTERS = {
    "handled": "Messages that were handled.",
    "retried": "Attempts that failed and will be repeated.",
    "requeued": "Deliveries that were requeued without an attempt, for an unknown type or bus or a locked unique key.",
    "failed": "Messages that were sent to the failure transport.",
}
_HISTOGRAMS = {
    "handler_duration": "Time spent on one attempt at a message.",
    "queue_wait": "Time from when a message was due until its attempt began.",
}


class _Series:
    """The values for one transport and message type."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(_COUNTERS, 0)
        self.bucket_counts = {name: [0] * len(_BUCKET_LABELS) for name in _HISTOGRAMS}
        self.sums = dict.fromkeys(_HISTOGRAMS, 0.0)


class WorkerMetrics(Collector):
    """Only known types are label values, so no message can add one.

    It keeps its own counts, because prometheus_client's counters acquire five locks a message, which halves the rate.
    """

    def __init__(self, types: MessageTypes) -> None:
        self._blocked_keys = BlockedKeyGauge()
        self._types = types
        self._series: dict[tuple[str, str], _Series] = {}
        self._lock = threading.Lock()

    def add_listeners(self, events: EventDispatcher) -> None:
        events.add_listener(MessageHandledEvent, lambda event: self._record(event, "handled", event.duration))
        events.add_listener(MessageRelayedEvent, lambda event: self._record(event, "handled", event.duration))
        events.add_listener(MessageRequeuedEvent, lambda event: self._record(event, "requeued", None))
        events.add_listener(
            MessageFailedEvent,
            lambda event: self._record(event, "retried" if event.will_retry else "failed", event.duration),
        )

    def initialize_series(self, runtime: Runtime, transport_names: Collection[str]) -> None:
        """Prometheus sees no increase in a counter whose first sample is 1, so a first failure would raise no alert."""
        self._blocked_keys.refresh([runtime.endpoints[name] for name in transport_names if name in runtime.endpoints])
        for transport_name in transport_names:
            self._add_series((transport_name, _UNKNOWN_TYPE))
        for message_class in self._types.list_classes():
            for transport_name in set(runtime.router.get_transport_names(message_class)).intersection(transport_names):
                self._add_series((transport_name, self._types.get_wire_name(message_class)))

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            snapshot = self._series.copy().items()
        for name, description in _COUNTERS.items():
            counter = CounterMetricFamily(f"stampbus_messages_{name}", description, labels=_LABELS)
            for labels, series in snapshot:
                counter.add_metric(labels, series.counts[name])
            yield counter
        for name, description in _HISTOGRAMS.items():
            histogram = HistogramMetricFamily(f"stampbus_{name}_seconds", description, labels=_LABELS)
            for labels, series in snapshot:
                if any(bucket_counts := series.bucket_counts[name]):
                    buckets = list(zip(_BUCKET_LABELS, accumulate(bucket_counts), strict=True))
                    histogram.add_metric(labels, buckets, series.sums[name])
            yield histogram
        yield self._blocked_keys.build_metric()

    def _add_series(self, labels: tuple[str, str]) -> _Series:
        with self._lock:
            return self._series.setdefault(labels, _Series())

    def _record(self, event: MessageEvent, counter_name: str, duration: float | None) -> None:
        message_class = self._types.find_cached(event.header["type"])
        labels = event.transport_name, self._types.get_wire_name(message_class) if message_class else _UNKNOWN_TYPE
        series = self._series.get(labels) or self._add_series(labels)
        with self._lock:
            series.counts[counter_name] += 1
        if duration is not None:
            self._observe(series, "handler_duration", duration)
            if "due_at" in event.header:
                self._observe(series, "queue_wait", max(0, time.time() - duration - event.header["due_at"] / 1000))

    def _observe(self, series: _Series, histogram_name: str, seconds: float) -> None:
        bucket_index = bisect_left(_BUCKET_SECONDS, seconds)
        with self._lock:
            series.bucket_counts[histogram_name][bucket_index] += 1
            series.sums[histogram_name] += seconds
