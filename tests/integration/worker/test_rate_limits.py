import random
import threading
import time

import pytest

from stampbus import TransportNamesStamp
from stampbus.config.models import RateLimitConfig
from stampbus.testing import Harness
from stampbus.transports.store import CompareAndSetResult
from stampbus.worker.rate_limit import RateLimiter
from tests.integration.conftest import reload_config
from tests.support.apps.simple import Order, Receipt, create_queued_app, get_depth, run_worker_thread
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy
from tests.support.worker_harness import DeliveryCounts

HOURLY_LIMIT = {"rate_limit": {"limit": 1, "interval": 3600}}


class StoreWithClock:
    now, value, expires_at = 1.8e9, "", 0

    def compare_and_set(self, key, expected, new, ttl):
        value = self.value if self.expires_at > self.now else ""
        if value == expected:
            value, self.value, self.expires_at = new, new, self.now + ttl
            return CompareAndSetResult(True, value, self.now)
        return CompareAndSetResult(False, value, self.now)


@pytest.mark.parametrize(("limit", "interval"), [(1, 1), (7, 3), (100, 1), (5000, 1), (10, 60)])
def test_rate_is_reached_and_not_exceeded_after_idle_period(limit, interval):
    store, generator, rate = StoreWithClock(), random.Random(7), limit / interval
    limiter = RateLimiter(RateLimitConfig(limit=limit, interval=interval), store, "queue")
    for idle_seconds in (0, 0.5, 1.05, 3600):
        store.now += idle_seconds
        start, started = store.now, 0
        while store.now < start + 30:
            started += limiter.acquire_tokens(1000)
            assert started <= rate * (store.now - start + 0.1) + 1.01
            store.now += generator.uniform(0, 0.09)
        assert started >= rate * 29.9 - 1


def test_replicas_share_one_limit(create_harness):
    harness = create_harness({"rate_limit": {"limit": 40}})
    for worker in [harness.start_worker("--concurrency=2"), harness.start_worker()]:
        worker.wait_until_ready()
    before = time.time()
    harness.send(80)
    assert harness.drain_and_count() == DeliveryCounts(sent=80, handled=80)
    times = sorted(entry.time for entry in harness.event_log.get_entries("done"))
    assert all(count <= 40 * (timestamp - before + 0.11) + 1 for count, timestamp in enumerate(times, 1))


@pytest.mark.parametrize("order", [("async", "other"), ("other", "async")], ids="-".join)
def test_limited_transport_keeps_backlog_and_blocks_no_other(create_app, order):
    app, orders, receipts = create_app(HOURLY_LIMIT), [], []
    app.handler(lambda message: orders.append(message), handles=Order, name="order")
    app.handler(lambda message: receipts.append(message), handles=Receipt, name="receipt")
    app.dispatch_many(map(Order, range(20)))
    with run_worker_thread(app, *order):
        wait_until(lambda: orders)
        app.dispatch_many(map(Receipt, range(300)), TransportNamesStamp("other"))
        wait_until(lambda: len(receipts) == 300)
    assert len(orders) == 1
    wait_until(lambda: get_depth(app).ready == 19)


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_restart_adds_no_token_and_changed_limit_applies_immediately(create_harness):
    harness = create_harness(HOURLY_LIMIT, transports=("work", "later"))
    first, *_ = harness.send(5)
    harness.start_worker()
    harness.wait_for_event("done", [first])
    harness.stop_workers()
    harness.start_worker()
    harness.wait_for_event("done", harness.send(stamps=[TransportNamesStamp("later")]))
    assert len(harness.event_log.get_counts("done")) == 2
    harness.config["transports"]["work"]["rate_limit"] = {"limit": 100}
    reload_config(harness)
    assert harness.drain_and_count() == DeliveryCounts(sent=6, handled=6)


def test_store_outage_pauses_limited_transport(make_app, redis_server, queue_name):
    with Proxy(redis_server) as proxy:
        transports = {
            "async": {"dsn": "in-memory://", "store": "state", "rate_limit": {"limit": 100}},
            "other": "in-memory://",
            "state": {"dsn": proxy.dsn, "options": {"queue_name": queue_name}},
        }
        app, seen = make_app({"transports": transports, "routing": {Order: "async", Receipt: "other"}}), []
        app.handler(lambda message: seen.append(message), handles=Order | Receipt)
        app.dispatch_many([Order(), Receipt()])
        proxy.refuse_connections()
        with run_worker_thread(app, "async", "other"):
            assert wait_until(lambda: list(seen)) == [Receipt()]
            proxy.recover()
            wait_until(lambda: seen == [Receipt(), Order()])


def test_released_message_refunds_token(monkeypatch):
    transports = {"async": {"dsn": "in-memory://"} | HOURLY_LIMIT, "other": "in-memory://"}
    app, seen = create_queued_app(transports=transports, routing={Order: "async", Receipt: "other"}), []
    transport, released = app.reloader.endpoints["async"].transport, threading.Event()
    monkeypatch.setattr(transport, "release", lambda batch, release=transport.release: (release(batch), released.set()))
    app.handler(lambda order: seen.append(order), handles=Order)

    @app.handler
    def keep_busy(receipt: Receipt):
        app.dispatch(Order())
        released.wait(3)

    app.dispatch(Receipt())
    with run_worker_thread(app, "async", "other"):
        assert wait_until(lambda: seen, 10) == [Order()]


def test_harness_ignores_rate_limit():
    app = create_queued_app(transports={"async": {"dsn": "redis://localhost"} | HOURLY_LIMIT})
    app.handler(lambda message: None, handles=Order)
    with Harness(app) as harness:
        app.dispatch_many(map(Order, range(5)))
        assert harness.drain() == 5
