"""The gauge of blocked ordering keys, which is read from the brokers at each scrape."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from prometheus_client.core import GaugeMetricFamily

from stampbus.errors import StampbusError
from stampbus.sending.endpoint import Endpoint

_READ_TIMEOUT_SECONDS = 0.3


class BlockedKeyGauge:
    """A transport has a series from its first blocked key on. It has no sample while its broker does not answer."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._reported_names: set[str] = set()
        self._reader: threading.Thread | None = None

    def refresh(self, endpoints: Iterable[Endpoint]) -> None:
        if not (reader := self._reader) or not reader.is_alive():
            self._counts = {}
            reader = threading.Thread(target=self._read_counts, args=[endpoints], name="stampbus-metrics", daemon=True)
            reader.start()
            self._reader = reader
        reader.join(_READ_TIMEOUT_SECONDS)

    def build_metric(self) -> GaugeMetricFamily:
        description = "Ordering keys that wait for a failure to be retried or removed. Every worker reports the total."
        gauge = GaugeMetricFamily("stampbus_blocked_keys", description, labels=["transport"])
        for name, count in self._counts.copy().items():
            if count or name in self._reported_names:
                self._reported_names.add(name)
                gauge.add_metric([name], count)
        return gauge

    def _read_counts(self, endpoints: Iterable[Endpoint]) -> None:
        for endpoint in endpoints:
            with suppress(StampbusError):
                if queue := endpoint.keyed_queue:
                    self._counts[endpoint.name] = queue.count_blocked()
