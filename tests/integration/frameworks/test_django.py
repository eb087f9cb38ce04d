import asyncio
import threading
from collections import Counter
from contextlib import closing, nullcontext, suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import DatabaseError, transaction

from stampbus import ConfigError, DispatchAfterCurrentBusStamp, HandlerFailedError, TransportError
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, get_depth, run_worker, run_worker_thread, sync_and_async
from tests.support.databases import DjangoDatabase
from tests.support.polling import wait_until

pytestmark = pytest.mark.parametrize("database", ["django"], indirect=True)
postgres_only = pytest.mark.parametrize("database_dsn", ["postgres"], indirect=True)


@pytest.fixture
def create_app(make_app, database):
    """The queue is in the application's database. The default bus has `transaction`, and the bus `plain` does not."""

    def create_app(routing=None, **options):
        transport = {"dsn": database.dsn, "options": options, "retry_strategy": {"max_retries": 0}}
        buses = {"main": {"middleware": ["transaction"]}, "plain": None}
        config = {"transports": {"async": transport}, "routing": routing or {Receipt: "async"}, "buses": buses}
        return make_app(config | {"default_bus": "main"}, session_factory=database.session_factory)

    return create_app


@pytest.mark.parametrize("has_harness", [False, True])
def test_outbox_follows_commits_rollbacks_and_savepoints(create_app, database, has_harness):
    app, connection = create_app(), database.session_factory()
    bus = app.bus("plain")
    with Harness(app) if has_harness else nullcontext(), app.outbox(connection):
        with suppress(KeyError), transaction.atomic(database.alias):
            bus.dispatch(Receipt(1))
            bus.dispatch(Receipt(2))
            raise KeyError
        with transaction.atomic(database.alias):
            bus.dispatch(Receipt(3))
            with suppress(KeyError), transaction.atomic(database.alias):
                bus.dispatch(Receipt(4))
                raise KeyError
            async_to_sync(bus.adispatch)(Receipt(5))
            assert get_depth(app).ready == 0
        with pytest.raises(ConfigError, match=r"inside transaction\.atomic"):
            bus.dispatch(Receipt(6))
        assert get_depth(app).ready == 2


@postgres_only
def test_rejected_insert_does_not_quote_payload(create_app, database):
    app = create_app()
    app.get_transport("async").setup()
    database.execute("ALTER TABLE stampbus_messages ADD CHECK (length(payload) < 3)")
    with (
        pytest.raises(TransportError, match=r'check constraint "\w+"$'),
        transaction.atomic(database.alias),
        app.outbox(database.session_factory()),
    ):
        app.dispatch(Receipt())


@sync_and_async
@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
def test_handler_commits_with_its_messages(create_app, database, dispatch, is_async):
    app = create_app()

    def place_order(order: Order):
        database.record_effect("order", order.number)
        app.dispatch(Receipt(order.number))
        app.dispatch(Receipt(order.number), DispatchAfterCurrentBusStamp())
        assert order.number == 1

    async def place_order_async(order: Order):
        await database.effects.acreate(kind="order", number=order.number)
        await asyncio.gather(app.adispatch(Receipt(order.number)), app.bus("plain").adispatch(Receipt(order.number)))
        assert order.number == 1

    app.handler(place_order_async if is_async else place_order)
    dispatch(app, Order(1))
    with pytest.raises(HandlerFailedError, match="AssertionError"):
        dispatch(app, Order(2))
    assert (database.count_effects(), get_depth(app).ready) == (Counter([("order", 1)]), 2)


def test_nested_handlers_of_async_handler_share_its_transaction(create_app, database):
    app = create_app({Order: "async"})

    @app.handler
    def print_receipt(receipt: Receipt):
        database.record_effect("receipt", receipt.number)
        assert receipt.number % 10 != 3

    @app.handler
    async def place_order(order: Order):
        buses = {1: app, 2: app.bus("plain"), 3: app}
        dispatches = [bus.adispatch(Receipt(order.number + offset)) for offset, bus in buses.items()]
        await asyncio.gather(*dispatches, return_exceptions=True)
        assert order.number == 10

    app.dispatch_many([Order(10), Order(20)])
    run_worker(app, "async", limit=2)
    assert database.count_effects() == Counter([("receipt", 11), ("receipt", 12)])


def test_dispatch_from_unrelated_thread_is_rejected(create_app):
    app = create_app()

    @app.handler
    async def place_order(order: Order):
        await asyncio.to_thread(app.dispatch, Receipt())

    with pytest.raises(HandlerFailedError, match="belongs to another thread"):
        app.dispatch(Order())
    assert get_depth(app).ready == 0


@postgres_only
def test_handler_timeout_rolls_back_async_handler(create_app, database):
    app = create_app({Order: "async"}, handler_timeout=0.3)

    @app.handler
    async def place_order(order: Order):
        await database.effects.acreate(kind="order", number=order.number)
        await asyncio.Event().wait()

    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    assert [failure.error_class for failure in app.failures.find()] == ["HandlerTimeoutError"]
    database.execute("DELETE FROM effects")  # Would miss an uncommitted row, which the next statement waits for.
    database.execute("ALTER TABLE effects ADD CHECK (false)")


@postgres_only
def test_swallowed_database_error_fails_dispatch(create_app, database):
    app = create_app()

    @app.handler
    def place_order(order: Order):
        database.record_effect("order", order.number)
        with suppress(DatabaseError), database.session_factory().cursor() as cursor:
            cursor.execute("SELECT 1 / 0")

    with pytest.raises(transaction.TransactionManagementError, match="cannot commit"):
        app.dispatch(Order())
    assert not database.count_effects()


@postgres_only
@pytest.mark.parametrize("thread", ["executor", "batch", "pool", "sync_to_async", "default executor", "transaction"])
def test_terminated_connection_costs_no_attempt(make_app, database, thread):
    with closing(DjangoDatabase(database.dsn, CONN_MAX_AGE=600, CONN_HEALTH_CHECKS=True)) as persistent:
        transport = {"dsn": "in-memory://", "retry_strategy": {"max_retries": 0}, "batch": {"size": 1}}
        bus = {"middleware": ["transaction"] if thread == "transaction" else []}
        config = {"transports": {"async": transport}, "routing": {Order: "async"}, "buses": {"main": bus}}
        app, backend_ids = make_app(config, session_factory=persistent.session_factory), []

        def query_backend_id(_):
            with persistent.session_factory().cursor() as cursor:
                cursor.execute("SELECT pg_backend_pid()")
                backend_id = cursor.fetchone()[0]
            transaction.on_commit(lambda: backend_ids.append(backend_id), persistent.alias)

        async def query_on_thread(order):
            if thread == "pool":
                await app.adispatch(Receipt())
            else:
                await sync_to_async(query_backend_id, thread_sensitive=thread != "default executor")(order)

        app.handler(query_backend_id, handles=Receipt, name="nested")
        handler = query_backend_id if thread in ("executor", "batch") else query_on_thread
        app.handler(handler, handles=list[Order] if thread == "batch" else Order)
        with run_worker_thread(app, "async"):
            # A pool uses its idle threads in turn, so continue until a terminated connection's thread is reused.
            for count in range(1, 13):
                app.dispatch(Order())
                wait_until(lambda count=count: len(backend_ids) == count or list(app.failures.find()))
                assert list(app.failures.find()) == []
                database.execute(f"SELECT pg_terminate_backend({backend_ids[-1]})")
                wait_until(lambda: not database.execute(f"SELECT FROM pg_stat_activity WHERE pid = {backend_ids[-1]}"))


@postgres_only
def test_attempt_does_not_close_connection_of_concurrent_attempt(make_app, database):
    app = make_app({"transports": {"async": {"dsn": "in-memory://"}}, "routing": {"*": "async"}})
    database.execute("INSERT INTO effects (number) VALUES (1), (2), (3)")
    is_iterating, numbers, receipts = threading.Event(), [], []

    @app.handler
    async def iterate_effects(order: Order):
        async for effect in database.effects.order_by("number").aiterator(chunk_size=1):
            numbers.append(effect.number)
            is_iterating.set()
            await asyncio.to_thread(wait_until, lambda: len(receipts) == 2)

    @app.handler
    async def count_effects(receipt: Receipt):
        receipts.append(await database.effects.acount())

    with run_worker_thread(app, "async", concurrency=2):
        app.dispatch(Order())
        assert is_iterating.wait(30)
        app.dispatch_many([Receipt(), Receipt()])
        wait_until(lambda: len(numbers) >= 3)
    assert numbers == [1, 2, 3]
