"""PostgreSQL behind PgBouncer and with a standby. The transport contract runs through PgBouncer too."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg
import pytest
import sqlalchemy as sa

from stampbus.errors import ConfigError, TransportError
from stampbus.middleware.sessions.sqlalchemy import SqlAlchemyConnection
from stampbus.transports import Outgoing
from stampbus.transports.sql.deadline import Deadline
from stampbus.transports.sql.postgres.private_api import DeadlineConnection, ReadTimeoutError
from tests.support.polling import wait_until
from tests.support.servers.pgbouncer import PgBouncerServer
from tests.support.servers.postgres import PostgresServer
from tests.support.servers.proxy import Proxy
from tests.support.transport_helpers import create_numbered_messages, fetch_exactly, get_payloads


@pytest.fixture
def table(queue_name):
    return queue_name.replace("-", "_")


@pytest.fixture
def admin(postgres_server):
    with postgres_server.client() as connection:
        yield connection


@pytest.fixture
def open_queue(open_transport, table):
    return partial(open_transport, table_name=table)


@pytest.fixture
def single_connection_pooler(postgres_server):
    with PgBouncerServer(postgres_server, config={"default_pool_size": 1}) as server:
        yield server


def count_blocked_statements(admin, table):
    return admin.execute(f"SELECT FROM pg_locks WHERE relation = '{table}'::regclass AND NOT granted").rowcount


def test_clients_of_a_pooler_leave_nothing_in_its_server_session(single_connection_pooler, open_queue):
    for timeout in (20, 21):  # A pool of its own.
        transport = open_queue(single_connection_pooler.dsn, timeout=timeout)
        for payload in create_numbered_messages(8):
            transport.send([Outgoing(payload)])
            transport.settle(fetch_exactly(transport, 1))
            assert transport.fetch(1, 0.01) == []
    session_state = """
        SELECT name FROM pg_prepared_statements UNION ALL SELECT pg_listening_channels()
        UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND name ~ 'timeout|enable|jit|isolation'"""
    with single_connection_pooler.client() as client:
        assert client.execute(session_state).fetchall() == []


@pytest.mark.parametrize("pooled_client", ["producer", "consumer"])
def test_a_waiting_fetch_is_woken_across_a_pooler(pgbouncer_server, open_queue, monkeypatch, pooled_client):
    monkeypatch.setattr("stampbus.transports.sql.transport._MAX_WAIT_SECONDS", 100)
    pooled, direct = open_queue(pgbouncer_server.dsn), open_queue(pgbouncer_server.upstream.dsn)
    producer, consumer = (pooled, direct) if pooled_client == "producer" else (direct, pooled)
    consumer.fetch(1, 0.1)
    with ThreadPoolExecutor() as pool:
        fetched = pool.submit(consumer.fetch, 1, 40)
        time.sleep(0.3)
        assert not fetched.done()
        producer.send([Outgoing(b"wake up")])
        assert get_payloads(fetched.result(20)) == [b"wake up"]


def test_an_outbox_transaction_may_hold_the_poolers_only_connection(single_connection_pooler, open_queue):
    transport = open_queue(single_connection_pooler.dsn)
    engine = sa.create_engine(single_connection_pooler.engine_url, connect_args={"prepare_threshold": None})
    with engine.connect() as connection:
        for payload in (b"rolled back", b"with the table"):
            transport.send_within(SqlAlchemyConnection(connection), [Outgoing(payload)])
        connection.rollback()
        transport.send_within(SqlAlchemyConnection(connection), [Outgoing(b"committed")])
        connection.commit()
    engine.dispose()
    assert get_payloads(transport.fetch(10, 0)) == [b"committed"]


def test_a_send_that_times_out_behind_a_pooler_is_cancelled(pgbouncer_server, open_queue, admin, table):
    open_queue(pgbouncer_server.dsn).setup()
    with admin.transaction():
        admin.execute(f"LOCK TABLE {table}")
        with pytest.raises(TransportError, match="did not answer in time"):
            open_queue(pgbouncer_server.dsn, timeout=1).send([Outgoing(b"blocked")])
        wait_until(lambda: not count_blocked_statements(admin, table))
    assert open_queue(pgbouncer_server.dsn).depth().ready == 0


def test_a_serializable_database_behind_a_pooler_settles_a_renewed_row(pgbouncer_server, open_queue, admin, table):
    admin.execute(f"CREATE DATABASE {table}")
    admin.execute(f"ALTER DATABASE {table} SET default_transaction_isolation = serializable")
    transport = open_queue(f"{pgbouncer_server.dsn.rpartition('/')[0]}/{table}", timeout=60)
    transport.send([Outgoing(b"leased")])
    deliveries = fetch_exactly(transport, 1)
    with ThreadPoolExecutor() as pool, pgbouncer_server.upstream.client(dbname=table) as renewer:
        with renewer.transaction():
            renewer.execute(f"UPDATE {table} SET leased_until = leased_until + 1")
            settled = pool.submit(transport.settle, deliveries)
            blocked = f"SELECT FROM pg_stat_activity WHERE {renewer.info.backend_pid} = ANY(pg_blocking_pids(pid))"
            wait_until(lambda: admin.execute(blocked).rowcount)
        settled.result(20)
    assert transport.depth()[:3] == (0, 0, 0)


def test_startup_options_that_a_pooler_rejects_are_named(pgbouncer_server, open_queue):
    with pytest.raises(TransportError, match="PgBouncer rejects the option `options`"):
        open_queue(pgbouncer_server.dsn, options="-c enable_sort=off").setup()


def test_a_multi_host_dsn_follows_a_failover(open_queue):
    with PostgresServer() as primary, primary.create_standby() as standby:
        with primary.client() as client:
            client.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
            client.execute("SELECT pg_reload_conf()")
            wait_until(lambda: client.execute("SELECT FROM pg_stat_replication WHERE sync_state = 'sync'").rowcount)
        transport = open_queue(primary.dsn.replace(primary.address, f"{primary.address},{standby.address}"), timeout=4)
        transport.send([Outgoing(b"leased"), Outgoing(b"ready"), Outgoing(b"delayed", 1)])
        transport.store.compare_and_set("key", "", "value", 600)
        deliveries = fetch_exactly(transport, 1)
        with (
            sa.create_engine(standby.engine_url, poolclass=sa.NullPool).connect() as connection,
            pytest.raises(ConfigError, match="Cannot determine whether"),
        ):
            transport.is_reached_by(SqlAlchemyConnection(connection))

        primary.kill()
        with standby.client() as client:
            client.execute("SELECT pg_promote()")
        with socket.create_server((primary.host, primary.port)) as unresponsive_host:
            transport.send([Outgoing(b"after")])
            transport.release(deliveries)
            assert sorted(get_payloads(fetch_exactly(transport, 4))) == [b"after", b"delayed", b"leased", b"ready"]
            assert transport.store.compare_and_set("key", "value", "", 0).is_set
            transport.close()
            transport.send([Outgoing(b"on a new connection")])

            # Only the first connection after the failover tried the failed host.
            unresponsive_host.setblocking(False)
            unresponsive_host.accept()[0].close()
            with pytest.raises(BlockingIOError):
                unresponsive_host.accept()


def test_only_the_private_api_ends_a_read_from_a_silent_server(postgres_server):
    """If psycopg's own timeouts come to end such a read, DeadlineConnection can be deleted."""
    timeouts = {"connect_timeout": 10, "tcp_user_timeout": 100, "options": "-c statement_timeout=100"}
    timeouts |= {"keepalives_idle": 1, "keepalives_interval": 1, "keepalives_count": 1}
    with ThreadPoolExecutor() as pool, Proxy(postgres_server) as proxy:
        public, private = (cls.connect(proxy.dsn, **timeouts) for cls in (psycopg.Connection, DeadlineConnection))
        proxy.pause_forwarding()
        public_read = pool.submit(public.execute, "SELECT 1")
        with Deadline(2.5), pytest.raises(ReadTimeoutError):
            private.execute("SELECT 1")
        assert not public_read.done()
    public.close()
    private.close()
