"""Polls the worker pods of one transport, and derives its load from their reports."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

import aiohttp

from stampbus.telemetry.worker_report import AttemptsReport, WorkerReport
from stampbus.transports import Depth
from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.cache import AppKey, get_annotations
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.kinds import POD
from stampbus_operator.monitors import worker_status
from stampbus_operator.planning import degradation, pod_status
from stampbus_operator.planning.autoscaling import Load

_MAX_IN_FLIGHT_SAMPLES = 50


class WorkerPod(NamedTuple):
    pod: Json
    report: WorkerReport | None
    is_unresponsive: bool
    """The pod is ready, but did not answer the status request."""


class WorkerPods:
    def __init__(self, api: Api, http: aiohttp.ClientSession, app: AppKey, transport: str) -> None:
        self.pods: dict[str, WorkerPod] = {}
        self._api = api
        self._http = http
        self._app = app
        self._transport = transport
        self._handled: dict[str, int] = {}
        self._finished = 0
        self._in_flight_samples: deque[tuple[float, int]] = deque(maxlen=_MAX_IN_FLIGHT_SAMPLES)

    @property
    def active_pods(self) -> list[WorkerPod]:
        return [worker for worker in self.pods.values() if not pod_status.is_terminating(worker.pod)]

    @property
    def reports(self) -> dict[str, WorkerReport]:
        return {name: worker.report for name, worker in self.pods.items() if worker.report}

    @property
    def attempts_reports(self) -> list[AttemptsReport]:
        return [entry for report in self.reports.values() for entry in report.transports.values()]

    async def refresh(self) -> None:
        app_pods = self._api.cache.list_objects(self._app, POD)
        transport_pods = {name: pod for name, pod in app_pods.items() if self._is_worker_pod(pod)}
        self.pods = dict(
            zip(transport_pods, await asyncio.gather(*map(self._poll_pod, transport_pods.values())), strict=True)
        )
        handled = {name: report.handled for name, report in self.reports.items()}
        # A worker that has recycled counts from zero again.
        increments = ((count, count - self._handled.get(name, count)) for name, count in handled.items())
        self._finished = sum(count if increment < 0 else increment for count, increment in increments)
        self._handled = handled
        self._in_flight_samples.append(
            (time.monotonic(), sum(report.in_flight_count for report in self.reports.values()))
        )

    def count_in_flight(self, depth: Depth) -> int:
        return (
            sum(report.in_flight_count for report in self.reports.values())
            if depth.in_flight is None
            else depth.in_flight
        )

    def compute_load(self, depth: Depth, read_at: float, concurrency: int, *, rate_limited: bool) -> Load:
        in_flight_counts = [worker.report.in_flight_count for worker in self.active_pods if worker.report]
        # Messages fetched after the depth was read are still in its ready count, and must not count twice.
        in_flight_at_read = next(
            (count for sampled_at, count in reversed(self._in_flight_samples) if sampled_at <= read_at), 0
        )
        return Load(
            ready=depth.ready,
            in_flight=min(in_flight_at_read, self.count_in_flight(depth))
            if depth.in_flight is None
            else depth.in_flight,
            next_due=depth.next_due,
            busy_pods=len(self._list_busy_pods(depth)),
            occupancy=sum(min(1, in_flight_count / concurrency) for in_flight_count in in_flight_counts),
            finished=self._finished,
            rate_limited=rate_limited,
            is_circuit_open=degradation.is_circuit_open(self.attempts_reports),
        )

    async def protect_busy_pods(self, depth: Depth) -> bool:
        """Set deletion costs so that Kubernetes stops idle pods first. Return whether that order is guaranteed."""
        busy = self._list_busy_pods(depth)
        # The cost counts only within one ReplicaSet, and only among pods that are ready.
        versions = {worker.pod["metadata"]["labels"].get("pod-template-hash") for worker in self.active_pods}
        if busy and (len(versions) > 1 or not all(pod_status.is_ready(worker.pod) for worker in busy)):
            return False
        for worker in self.active_pods:
            cost = "1000" if worker in busy else "0"
            if get_annotations(worker.pod).get(names.DELETION_COST, "0") != cost:
                await self._api.annotate(POD, worker.pod, {names.DELETION_COST: cost})
        return True

    def _list_busy_pods(self, depth: Depth) -> list[WorkerPod]:
        return [
            worker
            for worker in self.active_pods
            if (worker.report.in_flight_count if worker.report else worker.is_unresponsive and depth.in_flight != 0)
        ]

    def _is_worker_pod(self, pod: Json) -> bool:
        return pod["metadata"]["labels"].get(names.CONSUMER_LABEL) == self._transport and not pod_status.has_ended(pod)

    async def _poll_pod(self, pod: Json) -> WorkerPod:
        address = pod_status.get_worker_address(pod)
        report = await worker_status.fetch_report(self._http, address) if address else None
        return WorkerPod(pod, report, is_unresponsive=report is None and pod_status.is_ready(pod))
