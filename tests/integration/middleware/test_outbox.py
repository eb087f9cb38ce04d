import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context

import pytest
from sqlalchemy import NullPool, create_engine, event
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from stampbus import (
    ConfigError,
    DeduplicateStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    Envelope,
    HandlerFailedError,
    MessageIdStamp,
    SentStamp,
    StampbusError,
    TransportError,
)
from stampbus.middleware.sessions.sqlalchemy import SqlAlchemyConnection
from stampbus.testing import Harness
from tests.integration.conftest import reload_config
from tests.support.apps.simple import Order, Receipt, browse_frames, get_depth, run_worker, sync_and_async
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy
from tests.support.worker_harness import DeliveryCounts

TRANSACTIONAL = {"default_bus": "main", "buses": {"main": {"middleware": ["transaction"]}, "plain": None}}


def create_engines(dsn):
    url = dsn.replace("postgresql:", "postgresql+psycopg:")
    async_url = url.replace("sqlite:", "sqlite+aiosqlite:")
    return create_engine(url, poolclass=NullPool), create_async_engine(async_url, poolclass=NullPool)


class AppFactory:
    """An app whose queue is in its own database, or is the harness's substitute for one that is."""

    def __init__(self, make_app, dsn, queue_name):
        self.engine, self.async_engine = create_engines(dsn)
        self._make_app = make_app
        transport = {"dsn": dsn, "options": {"queue_name": queue_name}}
        self._config = {"transports": {"async": transport}, "routing": {Receipt: "async"}}

    def create_app(self, session_factory=None):
        config = self._config | (TRANSACTIONAL if session_factory else {})
        return self._make_app(config, session_factory=session_factory)


@pytest.fixture(params=["sqlite", "postgres", "harness"])
def backend(request):
    return request.param


@pytest.fixture
def app_factory(request, backend, make_app, queue_name, tmp_path):
    dsn = request.getfixturevalue("postgres_server").dsn if backend == "postgres" else f"sqlite:///{tmp_path}/shop.db"
    return AppFactory(make_app, dsn, queue_name)


@pytest.fixture
def create_app(app_factory, backend, request):
    def create_app(session_factory=None):
        app = app_factory.create_app(session_factory)
        if backend == "harness":
            request.addfinalizer(Harness(app).__enter__().__exit__)
        return app

    return create_app


@pytest.fixture
def engine(app_factory):
    return app_factory.engine


@pytest.fixture
def async_engine(app_factory):
    return app_factory.async_engine


@pytest.fixture(params=["sync sessions", "async sessions"])
def session_factory(request, engine, async_engine):
    return sessionmaker(engine) if request.param == "sync sessions" else async_sessionmaker(async_engine)


def get_queued_numbers(app):
    return sorted(int(frame.body.removeprefix(b'{"number":')[:-1]) for frame in browse_frames(app))


@sync_and_async
@pytest.mark.parametrize("session_type", ["session", "scoped session", "connection"])
def test_only_committed_messages_are_sent(create_app, engine, dispatch, session_type):
    app = create_app()
    session = {"session": sessionmaker(engine), "connection": engine.connect}.get(session_type)
    session = session() if session else scoped_session(sessionmaker(engine))
    with app.outbox(session):
        dispatch(app, Receipt(1))
        session.rollback()
        assert dispatch(app, Receipt(2)).last(SentStamp) == SentStamp("async")
        app.dispatch_many([Receipt(3), Receipt(4)])
        assert get_queued_numbers(app) == []
        session.commit()
        dispatch(app, Receipt(5))
    session.close()
    app.dispatch(Receipt(6))
    assert get_queued_numbers(app) == [2, 3, 4, 6]


@pytest.mark.parametrize("session_type", ["session", "scoped session", "connection"])
def test_async_transaction_accepts_concurrent_dispatches(create_app, async_engine, session_type):
    app = create_app()

    async def handle_request():
        session = {
            "session": lambda: AsyncSession(async_engine),
            "scoped session": lambda: async_scoped_session(async_sessionmaker(async_engine), asyncio.current_task),
            "connection": async_engine.connect,
        }[session_type]()
        session = await session if session_type == "connection" else session
        with app.outbox(session):
            await asyncio.gather(*(app.adispatch(Receipt(number)) for number in range(5)))
            await session.commit()
            await app.adispatch_many([Receipt(9)])
            await session.rollback()
        await session.close()

    asyncio.run(handle_request())
    assert get_queued_numbers(app) == [0, 1, 2, 3, 4]


def test_task_that_outlives_outbox_block_sends_immediately(create_app, async_engine):
    app = create_app()

    async def handle_request():
        async with AsyncSession(async_engine) as session:
            with app.outbox(session):
                task = asyncio.create_task(app.adispatch(Receipt(1)))
            await task

    asyncio.run(handle_request())
    assert get_queued_numbers(app) == [1]


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_outbox_exit_waits_for_inserting_thread(create_app, engine, monkeypatch):
    app, inserting, execute = create_app(), threading.Event(), SqlAlchemyConnection.execute

    def delay_insert(connection, statement, /, **parameters):
        if "INSERT INTO" in statement:
            inserting.set()
            time.sleep(0.1)
        return execute(connection, statement, **parameters)

    monkeypatch.setattr(SqlAlchemyConnection, "execute", delay_insert)
    with ThreadPoolExecutor() as pool, Session(engine) as session, session.begin(), app.outbox(session):
        send_future = pool.submit(copy_context().run, app.dispatch, Receipt(1))
        assert inserting.wait(30)
    assert (send_future.exception(), get_queued_numbers(app)) == (None, [1])


@pytest.mark.parametrize("error_class", [None, KeyError])
def test_outbox_exit_in_coroutine_fails_unfinished_dispatches(create_app, async_engine, error_class):
    app, tasks = create_app(), []

    async def leave_early(session):
        with app.outbox(session):
            tasks.extend(asyncio.create_task(app.adispatch(Receipt(number))) for number in range(3))
            await asyncio.sleep(0)
            if error_class:
                raise error_class

    async def handle_request():
        async with AsyncSession(async_engine) as session:
            with pytest.raises(error_class or StampbusError, match=None if error_class else "Await it before"):
                await leave_early(session)
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(handle_request())] == [TransportError] * 3
    assert get_queued_numbers(app) == []


@pytest.mark.parametrize("bus", ["main", "plain"])
@pytest.mark.parametrize("is_committed", [True, False])
def test_unfinished_dispatch_commits_and_rolls_back_with_its_handler(create_app, async_engine, bus, is_committed):
    app, tasks = create_app(async_sessionmaker(async_engine)), []

    @app.handler
    async def place_order(order: Order):
        tasks.extend(asyncio.create_task(app.bus(bus).adispatch(Receipt(number))) for number in range(3))
        await asyncio.sleep(0)
        assert is_committed

    async def handle_request():
        with nullcontext() if is_committed else pytest.raises(HandlerFailedError):
            await app.adispatch(Order())
        await asyncio.gather(*tasks)

    asyncio.run(handle_request())
    assert get_queued_numbers(app) == ([0, 1, 2] if is_committed else [])


def test_autocommit_connection_is_rejected(create_app, engine, async_engine):
    app = create_app()

    async def handle_request():
        async with AsyncSession(async_engine.execution_options(isolation_level="AUTOCOMMIT")) as session:
            with app.outbox(session):
                await app.adispatch(Receipt(1))

    with pytest.raises(ConfigError, match="AUTOCOMMIT"):
        asyncio.run(handle_request())
    with (
        engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection,
        app.outbox(connection),
        pytest.raises(ConfigError, match="AUTOCOMMIT"),
    ):
        app.dispatch(Receipt(2))
    assert get_queued_numbers(app) == []


@pytest.mark.parametrize("backend", ["sqlite"])
def test_sqlite_engine_with_begin_listener_is_not_autocommit(create_app, engine):
    app = create_app()
    event.listen(engine, "connect", lambda driver, _: setattr(driver, "isolation_level", None))
    event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    with engine.connect() as connection, app.outbox(connection):
        app.dispatch(Receipt(1))
        connection.rollback()
        app.dispatch(Receipt(2))
        connection.commit()
    assert get_queued_numbers(app) == [2]


def test_ambiguous_relative_sqlite_path_is_rejected(make_app, tmp_path, monkeypatch):
    config = {"transports": {"async": "sqlite:///shop.db"}, "routing": {"tests.support.apps.simple.Receipt": "async"}}
    (tmp_path / "stampbus.yaml").write_text(str(config | {"buses": {"main": {"middleware": ["transaction"]}}}))
    (tmp_path / "web").mkdir()
    monkeypatch.chdir(tmp_path / "web")
    app = make_app(tmp_path / "stampbus.yaml", session_factory=sessionmaker(create_engines("sqlite:///shop.db")[0]))
    app.handler(lambda order: app.dispatch(Receipt()), handles=Order)
    with pytest.raises(HandlerFailedError, match="Give the engine an absolute path"):
        app.dispatch(Order())
    assert get_queued_numbers(app) == []


def test_savepoint_rollback_discards_its_messages(create_app, engine):
    app = create_app()
    with Session(engine) as session, session.begin(), app.outbox(session):
        app.dispatch(Receipt(1))
        with suppress(KeyError), session.begin_nested():
            app.dispatch(Receipt(2))
            with session.begin_nested():
                app.dispatch(Receipt(3))
            raise KeyError
        with session.begin_nested():
            app.dispatch(Receipt(4))
    assert get_queued_numbers(app) == [1, 4]


@sync_and_async
def test_transactional_handler_sends_only_on_commit(create_app, session_factory, dispatch):
    app = create_app(session_factory)

    @app.handler
    async def place_order(order: Order):
        buses = (app, app.bus("plain"), app, app.bus("plain"))
        await asyncio.gather(*(bus.adispatch(Receipt(order.number)) for bus in buses))
        await app.adispatch_many([Receipt(order.number)])
        assert order.number != 2

    dispatch(app, Order(1))
    with pytest.raises(HandlerFailedError):
        dispatch(app, Order(2))
    assert get_queued_numbers(app) == [1] * 5


def test_transactional_bus_sends_without_outer_transaction(create_app, session_factory):
    app = create_app(session_factory)
    app.dispatch(Receipt(1))
    app.dispatch_many([Receipt(2), Receipt(3)])
    app.dispatch(Receipt(4), DeduplicateStamp("key"))
    assert get_queued_numbers(app) == [1, 2, 3, 4]


def test_outbox_session_takes_precedence_over_bus_transaction(create_app, engine):
    app = create_app(sessionmaker(engine))
    with Session(engine) as session, app.outbox(session):
        app.dispatch(Receipt(1))
    assert get_queued_numbers(app) == []


def test_unique_message_in_transaction_must_be_deferred(create_app, engine):
    app = create_app(sessionmaker(engine))

    @app.handler
    def place_order(order: Order):
        with pytest.raises(ConfigError, match="DispatchAfterCurrentBusStamp"):
            app.dispatch(Receipt(1), DeduplicateStamp("key"))
        app.dispatch(Receipt(2), DeduplicateStamp("key"), DispatchAfterCurrentBusStamp())

    app.dispatch(Order())
    assert get_queued_numbers(app) == [2]


@pytest.mark.parametrize("has_harness", [False, True])
def test_broker_without_outbox_is_rejected_in_outbox_block(make_app, redis_server, has_harness):
    app = make_app({"transports": {"async": redis_server.dsn}, "routing": {"*": "async"}})
    with (
        Harness(app) if has_harness else nullcontext(),
        Session(create_engine("sqlite://")) as session,
        app.outbox(session),
        pytest.raises(ConfigError, match="Add an SQL transport"),
    ):
        app.dispatch(Order())


def test_outbox_rejects_engine(make_app):
    with pytest.raises(ConfigError, match="session or connection, not Engine"):
        make_app({}).outbox(create_engine("sqlite://")).__enter__()


@pytest.fixture
def relayed_app(make_app, redis_server, queue_name, tmp_path):
    broker = {"dsn": redis_server.dsn, "outbox": "outbox", "options": {"queue_name": queue_name}}
    transports = {"async": broker, "outbox": f"sqlite:///{tmp_path}/shop.db"}
    return make_app({"transports": transports, "routing": {"*": "async"}})


def test_relayed_message_keeps_its_id_and_its_delay(relayed_app, tmp_path):
    app, seen = relayed_app, []

    @app.handler
    def place_order(order: Order, envelope: Envelope):
        seen.append(envelope.last(MessageIdStamp))

    with create_engines(f"sqlite:///{tmp_path}/shop.db")[0].begin() as connection, app.outbox(connection):
        sent = app.dispatch(Order(1))
        app.dispatch(Order(2), DelayStamp(60_000))
    assert (get_depth(app, "outbox")[:3], get_depth(app).ready) == ((1, 0, 1), 0)
    run_worker(app, "outbox", limit=1)
    assert (seen, get_depth(app, "outbox")[:3]) == ([], (0, 0, 1))
    run_worker(app, "async", limit=1)
    assert seen == [sent.last(MessageIdStamp)]


def test_worker_relays_only_messages_of_committed_attempt(make_app, redis_server, queue_name, tmp_path):
    database, attempts, receipts = f"sqlite:///{tmp_path}/shop.db", [], []
    broker = {"dsn": redis_server.dsn, "outbox": "outbox", "options": {"queue_name": queue_name}}
    transports = {"async": broker | {"retry_strategy": {"delay": 0}}, "outbox": database}
    config = {"transports": transports, "routing": {"*": "async"}} | TRANSACTIONAL
    app = make_app(config, session_factory=sessionmaker(create_engines(database)[0]))
    app.handler(lambda receipt: receipts.append(receipt), handles=Receipt)

    @app.handler
    def place_order(order: Order):
        attempts.append(order)
        app.dispatch(Receipt(len(attempts)))
        assert len(attempts) == 3

    app.dispatch_many([Order()])
    run_worker(app, "outbox", "async", limit=5)
    assert (receipts, get_depth(app)[:3], get_depth(app, "outbox")[:3]) == ([Receipt(3)], (0, 0, 0), (0, 0, 0))


def test_outbox_in_another_database_is_rejected(relayed_app):
    with (
        Session(create_engine("sqlite://")) as session,
        relayed_app.outbox(session),
        pytest.raises(ConfigError, match="The outbox 'outbox' is not in the database"),
    ):
        relayed_app.dispatch(Order())


def test_harness_records_relayed_message_after_commit(relayed_app):
    with Harness(relayed_app) as harness, Session(create_engine("sqlite://")) as session, relayed_app.outbox(session):
        relayed_app.dispatch(Order(1))
        session.rollback()
        relayed_app.dispatch(Order(2))
        assert harness.sent() == []
        session.commit()
        assert harness.sent() == harness.sent(transport="async") == [Order(2)]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_committed_messages_survive_broker_outage_and_relay_kill(make_harness, broker, postgres_server):
    with Proxy(broker) as proxy:
        harness = make_harness(proxy.dsn, transports=("work", "outbox"), failure_dsn=postgres_server.dsn)
        harness.config["transports"]["outbox"]["dsn"] = postgres_server.dsn
        harness.config["transports"]["work"]["outbox"] = "outbox"
        reload_config(harness)
        proxy.refuse_connections()
        with Session(create_engines(postgres_server.dsn)[0]) as session, harness.app.outbox(session):
            harness.send(30)
            session.commit()
            harness.app.dispatch(harness.create_message())
        relay = harness.start_worker()
        wait_until(lambda: harness.get_transport("outbox").depth().in_flight == 30, 90)
        relay.kill()
        relay.wait()
        proxy.recover()
        assert harness.drain_and_count() == DeliveryCounts(sent=30, handled=30)
        assert harness.event_log.get_counts("done").keys() == harness.sent
        assert harness.get_transport("outbox").depth()[:3] == (0, 0, 0)
