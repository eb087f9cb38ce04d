import asyncio
from collections import Counter
from contextlib import closing, suppress

import pytest

from stampbus import (
    AlreadyHandledStamp,
    ConfigError,
    DeduplicateStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    HandlerFailedError,
    MessageIdStamp,
    OrderingKeyStamp,
    RecoverableError,
    TransportError,
)
from stampbus.middleware.session_scope import get_current_session
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, get_depth, run_worker, sync_and_async
from tests.support.databases import SqlAlchemyDatabase
from tests.support.ledger import INBOX_MIDDLEWARE, LedgerCounts, Transfer, count_ledger, register_ledger_handlers
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy

SAME_ID = MessageIdStamp("same id")

sync_frameworks = pytest.mark.parametrize("database", ["sqlalchemy", "django"], indirect=True)
one_framework = pytest.mark.parametrize("database", ["sqlalchemy"], indirect=True)
postgres_only = pytest.mark.parametrize("database_dsn", ["postgres"], indirect=True)
sqlite_only = pytest.mark.parametrize("database_dsn", ["sqlite"], indirect=True)


@pytest.fixture
def create_app(make_app, database, redis_server, queue_name):
    def create_app(routing=None, *, dsn=redis_server.dsn, session_factory=database.session_factory, **options):
        transports = {
            name: {"dsn": dsn, "options": {"queue_name": f"{queue_name}-{name}", **options}}
            | {"retry_strategy": {"delay": 0, "max_retries": 1}}
            for name in ("async", "other")
        }
        config = {"transports": transports, "routing": routing or {"*": "async"}, "buses": {"main": INBOX_MIDDLEWARE}}
        return make_app(config, session_factory=session_factory)

    return create_app


def test_repeat_has_no_effect_and_no_follow_ups(create_app, database):
    app = create_app()
    register_ledger_handlers(app, app, database)
    app.dispatch_many([Transfer(1), Transfer(1)], SAME_ID)
    run_worker(app, "async", limit=5)
    assert count_ledger(database) == LedgerCounts(1)
    assert (get_depth(app)[:3], database.count_rows("stampbus_inbox_follow_ups")) == ((0, 0, 0), 0)


@one_framework
@pytest.mark.parametrize("transport", ["same database", "harness"])
def test_follow_ups_arrive_through_other_transports(create_app, database, transport):
    app = create_app(dsn=database.dsn) if transport == "same database" else create_app()
    register_ledger_handlers(app, app, database)
    if transport == "harness":
        with Harness(app) as harness:
            app.dispatch_many([Transfer(1), Transfer(1)], SAME_ID)
            harness.drain()
    else:
        app.dispatch_many([Transfer(1), Transfer(1)], SAME_ID)
        run_worker(app, "async", limit=5)
    assert count_ledger(database) == LedgerCounts(1)


@sync_frameworks
def test_rollbacks_discard_follow_ups_and_retry_runs(create_app, database):
    app, attempts = create_app({Order: "async", Receipt: "other"}), []

    @app.handler
    def place_order(order: Order):
        attempts.append(order)
        database.record_effect("order", len(attempts))
        app.dispatch(Receipt(), DelayStamp(60_000))
        with suppress(KeyError), database.open_savepoint():
            app.dispatch(Receipt())
            raise KeyError
        assert len(attempts) == 2

    app.dispatch(Order())
    run_worker(app, "async", limit=2)
    assert (database.count_effects(), get_depth(app, "other")[:3]) == (Counter([("order", 2)]), (0, 0, 1))


@postgres_only
@pytest.mark.parametrize("is_first_committed", [True, False])
def test_concurrent_copy_waits_for_first(create_app, database, is_first_committed):
    app, calls = create_app({Order: "async", Receipt: "other"}), []
    app.handler(lambda _: None, handles=Transfer)
    app.dispatch(Transfer(0))  # Creates the tables.

    @app.handler
    def place_order(order: Order):
        calls.append(order)
        database.record_effect("order", order.number)
        app.dispatch(Receipt())
        if len(calls) == 1:
            wait_until(lambda: database.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid'"))
            assert is_first_committed

    app.dispatch_many([Order(), Order()], SAME_ID)
    run_worker(app, "async", concurrency=2, limit=2 if is_first_committed else 3)
    assert (len(calls), database.count_effects()) == (1 if is_first_committed else 2, Counter([("order", 1)]))
    assert (get_depth(app)[:3], get_depth(app, "other").ready) == ((0, 0, 0), 1)


@one_framework
@postgres_only
def test_concurrent_copy_is_skipped_under_repeatable_read(create_app, database):
    with closing(SqlAlchemyDatabase(database.dsn, isolation_level="REPEATABLE READ")) as strict_database:
        app = create_app(session_factory=strict_database.session_factory)

        @app.handler
        def place_order(order: Order):
            database.record_effect("order", order.number)
            wait_until(lambda: database.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid'"))

        app.dispatch_many([Order(), Order()], SAME_ID)
        run_worker(app, "async", concurrency=2, limit=2)
    assert (database.count_effects(), get_depth(app)[:3]) == (Counter([("order", 1)]), (0, 0, 0))


@sqlite_only
@sync_and_async
def test_unrouted_message_is_deduplicated_by_type_and_id(create_app, database, dispatch):
    app = create_app({Transfer: "async"})
    app.handler(lambda message: database.record_effect(type(message).__name__, 1), handles=Order | Receipt)
    envelopes = [dispatch(app, message, SAME_ID) for message in (Order(), Receipt(), Order())]
    assert [bool(envelope.last(AlreadyHandledStamp)) for envelope in envelopes] == [False, False, True]
    assert database.count_effects() == Counter([("Order", 1), ("Receipt", 1)])


@one_framework
@sqlite_only
@pytest.mark.parametrize("is_batch", [False, True])
def test_each_queue_handles_its_copy_once(create_app, database, is_batch):
    app = create_app({Order: ["async", "other"]})
    app.handler(lambda _: database.record_effect("order", 1), handles=list[Order] if is_batch else Order)
    app.dispatch_many([Order(), Order()], SAME_ID)
    run_worker(app, "async", "other", limit=4)
    assert database.count_effects() == Counter({("order", 1): 2})


@one_framework
@sqlite_only
@pytest.mark.parametrize("method", ["commit", "rollback"])
def test_handler_that_ends_transaction_is_retried_and_deduplicated(create_app, database, method):
    app, calls = create_app({Transfer: "async"}), []

    @app.handler
    def place_order(order: Order):
        calls.append(order)
        getattr(get_current_session(), method)()
        assert len(calls) > 1

    with pytest.raises(HandlerFailedError):
        app.dispatch(Order(), SAME_ID)
    app.dispatch_many([Order(), Order()], SAME_ID)
    assert len(calls) == 2


@one_framework
@sqlite_only
def test_deferred_unique_message_is_deduplicated(create_app, database):
    app = create_app({Order: "async", Receipt: "other"})
    stamps = DeduplicateStamp("key"), DispatchAfterCurrentBusStamp()
    app.handler(lambda _: app.dispatch(Receipt(), *stamps), handles=Order)
    app.dispatch_many([Order(), Order()])
    run_worker(app, "async", limit=4)
    assert (get_depth(app)[:3], get_depth(app, "other").ready) == ((0, 0, 0), 1)


@one_framework
@sqlite_only
def test_follow_ups_keep_their_ordering_key(create_app):
    app = create_app({Receipt: "other"})
    app.handler(lambda _: app.dispatch_many([Receipt(1), Receipt(2)], OrderingKeyStamp("key")), handles=Order)
    app.dispatch(Order())
    depth = app.reloader.endpoints["other"].get_depth()
    assert (depth.ready, depth.parked) == (1, 1)


@postgres_only
def test_async_handler_stores_concurrent_follow_ups(create_app, database):
    app = create_app({Order: "async", Receipt: "other"})

    @app.handler
    async def place_order(order: Order):
        await asyncio.gather(*(app.adispatch(Receipt(number)) for number in range(3)))
        assert order.number == 1

    app.dispatch_many([Order(1), Order(1)], SAME_ID)
    app.dispatch(Order(2))
    run_worker(app, "async", limit=4)
    assert (get_depth(app)[:3], get_depth(app, "other").ready) == ((0, 0, 0), 3)


@sqlite_only
@pytest.mark.parametrize("database", ["django"], indirect=True)
@pytest.mark.parametrize("is_committed", [True, False])
def test_follow_up_waits_for_enclosing_atomic_block(create_app, database, is_committed):
    app = create_app({Receipt: "other"})
    app.handler(lambda _: app.dispatch(Receipt()), handles=Order)
    with suppress(KeyError), database.open_savepoint():
        app.dispatch(Order())
        assert get_depth(app, "other").ready == 0
        if not is_committed:
            raise KeyError
    assert get_depth(app, "other").ready == is_committed


@one_framework
@sqlite_only
def test_large_follow_ups_use_claim_check(make_app, database, tmp_path):
    (body_directory := tmp_path / "bodies").mkdir()
    transport = {"dsn": "in-memory://", "claim_check": {"url": body_directory.as_uri(), "threshold": 1}}
    config = {"transports": {"async": transport}, "routing": {"*": "async"}, "buses": {"main": INBOX_MIDDLEWARE}}
    app = make_app(config, session_factory=database.session_factory)
    register_ledger_handlers(app, app, database)
    app.dispatch_many([Transfer(1), Transfer(1)], SAME_ID)
    assert any(path.is_file() for path in body_directory.rglob("*"))
    run_worker(app, "async", limit=5)
    assert count_ledger(database) == LedgerCounts(1)
    wait_until(lambda: not any(path.is_file() for path in body_directory.rglob("*")))


@one_framework
@pytest.mark.parametrize("recovery", ["repeat", "maintenance"])
def test_follow_up_survives_broker_outage(create_app, database, redis_server, monkeypatch, recovery):
    with Proxy(redis_server) as proxy:
        app = create_app({Receipt: "other"}, dsn=proxy.dsn, timeout=0.3)
        app.handler(lambda order: order.number and app.dispatch(Receipt()), handles=Order)
        proxy.refuse_connections()
        with pytest.raises(RecoverableError, match="has committed, and its messages for 'other' are stored"):
            app.dispatch(Order(1), SAME_ID)
        proxy.recover()
        if recovery == "repeat":
            app.dispatch(Order(1), SAME_ID)
        else:
            monkeypatch.setattr("stampbus.inbox.relay._ABANDONED_AFTER_SECONDS", 0)
            other_app = create_app({Receipt: "other"})  # Its transport has the same name, and another address.
            other_app.handler(lambda _: None, handles=Order)
            other_app.dispatch(Order(0))
            assert get_depth(app, "other").ready == 0
            app.dispatch(Order(0))
        assert (get_depth(app, "other").ready, database.count_rows("stampbus_inbox_follow_ups")) == (1, 0)


@one_framework
def test_expired_ids_are_pruned_in_batches(create_app, database, monkeypatch):
    monkeypatch.setattr("stampbus.inbox.relay._MESSAGES_PER_PRUNING", 2)
    app = create_app(inbox_ttl=0.001)
    app.handler(lambda _: None, handles=Order | Receipt)
    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    database.execute("""
        WITH RECURSIVE numbers (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM numbers WHERE number < 700)
        INSERT INTO stampbus_inbox (digest, expires_at)
        SELECT CAST(number AS TEXT), 1 FROM numbers UNION ALL SELECT 'unexpired', 1e12""")
    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    assert database.execute("SELECT count(*) FROM stampbus_inbox WHERE expires_at = 1") == [(200,)]
    app.dispatch_many([Order(), Order()])
    run_worker(app, "async", limit=2)
    digests = {digest for (digest,) in database.execute("SELECT digest FROM stampbus_inbox")}
    assert "unexpired" in digests
    assert len(digests) <= 3


@one_framework
@postgres_only
def test_role_without_ddl_privilege_uses_documented_tables(create_app, database, pytestconfig):
    def list_columns():
        return database.execute("""
            SELECT table_name, column_name, data_type FROM information_schema.columns
            WHERE table_schema = 'public' ORDER BY 1, 2""")

    def dispatch_order(session_factory):
        app = create_app({Receipt: "other"}, session_factory=session_factory)
        app.handler(lambda _: app.dispatch(Receipt()), handles=Order)
        app.dispatch(Order())
        return get_depth(app, "other").ready

    assert dispatch_order(database.session_factory) == 1
    expected_columns = list_columns()
    database.execute("DROP TABLE stampbus_inbox, stampbus_inbox_follow_ups")
    connect_arguments = {"options": "-c role=pg_write_all_data"}
    with closing(SqlAlchemyDatabase(database.dsn, connect_args=connect_arguments)) as restricted_database:
        with pytest.raises(TransportError, match=r"permission denied .* Create the tables"):
            dispatch_order(restricted_database.session_factory)
        page = (pytestconfig.rootpath / "docs/inbox.md").read_text()
        database.execute(page.partition("```sql")[2].partition("```")[0])
        database.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO pg_write_all_data")
        assert dispatch_order(restricted_database.session_factory) == 2
    assert list_columns() == expected_columns


@pytest.mark.parametrize("middleware", [["inbox"], ["inbox", "transaction"]])
def test_inbox_must_follow_transaction(make_app, middleware):
    app = make_app({"buses": {"main": {"middleware": middleware}}}, session_factory=lambda: None)
    with pytest.raises(ConfigError, match="'inbox' must come after 'transaction'"):
        app.dispatch(Order())
