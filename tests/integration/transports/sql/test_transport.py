"""What the SQL transport does on both databases, beyond the contract."""

import multiprocessing
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa
from pydantic import ValidationError

from stampbus.errors import ConfigError, TransportError
from stampbus.middleware.sessions.sqlalchemy import SqlAlchemyConnection
from stampbus.transports import Outgoing
from tests.support.polling import wait_until
from tests.support.transport_helpers import browse_all, create_numbered_messages, fetch_exactly, get_payloads

on_both_databases = pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def table(queue_name):
    return queue_name.replace("queue-", "Table_")


@pytest.fixture
def engine(broker):
    """The application's own."""
    engine = sa.create_engine(broker.dsn.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


def test_options_are_read_without_importing_a_database_library():
    code = "import sys, stampbus.transports.sql; print({'sqlalchemy', 'psycopg'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@on_both_databases
def test_a_worker_does_not_load_sqlalchemy(broker, table):
    code = f"""
import dataclasses, sys, stampbus
app = stampbus.App({{"transports": {{"async": "{broker.dsn}?table_name={table}"}}, "routing": {{"*": "async"}}}})
Order = dataclasses.make_dataclass("Order", [])
app.handler(lambda order: print(order), handles=Order)
app.dispatch(Order())
stampbus.Worker(app, limit=1).run()
print("sqlalchemy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["Order()", "False"]


@on_both_databases
def test_the_payloads_of_a_batch_keep_their_bounds_and_delays(broker, open_transport):
    transport = open_transport(broker.dsn)
    transport.send([Outgoing(b""), Outgoing(b"")])
    transport.send([Outgoing(b"\0\xff"), Outgoing(b""), Outgoing("é:id".encode(), 600), Outgoing(b"%s\0")])
    assert get_payloads(fetch_exactly(transport, 5)) == [b"", b"", b"\0\xff", b"", b"%s\0"]
    assert get_payloads(browse_all(transport)) == ["é:id".encode()]


def test_a_missing_psycopg_names_the_extra(open_transport, monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"stampbus\[postgres\]"):
        open_transport("postgresql:///shop")


@pytest.mark.parametrize(
    ("dsn", "expected_message"),
    [
        ("sqlite:///:memory:", "in-memory://"),
        ("sqlite://:memory:", "not valid"),
        ("sqlite://", "names a file"),
        ("sqlite://bus.db", "names a file"),
        ("sqlite:///a%00.db", "NUL"),
        ("postgresql://user:cut%00short@localhost/shop", "NUL"),
        ("postgresql://db..local/shop", "not a valid host name"),
        ("postgresql://localhost/shop/orders", "one database"),
    ],
)
def test_an_invalid_dsn_is_rejected(open_transport, dsn, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        open_transport(dsn)


@pytest.mark.parametrize(
    "option",
    [
        {"table_name": 'a"b'},
        {"table_name": "t" * 56},
        {"queue_name": "a\0"},
        {"application_name": "a\0"},
        {"host": "db"},
        {"host": "/run,db"},
    ],
)
def test_an_invalid_option_is_rejected_by_name(open_transport, option):
    with pytest.raises(ValidationError, match=next(iter(option))):
        open_transport("postgresql:///shop", **option)


@on_both_databases
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_that_race_to_create_the_table_all_succeed(broker, open_transport, table, tmp_path):
    dsn = f"sqlite:///{tmp_path}/new.db" if broker.name == "sqlite" else broker.dsn
    transport = open_transport(dsn, table_name=table, timeout=30)
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(6)

    def send(payload):
        transport.depth()
        barrier.wait(30)
        transport.send([Outgoing(payload)])

    children = [context.Process(target=send, args=[payload], daemon=True) for payload in create_numbered_messages(6)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * 6
    assert sorted(get_payloads(fetch_exactly(transport, 6))) == create_numbered_messages(6)


@on_both_databases
def test_a_send_within_a_transaction_commits_and_rolls_back_with_it(broker, open_transport, table, engine):
    transport = open_transport(broker.dsn, table_name=table)
    with engine.connect() as connection:
        transport.send_within(SqlAlchemyConnection(connection), [Outgoing(b"rolled back with the table")])
        connection.rollback()
        ids = transport.send_within(SqlAlchemyConnection(connection), [Outgoing(b"committed"), Outgoing(b"later", 600)])
        assert browse_all(transport) == []
        connection.commit()
        transport.send_within(SqlAlchemyConnection(connection), [Outgoing(b"rolled back")])
        connection.rollback()
    (delivery,) = transport.fetch(10, 0)
    assert (delivery.id, delivery.payload) == (ids[0], b"committed")
    assert get_payloads(browse_all(transport)) == [b"later"]


@on_both_databases
def test_a_dropped_table_is_recreated_and_old_receipts_match_no_row(broker, open_transport, table, engine):
    transport = open_transport(broker.dsn, table_name=table)
    transport.send([Outgoing(b"leased"), Outgoing(b"browsed")])
    leased, browsed_messages = fetch_exactly(transport, 1), browse_all(transport)
    with engine.begin() as connection:
        connection.exec_driver_sql(f'DROP TABLE "{table}"')
    transport.renew(leased)
    time.sleep(0.002)
    assert transport.send([Outgoing(b"first"), Outgoing(b"second")]) == [leased[0].id, "2"]
    fetch_exactly(transport, 1)
    transport.settle(leased)
    transport.remove(browsed_messages)
    assert transport.depth()[:2] == (1, 1)


@on_both_databases
def test_a_lost_lease_beside_a_live_one_does_not_release_the_message(broker, open_transport):
    transport = open_transport(broker.dsn)
    transport.send([Outgoing(b"first"), Outgoing(b"second")])
    (stale,) = fetch_exactly(transport, 1)
    transport.release([stale])
    _, second = transport.fetch(2, 0)
    transport.release([stale, second])
    assert get_payloads(transport.fetch(2, 0)) == [b"second"]


@on_both_databases
def test_an_expired_lease_does_not_wait_behind_the_backlog(broker, open_transport):
    dead, busy = open_transport(broker.dsn, redeliver_timeout=1), open_transport(broker.dsn)
    dead.send([Outgoing(payload) for payload in create_numbered_messages(1000)])
    fetch_exactly(dead, 1)
    wait_until(lambda: get_payloads(busy.fetch(1, 0)) == [b"0"], interval=0.05)
    assert busy.depth().ready > 800


@on_both_databases
def test_without_auto_setup_a_send_says_what_to_run(broker, open_transport, table):
    with pytest.raises(TransportError, match=f"no table {table}. Run `stampbus setup`") as caught:
        open_transport(broker.dsn, table_name=table, auto_setup=False).send([Outgoing(b"refused")])
    assert not caught.value.outcome_unknown


@on_both_databases
def test_depth_counts_rows_on_both_sides_of_its_cursor(broker, open_transport):
    transport = open_transport(broker.dsn)
    for _ in range(3):
        transport.send([Outgoing(payload) for payload in create_numbered_messages(1000)])
    deliveries = fetch_exactly(transport, 2500)
    assert transport.depth()[:3] == (500, 2500, 0)
    transport.release(deliveries[:2000])
    assert transport.depth()[:3] == (2500, 500, 0)
    transport.settle(deliveries[2000:])
    assert transport.depth()[:3] == (2500, 0, 0)
