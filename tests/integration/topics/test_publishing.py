"""Publications and subscriptions on real brokers, with workers in this process."""

import asyncio
import logging

import pytest
from opentelemetry import baggage, trace  # noqa: F401 (importing baggage enables context propagation)

from stampbus import (
    ConcurrencyKeyStamp,
    CorrelationStamp,
    DelayStamp,
    Envelope,
    MessageIdStamp,
    OrderingKeyStamp,
    RecoverableError,
    RedeliveryStamp,
    SentStamp,
)
from stampbus.admin.failures import MATCH_ALL
from stampbus.topics.subscriptions import remove_subscription, sync_subscriptions
from tests.integration.topics.conftest import OrderPlaced, OrderRefunded, Services
from tests.support.apps.simple import run_worker
from tests.support.polling import wait_until

on_sqlite = pytest.mark.parametrize("broker", ["sqlite"], indirect=True)


def consume_messages(service, attempt_count):
    run_worker(service.app, "async", limit=attempt_count)


def wait_for_ready_count(service, expected_count):
    wait_until(lambda: service.get_depth().ready == expected_count)


def verify_fan_out(services):
    publisher = services.create_publisher()
    billing = services.create_subscriber("billing", ["orders.placed", "orders.pl*", "orders.p*"])
    shipping = services.create_subscriber("shipping", "orders.placed")
    refunds = services.create_subscriber("refunds", "orders.refund.*")

    async def publish_concurrently():
        await asyncio.gather(*(publisher.adispatch(OrderPlaced(text)) for text in "de"))

    envelope = publisher.dispatch(OrderPlaced("a"))
    publisher.dispatch_many([OrderPlaced("b"), OrderRefunded("x"), OrderPlaced("c")])
    asyncio.run(publish_concurrently())
    publisher.dispatch(OrderPlaced("f"), DelayStamp(200))
    publisher.dispatch(OrderPlaced("g"), OrderingKeyStamp("customer"))

    assert envelope.all(SentStamp) == [SentStamp("events")]
    for service in (billing, shipping):
        consume_messages(service, 7)
        assert sorted(service.texts) == list("abcdefg")
        first = service.envelopes[service.texts.index("a")]
        assert first.last(MessageIdStamp) == envelope.last(MessageIdStamp)
        assert first.last(CorrelationStamp) == envelope.last(CorrelationStamp)
        wait_for_ready_count(service, 0)
    wait_for_ready_count(refunds, 1)


def test_each_matching_subscriber_gets_one_copy(services):
    verify_fan_out(services)


def test_each_matching_subscriber_gets_one_copy_in_a_redis_cluster(make_app, redis_cluster, queue_name):
    verify_fan_out(Services(make_app, redis_cluster.dsn, None, queue_name))


def test_publisher_sees_each_change_of_the_subscriptions_at_once(services):
    publisher, billing = services.create_publisher(), services.create_subscriber("billing")
    publisher.dispatch(OrderPlaced("a"))
    shipping = services.create_subscriber("shipping")
    publisher.dispatch(OrderPlaced("b"))
    change = remove_subscription(publisher.reloader.config, "events", billing.queue_name)
    publisher.dispatch(OrderPlaced("c"))

    assert change.removed_patterns == ("orders.*",)
    for service, expected_texts in ((billing, ["a", "b"]), (shipping, ["b", "c"])):
        wait_for_ready_count(service, 2)
        consume_messages(service, 2)
        assert service.texts == expected_texts


def test_retries_and_failures_stay_with_their_subscriber(services):
    publisher = services.create_publisher()
    billing, shipping = services.create_subscriber("billing"), services.create_subscriber("shipping")
    billing.rejected_texts.add("a")

    @billing.app.handler(priority=1)
    def fail_first_attempt(order: object, redelivery: RedeliveryStamp | None):
        if not redelivery:
            raise RecoverableError("transient error")

    publisher.dispatch(OrderPlaced("a"))
    consume_messages(billing, 2)
    assert len(list(billing.app.failures.find())) == 1
    billing.app.failures.retry(MATCH_ALL)

    wait_for_ready_count(billing, 1)
    wait_for_ready_count(shipping, 1)
    assert list(shipping.app.failures.find()) == []


def test_ordering_key_holds_and_blocks_for_each_subscriber_separately(services):
    publisher = services.create_publisher()
    billing, shipping = services.create_subscriber("billing"), services.create_subscriber("shipping")
    billing.rejected_texts.add("b")
    stamps = OrderingKeyStamp("customer"), ConcurrencyKeyStamp("tenant", limit=2)

    publisher.dispatch_many([Envelope.wrap(OrderPlaced(text), *stamps) for text in "abcd"])
    consume_messages(billing, 2)
    run_worker(shipping.app, "async", limit=4, concurrency=4)

    assert (billing.texts, billing.get_depth().blocked_keys, billing.get_depth().parked) == (["a"], 1, 2)
    assert shipping.texts == list("abcd")


@on_sqlite
def test_worker_adds_patterns_and_only_sync_removes_them(services):
    topic = services.create_publisher().reloader.endpoints["events"]
    new_release = services.create_subscriber("billing", ["orders.placed", "orders.new"], is_synced=False)
    old_release = services.create_subscriber("billing", ["orders.placed", "orders.old"], is_synced=False)
    other = services.create_subscriber("shipping")

    def read_patterns():
        return {name: item.patterns for name, item in topic.registry.read_snapshot().subscriptions.items()}

    for release in (new_release, old_release):
        run_worker(release.app, "async", time_limit=0.01)
    assert read_patterns()[new_release.queue_name] == ("orders.new", "orders.old", "orders.placed")

    [change] = sync_subscriptions(new_release.app.reloader.config)
    assert (change.added_patterns, change.removed_patterns) == ((), ("orders.old",))
    services.create_subscriber("billing", None)
    assert read_patterns() == {other.queue_name: ("orders.*",)}


def test_unmatched_publications_are_counted_and_logged_once(services, caplog):
    services.create_subscriber("billing", "orders.placed")
    publishers = services.create_publisher(), services.create_publisher()

    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            publishers[0].dispatch_many([OrderRefunded("x"), OrderPlaced("a"), OrderRefunded("y")])
    publishers[0].close()

    assert caplog.text.count("No subscription to the topic 'events' matches 'orders.refund.issued'") == 1
    assert publishers[1].reloader.endpoints["events"].unmatched.read_total() == 6


@on_sqlite
def test_subscriber_without_a_class_keeps_the_message_as_a_failure(services):
    billing = services.create_subscriber("billing", options={"unknown_type_grace": 0})
    services.create_publisher().dispatch(OrderRefunded("x"))

    consume_messages(billing, 1)

    [failure] = billing.app.failures.find()
    assert "Unknown message type 'orders.refund.issued'" in failure.frame.header["error"]["message"]


@on_sqlite
def test_subscribers_continue_the_publishers_trace(services):
    subscribers, trace_ids = [services.create_subscriber(name) for name in ("billing", "shipping")], []
    context = trace.SpanContext(7, 8, is_remote=False, trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED))
    with trace.use_span(trace.NonRecordingSpan(context)):
        services.create_publisher().dispatch(OrderPlaced("a"))

    def record_trace_id(order: object):
        trace_ids.append(trace.get_current_span().get_span_context().trace_id)

    for service in subscribers:
        service.app.handler(record_trace_id)
        consume_messages(service, 1)

    assert trace_ids == [7, 7]
