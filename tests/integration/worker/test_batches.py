import asyncio
import inspect
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import pytest
from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from stampbus import (
    App,
    ConfigError,
    DispatchAfterCurrentBusStamp,
    Envelope,
    HandledStamp,
    TransportError,
    UnrecoverableError,
)
from stampbus.testing import Harness
from stampbus.worker.batch_collector import BatchCollector
from tests.support.apps.feature_workload import Row
from tests.support.apps.simple import Order, Receipt, get_depth, run_worker, run_worker_thread
from tests.support.polling import wait_until
from tests.support.worker_harness import DeliveryCounts

LONG_WAIT_MS = 600_000
AFTER_CURRENT_BUS = DispatchAfterCurrentBusStamp()


@dataclass(frozen=True)
class Note:
    """Has no route."""


def create_batch_app(size, wait=LONG_WAIT_MS, *, max_retries=3, options=None, **app_options):
    transport = {
        "dsn": "in-memory://",
        "batch": {"size": size, "wait": wait},
        "retry_strategy": {"delay": 0, "max_retries": max_retries},
        "options": options,
    }
    buses = {"main": {"middleware": ["transaction"]}} if app_options else {}
    config = {"transports": {"async": transport}, "routing": {Order: "async", Receipt: "async"}, "buses": buses}
    return App(config, **app_options)


def get_numbers(messages):
    return [message.number for message in messages]


def list_failures(app):
    return [(failure.payload, failure.error_class) for failure in app.failures.find()]


def test_batch_runs_when_full_and_on_stop(create_app):
    app, sizes = create_app({"batch": {"size": 150, "wait": LONG_WAIT_MS}}), []
    app.handler(lambda orders: sizes.append(len(orders)), handles=list[Order])
    app.dispatch_many(map(Order, range(330)))
    run_worker(app, "async", limit=320)
    assert sizes == [150, 150, 20]
    wait_until(lambda: get_depth(app).ready == 10)


def test_partial_batch_runs_after_wait(create_app):
    app, calls = create_app({"batch": {"size": 100, "wait": 300}}), []
    app.handler(lambda orders: calls.append(time.monotonic()), handles=Sequence[Order])
    with run_worker_thread(app, "async"):
        sent_at = time.monotonic()
        app.dispatch(Order())
        assert wait_until(lambda: calls)[0] >= sent_at + 0.3


@pytest.mark.parametrize("concurrency", [1, 4])
def test_batch_outcomes_apply_per_message(create_app, concurrency):
    app, runs = create_app({"batch": {"size": 10, "wait": 20}}), []

    @app.handler
    async def index(orders: list[Order]):
        runs.extend(get_numbers(orders))
        errors = {3: KeyError("always"), 4: UnrecoverableError("never"), 5: asyncio.CancelledError()}
        return [errors.get(order.number, "fine") for order in orders]

    app.dispatch_many(map(Order, range(200)))
    run_worker(app, "async", limit=206, concurrency=concurrency)
    assert Counter(runs) == dict.fromkeys(range(200), 1) | {3: 4, 5: 4}
    assert sorted(error for _, error in list_failures(app)) == ["KeyError", "RuntimeError", "UnrecoverableError"]


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_batch_exception_fails_only_the_causing_message(error):
    app, calls = create_batch_app(3, max_retries=0), []

    @app.handler
    def index(orders: list[Order]):
        calls.append(get_numbers(orders))
        if Order(1) in orders:
            raise error

    app.dispatch_many(map(Order, range(3)))
    run_worker(app, limit=3)
    assert calls == [[0, 1, 2], [0], [1], [2]]
    assert [payload for payload, _ in list_failures(app)] == [b'{"number":1}']


def test_handler_timeout_applies_per_call():
    app = create_batch_app(30, max_retries=0, options={"handler_timeout": 1})
    app.handler(lambda orders: time.sleep(0.05) if len(orders) == 1 else 1 / 0, handles=list[Order])
    app.dispatch_many(map(Order, range(30)))
    run_worker(app, limit=30)
    assert (list_failures(app), get_depth(app)[:3]) == ([], (0, 0, 0))


def test_timed_out_batch_is_retried_per_message_and_skips_succeeded_handlers():
    app, calls, plain, release = create_batch_app(2, options={"handler_timeout": 1}), [], [], threading.Event()
    app.handler(lambda order: plain.append(order.number), handles=Order, name="plain")

    @app.handler
    def index(orders: list[Order]):
        calls.append(get_numbers(orders))
        if len(orders) > 1:
            release.wait(60)

    app.dispatch_many(map(Order, range(2)))
    assert run_worker(app).name == "STUCK_HANDLER"
    release.set()
    run_worker(app, limit=2)
    assert (calls, plain) == ([[0, 1], [0], [1]], [0, 1])


def test_retry_skips_succeeded_handlers():
    app, calls = create_batch_app(2), []
    app.handler(lambda order: calls.append(("plain", order.number)), handles=Order, name="plain")
    app.handler(lambda orders: calls.append(("steady", get_numbers(orders))), handles=list[Order], name="steady")

    @app.handler
    def fail_once(envelopes: list[Envelope[Order]]):
        calls.append(("shaky", [envelope.message.number for envelope in envelopes]))
        return [None, KeyError()] if len(envelopes) > 1 else None

    app.dispatch_many(map(Order, range(2)))
    run_worker(app, limit=3)
    assert calls == [("plain", 0), ("plain", 1), ("steady", [0, 1]), ("shaky", [0, 1]), ("shaky", [1])]


@pytest.mark.parametrize("deferring_handler", [Order, list[Order]], ids=["a plain handler", "a batch handler"])
def test_failed_deferred_message_does_not_retry_batch(deferring_handler):
    app, deferrals, indexed, notes = create_batch_app(2, 50), [], [], []

    def defer(orders):
        for order in orders if isinstance(orders, list) else [orders]:
            deferrals.append(order.number)
            app.dispatch(Note(), AFTER_CURRENT_BUS)

    app.handler(defer, handles=deferring_handler)
    app.handler(lambda orders: indexed.extend(get_numbers(orders)), handles=list[Order], name="index")
    app.handler(lambda note: notes.append(note) or 1 / (len(notes) > 1), handles=Note, name="fails once")
    app.dispatch_many(map(Order, range(2)))
    with run_worker_thread(app):
        wait_until(lambda: get_depth(app)[:3] == (0, 0, 0))
    assert (sorted(deferrals), sorted(indexed), len(notes), list_failures(app)) == ([0, 1], [0, 1], 3, [])


@pytest.mark.parametrize("obstacle", ["it cannot be encoded", "the broker is down"])
def test_unsendable_deferred_message_retries_whole_batch(monkeypatch, obstacle):
    app, noted = create_batch_app(3), []
    transport = app.reloader.endpoints["async"].transport

    @dataclass
    class Remark:
        number: int
        batch_size: int
        extra: object

    def fail_first_send(messages):
        monkeypatch.undo()
        raise TransportError("down")

    @app.handler
    def index(orders: list[Order]):
        for order in orders:
            extra = object() if obstacle == "it cannot be encoded" else None
            app.dispatch(Remark(order.number, len(orders), extra), AFTER_CURRENT_BUS)

    @app.handler
    def note(remark: Remark):
        assert remark.batch_size == 1
        noted.append(remark.number)

    app.dispatch_many(map(Order, range(3)))
    if obstacle == "the broker is down":
        monkeypatch.setattr(transport, "send", fail_first_send)
    with run_worker_thread(app):
        wait_until(lambda: get_depth(app)[:3] == (0, 0, 0))
    assert (sorted(noted), list_failures(app)) == ([0, 1, 2], [])


def test_nested_dispatch_failure_discards_deferred_messages():
    app = create_batch_app(2, max_retries=0)
    app.handler(lambda note: 1 / 0, handles=Note, name="fails")
    app.handler(lambda orders: (app.dispatch(Receipt(), AFTER_CURRENT_BUS), app.dispatch(Note())), handles=list[Order])
    app.dispatch_many(map(Order, range(2)))
    run_worker(app, limit=2)
    assert (len(list_failures(app)), get_depth(app)[:3]) == (2, (0, 0, 0))


@pytest.mark.parametrize("kind", [Session, AsyncSession])
def test_batch_call_is_one_transaction_and_rollback_discards_deferred_messages(tmp_path, kind):
    engine = create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=NullPool)
    async_engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop.db", poolclass=NullPool)
    sessions = sessionmaker(engine) if kind is Session else async_sessionmaker(async_engine)
    app, receipts = create_batch_app(3, max_retries=0, session_factory=sessions), []
    with engine.begin() as connection:
        connection.execute(text("create table rows (value)"))
    app.handler(lambda receipt: receipts.append(receipt.number), handles=Receipt)

    @app.handler
    async def store(orders: list[Order], session: kind):
        for order in orders:
            if inspect.isawaitable(pending := session.execute(text("insert into rows values (:number)"), vars(order))):
                await pending
            await app.adispatch(Receipt(order.number), AFTER_CURRENT_BUS)
        assert Order(1) not in orders

    app.dispatch_many(map(Order, range(6)))
    run_worker(app, limit=11)
    with engine.connect() as connection:
        assert connection.scalars(text("select value from rows")).all() == receipts == [0, 2, 3, 4, 5]


def test_idle_executor_runs_due_batch_of_busy_executor():
    app, called, recorded = create_batch_app(10, 200), threading.Event(), []
    app.handler(lambda orders: called.set(), handles=list[Order], name="batch")
    app.handler(lambda receipt: recorded.append(called.wait(20)), handles=Receipt, name="slow")
    with run_worker_thread(app, concurrency=2):
        for round_number in range(1, 4):
            called.clear()
            app.dispatch_many([Order(), Receipt()])
            wait_until(lambda count=round_number: len(recorded) == count)
    assert recorded == [True] * 3


def test_empty_collector_has_no_deadline():
    assert BatchCollector().get_seconds_until_due() is None


def test_batch_size_is_one_outside_worker():
    app, calls = create_batch_app(10), []
    app.handler(lambda messages: calls.append(messages) or ["done"], handles=list[Order | Note])
    assert app.dispatch(Note()).last(HandledStamp).result == "done"
    with Harness(app) as harness:
        app.dispatch_many(map(Order, range(2)))
        harness.drain()
    assert calls == [[Note()], [Order(0)], [Order(1)]]


@pytest.mark.parametrize("returned", [[], [None, None], 1])
def test_wrong_outcome_count_raises_error(returned):
    app = create_batch_app(10)
    app.handler(lambda orders: returned, handles=list[Order])
    with Harness(app) as harness:
        app.dispatch(Order())
        with pytest.raises(ConfigError, match="one outcome for each message"):
            harness.drain()


def handle_with_envelope(orders: list[Order], envelope: Envelope): ...
def handle_untyped_envelopes(envelopes: list[Envelope]): ...
def handle_untyped_list(orders: list): ...


@pytest.mark.parametrize("handler", [handle_with_envelope, handle_untyped_envelopes, handle_untyped_list])
def test_invalid_batch_signature_is_rejected(handler):
    with pytest.raises(ConfigError, match=handler.__name__):
        create_batch_app(10).handler(handler)


RECORDING_CONFIG = {"buses": {"main": {"middleware": ["record_middleware_exit"]}}}


def create_harness_with_pending_batch(create_harness):
    harness = create_harness({"batch": {"size": 100, "wait": LONG_WAIT_MS}}, config=RECORDING_CONFIG)
    worker = harness.start_worker()
    harness.sent.update(numbers := range(7))
    with closing(App(harness.config | {"buses": {"main": None}})) as producer:
        producer.dispatch_many(map(Row, numbers))
    harness.wait_for_event("passed", numbers)
    return harness, worker


@pytest.mark.parametrize("broker", ["postgres", "rabbitmq"], indirect=True)
def test_sigterm_flushes_pending_batch(create_harness):
    harness, _ = create_harness_with_pending_batch(create_harness)
    harness.stop_workers()
    assert (harness.count_deliveries(), harness.event_log.get_counts("batch")) == (
        DeliveryCounts(sent=7, handled=7),
        {7: 1},
    )
    assert harness.get_transport().depth().ready == 0


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_pending_batch_of_killed_worker_is_redelivered_without_attempt(create_harness):
    harness, worker = create_harness_with_pending_batch(create_harness)
    worker.kill()
    assert harness.drain_and_count() == DeliveryCounts(sent=7, handled=7)


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_poison_message_in_batch_fails_alone(create_harness):
    harness = create_harness(
        {"batch": {"size": 6, "wait": LONG_WAIT_MS}}, retry={"max_retries": 0}, redeliver_timeout=1
    )
    harness.send_all([harness.create_message(Row, kills_worker=index == 3) for index in range(6)])
    harness.start_worker()
    counts = harness.drain_and_count()
    assert (counts.handled, counts.failed, counts.lost) == (5, 1, 0)
    assert [failure.payload[:12] for failure in harness.list_failures()] == [b'{"number":3,']
