"""Which sessions are in the transport's database, however either is addressed, and how a commit wakes a worker."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy.orm import sessionmaker

from stampbus import ConfigError, HandlerFailedError
from tests.support.apps.simple import Order, Receipt, get_depth
from tests.support.polling import wait_until
from tests.support.servers.pgbouncer import PgBouncerServer
from tests.support.servers.postgres import PostgresServer

QUOTED_SCHEMA = 'a "b" :c %d'


@pytest.fixture(scope="module")
def server():
    server = PostgresServer()
    server.config["unix_socket_directories"] = server.directory
    with server, server.client() as admin:
        admin.execute("CREATE SCHEMA shop")
        admin.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(QUOTED_SCHEMA)))
        admin.execute("CREATE DATABASE other")
        admin.execute(f"CREATE ROLE shop LOGIN PASSWORD '{server.password}'")
        admin.execute("GRANT USAGE ON SCHEMA shop TO shop")
        admin.execute("ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT ON TABLES TO shop")
        yield server


@pytest.fixture(scope="module")
def pooler(server):
    with PgBouncerServer(server) as pooler:
        yield pooler


@pytest.fixture
def create_app(make_app, queue_name):
    def create_app(dsn, engine, **options):
        options = {"queue_name": queue_name, "table_name": queue_name.replace("-", "_"), **options}
        config = {"transports": {"async": {"dsn": dsn, "options": options}}, "routing": {Receipt: "async"}}
        app = make_app(
            config | {"buses": {"main": {"middleware": ["transaction"]}}}, session_factory=sessionmaker(engine)
        )

        @app.handler
        def place_order(order: Order):
            app.dispatch(Receipt(order.number))
            assert order.number, "rolled back"

        return app

    return create_app


def create_engine(url, **options):
    return sa.create_engine(url, poolclass=sa.NullPool, **options)


def count_after_rollback_and_commit(app):
    with pytest.raises(HandlerFailedError, match="rolled back"):
        app.dispatch(Order(0))
    count_after_rollback = get_depth(app).ready
    app.dispatch(Order(1))
    return count_after_rollback, get_depth(app).ready


@pytest.mark.parametrize(
    "address_form",
    [
        "alias",
        "socket",
        "search_path",
        "SET search_path",
        "translated schema",
        "role",
        "pooled engine",
        "pooled transport",
        "transport's schema",
    ],
)
def test_session_in_same_database_joins_transaction(server, pooler, create_app, address_form):
    url = {
        "alias": server.engine_url.replace("127.0.0.1", "localhost"),
        "socket": f"{server.engine_url.replace(server.address, '')}?host={server.directory}&port={server.port}",
        "search_path": f"{server.engine_url}?options=-csearch_path%3Dshop",
        "role": server.engine_url.replace("stampbus:", "shop:"),
        "pooled engine": pooler.engine_url,
    }.get(address_form, server.engine_url)
    engine = create_engine(url, connect_args={"prepare_threshold": None})
    if address_form == "SET search_path":
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("SET LOCAL search_path = shop"))
    if address_form == "translated schema":
        engine = engine.execution_options(schema_translate_map={None: "shop"})
    search_path = sql.Identifier(QUOTED_SCHEMA).as_string().replace(" ", r"\ ")
    options = (
        {"options": f"-c search_path={search_path.replace('%', '%%')}"} if address_form == "transport's schema" else {}
    )
    app = create_app(pooler.dsn if address_form == "pooled transport" else server.dsn, engine, **options)
    assert count_after_rollback_and_commit(app) == (0, 1)


@pytest.mark.parametrize("location", ["another database", "another server", "SQLite"])
def test_session_in_another_database_is_not_written_to(server, postgres_server, create_app, tmp_path, location):
    url = {
        "another database": f"{server.engine_url.rpartition('/')[0]}/other",
        "another server": postgres_server.engine_url,
        "SQLite": f"sqlite:///{tmp_path}/shop.db",
    }[location]
    app = create_app(server.dsn, engine := create_engine(url))
    assert count_after_rollback_and_commit(app) == (1, 2)
    with engine.connect() as connection, app.outbox(connection), pytest.raises(ConfigError, match=r"async\.outbox"):
        app.dispatch(Receipt())


def test_session_without_a_default_engine_raises(server, create_app):
    app = create_app(server.dsn, None)
    with pytest.raises(HandlerFailedError, match=r"Cannot determine the session's database.* bind="):
        app.dispatch(Order(1))
    assert get_depth(app).ready == 0


@pytest.mark.parametrize("address_form", ["file symlink", "directory symlink", "parent segment", "URI", "attached"])
def test_session_on_the_same_sqlite_file_joins(create_app, tmp_path, address_form):
    path = tmp_path / "data" / "shop.db"
    path.parent.mkdir()
    (tmp_path / "link.db").symlink_to(path)
    (tmp_path / "link").symlink_to(path.parent)
    database = {
        "file symlink": f"{tmp_path}/link.db",
        "directory symlink": f"{tmp_path}/link/shop.db",
        "parent segment": f"{tmp_path}/data/../data/shop.db",
        "URI": f"file:{path}?uri=true",
        "attached": f"{tmp_path}/main.db",
    }[address_form]
    engine = create_engine(f"sqlite:///{database}")
    if address_form == "attached":
        sa.event.listen(engine, "connect", lambda driver, _: driver.execute(f"ATTACH '{path}' AS queues"))
    assert count_after_rollback_and_commit(create_app(f"sqlite:///{path}", engine)) == (0, 1)


def test_hard_link_to_the_sqlite_file_raises(create_app, tmp_path):
    (tmp_path / "shop.db").touch()
    os.link(tmp_path / "shop.db", tmp_path / "link.db")
    app = create_app(f"sqlite:///{tmp_path}/shop.db", create_engine(f"sqlite:///{tmp_path}/link.db"))
    with pytest.raises(HandlerFailedError, match="hard links to one database"):
        app.dispatch(Order(1))


def test_dispatch_executes_one_statement_without_notify(server, create_app, monkeypatch):
    monkeypatch.setattr("stampbus.transports.sql.postgres.database.PostgresDatabase._table_check_interval", 600)
    app, statements = create_app(server.dsn, engine := create_engine(server.engine_url)), []
    with engine.connect() as connection, app.outbox(connection):
        app.dispatch_many([Receipt()])
        app.dispatch_many([Receipt()])
        connection.commit()

        class RecordingCursor(psycopg.Cursor):
            def execute(self, statement, parameters):
                statements.append(statement)
                return super().execute(statement, parameters)

        connection.connection.driver_connection.cursor_factory = RecordingCursor
        app.dispatch_many([Receipt()])
    [statement] = statements
    assert "notify" not in statement


def test_commit_wakes_a_waiting_fetch(server, create_app, monkeypatch):
    monkeypatch.setattr("stampbus.transports.sql.transport._MAX_WAIT_SECONDS", 100)
    app = create_app(server.dsn, engine := create_engine(server.engine_url))
    consumer = app.reloader.endpoints["async"].transport
    consumer.fetch(1, 0.1)
    with ThreadPoolExecutor() as pool, engine.connect() as slow_connection:
        with app.outbox(slow_connection):
            app.dispatch(Receipt(1))
        with engine.begin() as connection, app.outbox(connection):
            app.dispatch(Receipt(2))
            fetched = pool.submit(consumer.fetch, 10, 40)
            time.sleep(0.3)
            assert not fetched.done()
        assert len(fetched.result(20)) == 1
        fetched = pool.submit(wait_until, lambda: consumer.fetch(10, 40))
        time.sleep(0.3)
        slow_connection.commit()
        assert len(fetched.result(20)) == 1


def test_process_notifies_before_exit_after_commit(server):
    code = f"""
import dataclasses, sqlalchemy, stampbus
app = stampbus.App({{"transports": {{"async": "{server.dsn}"}}, "routing": {{"*": "async"}}}})
with sqlalchemy.create_engine("{server.engine_url}").begin() as connection, app.outbox(connection):
    app.dispatch(dataclasses.make_dataclass("Order", [])())
"""
    with server.client() as listener:
        (channel,) = listener.execute("SELECT 'stampbus_messages_' || md5('async')").fetchone()
        listener.execute(f"LISTEN {channel}")
        subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
        assert len(list(listener.notifies(timeout=20, stop_after=1))) == 1
