"""A body that is stored in a transaction is deleted only if that certainly rolls back."""

import asyncio
import gc
import json
from contextlib import closing, suppress

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from stampbus import App, HandlerFailedError, JobStatus, TransportNamesStamp
from tests.support.apps.large_messages import Document
from tests.support.apps.simple import Order, browse_frames, run_worker
from tests.support.databases import DjangoDatabase
from tests.support.polling import wait_until

DOCUMENT = Document("x" * 2000)


def assert_objects_match_queue(app, storage, expected_count):
    keys = sorted(frame.header["claim"]["key"] for frame in browse_frames(app))
    assert ([path.name for path in storage.list_objects()], len(keys)) == (keys, expected_count)


@pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)
def test_rollback_deletes_only_the_bodies_of_its_messages(make_app, storage, broker):
    app = make_app(broker.dsn)
    app.get_transport("async").setup()
    engine = create_engine(broker.dsn.replace("postgresql://", "postgresql+psycopg://"))
    with Session(engine) as session, app.outbox(session):
        app.dispatch(DOCUMENT)
        savepoint = session.begin_nested()
        app.dispatch(DOCUMENT)
        savepoint.rollback()
        session.commit()
        assert_objects_match_queue(app, storage, 1)
        app.dispatch(DOCUMENT)
        with session.begin_nested():
            app.dispatch(DOCUMENT)
    engine.dispose()
    assert_objects_match_queue(app, storage, 1)


def test_sqlite_savepoint_that_commits_keeps_its_body(make_app, storage, tmp_path):
    app, engine = make_app(), create_engine(f"sqlite:///{tmp_path}/bus.db")
    app.get_transport("async").setup()
    with Session(engine) as session, app.outbox(session):
        with session.begin_nested():
            session.execute(text("SELECT 1"))
            app.dispatch(DOCUMENT)
        session.rollback()
    engine.dispose()
    assert_objects_match_queue(app, storage, 1)


@pytest.mark.parametrize(
    ("broker", "statement"),
    [("postgres", "COMMIT"), ("postgres", "commit and chain"), ("postgres", None), ("sqlite", None)],
    indirect=["broker"],
)
def test_commit_that_bypasses_the_session_keeps_its_body(make_app, storage, broker, statement):
    app = make_app(broker.dsn)
    app.get_transport("async").setup()
    engine = create_engine(broker.dsn.replace("postgresql://", "postgresql+psycopg://"))
    with Session(engine) as session, app.outbox(session):
        app.dispatch(DOCUMENT)
        if statement:
            session.execute(text(statement))
        else:
            session.connection().connection.commit()
        app.dispatch(DOCUMENT)
        session.rollback()
    engine.dispose()
    assert_objects_match_queue(app, storage, 1)


@pytest.mark.parametrize(
    ("broker", "driver"),
    [("sqlite", "aiosqlite"), ("postgres", "psycopg")],
    indirect=["broker"],
)
def test_async_rollback_deletes_the_body(make_app, storage, broker, driver):
    app, engine = make_app(broker.dsn), create_async_engine(broker.dsn.replace("://", f"+{driver}://", 1))
    app.get_transport("async").setup()

    async def dispatch_and_roll_back():
        async with AsyncSession(engine) as session:
            with app.outbox(session):
                await app.adispatch(DOCUMENT)
            assert len(storage.list_objects()) == 1
        await engine.dispose()

    asyncio.run(dispatch_and_roll_back())
    assert_objects_match_queue(app, storage, 0)


def test_relay_forwards_the_reference(make_app, storage, tmp_path, redis_server):
    app = make_app(**{"async": {"dsn": redis_server.dsn, "outbox": "sql"}})
    engine = create_engine(f"sqlite:///{tmp_path}/bus.db")
    with Session(engine) as session, session.begin(), app.outbox(session):
        app.dispatch(DOCUMENT)
    engine.dispose()
    run_worker(app, "sql", limit=1)
    assert_objects_match_queue(app, storage, 1)
    run_worker(app, "async", limit=1)
    assert (app.handled, storage.list_objects()) == ([DOCUMENT], [])


def test_django_transaction_middleware_deletes_the_body_at_a_rollback(make_app, storage, tmp_path):
    make_app().get_transport("async").setup()
    config = json.loads((tmp_path / "stampbus.yaml").read_text()) | {"buses": {"main": {"middleware": ["transaction"]}}}
    database = DjangoDatabase(f"sqlite:///{tmp_path}/bus.db")
    with closing(database), closing(App(config, session_factory=database.session_factory)) as app:

        @app.handler
        def handle_order(message: Order):
            app.dispatch(DOCUMENT)
            if message.number == 2:
                database.session_factory().cursor().execute("COMMIT")
            assert message.number == 1

        for number in (0, 1, 2):
            with suppress(HandlerFailedError):
                app.dispatch(Order(number), TransportNamesStamp([]))
        with suppress(KeyError), database.open_savepoint():
            app.dispatch(Order(1), TransportNamesStamp([]))
            raise KeyError
        assert_objects_match_queue(app, storage, 2)


@pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)
def test_rollback_of_a_django_atomic_block_deletes_its_bodies_and_cancels_its_jobs(make_app, storage, broker):
    app = make_app(broker.dsn)
    app.get_transport("async").setup()
    with closing(DjangoDatabase(broker.dsn)) as database:
        connection, atomic = database.session_factory(), database.open_savepoint
        with suppress(KeyError), atomic():
            with app.outbox(connection):
                app.dispatch(DOCUMENT)
                job = app.submit_job(Order()) if broker.name == "postgres" else None
            raise KeyError
        assert_objects_match_queue(app, storage, 0)
        wait_until(lambda: not job or job.get_status() is JobStatus.CANCELLED)

        with atomic(), app.outbox(connection):
            app.dispatch(DOCUMENT)
            with suppress(KeyError), atomic():
                app.dispatch(DOCUMENT)
                raise KeyError
        assert_objects_match_queue(app, storage, 1)
        assert not database.execute("SELECT name FROM stampbus_messages_state WHERE value = 'committed'")

        with suppress(ZeroDivisionError), atomic(), app.outbox(connection):
            connection.on_commit(lambda: 1 / 0)  # Django discards the later hooks of the committed transaction.
            app.dispatch(DOCUMENT)
        gc.collect()
        assert_objects_match_queue(app, storage, 2)
