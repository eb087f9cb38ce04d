"""Contract tests of `CoreTransport`."""

import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stampbus.transports import CoreTransport, Outgoing, SupportsOutbox, SupportsSetup, SupportsStore
from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT
from stampbus.transports.capabilities import has_blocking_fetch
from stampbus.transports.testing.helpers import (
    create_numbered_messages,
    fetch_exactly,
    fetch_for,
    get_payloads,
    pause_if_supported,
    renew_if_supported,
    wait_until,
)
from stampbus.transports.testing.queue import QueueUnderTest

MIB = 1024 * 1024


class SendTests:
    def test_driver_flags_match_implemented_protocols(self, queue: QueueUnderTest) -> None:
        assert queue.driver.has_store == queue.has_capability(SupportsStore)
        assert queue.driver.has_outbox == queue.has_capability(SupportsOutbox)

    def test_send_preserves_arbitrary_bytes(self, queue: QueueUnderTest) -> None:
        payloads = [b"", b"\x00", bytes(range(256)), "žluťoučký 🐎".encode(), b"'; --\\x00 %s :x ?", b"NULL"]
        payloads += [b"", b"a", b"a"]
        deliveries = fetch_exactly(queue.open_with_messages(*payloads), len(payloads))
        assert get_payloads(deliveries) == payloads
        assert {type(delivery.payload) for delivery in deliveries} == {bytes}
        assert not any(delivery.redelivered for delivery in deliveries)

    def test_send_preserves_maximum_size_payload(self, queue: QueueUnderTest) -> None:
        payload = random.Random(1).randbytes(8 * MIB + MIB // 2)
        (delivery,) = fetch_exactly(queue.open_with_messages(payload), 1)
        assert hash(delivery.payload) == hash(payload)  # pytest would diff the payloads.

    def test_send_preserves_order_across_batches(self, queue: QueueUnderTest) -> None:
        payloads = create_numbered_messages(BATCH_COUNT + 5)
        queue.open_with_messages(*payloads)
        assert get_payloads(fetch_exactly(queue.open(), len(payloads))) == payloads

    def test_send_returns_delivery_ids_or_none(self, queue: QueueUnderTest) -> None:
        transport = queue.open()
        sent_ids = queue.send(transport, *map(Outgoing, create_numbered_messages(3)))
        deliveries = fetch_exactly(transport, 3)
        assert len({delivery.id for delivery in deliveries}) == 3
        assert all(sent_id in (None, delivery.id) for sent_id, delivery in zip(sent_ids, deliveries, strict=True))

    def test_empty_batches_have_no_effect(self, queue: QueueUnderTest) -> None:
        transport = queue.open_with_messages(b"ready")
        assert list(transport.send([])) == []
        transport.settle([])
        renew_if_supported(transport, [])
        transport.release([])
        assert get_payloads(fetch_exactly(transport, 1)) == [b"ready"]

    def test_similar_queue_names_do_not_collide(self, queue: QueueUnderTest) -> None:
        suffixes = ["", "a", "A", "%", " ž'\"\\;:/*#?", ".delayed", "x" * (200 - len(queue.name))]
        transports = [queue.open_with_messages(suffix.encode(), queue_name=queue.name + suffix) for suffix in suffixes]
        for suffix, transport in zip(suffixes, transports, strict=True):
            assert get_payloads(fetch_exactly(transport, 1) + transport.fetch(10, 0)) == [suffix.encode()]

    def test_send_reconnects_after_close(self, queue: QueueUnderTest) -> None:
        queue.open().close()
        transport = queue.open_with_messages(b"before")
        transport.close()
        transport.close()
        transport.send([Outgoing(b"after")])
        assert get_payloads(fetch_exactly(transport, 2)) == [b"before", b"after"]


class FetchTests:
    def test_fetch_from_empty_queue_returns_empty_list(self, queue: QueueUnderTest) -> None:
        transport = queue.open()
        assert transport.fetch(10, 0) == []
        assert transport.fetch(10, 0.05) == []

    def test_fetch_respects_limit(self, queue: QueueUnderTest) -> None:
        transport = queue.open_with_messages(*create_numbered_messages(10))
        assert 1 <= len(wait_until(lambda: transport.fetch(3, 0.2), "a message")) <= 3

    def test_fetch_respects_batch_bytes(self, queue: QueueUnderTest) -> None:
        transport = queue.open_with_messages(*[bytes(3 * MIB)] * 5)
        fetched_count = 0
        while fetched_count < 5:
            batch = wait_until(lambda: transport.fetch(10, 0.2), "a message")
            assert sum(len(delivery.payload) for delivery in batch[:-1]) <= BATCH_BYTES
            fetched_count += len(batch)

    def test_send_ends_blocking_fetch(self, queue: QueueUnderTest) -> None:
        consumer, producer = queue.open(), queue.open()
        consumer.fetch(1, 0)
        wait = 40 if has_blocking_fetch(consumer) else 0
        with ThreadPoolExecutor() as pool:
            future = pool.submit(wait_until, lambda: consumer.fetch(1, wait), "a message")
            time.sleep(0.2)
            producer.send([Outgoing(b"sent")])
            assert get_payloads(future.result(20)) == [b"sent"]


class DelayTests:
    def test_delay_is_not_shortened_or_blocked_by_longer_delay(self, queue: QueueUnderTest) -> None:
        queue.require_delay(600)
        transport = queue.open()
        if isinstance(transport, SupportsSetup):
            transport.setup()
        delays = [queue.driver.max_delay, 600, 1.3, 0.35, 0.001, 0]
        start = time.monotonic()
        queue.send(transport, *(Outgoing(str(delay).encode(), delay) for delay in delays))
        elapsed = {float(fetch_exactly(transport, 1)[0].payload): time.monotonic() - start for _ in range(4)}
        assert sorted(elapsed) == [0, 0.001, 0.35, 1.3]
        assert all(seconds >= delay for delay, seconds in elapsed.items())
        assert transport.fetch(10, 0) == []

    def test_due_message_ends_blocking_fetch(self, queue: QueueUnderTest) -> None:
        queue.require_delay(0.3)
        transport = queue.open()
        wait = 40 if has_blocking_fetch(transport) else 0
        start = time.monotonic()
        transport.send([Outgoing(b"due", 0.3)])
        assert get_payloads(wait_until(lambda: transport.fetch(1, wait), "a message")) == [b"due"]
        assert 0.3 <= time.monotonic() - start < 20

    def test_identical_delayed_messages_survive_producer_close(self, queue: QueueUnderTest) -> None:
        queue.require_delay(0.2)
        producer = queue.open()
        queue.send(producer, Outgoing(b"same", 0.2), Outgoing(b"same", 0.2))
        producer.close()
        assert get_payloads(fetch_exactly(queue.open(), 2)) == [b"same", b"same"]


class LeaseTests:
    def test_leased_message_is_not_fetched_by_other_consumer(self, queue: QueueUnderTest) -> None:
        fetch_exactly(queue.open_with_messages(b"leased"), 1)
        assert fetch_for(queue.open()) == []

    def test_expired_lease_is_redelivered_unless_settled(self, queue: QueueUnderTest) -> None:
        owner = queue.open_with_messages(b"settled", b"expired", redeliver_timeout=1)
        settled, _ = fetch_exactly(owner, 2)
        owner.settle([settled])
        owner.settle([settled])
        renew_if_supported(owner, [settled])
        owner.release([settled])
        queue.expire_leases(owner)
        other = queue.open(redeliver_timeout=1)
        (delivery,) = fetch_exactly(other, 1)
        other.settle([delivery])
        assert (delivery.payload, delivery.redelivered) == (b"expired", True)
        assert fetch_for(other) == []

    def test_release_does_not_mark_redelivered(self, queue: QueueUnderTest) -> None:
        owner = queue.open_with_messages(b"leased", b"released")
        _, released = fetch_exactly(owner, 2)
        pause_if_supported(owner)
        owner.release([released])
        owner.release([released])
        renew_if_supported(owner, [released])
        other = queue.open()
        (delivery,) = fetch_exactly(other, 1, timeout=20)
        assert (delivery.payload, delivery.redelivered) == (b"released", False)
        assert fetch_for(other) == []

    def test_stale_release_does_not_affect_new_lease(self, queue: QueueUnderTest) -> None:
        first = queue.open_with_messages(b"message", redeliver_timeout=1)
        stale = fetch_exactly(first, 1)
        queue.expire_leases(first)
        second = queue.open(redeliver_timeout=1)
        current = fetch_exactly(second, 1)
        pause_if_supported(second)
        renew_if_supported(first, stale)
        first.release(stale)
        renew_if_supported(second, current)
        assert first.fetch(1, 0.05) == []
        pause_if_supported(first)
        second.release(current)
        assert get_payloads(fetch_exactly(second, 1)) == [b"message"]

    def test_stale_settle_does_not_delete_other_message(self, queue: QueueUnderTest) -> None:
        first = queue.open_with_messages(b"first", redeliver_timeout=1)
        stale = fetch_exactly(first, 1)
        queue.expire_leases(first)
        second = queue.open(redeliver_timeout=1)
        second.settle(fetch_exactly(second, 1))
        pause_if_supported(second)
        second.send([Outgoing(b"second")])
        current = fetch_exactly(first, 1)
        first.settle(stale)
        first.release(current)
        assert get_payloads(fetch_exactly(first, 1)) == [b"second"]


class ConcurrencyTests:
    def test_send_and_settle_are_thread_safe(self, queue: QueueUnderTest) -> None:
        transport, payloads = queue.open(), create_numbered_messages(100)
        with ThreadPoolExecutor(16) as pool:
            results = pool.map(lambda payload: transport.send([Outgoing(payload)]), payloads)
            deliveries = fetch_exactly(transport, 100)
            list(results)
            list(pool.map(lambda delivery: transport.settle([delivery]), deliveries))
        assert sorted(get_payloads(deliveries), key=int) == payloads
        transport.release(deliveries)
        transport.close()
        assert fetch_for(transport) == []

    def test_competing_consumers_fetch_each_message_once(self, queue: QueueUnderTest) -> None:
        payloads = create_numbered_messages(300)
        queue.open_with_messages(*payloads)
        received: list[bytes] = []

        def consume_all(transport: CoreTransport) -> None:
            def consume_batch() -> bool:
                deliveries = transport.fetch(7, 0.05)
                received.extend(get_payloads(deliveries))
                transport.settle(deliveries)
                return len(received) >= len(payloads)

            wait_until(consume_batch, "all messages")

        with ThreadPoolExecutor(3) as pool:
            list(pool.map(consume_all, [queue.open() for _ in range(3)]))
        assert sorted(received, key=int) == payloads

    @pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
    def test_forked_child_does_not_affect_parent(self, queue: QueueUnderTest) -> None:
        if not queue.driver.durable:
            pytest.skip("the driver is not durable, so processes share no queue")
        transport, numbers = queue.open_with_messages(b"leased"), create_numbered_messages(20)
        leased = fetch_exactly(transport, 1)

        def send_numbers(prefix: bytes) -> None:
            for number in numbers:
                transport.send([Outgoing(prefix + number)])

        def run_child() -> None:
            send_numbers(b"child ")
            transport.close()

        child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        child.start()
        send_numbers(b"parent ")
        child.join(60)
        assert child.exitcode == 0
        transport.settle(leased)
        deliveries = fetch_exactly(transport, 40)
        expected = {prefix + number for prefix in (b"child ", b"parent ") for number in numbers}
        assert set(get_payloads(deliveries)) == expected
        assert not any(delivery.redelivered for delivery in deliveries)
