import asyncio
import gc
import itertools
import operator
import socket
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import pytest
import sqlalchemy as sa
import trustme
from psycopg import sql
from sqlalchemy.ext.asyncio import create_async_engine

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.errors import TransportError
from stampbus.middleware.sessions.sqlalchemy import SqlAlchemyConnection
from stampbus.transports import Dsn, Outgoing, TransportSpec, get_driver
from stampbus.transports.sql.postgres import connection as postgres_connection
from stampbus.transports.sql.postgres import private_api
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.postgres import PostgresServer
from tests.support.servers.proxy import Proxy
from tests.support.transport_helpers import create_numbered_messages, fetch_exactly, get_payloads


@pytest.fixture
def unique_name(queue_name):
    """For a table, a role or an application."""
    return queue_name.replace("-", "_")


@pytest.fixture
def dsn(postgres_server, unique_name):
    return f"{postgres_server.dsn}?table_name={unique_name}&application_name={unique_name}"


@pytest.fixture
def admin(postgres_server):
    with postgres_server.client() as connection:
        yield connection


@pytest.fixture
def get_session_queries(admin, unique_name):
    """The latest statement of each of the test's connections."""
    query = "SELECT query FROM pg_stat_activity WHERE application_name = %s"
    return lambda: [statement for (statement,) in admin.execute(query, [unique_name])]


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr("stampbus.transports.sql.transport._MAX_WAIT_SECONDS", 100)


@contextmanager
def disable_gc():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def fill_pool(transport, count):
    """Leave this many connections idle. Returns their backends, in the order in which they will be taken."""

    def hold_connection(run):
        return [run("SELECT pg_backend_pid()")[0][0], *fill_pool(transport, count - 1)]

    return transport._database.run(transport, hold_connection) if count else []


def test_a_role_with_an_odd_password_and_no_right_to_create_works_after_setup(
    postgres_server, admin, open_transport, dsn, unique_name
):
    password = "p@ss:w/o#r?d%41+ é'\\"
    admin.execute(sql.SQL("CREATE ROLE {} LOGIN PASSWORD {}").format(sql.Identifier(unique_name), password))
    limited_dsn = f"postgres://{unique_name}:{quote(password, safe='')}@{postgres_server.address}/postgres"
    limited = open_transport(limited_dsn, table_name=unique_name)
    with pytest.raises(TransportError, match="permission denied for schema public") as caught:
        limited.send([Outgoing(b"refused")])
    assert not caught.value.outcome_unknown

    open_transport(dsn).setup()
    admin.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {unique_name} TO {unique_name}")
    limited.setup()
    limited.send([Outgoing(b"allowed")])
    limited.settle(fetch_exactly(limited, 1))
    assert limited.depth()[:3] == (0, 0, 0)


def test_ipv6_tls_a_socket_and_a_crash_on_one_private_server(open_transport, tmp_path):
    authority, other_authority = trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    other_authority.cert_pem.write_to_path(tmp_path / "other-ca.pem")
    server = PostgresServer(host="::1")
    identity = server.write_file("tls.pem", authority.issue_cert("::1").private_key_and_cert_chain_pem.bytes())
    server.config |= {"ssl": "on", "ssl_cert_file": identity, "ssl_key_file": identity}
    server.config |= {"unix_socket_directories": server.directory}
    with server:
        with pytest.raises(TransportError, match="certificate verify failed"):
            open_transport(f"{server.dsn}?sslmode=verify-full&sslrootcert={tmp_path}/other-ca.pem").setup()
        transport = open_transport(f"{server.dsn}?sslmode=verify-full&sslrootcert={tmp_path}/ca.pem")
        transport.send([Outgoing(b"before")])
        server.kill()
        server.start()
        transport.send([Outgoing(b"after")])
        assert get_payloads(fetch_exactly(open_transport(f"{server.dsn}?host={server.directory}"), 2)) == [
            b"before",
            b"after",
        ]


def test_the_next_host_is_tried_when_one_is_down(postgres_server, open_transport, dsn):
    transport = open_transport(dsn.replace("@", f"@127.0.0.1:{find_free_port()},"))
    assert transport.send([Outgoing(b"second host")]) == ["1"]


@pytest.mark.parametrize("source", ["the DSN", "PGOPTIONS"])
def test_the_search_path_chooses_the_schema(admin, open_transport, dsn, unique_name, monkeypatch, source):
    admin.execute(f"CREATE SCHEMA {unique_name}")
    if source == "PGOPTIONS":
        monkeypatch.setenv("PGOPTIONS", f"-c search_path={unique_name}")
    else:
        dsn += f"&options=-c%20search_path%3D{unique_name}"
    open_transport(dsn).send([Outgoing(b"here")])
    assert admin.execute(f"SELECT payload FROM {unique_name}.{unique_name}").fetchall() == [(b"here",)]


@pytest.mark.usefixtures("no_polling")
@pytest.mark.parametrize("event", ["send", "release"])
def test_a_notification_wakes_a_waiting_fetch(open_transport, dsn, get_session_queries, event):
    other, consumer = open_transport(dsn), open_transport(dsn)
    other.send([Outgoing(b"message")])
    held = fetch_exactly(other, 1)
    consumer.fetch(1, 0.01)
    assert any(statement.startswith("LISTEN") for statement in get_session_queries())
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(consumer.fetch, 1, 40)
        time.sleep(0.2)
        assert not fetched.done()
        other.send([Outgoing(b"message")]) if event == "send" else other.release(held)
        assert get_payloads(fetched.result(20)) == [b"message"]


def test_a_message_sent_without_a_notification_is_found_by_polling(open_transport, dsn):
    silent_producer, consumer = open_transport(dsn, use_notify=False), open_transport(dsn)
    assert (silent_producer.has_blocking_fetch, consumer.has_blocking_fetch) == (False, True)
    consumer.fetch(1, 0.01)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(wait_until, lambda: consumer.fetch(1, 40))
        time.sleep(0.2)
        silent_producer.send([Outgoing(b"not notified")])
        assert get_payloads(fetched.result(20)) == [b"not notified"]


def test_a_consumer_listens_again_after_losing_its_connections(
    admin, open_transport, dsn, unique_name, get_session_queries
):
    consumer = open_transport(dsn)
    consumer.fetch(1, 0.01)
    admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = %s", [unique_name])
    wait_until(lambda: not get_session_queries())
    wait_until(
        lambda: consumer.fetch(1, 0.01) == [] and any(text.startswith("LISTEN") for text in get_session_queries())
    )


def test_closing_during_a_wait_leaves_no_connection(open_transport, dsn, get_session_queries):
    consumer = open_transport(dsn)
    consumer.fetch(1, 0.01)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(consumer.fetch, 1, 0.6)
        time.sleep(0.2)
        consumer.close()
        assert fetched.result(20) == []
    consumer.close()
    wait_until(lambda: not get_session_queries())


def test_two_hundred_queues_share_one_small_pool_until_the_last_closes(open_transport, dsn, get_session_queries):
    transports = [open_transport(f"{dsn}&queue_name=queue{number}") for number in range(200)]
    transports[0].send([Outgoing(b"one")])
    with ThreadPoolExecutor(20) as pool:
        assert sum(depth.ready for depth in pool.map(lambda transport: transport.depth(), transports)) == 1
    for transport in transports[1:]:
        transport.close()
    assert 1 <= len(get_session_queries()) <= 5
    transports[0].close()
    wait_until(lambda: not get_session_queries())


def test_an_unresponsive_idle_connection_fails_no_send(postgres_server, open_transport, monkeypatch):
    monkeypatch.setattr(postgres_connection, "_HEALTH_CHECK_IDLE_SECONDS", 0)
    with Proxy(postgres_server) as proxy, ThreadPoolExecutor() as pool:
        transport = open_transport(proxy.dsn, timeout=6)
        transport.send([Outgoing(b"before")])
        proxy.pause_forwarding()
        sent = pool.submit(transport.send, [Outgoing(b"after")])
        wait_until(lambda: proxy.connections == 2)
        proxy.recover()
        sent.result(20)
        assert get_payloads(transport.fetch(10, 0)) == [b"before", b"after"]


def test_a_dead_connection_closes_the_other_idle_connections(admin, open_transport, dsn, unique_name):
    """Each probe of a silent one would take a share of the timeout, and leave none for the send."""
    transport = open_transport(dsn, timeout=60)
    transport.setup()
    backends = "SELECT pid FROM pg_stat_activity WHERE application_name = %s"
    dead, untested = fill_pool(transport, 2)
    admin.execute("SELECT pg_terminate_backend(%s, 30000)", [dead])
    assert transport.send([Outgoing(b"on a new connection")]) == ["1"]
    wait_until(lambda: (untested,) not in admin.execute(backends, [unique_name]).fetchall())


def test_a_send_that_timed_out_behind_a_lock_does_not_commit_later(admin, open_transport, dsn, unique_name):
    open_transport(dsn).setup()
    with admin.transaction():
        admin.execute(f"LOCK TABLE {unique_name}")
        with pytest.raises(TransportError):
            open_transport(dsn, timeout=0.5).send([Outgoing(b"blocked")])
        wait_until(
            lambda: (
                not admin.execute(
                    f"SELECT FROM pg_locks WHERE relation = '{unique_name}'::regclass AND NOT granted"
                ).rowcount
            )
        )
    assert open_transport(dsn).depth().ready == 0


def start_send_task(transport):
    return asyncio.ensure_future(run_in_greenlet(transport.send, [Outgoing(b"from a task")]))


@pytest.mark.parametrize("pool_size", [1, 2, 5])
def test_a_blocked_event_loop_with_many_sends_leaves_a_connection_for_leases(open_transport, dsn, pool_size):
    transports = [open_transport(f"{dsn}&queue_name=q{number}", pool_size=pool_size, timeout=20) for number in range(6)]
    worker = transports[0]
    worker.send([Outgoing(b"held")])
    held = fetch_exactly(worker, 1)
    fill_pool(worker, pool_size)

    async def main():
        tasks = [start_send_task(transport) for transport in transports]
        await asyncio.sleep(0)
        worker.renew(held)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert [transport.depth().ready for transport in transports] == [1] * 6


def test_cancelled_sends_behind_a_lock_do_not_exceed_pool_size(
    admin, open_transport, dsn, unique_name, postgres_server
):
    transport = open_transport(dsn, pool_size=2, timeout=60)
    transport.setup()

    async def main():
        with postgres_server.client() as locker, locker.transaction():
            locker.execute(f"LOCK TABLE {unique_name}")
            for _ in range(6):
                open_connection = asyncio.to_thread(transport.store.compare_and_set, "key", "", "", 1)
                await asyncio.wait([asyncio.ensure_future(open_connection)], timeout=0.2)
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(start_send_task(transport), 0.05)
            blocked = f"SELECT FROM pg_locks WHERE relation = '{unique_name}'::regclass AND NOT granted"
            return wait_until(lambda: admin.execute(blocked).rowcount)

    assert asyncio.run(main()) <= 3


def test_a_task_creates_the_table_again_if_it_was_dropped(admin, open_transport, dsn, unique_name):
    transport = open_transport(dsn)
    transport.send([Outgoing(b"first")])
    admin.execute(f"DROP TABLE {unique_name}")
    assert asyncio.run(run_in_greenlet(transport.send, [Outgoing(b"second")])) == ["1"]


@pytest.mark.parametrize(
    "call", [operator.call, lambda *call: asyncio.run(run_in_greenlet(*call))], ids=["thread", "task"]
)
def test_periodic_notices_do_not_extend_the_deadline(admin, open_transport, dsn, unique_name, call):
    open_transport(dsn).setup()
    transport = open_transport(dsn, timeout=2, pgbouncer=True)
    transport.send([Outgoing(b"first")])
    slow_notices = "BEGIN FOR i IN 1..30 LOOP RAISE NOTICE 'soon'; PERFORM pg_sleep(0.7); END LOOP; RETURN NEW; END"
    admin.execute(f"CREATE FUNCTION {unique_name}() RETURNS trigger LANGUAGE plpgsql AS $${slow_notices}$$")
    admin.execute(
        f"CREATE TRIGGER slow_notices BEFORE INSERT ON {unique_name} FOR EACH ROW EXECUTE FUNCTION {unique_name}()"
    )
    with pytest.raises(TransportError, match="did not answer in time") as caught:
        call(transport.send, [Outgoing(b"slow")])
    assert caught.value.outcome_unknown


def test_a_keyboard_interrupt_on_any_function_entry_leaks_no_permit(open_transport, dsn):
    transport = open_transport(dsn, pool_size=1, timeout=20)
    retained_errors = []

    def send_interrupted(call_index):
        calls = itertools.count()

        def interrupt(frame, event, _):
            if event == "call" and next(calls) == call_index:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            transport.send([Outgoing(b"interrupted")])
        finally:
            sys.setprofile(None)

    with disable_gc():
        for call_index in range(300):
            transport.send([Outgoing(b"whole")])
            try:
                send_interrupted(call_index)
            except KeyboardInterrupt as error:
                retained_errors.append(error)
    assert 20 < len(retained_errors) < 300


def test_an_unreferenced_transport_closes_its_sessions_without_gc(dsn, get_session_queries, unique_name):
    driver = get_driver("postgresql")
    options = driver.options(queue_name="dropped", table_name=unique_name, application_name=unique_name)
    with disable_gc():
        transport = driver.create(TransportSpec(Dsn.parse(dsn), options))
        transport.setup()
        transport.send([Outgoing(b"only")])
        assert get_session_queries()
        del transport
        wait_until(lambda: not get_session_queries())


def test_an_idle_connection_holds_no_large_payload(open_transport, dsn):
    transport = open_transport(dsn)
    transport.send([Outgoing(b"small")])
    tracemalloc.start()
    try:
        transport.send([Outgoing(bytes(5_000_000))])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2_000_000


def test_a_rejected_row_is_a_known_failure_and_is_not_quoted(admin, open_transport, dsn, unique_name):
    transport = open_transport(dsn)
    transport.setup()
    admin.execute(f"ALTER TABLE {unique_name} ADD CHECK (length(payload) < 3)")
    with pytest.raises(TransportError, match="check constraint") as caught:
        transport.send([Outgoing(b"ok"), Outgoing(b"private")])
    assert not caught.value.outcome_unknown
    assert b"private".hex() not in "".join(traceback.format_exception(caught.value))
    assert transport.depth().ready == 0


def build_driver_error(driver, sqlstate):
    error = Exception("refused\nDETAIL:  Failing row contains (private).")
    if driver == "psycopg2":
        error.diag = SimpleNamespace(sqlstate=sqlstate, message_primary="refused")
    elif driver == "asyncpg":
        error.sqlstate = sqlstate
    else:
        error.args = ({"S": "ERROR", "C": sqlstate, "M": "refused", "D": "Failing row contains (private)."},)
    return error


@pytest.mark.parametrize("driver", ["psycopg2", "asyncpg", "pg8000"])
@pytest.mark.parametrize(
    ("sqlstate", "expected_message"), [("23514", ": refused$"), ("42P01", "Run `stampbus setup` as the owner")]
)
def test_an_error_of_the_applications_driver_is_understood_and_quotes_no_row(
    postgres_server, open_transport, dsn, driver, sqlstate, expected_message
):
    engine = sa.create_engine(postgres_server.dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)

    class FailingConnection(SqlAlchemyConnection):
        def execute(self, statement, /, **parameters):
            if "INSERT INTO" in statement:
                raise sa.exc.DBAPIError("INSERT", {}, build_driver_error(driver, sqlstate))
            return super().execute(statement, **parameters)

    with engine.connect() as connection, pytest.raises(TransportError, match=expected_message):
        open_transport(dsn).send_within(FailingConnection(connection), [Outgoing(b"private")])


def test_rows_that_another_has_locked_are_skipped(admin, open_transport, dsn, unique_name):
    transport = open_transport(dsn)
    transport.send([Outgoing(payload) for payload in create_numbered_messages(2)])
    with admin.transaction():
        admin.execute(f"SELECT FROM {unique_name} WHERE id = 1 FOR UPDATE")
        assert get_payloads(transport.fetch(10, 0)) == [b"1"]


def test_each_thread_frees_its_openssl_state_before_it_ends(open_transport, dsn, monkeypatch):
    thread_stop, stopped = private_api._thread_stop, []
    monkeypatch.setattr(private_api, "_thread_stop", lambda: (thread_stop(), stopped.append(threading.get_ident())))
    transport = open_transport(dsn)
    for _ in ("opens the connection", "borrows it"):
        thread = threading.Thread(target=transport.depth)
        thread.start()
        thread.join()
        assert thread.ident in stopped
        stopped.clear()


def test_an_async_transaction_can_send(postgres_server, open_transport, dsn):
    transport = open_transport(dsn)

    async def send():
        engine = create_async_engine(postgres_server.dsn.replace("postgresql:", "postgresql+psycopg:"))
        async with engine.begin() as connection:
            await connection.run_sync(
                lambda sync: transport.send_within(SqlAlchemyConnection(sync), [Outgoing(b"async")])
            )
        await engine.dispose()

    asyncio.run(send())
    assert get_payloads(fetch_exactly(transport, 1)) == [b"async"]


@pytest.mark.parametrize("pgbouncer", [False, True])
def test_a_backlog_with_stale_statistics_is_not_fully_scanned(
    admin, open_transport, dsn, unique_name, get_session_queries, pgbouncer
):
    transport = open_transport(dsn, pgbouncer=pgbouncer)
    transport.setup()
    admin.execute(f"ALTER TABLE {unique_name} SET (autovacuum_enabled = off)")
    admin.execute(f"VACUUM ANALYZE {unique_name}")

    def handle_messages():
        for _ in range(12):
            transport.send([Outgoing(payload) for payload in create_numbered_messages(10)])
            held = transport.fetch(10, 0)
            transport.renew(held)
            transport.settle(held)
            transport.fetch(10, 0.001)

    handle_messages()
    backlog = (
        f"INSERT INTO {unique_name} (queue_name, payload, due_at) SELECT %s, '', %s FROM generate_series(1, 20000)"
    )
    for due_at in (1, 1e10):
        admin.execute(backlog, [unique_name.replace("_", "-"), due_at])
    handle_messages()
    transport.close()
    wait_until(lambda: not get_session_queries())
    reads = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE relname = %s AND n_tup_del = 240"
    (rows_read,) = wait_until(lambda: admin.execute(reads, [unique_name]).fetchone())
    assert rows_read < 20000


@pytest.mark.parametrize("pgbouncer", [False, True])
def test_a_server_that_rounds_floats_neither_repeats_a_page_nor_keeps_a_removed_row(
    admin, open_transport, dsn, unique_name, monkeypatch, pgbouncer
):
    monkeypatch.setenv("PGOPTIONS", "-c extra_float_digits=0")
    transport = open_transport(dsn, pgbouncer=pgbouncer)
    transport.send([Outgoing(b"failed")])
    admin.execute(f"UPDATE {unique_name} SET due_at = 1700000000.000004")
    (page,) = itertools.islice(transport.pages(), 3)
    transport.remove(page)
    assert transport.depth().ready == 0


def test_a_role_whose_transactions_are_serializable_settles_a_row_that_was_just_renewed(
    postgres_server, admin, open_transport, unique_name
):
    admin.execute(f"CREATE ROLE {unique_name} SUPERUSER LOGIN PASSWORD 'of-the-strict-role'")
    admin.execute(f"ALTER ROLE {unique_name} SET default_transaction_isolation = serializable")
    dsn = f"postgres://{unique_name}:of-the-strict-role@{postgres_server.address}/postgres"
    transport = open_transport(dsn, table_name=unique_name, timeout=60)
    transport.send([Outgoing(b"held")])
    held = fetch_exactly(transport, 1)
    with ThreadPoolExecutor() as pool:
        with admin.transaction():
            admin.execute(f"UPDATE {unique_name} SET leased_until = leased_until + 1")
            settled = pool.submit(transport.settle, held)
            blocked_by_us = "SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            wait_until(lambda: admin.execute(blocked_by_us).rowcount)
        settled.result(20)
    assert transport.depth()[:3] == (0, 0, 0)


def test_threads_that_wait_for_a_connection_get_the_connection_error(postgres_server, open_transport):
    transport = open_transport(postgres_server.dsn.replace("@", "-wrong@"), pool_size=1)
    with ThreadPoolExecutor(4) as pool:
        errors = [sent.exception() for sent in [pool.submit(transport.send, [Outgoing(b"")]) for _ in range(4)]]
    assert ["password authentication failed" in str(error) for error in errors] == [True] * 4


def test_the_addresses_of_one_name_share_the_timeout(postgres_server, open_transport, monkeypatch):
    with Proxy(postgres_server) as proxy:
        proxy.pause_forwarding()
        getaddrinfo = socket.getaddrinfo
        monkeypatch.setattr(
            socket, "getaddrinfo", lambda _, *rest, **named: getaddrinfo(proxy.host, *rest, **named) * 3
        )
        transport = open_transport(proxy.dsn.replace(proxy.host, "localhost"), timeout=6)
        started = time.monotonic()
        with pytest.raises(TransportError, match="timeout expired"):
            transport.setup()
        assert time.monotonic() - started < 17


def test_sslrootcert_rejects_a_server_without_tls(open_transport, dsn, tmp_path, monkeypatch):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    with pytest.raises(TransportError, match="SSL was required"):
        open_transport(dsn, sslrootcert=tmp_path / "ca.pem").setup()
    monkeypatch.setenv("PGSSLMODE", "prefer")
    assert open_transport(dsn, sslrootcert=tmp_path / "ca.pem").send([Outgoing(b"as asked")]) == ["1"]


@pytest.mark.parametrize("option", ["sslrootcert", "sslcrl", "sslcert", "sslkey"])
def test_a_missing_tls_file_is_an_error(open_transport, dsn, tmp_path, option):
    with pytest.raises(TransportError, match=f"{option}: there is no file {tmp_path}/missing.pem"):
        open_transport(dsn, sslmode="prefer", **{option: tmp_path / "missing.pem"}).setup()


def test_the_database_is_recognised_in_any_date_style(postgres_server, open_transport, dsn, monkeypatch):
    monkeypatch.setenv("PGDATESTYLE", "German")
    engine = sa.create_engine(postgres_server.dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.connect() as connection:
        assert open_transport(dsn).is_reached_by(SqlAlchemyConnection(connection))
