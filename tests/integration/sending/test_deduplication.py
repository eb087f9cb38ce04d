import asyncio
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stampbus import (
    ConfigError,
    DeduplicateStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    DuplicateStamp,
    Envelope,
    MessageIdStamp,
    SentStamp,
    TransportError,
    TransportNamesStamp,
    UnrecoverableError,
    wait_for,
)
from stampbus.admin.move import move_backlog
from stampbus.testing import Harness
from tests.support.apps.simple import Order, create_queued_app, get_depth, run_worker, run_worker_thread, sync_and_async
from tests.support.apps.workload import Blocked, Poison
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy
from tests.support.worker_harness import DeliveryCounts

KEY = DeduplicateStamp("order-7")

CRASHING_PRODUCER = """
import os
from stampbus import DeduplicateStamp
from tests.support.apps.workload import Quick, app
app.reloader.endpoints["work"].send = lambda messages: os._exit(9)
app.dispatch(Quick(-1), DeduplicateStamp("order-7"))
"""


def is_sent(app, *stamps):
    return app.dispatch(Order(), *(stamps or [KEY])).last(SentStamp) is not None


@sync_and_async
def test_duplicate_of_a_queued_message_is_dropped(create_app, dispatch):
    app = create_app()
    app.handler(lambda order: None, handles=Order)
    first, second = dispatch(app, Order(1), KEY), dispatch(app, Order(2), KEY)
    assert (first.last(SentStamp), first.last(DuplicateStamp)) == (SentStamp("async"), None)
    assert second.last(DuplicateStamp) == DuplicateStamp("async", first.last(MessageIdStamp).id)
    assert second.last(SentStamp) is None
    run_worker(app, "async", limit=1)
    assert is_sent(app)


@pytest.mark.parametrize("handler_type", ["def", "async def", "batch"])
def test_one_duplicate_of_a_running_message_is_kept_and_starts_after_it(create_app, handler_type):
    app, steps, is_released = create_app({"batch": {"wait": 0}}), [], threading.Event()

    def handle(order):
        steps.append(f"start {order.number}")
        is_released.wait(30)
        steps.append(f"end {order.number}")

    async def handle_async(order):
        await asyncio.to_thread(handle, order)

    handlers = {"def": handle, "async def": handle_async, "batch": lambda orders: list(map(handle, orders))}
    app.handler(handlers[handler_type], handles=list[Order] if handler_type == "batch" else Order)
    app.dispatch(Order(1), KEY)
    with run_worker_thread(app, "async", concurrency=3, failure_limit=1) as worker:
        wait_until(lambda: steps)
        second, third = app.dispatch(Order(2), KEY), app.dispatch(Order(3), KEY)
        assert third.last(DuplicateStamp).original_id == second.last(MessageIdStamp).id
        wait_until(lambda: worker.counts.requeued >= 2)
        is_released.set()
        wait_until(lambda: len(steps) == 4)
    assert (steps, worker.counts.finished, worker.counts.failed) == (["start 1", "end 1", "start 2", "end 2"], 2, 0)


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("stamps", [[], [DispatchAfterCurrentBusStamp()]], ids=["immediate", "deferred"])
def test_handler_can_dispatch_its_own_successor(is_batch, stamps):
    app, numbers = create_queued_app(), []

    def handle(order):
        numbers.append(order.number)
        app.dispatch(Order(order.number + 1), KEY, *stamps)

    app.handler((lambda orders: handle(*orders)) if is_batch else handle, handles=list[Order] if is_batch else Order)
    app.dispatch(Order(1), KEY)
    run_worker(app, limit=2, concurrency=2)
    assert (numbers, get_depth(app).ready) == ([1, 2], 1)


def test_successor_waits_for_retries_of_its_predecessor():
    app, numbers = create_queued_app(retry={"delay": 50, "multiplier": 1}), []

    @app.handler
    def place_order(order: Order):
        numbers.append(order.number)
        if len(numbers) == 1:
            app.dispatch(Order(2), KEY)
        if order.number == 1:
            raise OSError

    app.dispatch(Order(1), KEY)
    run_worker(app, limit=5, concurrency=2)
    assert numbers == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("has_finished_handler", [False, True])
def test_retry_drops_duplicates_only_if_it_reruns_every_handler(has_finished_handler):
    app = create_queued_app(retry={"delay": 60_000})
    app.handler(lambda order: 1 / 0, handles=Order, name="fails")
    if has_finished_handler:
        app.handler(lambda order: None, handles=Order, name="succeeds")
    assert is_sent(app)
    run_worker(app, limit=1)
    assert [is_sent(app), is_sent(app)] == [has_finished_handler, False]


@pytest.mark.parametrize("is_batch", [False, True])
def test_final_failure_frees_the_key_and_the_lock(create_app, is_batch):
    app = create_app({"batch": {"wait": 0}})
    app.handler(lambda _: 1 / 0, handles=list[Order] if is_batch else Order)
    for failure_count in (1, 2):
        assert is_sent(app)
        run_worker(app, "async", limit=4)
        assert len(list(app.failures.find())) == failure_count


def test_move_frees_the_keys_of_the_source_transport(create_app):
    app = create_app()
    assert [is_sent(app), is_sent(app)] == [True, False]
    assert move_backlog("async", "other", app.reloader.endpoints, app.reloader.config, lambda _: None) == 1
    assert is_sent(app)


def test_lock_is_renewed_while_its_handler_runs(monkeypatch):
    monkeypatch.setattr("stampbus.sending.deduplication.UniqueKey.lock_seconds", 1.5)
    app, is_released, numbers = create_queued_app(options={"redeliver_timeout": 1}), threading.Event(), []
    app.handler(lambda order: (numbers.append(order.number), is_released.wait(30)), handles=Order)
    app.dispatch(Order(1), KEY)
    with run_worker_thread(app, concurrency=2) as worker:
        wait_until(lambda: numbers)
        app.dispatch(Order(2), KEY)
        wait_until(lambda: worker.counts.requeued >= 18 or len(numbers) > 1)  # 18 requeues take over 2 s.
        assert numbers == [1]
        is_released.set()


@pytest.mark.parametrize("blocked_call", ["reserve", "send"])
def test_cancelled_adispatch_frees_its_key(monkeypatch, blocked_call):
    app, is_blocked, is_released = create_queued_app(options={"timeout": 3600}), threading.Event(), threading.Event()
    endpoint = app.reloader.endpoints["async"]
    owner, name = (endpoint.store, "compare_and_set") if blocked_call == "reserve" else (endpoint, "send")
    original = getattr(owner, name)

    def block(*arguments):
        monkeypatch.undo()
        is_blocked.set()
        if blocked_call == "send":
            wait_for(asyncio.Event().wait())
        result = original(*arguments)
        is_released.wait(30)
        return result

    async def main():
        task = asyncio.create_task(app.adispatch(Order(), KEY))
        await asyncio.to_thread(is_blocked.wait, 30)
        while task.cancel():
            await asyncio.sleep(0)
        is_released.set()
        return await asyncio.wait_for(app.adispatch(Order(2), KEY), 30)

    monkeypatch.setattr(owner, name, block)
    assert asyncio.run(main()).last(SentStamp)
    assert get_depth(app).ready == 1


def test_concurrent_producers_send_each_key_once(create_app):
    app = create_app()
    envelopes = [Envelope(Order(number), [DeduplicateStamp(f"key {number % 5}")]) for number in range(10)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(app.dispatch_many, [envelopes, envelopes[::-1]] * 2))
    sent = [
        envelope.last(DeduplicateStamp).key for result in results for envelope in result if envelope.last(SentStamp)
    ]
    assert sorted(sent) == [f"key {number}" for number in range(5)]
    wait_until(lambda: get_depth(app).ready == 5)


def test_key_is_scoped_to_transport_and_accepts_any_text(create_app):
    app, special_key = create_app(), DeduplicateStamp("\0'%s{é}" * 500)
    assert [
        is_sent(app, special_key),
        is_sent(app, special_key),
        is_sent(app, special_key, TransportNamesStamp("other")),
    ] == [1, 0, 1]


def test_fan_out_to_transports_that_share_keys_is_rejected(make_app, tmp_path):
    transports = {
        name: {"dsn": f"sqlite:///{tmp_path}/{name}.db", "store": "first", "options": {"queue_name": queue_name}}
        for name, queue_name in [("first", "orders"), ("second", "orders"), ("third", "audit")]
    }
    app = make_app({"transports": transports})
    with pytest.raises(ConfigError, match="both 'first' and 'second'"):
        app.dispatch(Order(), KEY, TransportNamesStamp(["first", "second"]))
    envelope = app.dispatch(Order(), KEY, TransportNamesStamp(["first", "third"]))
    assert list(envelope.all(SentStamp)) == [SentStamp("first"), SentStamp("third")]


def test_ttl_starts_at_due_time():
    app = create_queued_app()
    assert is_sent(app, DeduplicateStamp("delayed", ttl=0.01), DelayStamp(60_000))
    assert is_sent(app, DeduplicateStamp("immediate", ttl=0.05))
    wait_until(lambda: is_sent(app, DeduplicateStamp("immediate")))
    assert not is_sent(app, DeduplicateStamp("delayed"))


def test_expired_message_does_not_release_key_of_its_successor():
    app = create_queued_app()
    app.handler(lambda order: None, handles=Order)
    assert is_sent(app, DeduplicateStamp(KEY.key, ttl=0.01))
    wait_until(lambda: is_sent(app))
    run_worker(app, limit=1)
    assert not is_sent(app)


def test_harness_drops_duplicates_and_allows_deferred_successor(make_app):
    transports = {"async": "amqp://localhost", "state": "redis://localhost"}
    app = make_app({"transports": transports, "store": "state", "routing": {"*": "async"}})

    @app.handler
    def place_order(order: Order):
        if order.number == 3:
            raise UnrecoverableError
        app.dispatch(Order(order.number + 1), KEY, DispatchAfterCurrentBusStamp())

    with Harness(app) as harness:
        assert [is_sent(app), is_sent(app)] == [True, False]
        harness.drain(raise_failures=False)
        assert harness.sent() == [Order(1), Order(2), Order(3)]
        assert is_sent(app)


def test_failed_send_releases_key(make_app, redis_server, queue_name, tmp_path):
    with Proxy(redis_server) as proxy:
        broker = {"dsn": proxy.dsn, "store": "state", "options": {"queue_name": queue_name, "timeout": 3600}}
        transports = {"async": broker, "state": f"sqlite:///{tmp_path}/state.db"}
        app = make_app({"transports": transports, "routing": {"*": "async"}})
        proxy.refuse_connections()
        with pytest.raises(TransportError):
            is_sent(app)
        proxy.recover()
        assert is_sent(app)


def test_store_outage_fails_sends_and_requeues_messages(make_app, redis_server, queue_name):
    with Proxy(redis_server) as proxy:
        queue = {"dsn": "in-memory://", "store": "state", "retry_strategy": {"delay": 20, "multiplier": 1}}
        transports = {"async": queue, "state": {"dsn": proxy.dsn, "options": {"queue_name": queue_name}}}
        app, seen = make_app({"transports": transports, "routing": {"*": "async"}}), []
        app.handler(lambda order: seen.append(order), handles=Order)
        assert is_sent(app)
        proxy.refuse_connections()
        with pytest.raises(TransportError):
            is_sent(app, DeduplicateStamp("another"))
        with run_worker_thread(app, "async") as worker:
            wait_until(lambda: worker.counts.requeued >= 2)
            assert seen == []
            proxy.recover()
            wait_until(lambda: worker.counts.finished)
        assert (seen, is_sent(app), list(app.failures.find())) == ([Order()], True, [])


@pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)
def test_worker_without_store_handles_message_once(create_app, make_app, broker, queue_name):
    assert is_sent(create_app())
    app = make_app({"transports": {"async": {"dsn": broker.dsn, "options": {"queue_name": f"{queue_name}-async"}}}})
    app.handler(lambda order: None, handles=Order)
    with run_worker_thread(app) as worker:
        wait_until(lambda: worker.counts.finished)
    assert (worker.counts.finished, worker.counts.failed) == (1, 0)


@pytest.mark.parametrize("broker", ["postgres", "redis"], indirect=True)
def test_reservation_of_crashed_producer_expires(create_harness):
    harness = create_harness(timeout=2)
    assert subprocess.run(**harness.build_python_options("-c", CRASHING_PRODUCER), timeout=90).returncode == 9
    assert is_sent(harness.app)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_message_of_a_killed_worker_resumes_before_its_successor(create_harness):
    harness = create_harness()
    worker = harness.start_worker()
    harness.wait_for_event("started", first := harness.send(1, Blocked, stamps=[KEY]))
    worker.kill()
    worker.wait()
    second = harness.send(1, stamps=[KEY])
    harness.unblock_handlers()
    assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=2)
    assert [entry.number for entry in harness.event_log.get_entries("done")] == first + second
    assert is_sent(harness.app)


@pytest.mark.parametrize("broker", ["postgres"], indirect=True)
def test_message_that_kills_its_workers_releases_key_on_final_failure(create_harness):
    harness = create_harness(retry={"max_retries": 0}, redeliver_timeout=1)
    harness.send(1, Poison, stamps=[KEY])
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=1, handled=0, failed=1)
    assert is_sent(harness.app)
