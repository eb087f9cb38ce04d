"""The operator's own connections to the queues of one app."""

import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from stampbus.admin.failures import Failures
from stampbus.config import Config
from stampbus.sending.endpoint import Endpoint, sort_stores_first
from stampbus.topics.endpoint import create_topic_endpoints
from stampbus.transports import TransportOptions, TransportSpec
from stampbus_operator.api import names
from stampbus_operator.config import dsn_policy
from stampbus_operator.config.applied import AppliedConfig
from stampbus_operator.config.orphaned_queues import get_queue_entry
from stampbus_operator.monitors.fenced_endpoint import FencedEndpoint
from stampbus_operator.monitors.queue import FailureQueueMonitor, QueueMonitor
from stampbus_operator.monitors.schedules import start_schedules
from stampbus_operator.planning.failed_messages import FailureSummary

_TIMEOUT_SECONDS = 10


class TransportMonitors:
    def __init__(
        self, namespace: str, on_change: Callable[[str], None], is_leader: Callable[[], bool] = lambda: True
    ) -> None:
        self.config = self.operator_config = AppliedConfig().resolve()
        self._endpoints: dict[str, Endpoint] = {}
        self.queue_monitors: dict[str, QueueMonitor] = {}
        self._namespace = namespace
        self._on_change = on_change
        self._is_leader = is_leader
        self._stop_schedules = start_schedules(self.config, {})
        self._certificates: tempfile.TemporaryDirectory[str] | None = None

    @property
    def failure_monitors(self) -> dict[str, FailureQueueMonitor]:
        return {
            name: monitor for name, monitor in self.queue_monitors.items() if isinstance(monitor, FailureQueueMonitor)
        }

    @property
    def summaries(self) -> dict[str, FailureSummary]:
        return {name: monitor.summary for name, monitor in self.failure_monitors.items() if monitor.summary}

    @property
    def are_all_scanned(self) -> bool:
        return all(monitor.summary or monitor.error for monitor in self.failure_monitors.values())

    def count_failures(self, transport: str) -> int | None:
        """Count the failures from `transport`, or all that it holds if it is a failure transport."""
        summaries = self.summaries
        if (failure_transport := self.config.transports[transport].failure_transport) is None:
            return summaries[transport].total if transport in summaries else None
        return (
            sum(summary.by_transport[transport] for summary in summaries.values())
            if failure_transport in summaries
            else None
        )

    def count_orphaned_failures(self, failure_transport: str) -> int | None:
        """Count the failures whose transport is unknown or was removed from the configuration."""
        summary, work_transports = self.summaries.get(failure_transport), self.config.work_transports
        return summary and sum(count for origin, count in summary.by_transport.items() if origin not in work_transports)

    def get_failures(self, failure_transport: str) -> Failures:
        """The failures of one queue, with every store, and every destination of a retry or an `on_complete`."""
        transports = {
            name: settings
            for name, settings in self.config.transports.items()
            if name == failure_transport or not settings.spec.holds_failures
        }
        return Failures(
            {name: self._endpoints[name] for name in transports}, replace(self.config, transports=transports)
        )

    def apply_config(self, applied: AppliedConfig) -> None:
        """Start and stop monitors to match `applied`. A queue with unchanged DSN and options keeps its monitor."""
        config = applied.resolve()
        operator_config = self.build_operator_config(applied, config)
        previous, monitors = dict(self.queue_monitors), dict[str, QueueMonitor]()
        endpoints: dict[str, Endpoint] = {}
        for name, settings in sort_stores_first(operator_config):
            spec = settings.spec
            key_store = None if settings.driver.has_store else endpoints.get(str(settings.store))
            existing = self._endpoints.get(name)
            # A send_only transport has no monitor, but it may be another's store.
            if existing and (existing.spec, existing.key_store, name not in previous) == (
                spec,
                key_store,
                settings.is_external,
            ):
                endpoints[name] = self._endpoints.pop(name)
                if name in previous:
                    monitors[name] = previous.pop(name)
                continue
            endpoint = endpoints[name] = FencedEndpoint(name, spec, self._is_leader, key_store)
            if not settings.is_external:
                notify = partial(self._on_change, name)
                monitors[name] = (
                    FailureQueueMonitor(endpoint, config, notify)
                    if spec.holds_failures
                    else QueueMonitor(endpoint, notify)
                )
                monitors[name].start()
        endpoints |= create_topic_endpoints(operator_config, {}, self._endpoints)
        for name, unused in self._endpoints.items():
            # A monitor closes its own endpoint.
            if name not in previous and unused is not endpoints.get(name):
                threading.Thread(target=unused.close, daemon=True).start()
        self.config, self.operator_config, self._endpoints = config, operator_config, endpoints
        self.queue_monitors = {name: monitors[name] for name in config.owned_transports}
        self._stop_schedules()
        self._stop_schedules = start_schedules(config, dict(endpoints))
        for monitor in previous.values():
            monitor.stop()

    def build_operator_config(self, applied: AppliedConfig, config: Config) -> Config:
        """Adapt `config`, the resolved form of `applied`, to the operator's host names, CA files and timeout."""
        transports = {
            name: replace(settings, spec=self._build_operator_spec(name, applied, config))
            for name, settings in config.transports.items()
        }
        return replace(config, transports=transports)

    def close(self) -> None:
        self.apply_config(AppliedConfig())
        if self._certificates:
            self._certificates.cleanup()
            self._certificates = None

    def _build_operator_spec(
        self, name: str, applied: AppliedConfig, config: Config
    ) -> TransportSpec[TransportOptions]:
        spec = config.transports[name].spec
        changes: dict[str, object] = {"timeout": _TIMEOUT_SECONDS}
        if ca := (applied.topics.get(name) or get_queue_entry(name, applied, config)).ca:
            changes[dsn_policy.get_ca_option(spec.dsn.scheme)] = self._write_ca_file(ca)
        dsn = dsn_policy.qualify_hostnames(self._namespace, spec.dsn)
        return replace(spec, dsn=dsn, options=spec.options.model_copy(update=changes))

    def _write_ca_file(self, certificates: str) -> Path:
        self._certificates = self._certificates or tempfile.TemporaryDirectory()
        path = Path(self._certificates.name, names.compute_digest(certificates, length=64))
        if not path.exists():
            path.write_text(certificates)
        return path
