"""The configuration of topics and send_only transports, and topics in memory."""

import re
from dataclasses import dataclass

import pytest

from stampbus import App, ConfigError, CorrelationStamp, DelayStamp, OrderingKeyStamp, Worker
from stampbus.testing import Harness
from tests.support.apps.simple import run_worker

REDIS, AMQP = "redis://localhost", "amqp://localhost"
SUBSCRIBED = {"subscriptions": {"events": "orders.*"}}


@dataclass(frozen=True)
class OrderPlaced:
    __message_name__ = "orders.placed"
    number: int


def create_service(name, dsn, received):
    transports = {name: {"dsn": dsn, **SUBSCRIBED}} if name else {}
    config = {"topics": {"events": dsn}, "transports": transports, "routing": {"orders.*": "events"}}
    if dsn == AMQP:
        transports["state"], config["store"] = {"dsn": REDIS, "send_only": True}, "state"
        config["topics"]["events"] = {"dsn": dsn, "store": "state"}
    app = App(config)
    if name:

        @app.handler
        def record_order(order: OrderPlaced, correlation: CorrelationStamp):
            received.append((name, order.number, correlation.id))

    return app


@pytest.mark.parametrize("dsn", [REDIS, AMQP, "postgresql://localhost/shop"])
def test_harness_delivers_to_every_subscribing_app(dsn):
    received = []
    publisher, billing, shipping = (create_service(name, dsn, received) for name in ("", "billing", "shipping"))

    with Harness(publisher, billing, shipping) as harness, publisher.correlation("request"):
        publisher.dispatch(OrderPlaced(1), OrderingKeyStamp("customer"))
        publisher.dispatch(OrderPlaced(2), DelayStamp(60_000))
        assert (harness.advance_time(59), harness.advance_time(1)) == (2, 2)
        for transport in (None, "events", "billing"):
            assert harness.sent(transport=transport) == [OrderPlaced(1), OrderPlaced(2)]

    assert received == [(name, number, "request") for number in (1, 2) for name in ("billing", "shipping")]


def test_harness_records_a_publication_without_subscribers():
    publisher = create_service("", REDIS, [])
    with Harness(publisher) as harness:
        publisher.dispatch(OrderPlaced(1))
        assert (harness.sent(OrderPlaced), harness.drain()) == ([OrderPlaced(1)], 0)


def test_in_memory_topic_reaches_the_apps_own_transports():
    received = []
    app = create_service("billing", "in-memory://", received)
    app.dispatch(OrderPlaced(1))
    run_worker(app, limit=1)
    with Harness(app) as harness:
        app.dispatch(OrderPlaced(2))
        harness.drain()
    assert [number for _, number, _ in received] == [1, 2]


@pytest.mark.parametrize(
    ("topic", "transport", "expected_error"),
    [
        (REDIS, {"subscriptions": {"event": "*"}}, "work.subscriptions: unknown topic 'event'. Did you mean 'events'"),
        (REDIS, {"subscriptions": {"events": []}}, "names no message"),
        (REDIS, {"subscriptions": {"events": "*.placed"}}, "a prefix that ends in *"),
        (f"{REDIS}/1", SUBSCRIBED, "subscriptions.events: the topic is on redis://localhost/1, and this transport"),
        (REDIS, {"serializer": "symfony", **SUBSCRIBED}, "the topic's serializer is 'native'"),
        (REDIS, {"send_only": True, **SUBSCRIBED}, "subscriptions: has no effect, because 'work' is send_only"),
        (REDIS, {"send_only": True, "retry_strategy": {"delay": 1}}, "retry_strategy: has no effect"),
        (AMQP, {}, "topics.events.store: amqp:// has no store for subscriptions"),
        ("sync://", {}, "topics.events.dsn: sync:// cannot hold subscriptions"),
        ("kafka://localhost", {}, "topics.events.dsn: unknown scheme 'kafka'"),
        ({"dsn": REDIS, "store": "work"}, {}, "topics.events.store: has no effect"),
        ({"dsn": REDIS, "options": {"queue_name": "x"}}, {}, "Set topic_name"),
        ({"dsn": REDIS, "options": {"topic_name": ""}}, {}, "topic_name must be a string"),
        ({"dsn": REDIS, "serializer": "symfony"}, {}, "a symfony consumer cannot subscribe"),
        ({"dsn": AMQP, "store": "missing"}, {}, "topics.events.store: unknown transport 'missing'"),
    ],
)
def test_invalid_configuration_names_its_cause(topic, transport, expected_error):
    with pytest.raises(ConfigError, match=re.escape(expected_error)):
        App({"topics": {"events": topic}, "transports": {"work": {"dsn": REDIS, **transport}}})


def test_rabbitmq_subscriber_needs_a_store_on_the_topics_server():
    transports = {"work": {"dsn": AMQP, **SUBSCRIBED}, "state": REDIS}
    with pytest.raises(ConfigError, match="Set `store: state` on this transport"):
        App({"topics": {"events": {"dsn": AMQP, "store": "state"}}, "transports": transports})


def test_topic_cannot_have_the_name_of_a_transport():
    with pytest.raises(ConfigError, match="a transport has the same name"):
        App({"topics": {"events": REDIS}, "transports": {"events": REDIS}})


def test_topics_and_send_only_transports_are_not_consumed():
    app = App({"topics": {"events": REDIS}, "transports": {"work": REDIS, "other": {"dsn": REDIS, "send_only": True}}})

    assert app.reloader.config.owned_transports == ["work", "work_failed"]
    with pytest.raises(ConfigError, match="'other' is send_only"):
        Worker(app, ["other"])
    with pytest.raises(ConfigError, match="'events' is a topic"):
        Worker(app, ["events"])
