"""Bulk retries, scans and their metrics, on a real broker and one that is down."""

import asyncio
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from kubernetes.aio.client import ApiClient

from stampbus.serialization.frame import Frame
from stampbus.transports import Outgoing
from stampbus_operator.cluster.cache import AppKey, Cache
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.kinds import APP, RETRY, TRANSPORT
from stampbus_operator.config import dsn_policy
from stampbus_operator.controllers.failed_message_retry import RetryJob
from stampbus_operator.controllers.metrics import OperatorMetrics
from stampbus_operator.controllers.state import AppState, Services
from stampbus_operator.monitors.transports import TransportMonitors
from stampbus_operator.planning import failed_messages
from tests.support.operator.builders import build_transport, merge_config
from tests.support.polling import wait_until
from tests.support.servers.redis import RedisServer


class StatusRecordingApi(Api):
    def __init__(self):
        super().__init__(ApiClient(), Cache())
        self.status = {}

    async def set_status(self, kind, body, status):
        self.status = {**status, **status["conditions"][0]}

    async def annotate(self, *_):
        return True

    async def post_event(self, *_, **__):
        pass

    def add(self, kind, name, **spec):
        metadata = {"name": name, "namespace": "prod", "uid": name, "generation": 1, "resourceVersion": "1"}
        metadata["creationTimestamp"] = datetime.now(UTC).replace(microsecond=0).isoformat()
        self.cache.put(kind, {"metadata": metadata, "spec": spec})
        return self.cache.get(kind, "prod", name)

    async def wait_for_status(self, **fields):
        await asyncio.to_thread(wait_until, lambda: fields.items() <= self.status.items(), 60, description=str(fields))


@pytest.fixture
def servers():
    with RedisServer() as stable, RedisServer() as unstable:
        yield stable, unstable


@pytest.fixture
def app_state(monkeypatch):
    monkeypatch.setattr(dsn_policy, "_is_remote", lambda _: True)
    with closing(TransportMonitors("prod", lambda _: None)) as transport_monitors:
        api = StatusRecordingApi()
        api.add(APP, "shop")
        yield AppState(AppKey("prod", "shop"), Services(api, None, set()), transport_monitors)


def apply_transports(app_state, servers, *transports):
    app_state.applied, _ = merge_config(*transports, dsn=servers[0].dsn, other=servers[1].dsn)
    app_state.transport_monitors.apply_config(app_state.applied)


def add_failures(app_state, queue, origin, count, type_name="Job"):
    endpoint = app_state.transport_monitors.queue_monitors[queue].endpoint
    failure = {"transport": origin, "failed_at": int(time.time() * 1000) - 60_000}
    ids = (f"{origin}-{time.time_ns()}-{number}" for number in range(count))
    headers = ({"v": 1, "type": type_name, "id": id, "failure": {"id": id, **failure}} for id in ids)
    endpoint.send([Outgoing(endpoint.codec.encode(Frame(header, b"{}"))) for header in headers])


def get_ready_count(app_state, name):
    return app_state.transport_monitors.queue_monitors[name].endpoint.transport.depth().ready


@pytest.mark.parametrize(
    ("shared", "queues", "matched"),
    [([], ("mail_failed", "orders_failed"), 3), ([build_transport("failed")], ("failed", "failed"), 5)],
    ids=["the failure queue", "the destination"],
)
def test_unreachable_broker_blocks_only_its_failures(app_state, servers, shared, queues, matched):
    apply_transports(app_state, servers, build_transport("mail", key="other"), build_transport("orders"), *shared)
    add_failures(app_state, queues[0], "mail", 2)
    add_failures(app_state, queues[1], "orders", 3)
    servers[1].stop()

    async def run_scenario():
        RetryJob(app_state, app_state.api.add(RETRY, "all", app="shop"))
        await app_state.api.wait_for_status(phase="Running", reason="BrokerUnreachable", matched=matched, processed=3)
        assert get_ready_count(app_state, "orders") == 3
        servers[1].start()
        await app_state.api.wait_for_status(phase="Succeeded", matched=5, processed=5)

    asyncio.run(run_scenario())
    assert (get_ready_count(app_state, "mail"), get_ready_count(app_state, "orders")) == (2, 3)


def test_unapplied_transport_blocks_only_its_failures(app_state, servers):
    apply_transports(app_state, servers, build_transport("orders"), build_transport("failed"))
    app_state.api.add(TRANSPORT, "mail", app="shop")
    add_failures(app_state, "failed", "mail", 2)
    add_failures(app_state, "failed", "orders", 3)

    async def run_scenario():
        RetryJob(app_state, app_state.api.add(RETRY, "all", app="shop"))
        await app_state.api.wait_for_status(phase="Running", reason="AppNotReady", matched=5, processed=3)
        apply_transports(
            app_state, servers, build_transport("orders"), build_transport("failed"), build_transport("mail")
        )
        await app_state.api.wait_for_status(phase="Succeeded", matched=5, processed=5)

    asyncio.run(run_scenario())
    assert (get_ready_count(app_state, "mail"), get_ready_count(app_state, "orders")) == (2, 3)


@pytest.mark.parametrize(
    ("type_names", "phase", "remaining_counts"),
    [(("mail.Job", "orders.Job"), "Failed", (2, 3)), (("mail.Job", "Job"), "Succeeded", (2, 0))],
)
def test_short_type_name_is_resolved_over_all_queues(app_state, servers, type_names, phase, remaining_counts):
    apply_transports(app_state, servers, build_transport("mail"), build_transport("orders"))
    add_failures(app_state, "mail_failed", "mail", 2, type_names[0])
    add_failures(app_state, "orders_failed", "orders", 3, type_names[1])

    async def run_job():
        RetryJob(app_state, app_state.api.add(RETRY, "all", app="shop", action="discard", filter={"type": "Job"}))
        await app_state.api.wait_for_status(phase=phase)

    asyncio.run(run_job())
    assert (get_ready_count(app_state, "mail_failed"), get_ready_count(app_state, "orders_failed")) == remaining_counts


def test_failed_metric_includes_removed_transports(app_state, servers):
    apply_transports(app_state, servers, build_transport("orders"), build_transport("failed"))
    add_failures(app_state, "failed", "deleted", 2)
    add_failures(app_state, "failed", "orders", 3)
    wait_until(lambda: app_state.transport_monitors.count_failures("failed") == 5, 60)

    families = {family.name: family for family in OperatorMetrics(app_state.api, lambda: [app_state]).collect()}
    samples = families["stampbus_failed_messages"].samples
    assert {sample.labels["transport"]: sample.value for sample in samples} == {"orders": 3, "failed": 2}


def test_scans_stop_when_time_budget_is_exhausted(app_state, servers, monkeypatch):
    apply_transports(app_state, servers, build_transport("orders"))
    monitor = app_state.transport_monitors.queue_monitors["orders_failed"]
    add_failures(app_state, "orders_failed", "orders", 600)
    wait_until(lambda: monitor.messages == 600, 60)
    monitor.stop()

    clock, summarize, spent = time.monotonic, failed_messages.summarize_failures, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + sum(spent))
    monkeypatch.setattr(
        failed_messages, "summarize_failures", lambda failures: (summarize(failures), spent.append(8))[0]
    )
    counts = []
    for _ in range(4):
        add_failures(app_state, "orders_failed", "orders", 1)
        monitor._poll()
        counts.append(monitor.messages)
    assert counts == [601, 602, 603, 603]
