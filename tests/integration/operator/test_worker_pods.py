import asyncio
import time
from types import SimpleNamespace

from stampbus.telemetry.worker_report import WorkerReport
from stampbus.transports import Depth
from stampbus_operator.cluster.cache import AppKey, Cache
from stampbus_operator.cluster.kinds import POD
from stampbus_operator.controllers.worker_pods import WorkerPods
from stampbus_operator.monitors import worker_status


def test_message_fetched_after_depth_read_is_counted_once(monkeypatch):
    async def report_one_in_flight(session, address):
        return WorkerReport(in_flight={"a": 1}, handled=0, config={}, unmatched_routes=[], unrouted_messages=[])

    monkeypatch.setattr(worker_status, "fetch_report", report_one_in_flight)
    cache, labels = Cache(), {"stampbus.io/app": "shop", "stampbus.io/consumer": "async"}
    metadata = {"namespace": "prod", "name": "pod", "uid": "uid", "resourceVersion": "1", "labels": labels}
    status = {"podIP": "pod", "containerStatuses": [{"name": "consumer", "state": {"running": {}}}]}
    cache.put(POD, {"metadata": metadata, "status": status})
    worker_pods = WorkerPods(SimpleNamespace(cache=cache), None, AppKey("prod", "shop"), "async")

    earlier = time.monotonic() - 1
    asyncio.run(worker_pods.refresh())
    stale = worker_pods.compute_load(Depth(ready=1), earlier, concurrency=1, rate_limited=False)
    fresh = worker_pods.compute_load(Depth(ready=0), time.monotonic(), concurrency=1, rate_limited=False)

    assert (stale.ready, stale.in_flight, stale.busy_pods) == (1, 0, 1)
    assert (fresh.ready, fresh.in_flight, fresh.busy_pods) == (0, 1, 1)
