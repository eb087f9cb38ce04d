"""Messages deferred by a committed transaction or a finished handler survive later errors and cancellation."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar

import pytest
from sqlalchemy import event, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from stampbus import (
    BusNameStamp,
    ConfigError,
    DeduplicateStamp,
    DeferredDispatchError,
    DispatchAfterCurrentBusStamp,
    HandlerFailedError,
    TransportNamesStamp,
)
from stampbus.concurrency.attempt_state import current_caller
from tests.integration.middleware.test_outbox import create_engines, get_queued_numbers
from tests.support.apps.simple import (
    Order,
    Receipt,
    browse_frames,
    create_queued_app,
    get_depth,
    run_worker,
    sync_and_async,
)
from tests.support.polling import wait_until

AFTER = DispatchAfterCurrentBusStamp()


class TransactionalApp:
    """`joined` is in the application's database, and `async` is not."""

    def __init__(self, make_app, dsn, queue_name, is_async):
        self.session_class = type("ShopSession", (Session,), {})
        engine, async_engine = create_engines(dsn)
        factory = (
            async_sessionmaker(async_engine, sync_session_class=self.session_class)
            if is_async
            else sessionmaker(engine, class_=self.session_class)
        )
        config = {
            "transports": {"async": "in-memory://", "joined": {"dsn": dsn, "options": {"queue_name": queue_name}}},
            "routing": {Receipt: "async"},
            "default_bus": "main",
            "buses": {"main": {"middleware": ["outer", "transaction"]}, "plain": None},
        }
        self.app = make_app(config, session_factory=factory)
        self.middleware = lambda envelope, call_next: call_next(envelope)
        self.app.middleware(lambda envelope, call_next: self.middleware(envelope, call_next), name="outer")
        self.app.reloader.endpoints["joined"].transport.setup()

    def defer_on_order(self, *stamps):
        async def place_order(message: Order):
            await self.app.adispatch(Receipt(message.number), AFTER, *stamps)

        self.app.handler(place_order, bus="main")

    def get_ready_counts(self):
        return get_depth(self.app, "joined").ready, get_depth(self.app, "async").ready


@pytest.fixture(params=["sqlite-sync", "sqlite-async", "postgres-sync", "postgres-async"])
def shop(request, make_app, queue_name, tmp_path):
    database, mode = request.param.split("-")
    dsn = request.getfixturevalue("postgres_server").dsn if database == "postgres" else f"sqlite:///{tmp_path}/shop.db"
    return TransactionalApp(make_app, dsn, queue_name, mode == "async")


async def cancel_until_done(task):
    """As an anyio cancel scope does."""
    while task.cancel():
        await asyncio.sleep(0)


@sync_and_async
@pytest.mark.parametrize(
    ("names", "at_commit", "at_end"), [(["joined"], (1, 0), (1, 0)), (["async", "joined"], (1, 0), (1, 1))]
)
def test_deferred_message_is_committed_with_the_transaction(shop, dispatch, names, at_commit, at_end):
    shop.defer_on_order(TransportNamesStamp(names))
    counts = []
    event.listen(shop.session_class, "after_commit", lambda session: counts.append(shop.get_ready_counts()))
    dispatch(shop.app, Order())
    assert (counts[0], shop.get_ready_counts()) == (at_commit, at_end)


def test_failed_commit_discards_joined_and_other_deferred_messages(shop):
    shop.defer_on_order(TransportNamesStamp(["async", "joined"]))
    event.listen(shop.session_class, "before_commit", lambda session: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        shop.app.dispatch(Order())
    assert shop.get_ready_counts() == (0, 0)


@pytest.mark.parametrize(
    ("stamp", "expected"), [(TransportNamesStamp("async"), (0, 1)), (DeduplicateStamp("key"), (1, 0))]
)
def test_message_that_middleware_makes_unjoinable_is_sent_after_the_commit(shop, stamp, expected):
    shop.defer_on_order(TransportNamesStamp("joined"))
    shop.middleware = lambda envelope, call_next: call_next(
        envelope.with_stamps(stamp) if isinstance(envelope.message, Receipt) else envelope
    )
    counts = []
    event.listen(shop.session_class, "before_commit", lambda session: counts.append(shop.get_ready_counts()))
    shop.app.dispatch(Order())
    assert (counts[0], shop.get_ready_counts()) == ((0, 0), expected)


def test_rejected_deferred_message_does_not_roll_back_the_transaction(shop):
    shop.app.handler(
        lambda order: shop.app.dispatch_many([Receipt(0), Receipt(1)], AFTER, TransportNamesStamp("joined")),
        handles=Order,
    )
    shop.middleware = lambda envelope, call_next: 1 / envelope.message.number and call_next(envelope)
    with pytest.raises(DeferredDispatchError) as caught:
        shop.app.dispatch(Order())
    assert [undelivered.envelope.message for undelivered in caught.value.undelivered] == [Receipt(0)]
    assert shop.get_ready_counts() == (1, 0)


@pytest.mark.parametrize("event_name", ["before_commit", "after_commit"])
def test_cancellation_during_the_commit_does_not_drop_deferred_messages(shop, event_name):
    shop.defer_on_order()

    async def main():
        task, loop = asyncio.create_task(shop.app.adispatch(Order())), asyncio.get_running_loop()
        is_cancelled = threading.Event()

        def cancel_task():
            task.cancel()
            loop.call_soon(is_cancelled.set)

        @event.listens_for(shop.session_class, event_name, once=True)
        def cancel_dispatch(session):
            loop.call_soon_threadsafe(cancel_task)
            is_cancelled.wait(0 if threading.current_thread() is threading.main_thread() else 30)

        await asyncio.to_thread(is_cancelled.wait, 30)
        await cancel_until_done(task)
        assert task.cancelled()

    asyncio.run(main())
    wait_until(lambda: shop.get_ready_counts() == (0, 1))


@pytest.mark.parametrize("error", [OSError(), KeyboardInterrupt()])
def test_error_after_the_commit_does_not_drop_deferred_messages(shop, error):
    shop.defer_on_order()

    def raise_after_order(envelope, call_next):
        result = call_next(envelope)
        if isinstance(envelope.message, Order):
            raise error
        return result

    shop.middleware = raise_after_order
    with pytest.raises(type(error)):
        shop.app.dispatch(Order())
    assert shop.get_ready_counts() == (0, 1)


def test_failed_caller_drops_its_own_deferred_messages_but_not_those_of_a_committed_transaction(shop):
    shop.defer_on_order()

    @shop.app.handler(bus="plain")
    def check_out(message: Order):
        shop.app.dispatch(Receipt(1), AFTER)
        shop.app.dispatch(Order(2))
        assert get_queued_numbers(shop.app) == []
        raise OSError

    with pytest.raises(HandlerFailedError, match="OSError"):
        shop.app.bus("plain").dispatch(Order())
    assert get_queued_numbers(shop.app) == [2]


def test_cancellation_takes_effect_after_the_deferred_messages_are_handled():
    app, handled = create_queued_app(routing={}), []
    app.handler(lambda order: app.dispatch_many([Receipt(1), Receipt(2)], AFTER), handles=Order)

    async def main():
        has_started = asyncio.Event()

        @app.handler
        async def send_receipt(message: Receipt):
            has_started.set()
            await asyncio.sleep(0.01)
            handled.append(message.number)

        task = asyncio.create_task(app.adispatch(Order()))
        await has_started.wait()
        await cancel_until_done(task)
        assert task.cancelled()

    asyncio.run(main())
    assert handled == [1, 2]


def test_hung_deferred_handler_is_cancelled_and_routed_messages_are_still_sent(monkeypatch, caplog):
    monkeypatch.setattr("stampbus.concurrency.greenlet_bridge._SHIELD_SECONDS", 0.01)
    app = create_queued_app(routing={Receipt: "async"})

    async def main():
        has_started = asyncio.Event()

        @app.handler
        async def place_order(message: Order):
            if message.number == 1:
                return await app.adispatch_many([Order(2), Receipt(3)], AFTER)
            has_started.set()
            return await asyncio.Event().wait()

        task = asyncio.create_task(app.adispatch(Order(1)))
        await has_started.wait()
        await cancel_until_done(task)

    asyncio.run(main())
    assert get_queued_numbers(app) == [3]
    assert "The deferred Order failed" in caplog.text


@pytest.mark.parametrize(("is_failing", "expected"), [(False, [1, 2]), (True, [])])
def test_def_handler_that_outlives_cancelled_adispatch_dispatches_deferred_on_success(is_failing, expected):
    app, has_started, is_released = create_queued_app(routing={Receipt: "async"}), threading.Event(), threading.Event()

    @app.handler
    def place_order(message: Order):
        app.dispatch(Receipt(1), AFTER)
        has_started.set()
        is_released.wait(30)
        app.dispatch(Receipt(2), AFTER)
        has_started.clear()
        if is_failing:
            raise OSError

    async def main():
        task = asyncio.create_task(app.adispatch(Order()))
        await asyncio.to_thread(has_started.wait, 30)
        await cancel_until_done(task)

    asyncio.run(main())
    assert get_queued_numbers(app) == []
    is_released.set()
    wait_until(lambda: not has_started.is_set() and get_queued_numbers(app) == expected)


def test_cancellation_in_later_handler_keeps_earlier_deferred_messages():
    app = create_queued_app(routing={Receipt: "async"})
    app.handler(lambda order: app.dispatch(Receipt(1), AFTER), handles=Order)

    @app.handler
    async def cancel_itself(message: Order):
        await app.adispatch(Receipt(2), AFTER)
        asyncio.current_task().cancel()
        await asyncio.sleep(30)

    with suppress(asyncio.CancelledError):
        asyncio.run(app.adispatch(Order()))
    assert get_queued_numbers(app) == [1]


@pytest.mark.parametrize("stamps", [[AFTER], []], ids=["deferred", "immediate"])
def test_forked_child_is_outside_the_dispatch_and_the_transaction_of_its_parent(shop, stamps):
    def dispatch_receipt():
        shop.app.dispatch(Receipt(), TransportNamesStamp("joined"), *stamps)
        os._exit(0)

    @shop.app.handler
    def fork_child(message: Order):
        child = multiprocessing.get_context("fork").Process(target=dispatch_receipt)
        child.start()
        child.join(30)
        assert (child.exitcode, shop.get_ready_counts()) == (0, (1, 0))

    shop.app.dispatch(Order())
    assert shop.get_ready_counts() == (1, 0)


@sync_and_async
def test_deferred_message_has_the_context_variables_of_the_call_that_deferred_it(dispatch):
    app, tenant, seen = create_queued_app(routing={}), ContextVar("tenant", default=None), []

    @app.handler
    def place_order(message: Order):
        for number in (1, 2):
            token = tenant.set(f"tenant-{number}")
            app.dispatch(Receipt(number), AFTER)
            tenant.reset(token)

    @app.handler
    async def send_receipt(message: Receipt):
        seen.append(tenant.get())
        tenant.set("leaked")

    dispatch(app, Order())
    assert (seen, tenant.get()) == (["tenant-1", "tenant-2"], None)


def test_deferred_message_stays_on_a_bus_without_bus_name_middleware():
    middleware = ["dispatch_after_current_bus", "send_message", "handle_message"]
    buses = {"main": None, "events": {"default_middleware": False, "middleware": middleware}}
    app, seen = create_queued_app(routing={}, default_bus="main", buses=buses), []
    app.handler(lambda order: app.bus("events").dispatch(Receipt(), AFTER), handles=Order, name="defer")
    app.handler(seen.append, handles=Receipt, bus="events", name="record")
    app.dispatch(Order())
    assert seen == [Receipt()]


def test_deferring_stamp_that_a_later_middleware_adds_is_rejected():
    app = create_queued_app(buses={"main": {"middleware": ["add_stamp"]}})
    app.middleware(lambda envelope, call_next: call_next(envelope.with_stamps(AFTER)), name="add_stamp")
    with pytest.raises(ConfigError, match="before the middleware that added the stamp"):
        app.dispatch(Order())


@pytest.mark.parametrize("is_nested", [False, True], ids=["transaction", "savepoint"])
def test_repeated_cancellation_does_not_interrupt_the_rollback(make_app, tmp_path, is_nested):
    engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/shop.db")
    app = make_app({"buses": {"main": {"middleware": ["transaction"]}}}, session_factory=async_sessionmaker(engine))
    has_started, invalidations = asyncio.Event(), []
    event.listen(engine.sync_engine, "invalidate", lambda *arguments: invalidations.append(arguments))

    @app.handler
    async def send_receipt(message: Receipt, session: AsyncSession):
        await session.execute(text("insert into log values ('receipt')"))
        has_started.set()
        await asyncio.Event().wait()

    async def cancel_receipt():
        task = asyncio.create_task(app.adispatch(Receipt()))
        await has_started.wait()
        await cancel_until_done(task)

    @app.handler
    async def place_order(message: Order, session: AsyncSession):
        await session.execute(text("insert into log values ('order')"))
        await cancel_receipt()

    async def main():
        try:
            async with engine.begin() as connection:
                await connection.execute(text("create table log (entry text)"))
            await (app.adispatch(Order()) if is_nested else cancel_receipt())
            assert (engine.pool.checkedout(), invalidations) == (0, [])
            async with engine.connect() as connection:
                return list(await connection.scalars(text("select entry from log")))
        finally:
            await engine.dispose()

    assert asyncio.run(main()) == (["order"] if is_nested else [])


def test_commit_has_its_own_handler_timeout(make_app):
    class SlowSession(AsyncSession):
        async def commit(self):
            await asyncio.sleep(1.2)

    transport = {"dsn": "in-memory://", "options": {"handler_timeout": 60}}
    buses = {"producer": None, "main": {"middleware": ["transaction", "exhaust_timeout"]}}
    config = {"transports": {"async": transport}, "routing": {"*": "async"}, "default_bus": "main", "buses": buses}
    app = make_app(config, session_factory=async_sessionmaker(class_=SlowSession))

    @app.middleware
    def exhaust_timeout(envelope, call_next):
        current_caller.get().timeout_started_at -= 60
        return call_next(envelope)

    @app.handler
    async def place_order(message: Order):
        pass

    app.bus("producer").dispatch(Order(), BusNameStamp("main"))
    run_worker(app, limit=1)
    assert browse_frames(app) == []


KILLED_AFTER_COMMIT = """
import os, signal, sys
from sqlalchemy import create_engine, event
from sqlalchemy.orm import sessionmaker
from stampbus import App, DispatchAfterCurrentBusStamp
from tests.support.apps.simple import Order, Receipt

dsn, queue_name = sys.argv[1:]
factory = sessionmaker(create_engine(dsn.replace("postgresql:", "postgresql+psycopg:")))
event.listen(factory, "after_commit", lambda session: os.kill(os.getpid(), signal.SIGKILL))
transports = {"joined": {"dsn": dsn, "options": {"queue_name": queue_name}}}
buses = {"main": {"middleware": ["transaction"]}}
app = App({"transports": transports, "routing": {Receipt: "joined"}, "buses": buses}, session_factory=factory)
app.handler(lambda order: app.dispatch(Receipt(), DispatchAfterCurrentBusStamp()), handles=Order)
app.dispatch(Order())
"""


@pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)
def test_deferred_message_survives_sigkill_after_the_commit(make_app, broker, queue_name, pytestconfig):
    command = [sys.executable, "-c", KILLED_AFTER_COMMIT, broker.dsn, queue_name]
    assert subprocess.run(command, cwd=pytestconfig.rootpath, timeout=90).returncode == -signal.SIGKILL
    assert TransactionalApp(make_app, broker.dsn, queue_name, is_async=False).get_ready_counts() == (1, 0)
