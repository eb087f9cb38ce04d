"""Topics and send_only transports with transactions, the claim check, buses, jobs and chains."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from stampbus import (
    BusNameStamp,
    ChainStamp,
    ConfigError,
    DeduplicateStamp,
    DispatchOnFailureStamp,
    OrderingKeyStamp,
    TransportError,
    TransportNamesStamp,
)
from stampbus.admin.failures import MATCH_ALL
from tests.integration.topics.conftest import OrderPlaced, OrderRefunded
from tests.support.apps.simple import Order, browse_frames, run_worker
from tests.support.databases import SqlAlchemyDatabase
from tests.support.polling import wait_until

on_sql = pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("broker", ["sqlite"], indirect=True)
on_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)
LARGE_TEXT = "x" * 2000


@pytest.fixture
def list_objects(services, tmp_path):
    """Give the topic a claim check, and return a function that lists its objects."""
    services.topic["claim_check"] = {"url": f"file://{tmp_path}/bodies", "threshold": 1000}
    return lambda: list(tmp_path.glob("bodies/*"))


def create_subscribers(services):
    return [services.create_subscriber(name) for name in ("billing", "shipping")]


def assert_each_handles(subscribers, expected_texts):
    for service in subscribers:
        wait_until(lambda depth=service.get_depth: depth().ready + depth().parked == len(expected_texts))
        run_worker(service.app, "async", limit=len(expected_texts))
        assert sorted(service.texts) == expected_texts


def create_send_only(services, owner, **settings):
    transport = {"dsn": services.dsn, "options": {"queue_name": owner.queue_name}, "send_only": True}
    return {"shipping": transport | settings}


@on_sql
def test_copies_commit_and_roll_back_with_the_transaction(services, list_objects):
    publisher, subscribers = services.create_publisher(), create_subscribers(services)
    url = services.dsn.replace("postgresql:", "postgresql+psycopg:")
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with Session(engine) as session, publisher.outbox(session):
        publisher.dispatch_many([OrderPlaced("rolled back"), OrderPlaced(LARGE_TEXT)])
        session.rollback()
        wait_until(lambda: list_objects() == [])
        publisher.dispatch_many([OrderPlaced("a"), OrderPlaced(LARGE_TEXT)])
        publisher.dispatch(OrderPlaced("b"), OrderingKeyStamp("customer"))
        assert subscribers[0].get_depth().ready == 0
        session.commit()

    async def publish_in_async_session():
        async_engine = create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), poolclass=sa.NullPool)
        async with AsyncSession(async_engine) as async_session:
            with publisher.outbox(async_session):
                await publisher.adispatch(OrderPlaced("c"))
            await async_session.commit()

    asyncio.run(publish_in_async_session())

    assert_each_handles(subscribers, ["a", "b", "c", LARGE_TEXT])
    assert list_objects() == []


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_outbox_relays_to_a_topic_in_order(services, list_objects, tmp_path):
    subscribers, dsn = create_subscribers(services), f"sqlite:///{tmp_path}/app.db"
    services.topic = services.topic | {"outbox": "outbox"}
    publisher = services.create_publisher({"outbox": dsn})
    with Session(sa.create_engine(dsn, poolclass=sa.NullPool)) as session, publisher.outbox(session):
        publisher.dispatch_many(map(OrderPlaced, ["a", "b", LARGE_TEXT]), OrderingKeyStamp("customer"))
        session.commit()

    run_worker(publisher, "outbox", limit=3)

    assert_each_handles(subscribers, ["a", "b", LARGE_TEXT])
    assert [service.texts for service in subscribers] == [["a", "b", LARGE_TEXT]] * 2
    assert list_objects() == []


@on_redis
def test_inbox_publishes_its_follow_up_after_the_commit(services, tmp_path):
    subscribers, database = create_subscribers(services), SqlAlchemyDatabase(f"sqlite:///{tmp_path}/app.db")
    publisher = services.create_publisher(
        {"work": {"dsn": services.dsn, "options": {"queue_name": f"{services.prefix}-work"}}},
        buses={"main": {"middleware": ["transaction", "inbox"]}},
        session_factory=database.session_factory,
    )

    @publisher.handler
    def handle_order(order: Order):
        publisher.dispatch(OrderPlaced("a"))

    publisher.dispatch(Order(), TransportNamesStamp("work"))
    run_worker(publisher, "work", limit=1)
    database.close()

    assert_each_handles(subscribers, ["a"])


@on_redis
def test_each_subscriber_has_its_own_stored_body(services, list_objects):
    publisher = services.create_publisher()
    publisher.dispatch(OrderPlaced(LARGE_TEXT))
    assert list_objects() == []
    billing, shipping = create_subscribers(services)
    shipping.rejected_texts.add(LARGE_TEXT)

    asyncio.run(publisher.adispatch(OrderPlaced(LARGE_TEXT)))
    assert len(list_objects()) == 2
    assert_each_handles([billing], [LARGE_TEXT])
    run_worker(shipping.app, "async", limit=1)
    assert len(list_objects()) == len(list(shipping.app.failures.find())) == 1

    shipping.app.failures.remove(MATCH_ALL)
    assert list_objects() == []


@on_redis
@pytest.mark.parametrize(("is_outcome_unknown", "object_count"), [(False, 0), (True, 3)])
def test_failed_publication_deletes_its_bodies_unless_the_outcome_is_unknown(
    services, list_objects, monkeypatch, is_outcome_unknown, object_count
):
    def fail_send(*_):
        raise TransportError("The connection was closed", outcome_unknown=is_outcome_unknown)

    create_subscribers(services)
    publisher = services.create_publisher()
    monkeypatch.setattr(publisher.reloader.endpoints["events"].transport, "send_copies", fail_send)
    with pytest.raises(TransportError):
        publisher.dispatch(OrderPlaced(LARGE_TEXT))
    assert len(list_objects()) == object_count


@on_redis
def test_repeated_relay_of_a_stored_body_is_not_handled_again(services, list_objects, tmp_path):
    billing, dsn = services.create_subscriber("billing"), f"sqlite:///{tmp_path}/app.db"
    services.topic = services.topic | {"outbox": "outbox"}
    publisher = services.create_publisher({"outbox": dsn})
    with Session(sa.create_engine(dsn, poolclass=sa.NullPool)) as session, publisher.outbox(session):
        publisher.dispatch(OrderPlaced(LARGE_TEXT))
        session.commit()
    [frame], outbox = browse_frames(publisher, "outbox"), publisher.reloader.endpoints["outbox"]
    outbox.send([outbox.create_outgoing(frame.header, outbox.codec.encode(frame))])

    for _ in range(2):
        run_worker(publisher, "outbox", limit=1)
        run_worker(billing.app, "async", limit=1)

    assert (billing.texts, list(billing.app.failures.find()), list_objects()) == ([LARGE_TEXT], [], [])


@on_sqlite
@pytest.mark.parametrize("bus_name", ["commands", "domain_events"])
def test_bus_name_does_not_reach_another_service(services, bus_name):
    billing = services.create_subscriber("billing")
    buses = {"commands": None, "domain_events": None}
    publisher = services.create_publisher(create_send_only(services, billing), buses=buses, default_bus="commands")

    publisher.bus(bus_name).dispatch(OrderPlaced("a"), TransportNamesStamp(["events", "shipping"]))

    assert [frame.header.keys() & {"bus", "preferred_bus"} for frame in browse_frames(billing.app)] == [set(), set()]
    assert_each_handles([billing], ["a", "a"])
    assert billing.envelopes[0].last(BusNameStamp) == BusNameStamp("messenger.bus.default")


def test_send_only_transport_sends_keyed_messages_to_the_owners_store(services, store_dsn):
    owner = services.create_subscriber("shipping", None)
    transports = create_send_only(services, owner)
    if store_dsn:
        with pytest.raises(ConfigError, match="needs the store of the service that consumes 'shipping'"):
            services.create_publisher(transports, routing={"*": "shipping"}).dispatch(Order(), OrderingKeyStamp("key"))
        options = {"queue_name": f"{services.prefix}-shipping-state"}
        transports = create_send_only(services, owner, store="shipping_state")
        transports["shipping_state"] = {"dsn": store_dsn, "options": options, "send_only": True}
    producer = services.create_publisher(transports, routing={"*": "shipping"})

    producer.dispatch(OrderPlaced("a"))
    producer.dispatch(OrderPlaced("b"), OrderingKeyStamp("customer"))

    assert_each_handles([owner], ["a", "b"])


@on_sqlite
def test_chain_can_end_in_a_publication(services):
    subscribers = create_subscribers(services)
    work = {"dsn": services.dsn, "options": {"queue_name": f"{services.prefix}-work"}}
    buses = {"commands": {"allow_no_handlers": True}, "other": None}
    publisher = services.create_publisher({"work": work}, buses=buses, default_bus="commands")

    publisher.message(Order)

    publisher.dispatch(Order(), TransportNamesStamp("work"), ChainStamp(OrderPlaced("a")))
    run_worker(publisher, "work", limit=1)

    assert "preferred_bus" not in browse_frames(subscribers[0].app)[0].header
    assert_each_handles(subscribers, ["a"])


@on_sqlite
def test_stamps_that_need_one_consumer_are_refused(services):
    billing, publisher = services.create_subscriber("billing"), services.create_publisher()

    with pytest.raises(ConfigError, match="DeduplicateStamp cannot be published to the topic 'events'"):
        publisher.dispatch(OrderPlaced("a"), DeduplicateStamp("key"))
    with pytest.raises(ConfigError, match="one outcome, so it cannot go to the topic 'events'"):
        publisher.submit_job(OrderPlaced("a"))
    with pytest.raises(ConfigError, match="one outcome, so it cannot go to the topic 'events'"):
        publisher.submit_group([OrderPlaced("a")])
    for stamp in (ChainStamp(OrderRefunded("x")), DispatchOnFailureStamp(OrderRefunded("x"))):
        with pytest.raises(ConfigError, match="the topic 'events' can take only the last step"):
            publisher.dispatch(OrderPlaced("a"), stamp)
    assert billing.get_depth().ready == 0
