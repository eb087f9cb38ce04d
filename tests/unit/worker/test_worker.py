import asyncio
import threading
from contextvars import ContextVar

import pytest

from stampbus import App, ConfigError, Transport, TransportNamesStamp, Worker
from stampbus.transports import Driver
from stampbus.transports.memory import MemoryTransport
from stampbus.worker import StopReason
from tests.support.apps.simple import (
    Order,
    Receipt,
    browse_frames,
    create_queued_app,
    get_depth,
    run_worker,
    run_worker_thread,
)
from tests.support.polling import wait_until


def test_transports_are_consumed_in_priority_order(dsn):
    app, handled = create_queued_app(transports={"async": dsn, "urgent": dsn}), []
    app.handler(lambda message: handled.append(message.number), handles=Order)
    app.dispatch_many(map(Order, range(20, 40)))
    app.dispatch_many(map(Order, range(20)), TransportNamesStamp("urgent"))
    run_worker(app, "urgent", "async", limit=40)
    assert handled == list(range(40))


@pytest.mark.parametrize("concurrency", [1, 4])
def test_message_limit_is_exact(app, concurrency):
    handled = []
    app.handler(lambda message: handled.append(message), handles=Order)
    app.dispatch_many(map(Order, range(50)))
    assert run_worker(app, limit=7, concurrency=concurrency) is StopReason.MESSAGE_LIMIT
    assert (len(handled), get_depth(app)[:3]) == (7, (43, 0, 0))


def test_failure_limit_counts_failed_attempts(dsn):
    app = create_queued_app(dsn, retry={"max_retries": 0})
    app.handler(lambda message: 1 / (message.number % 2), handles=Order)
    app.dispatch_many(map(Order, range(10)))
    assert run_worker(app, failure_limit=2) is StopReason.FAILURE_LIMIT
    assert (len(list(app.failures.find())), get_depth(app).ready) == (2, 7)


def test_memory_limit_is_checked_after_first_message(app):
    app.handler(lambda message: None, handles=Order)
    app.dispatch_many(map(Order, range(3)))
    assert run_worker(app, memory_limit=1) is StopReason.MEMORY_LIMIT
    assert get_depth(app).ready == 2


def test_time_limit_stops_idle_worker(app):
    assert run_worker(app, time_limit=0.1) is StopReason.TIME_LIMIT


def test_def_handlers_run_concurrently_on_threads(app):
    barrier, threads = threading.Barrier(4), set()
    app.handler(lambda message: (barrier.wait(20), threads.add(threading.get_ident())), handles=Order)
    app.dispatch_many(map(Order, range(8)))
    run_worker(app, limit=8, concurrency=4)
    assert len(threads) == 4
    assert browse_frames(app) == []


def test_async_handlers_run_concurrently_on_background_loop(app):
    barrier, loops = asyncio.Barrier(4), []

    @app.handler
    async def handle(message: Order):
        await asyncio.wait_for(barrier.wait(), 20)
        loops.append(asyncio.get_running_loop())

    for _ in range(2):
        app.dispatch_many(map(Order, range(4)))
        run_worker(app, limit=4, concurrency=4)
    assert (len(loops), len(set(loops))) == (8, 1)


def test_context_variables_are_isolated_between_messages(app):
    variable, handled = ContextVar("variable", default=None), []

    @app.handler
    def set_in_def_handler(message: Order):
        handled.append(variable.set("plain").old_value)

    @app.handler
    async def set_in_async_handler(message: Receipt):
        handled.append(variable.set("awaiting").old_value)

    app.dispatch_many([Order(), Order(), Receipt(), Receipt(), Order()])
    run_worker(app, limit=5)
    assert handled == [variable.set(None).MISSING] * 5


def test_stop_finishes_running_attempt_and_releases_prefetched_messages(app):
    started, release = threading.Event(), threading.Event()
    app.handler(lambda message: (started.set(), release.wait(30)), handles=Order)
    app.dispatch_many(map(Order, range(10)))
    with run_worker_thread(app) as worker:
        assert started.wait(30)
        worker.stop()
        release.set()
    assert get_depth(app)[:3] == (9, 0, 0)
    assert not any({"attempts", "crashes"} & set(frame.header) for frame in browse_frames(app))


def test_handler_timeout_cancels_async_handler_and_counts_attempt():
    app = create_queued_app(options={"handler_timeout": 0.05}, retry={"max_retries": 1})

    @app.handler
    async def wait_forever(message: Order):
        await asyncio.Event().wait()

    app.dispatch(Order())
    run_worker(app, limit=2)
    assert [(failure.error_class, failure.attempts) for failure in app.failures.find()] == [("HandlerTimeoutError", 2)]


def test_custom_transport_is_consumed():
    class CustomTransport(MemoryTransport, Transport):
        pass

    config = {"transports": {"async": "custom://"}, "routing": {"*": "async"}}
    app, handled = App(config, drivers={"custom": Driver(CustomTransport, durable=False)}), []
    app.handler(lambda message: handled.append(message), handles=Order)
    with run_worker_thread(app):
        app.dispatch(Order())
        wait_until(lambda: handled)
    assert handled == [Order()]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"transports": "asink"}, "Did you mean 'async'"),
        ({"transports": "async_failed"}, "is a failure transport"),
        ({"limit": 0}, "limit must be > 0"),
        ({"time_limit": float("nan")}, "time_limit must be > 0"),
        ({"concurrency": 0}, "concurrency"),
    ],
)
def test_invalid_worker_options_are_rejected(options, reason):
    with pytest.raises(ConfigError, match=reason):
        Worker(create_queued_app(), **options)


def test_first_fetch_limit_equals_concurrency(monkeypatch):
    app, limits, fetch = create_queued_app(), [], MemoryTransport.fetch
    monkeypatch.setattr(
        MemoryTransport, "fetch", lambda self, limit, wait: limits.append(limit) or fetch(self, limit, wait)
    )
    app.handler(lambda message: None, handles=Order)
    app.dispatch_many(map(Order, range(60)))
    run_worker(app, limit=60, concurrency=50)
    assert limits[0] == 50
