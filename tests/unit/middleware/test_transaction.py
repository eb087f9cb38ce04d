import asyncio
import inspect
import sqlite3
import threading
from contextlib import closing, suppress

import pytest
from sqlalchemy import NullPool, create_engine, event, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from stampbus import App, DispatchAfterCurrentBusStamp, HandledStamp, HandlerFailedError
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, browse_frames, create_queued_app, sync_and_async
from tests.support.polling import wait_until

AFTER = DispatchAfterCurrentBusStamp()


class Database:
    def __init__(self, path, is_async):
        self.path = path
        self.session_class = AsyncSession if is_async else Session
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("create table rows (value)")
        if is_async:
            self.factory = async_sessionmaker(create_async_engine(f"sqlite+aiosqlite:///{path}", poolclass=NullPool))
        else:
            self.factory = sessionmaker(create_engine(f"sqlite:///{path}", poolclass=NullPool))

    def create_app(self, middleware="transaction", routing=()):
        buses = {"bus": {"middleware": [middleware]}}
        return create_queued_app(session_factory=self.factory, buses=buses, routing=dict.fromkeys(routing, "async"))

    def get_rows(self):
        with closing(sqlite3.connect(self.path)) as connection:
            return sorted(value for (value,) in connection.execute("select value from rows"))


@pytest.fixture(params=["sync session", "async session"])
def db(request, tmp_path):
    return Database(tmp_path / "shop.db", request.param == "async session")


def insert(session, value):
    return session.execute(text("insert into rows values (:value)"), {"value": value})


async def insert_row_async(session, value):
    if inspect.isawaitable(pending := insert(session, value)):
        await pending


@sync_and_async
@pytest.mark.parametrize("name", ["transaction", "doctrine_transaction"])
def test_commit_precedes_deferred_dispatch(db, dispatch, name):
    app, seen = db.create_app(name), []
    app.handler(lambda message: seen.append(db.get_rows()), handles=Receipt)

    @app.handler
    async def place_order(message: Order, session: db.session_class):
        await insert_row_async(session, 7)
        await app.adispatch(Receipt(), AFTER)

    dispatch(app, Order())
    assert seen == [[7]]


def test_retry_after_rollback_reruns_every_handler(db):
    app, attempts = db.create_app(routing=[Order, Receipt]), []
    app.handler(lambda message: None, handles=Receipt)

    @app.handler
    async def first(message: Order, session: db.session_class):
        attempts.append(message)
        await insert_row_async(session, len(attempts))
        await app.adispatch(Receipt(len(attempts)), AFTER)

    @app.handler
    async def second(message: Order):
        if len(attempts) == 1:
            raise OSError

    with Harness(app) as bus:
        app.dispatch(Order())
        bus.drain()
        assert (db.get_rows(), bus.sent(Receipt)) == ([2], [Receipt(2)])


@sync_and_async
@pytest.mark.parametrize(("is_outer_failing", "rows"), [(False, [1, 3]), (True, [])])
def test_nested_dispatch_rolls_back_only_its_savepoint(db, dispatch, is_outer_failing, rows):
    app = db.create_app()

    @app.handler
    async def inner(message: Receipt, session: db.session_class):
        await insert_row_async(session, message.number)
        if message.number == 2:
            raise OSError

    @app.handler
    async def outer(message: Order):
        for number in (1, 2, 3):
            with suppress(HandlerFailedError):
                await app.adispatch(Receipt(number))
        if is_outer_failing:
            raise OSError

    with suppress(HandlerFailedError):
        dispatch(app, Order())
    assert db.get_rows() == rows


def test_nested_flush_failure_leaves_transaction_usable(db):
    class Base(DeclarativeBase): ...

    class Row(Base):
        __tablename__ = "rows"
        value: Mapped[int] = mapped_column(primary_key=True)

    app = db.create_app()

    @app.handler
    async def inner(message: Receipt, session: db.session_class):
        session.add(Row(value=1))

    @app.handler
    async def outer(message: Order, session: db.session_class):
        await insert_row_async(session, 1)
        with pytest.raises(IntegrityError):
            await app.adispatch(Receipt())
        await insert_row_async(session, 2)

    with closing(sqlite3.connect(db.path)) as connection:
        connection.execute("create unique index once on rows (value)")
    app.dispatch(Order())
    assert db.get_rows() == [1, 2]


@sync_and_async
def test_concurrent_nested_dispatches_are_serialized_on_session(db, dispatch):
    app = db.create_app()

    @app.handler
    async def inner(message: Receipt, session: db.session_class):
        await insert_row_async(session, message.number)
        await asyncio.sleep(0.001)
        if message.number % 2:
            raise OSError

    @app.handler
    async def outer(message: Order):
        await asyncio.gather(*(app.adispatch(Receipt(number)) for number in range(6)), return_exceptions=True)

    dispatch(app, Order())
    assert db.get_rows() == [0, 2, 4]


def test_commit_waits_for_task_that_outlives_its_handler(db):
    app = db.create_app()

    @app.handler
    async def inner(message: Receipt, session: db.session_class):
        await asyncio.sleep(0.01)
        await insert_row_async(session, 2)

    @app.handler
    async def outer(message: Order, session: db.session_class):
        await insert_row_async(session, 1)
        return asyncio.create_task(app.adispatch(Receipt()))

    async def main():
        await (await app.adispatch(Order())).last(HandledStamp).result

    asyncio.run(main())
    assert db.get_rows() == [1, 2]


def test_another_app_uses_separate_transaction(db, tmp_path):
    other = Database(tmp_path / "other.db", is_async=False)
    app, other_app = db.create_app(), other.create_app()

    @other_app.handler
    def inner(message: Receipt, session: Session):
        insert(session, 1)

    app.handler(lambda message: other_app.dispatch(Receipt()), handles=Order)
    app.dispatch(Order())
    assert (db.get_rows(), other.get_rows()) == ([], [1])


def test_cancelling_an_async_handler_rolls_back(db):
    app = db.create_app(routing=[Receipt])

    async def main():
        written = asyncio.Event()

        @app.handler
        async def place_order(message: Order, session: db.session_class):
            await insert_row_async(session, 1)
            await app.adispatch(Receipt(), AFTER)
            written.set()
            await asyncio.Event().wait()

        task = asyncio.create_task(app.adispatch(Order()))
        await written.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    with closing(sqlite3.connect(db.path, timeout=30)) as connection:
        connection.execute("begin immediate")  # Waits for the transaction to end.
    assert (db.get_rows(), browse_frames(app)) == ([], [])


@pytest.mark.parametrize("has_second_deferral", [False, True])
def test_cancelled_dispatch_on_thread_neither_commits_nor_sends(tmp_path, has_second_deferral):
    db = Database(tmp_path / "shop.db", is_async=False)
    app, cancelled, sessions = db.create_app(routing=[Receipt]), threading.Event(), []

    @app.handler
    def place_order(message: Order, session: Session):
        insert(session, 1)
        app.dispatch(Receipt(), AFTER)
        sessions.append(session)
        cancelled.wait(30)
        if has_second_deferral:
            app.dispatch(Receipt(), AFTER)

    async def main():
        task = asyncio.create_task(app.adispatch(Order()))
        await asyncio.to_thread(wait_until, lambda: sessions)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    asyncio.run(main())
    wait_until(lambda: not sessions[0].in_transaction())
    assert (db.get_rows(), browse_frames(app)) == ([], [])


def test_session_parameter_requires_transaction_middleware():
    app = App({})

    @app.handler
    def place_order(message: Order, session: Session): ...

    with pytest.raises(HandlerFailedError, match="no `transaction` middleware"):
        app.dispatch(Order())


@sync_and_async
def test_sync_transaction_stays_on_one_thread(tmp_path, dispatch):
    db, threads = Database(tmp_path / "shop.db", is_async=False), []
    app = db.create_app()
    event.listen(db.factory, "after_commit", lambda session: threads.append(threading.get_ident()))

    def place_order(message: Order, session: Session):
        insert(session, 1)
        threads.append(threading.get_ident())

    app.handler(place_order, name="first")
    app.handler(place_order, name="second")
    dispatch(app, Order())
    assert (db.get_rows(), threads) == ([1, 1], threads[:1] * 3)
