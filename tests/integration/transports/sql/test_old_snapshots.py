"""While a session holds an old snapshot, PostgreSQL keeps every deleted row. Costs are counts of reads."""

import math
import random
import time

import psycopg
import pytest

from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.sql import cursor
from stampbus.transports.sql.postgres.connection import PostgresConnection
from tests.support.polling import wait_until
from tests.support.transport_helpers import create_numbered_messages, fetch_exactly, get_payloads

DELETED_COUNT = 20_000


@pytest.fixture
def table(queue_name):
    return queue_name.replace("-", "_")


@pytest.fixture
def admin(postgres_server):
    with postgres_server.client() as connection:
        yield connection


@pytest.fixture
def open_queue(postgres_server, open_transport, table, monkeypatch):
    """Opens transports under an old snapshot. The periodic full scan is off, so it cannot hide a missed row."""
    monkeypatch.setattr(cursor, "_FULL_SCAN_INTERVAL_RATIO", 1e9)

    def open_queue(**options):
        return open_transport(postgres_server.dsn, table_name=table, queue_name="work", **options)

    open_queue().setup()
    with postgres_server.client() as holder:
        holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        holder.execute("SELECT count(*) FROM pg_class")
        yield open_queue


def insert_row(connection, table, payload, due_at=None):
    statement = f"INSERT INTO {table} (queue_name, payload, due_at) VALUES ('work', %s, %s)"
    connection.execute(statement, [payload, time.time() if due_at is None else due_at])


def execute_in_pool(transport, statement):
    return transport._database.run(transport, lambda execute: execute(statement))


def count_reads(transport, name_prefix, operation, counter="tuples_returned"):
    """Read the counters of the transport's one session, which it does not reset inside a transaction."""
    counters = f"""
        SELECT CAST(sum(pg_stat_get_xact_{counter}(oid)) AS BIGINT) FROM pg_class
        WHERE starts_with(relname, '{name_prefix}')"""
    execute_in_pool(transport, "BEGIN")
    [(before,)] = execute_in_pool(transport, counters)
    operation()
    [(after,)] = execute_in_pool(transport, counters)
    execute_in_pool(transport, "COMMIT")
    return after - before


@pytest.mark.parametrize("pgbouncer", [False, True], ids=["session settings", "no session settings"])
def test_fetch_and_depth_do_not_read_deleted_rows_again(open_queue, postgres_server, admin, table, pgbouncer):
    worker = open_queue(pgbouncer=pgbouncer)
    worker.send([Outgoing(b"long-running")])
    fetch_exactly(worker, 1)
    with postgres_server.client() as late, late.transaction():
        insert_row(late, table, b"uncommitted")
        rows = f"SELECT 'work', '', date_part('epoch', now()) FROM generate_series(1, {DELETED_COUNT})"
        admin.execute(f"INSERT INTO {table} (queue_name, payload, due_at) {rows}")
        admin.execute(f"DELETE FROM {table} WHERE payload = ''")
        for _ in range(3):
            assert worker.fetch(10, 0) == []
            assert worker.depth()[:3] == (0, 1, 0)

        def handle_messages():
            for payload in create_numbered_messages(20):
                worker.send([Outgoing(payload)])
                assert worker.depth()[:3] == (1, 1, 0)
                deliveries = worker.fetch(10, 0)
                assert get_payloads(deliveries) == [payload]
                worker.settle(deliveries)
                assert worker.fetch(10, 0) == []

        assert 20 < count_reads(worker, table, handle_messages) < DELETED_COUNT / 4
    assert get_payloads(worker.fetch(10, 0)) == [b"uncommitted"]


@pytest.mark.parametrize("pgbouncer", [False, True], ids=["session settings", "no session settings"])
@pytest.mark.parametrize("analyzed_count", [0, 1, 3, 50])
def test_statistics_of_a_nearly_empty_queue_do_not_cause_full_scans(
    open_queue, admin, table, pgbouncer, analyzed_count
):
    worker = open_queue(pgbouncer=pgbouncer)
    rows = f"SELECT repeat('q', 50), repeat('x', 200)::bytea, random() FROM generate_series(1, {DELETED_COUNT})"
    admin.execute(f"INSERT INTO {table} (queue_name, payload, due_at) {rows}")
    admin.execute(f"DELETE FROM {table}")
    worker.send([Outgoing(payload) for payload in create_numbered_messages(analyzed_count)])
    admin.execute(f"ANALYZE {table}")
    worker.settle(fetch_exactly(worker, analyzed_count))

    def handle_messages():
        for payload in create_numbered_messages(10):
            worker.send([Outgoing(payload)])
            worker.release(fetch_exactly(worker, 1))
            deliveries = fetch_exactly(worker, 1)
            worker.renew(deliveries)
            assert worker.fetch(1, 0.001) == []
            assert worker.depth()[:3] == (0, 1, 0)
            worker.settle(deliveries)

    handle_messages()
    assert 10 < count_reads(worker, table, handle_messages, "blocks_fetched") < 3000


@pytest.mark.parametrize("other_commits", [False, True], ids=["latest transaction", "overtaken transaction"])
@pytest.mark.parametrize("begins_first", [False, True], ids=["after the first fetch", "before the first fetch"])
def test_the_fetch_after_a_late_commit_finds_it(open_queue, postgres_server, table, other_commits, begins_first):
    worker = open_queue()
    if not begins_first:
        worker.fetch(10, 0)
    with postgres_server.client() as late, late.transaction():
        with late.transaction():  # A savepoint, whose transaction id no snapshot lists.
            insert_row(late, table, b"late")
        for _ in range(4):
            if other_commits:
                worker.send([Outgoing(b"other")])
                worker.settle(fetch_exactly(worker, 1))
            assert worker.fetch(10, 0) == []
            assert worker.depth().ready == 0
    assert worker.depth().ready == 1
    assert get_payloads(worker.fetch(10, 0)) == [b"late"]


def test_a_late_commit_is_found_if_sessions_cache_ids(open_queue, postgres_server, admin, table):
    admin.execute(f"ALTER TABLE {table} ALTER id SET CACHE 100")
    worker = open_queue()
    with postgres_server.client() as late:
        insert_row(late, table, b"fills the cache")
        worker.settle(fetch_exactly(worker, 1))
        for _ in range(3):
            assert worker.fetch(10, 0) == []
        with late.transaction():
            insert_row(late, table, b"late")
            assert worker.fetch(10, 0) == []
    assert get_payloads(worker.fetch(10, 0)) == [b"late"]


def test_a_periodic_scan_that_times_out_fails_only_one_fetch(open_queue, monkeypatch):
    monkeypatch.setattr(cursor, "_MAX_FULL_SCAN_INTERVAL", 0)
    worker = open_queue()
    for _ in range(3):
        assert worker.fetch(10, 0) == []
    monkeypatch.setattr(cursor, "_MAX_FULL_SCAN_INTERVAL", 600)
    execute = PostgresConnection.execute

    def cancel_full_scan(connection, statement, /, **parameters):
        if parameters.get("max_id") == 0 and parameters["after_due_at"] == -math.inf:
            raise psycopg.errors.QueryCanceled("statement timeout")
        return execute(connection, statement, **parameters)

    monkeypatch.setattr(PostgresConnection, "execute", cancel_full_scan)
    with pytest.raises(TransportError, match="statement timeout"):
        worker.fetch(10, 0)
    assert worker.fetch(10, 0) == []
    worker.send([Outgoing(b"message")])
    assert get_payloads(worker.fetch(10, 0)) == [b"message"]


def test_a_late_commit_larger_than_a_scan_is_delivered_in_order(open_queue, postgres_server, table):
    worker = open_queue()
    with postgres_server.client() as late, late.transaction():
        rows = "SELECT 'work', number::text::bytea, 1 FROM generate_series(0, 2499) AS number"
        late.execute(f"INSERT INTO {table} (queue_name, payload, due_at) {rows}")
        worker.fetch(10, 0)
    assert get_payloads(fetch_exactly(worker, 2500)) == create_numbered_messages(2500)


def test_locked_rows_before_the_cursor_hide_no_others(open_queue, admin, table):
    holder, worker = open_queue(), open_queue()
    holder.send([Outgoing(payload) for payload in create_numbered_messages(300)])
    deliveries = fetch_exactly(holder, 300)
    assert worker.fetch(1, 0) == []
    holder.release(deliveries)
    with admin.transaction():
        admin.execute(f"SELECT FROM {table} WHERE id < 300 FOR UPDATE")
        assert get_payloads(worker.fetch(1, 0)) == [b"299"]


def test_a_row_changed_with_plain_sql_is_found_by_the_periodic_scan(open_queue, admin, table, monkeypatch):
    monkeypatch.setattr(cursor, "_MAX_FULL_SCAN_INTERVAL", 0.3)
    worker = open_queue()
    worker.send([Outgoing(b"delayed", 600)])
    for _ in range(3):
        assert worker.fetch(10, 0) == []
    admin.execute(f"UPDATE {table} SET due_at = 0")
    assert get_payloads(fetch_exactly(worker, 1)) == [b"delayed"]


def test_ids_that_restart_are_not_missed(open_queue, admin, table):
    worker = open_queue()
    worker.send([Outgoing(payload) for payload in create_numbered_messages(3)])
    worker.settle(fetch_exactly(worker, 3))
    for _ in range(3):
        assert worker.fetch(10, 0) == []
    admin.execute(f"TRUNCATE {table} RESTART IDENTITY")
    for payload in create_numbered_messages(3):
        insert_row(admin, table, payload, due_at=1)
    assert get_payloads(worker.fetch(10, 0)) == create_numbered_messages(3)


@pytest.mark.parametrize("seed", range(3))
def test_every_available_row_is_fetched_whatever_the_interleaving(open_queue, postgres_server, admin, table, seed):
    generator, workers = random.Random(seed), [open_queue(), open_queue()]
    with postgres_server.client() as first, postgres_server.client() as second:
        uncommitted, available, leased = {first: [], second: []}, set(), []
        for payload in create_numbered_messages(400):
            worker, producer = generator.choice(workers), generator.choice([first, second])
            action = generator.choice(["insert", "insert", "commit", "fetch", "fetch", "return", "settle", "count"])
            if action == "insert":
                if not uncommitted[producer]:
                    producer.execute("BEGIN")
                insert_row(producer, table, payload, due_at=generator.choice([None, 0]))
                uncommitted[producer].append(payload)
            elif action == "commit" and uncommitted[producer]:
                producer.execute("COMMIT")
                available.update(uncommitted[producer])
                uncommitted[producer] = []
            elif action == "fetch":
                deliveries = worker.fetch(generator.randint(1, 4), 0)
                assert bool(deliveries) == bool(available)
                assert available >= set(get_payloads(deliveries))
                available -= set(get_payloads(deliveries))
                leased += deliveries
            elif action == "return" and leased:
                delivery = leased.pop(generator.randrange(len(leased)))
                if generator.random() < 0.5:
                    worker.release([delivery])
                else:
                    admin.execute(f"UPDATE {table} SET leased_until = 1 WHERE id = {delivery.id}")
                available.add(delivery.payload)
            elif action == "settle" and leased:
                worker.settle([leased.pop(generator.randrange(len(leased)))])
            else:
                assert worker.depth()[:3] == (len(available), len(leased), 0)


def test_a_late_commit_does_not_wait_behind_a_backlog(open_queue, postgres_server, table):
    worker = open_queue()
    with postgres_server.client() as late, late.transaction():
        insert_row(late, table, b"late")
        worker.send([Outgoing(payload) for payload in create_numbered_messages(1000)])
        fetch_exactly(worker, 1)
    wait_until(lambda: get_payloads(worker.fetch(1, 0)) == [b"late"], interval=0.05)
    assert worker.depth().ready > 800


def test_a_store_key_does_not_read_its_old_versions_again(open_queue, admin, table):
    transport, other = open_queue(), open_queue(pool_size=2)
    assert transport.store.compare_and_set("key", "", "first", 600).is_set
    rewrite = f"FOR i IN 1..2000 LOOP UPDATE {table}_state SET value = 'latest'; END LOOP"
    admin.execute(f"DO $$ BEGIN {rewrite}; END $$")
    assert transport.store.compare_and_set("key", "first", "stale", 600)[:2] == (False, "latest")
    assert other.store.compare_and_set("key", "latest", "", 0).is_set
    index = f"{table}_state_pkey"

    def reuse_key():
        for _ in range(5):
            assert transport.store.compare_and_set("key", "", "taken", 600).is_set
            assert transport.store.compare_and_set("key", "", "duplicate", 600)[:2] == (False, "taken")
            assert transport.store.compare_and_set("key", "taken", "", 0).is_set

    lookup = f"SELECT value FROM {table}_state WHERE name = 'key'"
    entries_per_lookup = count_reads(transport, index, lambda: execute_in_pool(transport, lookup))
    assert entries_per_lookup > 10
    assert count_reads(transport, index, reuse_key) < entries_per_lookup
