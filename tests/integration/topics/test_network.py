"""Round trips and broker faults."""

import asyncio

import pytest
import redis

from stampbus import TransportError
from stampbus.worker import subscriber
from tests.integration.topics.conftest import OrderPlaced, Services
from tests.support.apps.simple import run_worker_thread
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy

on_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)


@pytest.mark.parametrize("broker", ["redis", "postgres", "rabbitmq"], indirect=True)
def test_publishing_to_three_subscribers_takes_one_round_trip(services, broker, make_app, store_dsn):
    subscribers = [services.create_subscriber(name) for name in ("billing", "shipping", "audit")]
    with Proxy(broker) as proxy:
        publisher = Services(make_app, proxy.dsn, store_dsn, services.prefix).create_publisher()
        for _ in range(10):  # Connects, declares the queues, and prepares the statement.
            publisher.dispatch(OrderPlaced("a"))

        # The only request reaches every queue although no reply arrives, so no copy depends on an earlier round trip.
        proxy.pause_forwarding(replies_only=True)

        async def publish_without_replies():
            task = asyncio.create_task(asyncio.to_thread(publisher.dispatch, OrderPlaced("a")))
            await asyncio.to_thread(wait_until, lambda: all(item.get_depth().ready == 11 for item in subscribers))
            proxy.recover()
            await task

        asyncio.run(publish_without_replies())

        counts = []
        for _ in range(10):
            previous_count = proxy.round_trip_count
            publisher.dispatch(OrderPlaced("a"))
            counts.append(proxy.round_trip_count - previous_count)
        publisher.close()

    # A periodic check of the server, or a confirm that overtakes the last copy, can add one to some publications.
    assert min(counts) == 1


@on_redis
def test_dispatch_raises_if_one_subscriber_cannot_take_its_copy(services, broker):
    services.create_subscriber("billing")
    shipping, publisher = services.create_subscriber("shipping"), services.create_publisher()
    with redis.Redis.from_url(broker.dsn) as client:
        client.set(shipping.queue_name, "not a stream")

    with pytest.raises(TransportError, match=r"Sending to 'events' failed: .*WRONGTYPE") as caught:
        publisher.dispatch(OrderPlaced("a"))

    assert caught.value.outcome_unknown


@on_redis
def test_worker_restores_subscriptions_that_the_store_has_lost(services, broker, monkeypatch):
    monkeypatch.setattr(subscriber, "_EPOCH_CHECK_SECONDS", 0)
    billing, publisher = services.create_subscriber("billing", is_synced=False), services.create_publisher()
    registry = publisher.reloader.endpoints["events"].registry

    with run_worker_thread(billing.app, "async"), redis.Redis.from_url(broker.dsn) as client:
        wait_until(lambda: registry.read_snapshot().subscriptions)
        [key] = client.keys(f"*{services.prefix}*subscriptions*")
        assert client.ttl(key) == -1  # A volatile-* policy may evict any key that has a TTL.
        client.delete(key)
        wait_until(lambda: registry.read_snapshot().subscriptions)
        publisher.dispatch(OrderPlaced("a"))
        wait_until(lambda: billing.texts == ["a"])
