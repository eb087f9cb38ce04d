"""Contract tests of SupportsKeys."""

import random
from collections import Counter, defaultdict, deque

from stampbus.transports import BATCH_BYTES, Depth, KeyedQueue, Outgoing, SupportsKeys
from stampbus.transports.keyed.base import DIGEST_LENGTH, KeyDigests, KeyedDelivery, KeyedOutgoing
from stampbus.transports.testing.helpers import wait_until
from stampbus.transports.testing.queue import QueueUnderTest


def _open_keyed_queue(queue: QueueUnderTest, name: str = "", lease_seconds: float = 60) -> KeyedQueue:
    queue.require_capability(SupportsKeys)
    keyed_queue: KeyedQueue = queue.open().open_keyed_queue(name, lease_seconds)
    return keyed_queue


def _create_message(
    payload: bytes, ordering: str = "", concurrency: str = "", limit: int = 0, delay: float = 0
) -> KeyedOutgoing:
    digests = (key and key.zfill(DIGEST_LENGTH) for key in (ordering, concurrency))
    return KeyedOutgoing.create(payload, delay, KeyDigests(next(digests), next(digests), limit))


def _fetch_by_payload(keyed_queue: KeyedQueue, limit: int = 100) -> dict[bytes, KeyedDelivery]:
    return {delivery.payload: delivery for delivery in keyed_queue.fetch(limit)}


class KeyedQueueTests:
    def test_ordering_key_admits_one_message_at_a_time(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue)
        assert (keyed_queue.fetch(1), keyed_queue.depth()) == ([], Depth(0, 0, 0))
        keyed_queue.send([_create_message(b"a1", "a"), _create_message(b"a2", "a"), _create_message(b"b1", "b")])
        keyed_queue.send([_create_message(b"a3", "a")])
        assert keyed_queue.depth() == Depth(2, 0, 0, parked=2)
        assert not _open_keyed_queue(queue, f"/{queue.name}").fetch(1)

        deliveries = _fetch_by_payload(keyed_queue)
        assert (list(deliveries), keyed_queue.fetch(1)) == ([b"a1", b"b1"], [])
        assert keyed_queue.depth() == Depth(0, 2, 0, parked=2)
        for _ in range(2):
            keyed_queue.settle([deliveries[b"a1"].receipt])
        assert list(_fetch_by_payload(keyed_queue)) == [b"a2"]

    def test_expired_lease_is_redelivered_and_fenced(self, queue: QueueUnderTest) -> None:
        expiring_queue, keyed_queue = _open_keyed_queue(queue, lease_seconds=0.05), _open_keyed_queue(queue)
        keyed_queue.send([_create_message(b"1", "a", "c", 1), _create_message(b"2", "a", "c", 1)])
        [expired] = expiring_queue.fetch(10)
        wait_until(lambda: keyed_queue.depth().ready == 1, "the lease to expire")
        [delivery] = keyed_queue.fetch(10)
        assert (delivery.payload, delivery.redelivered) == (b"1", True)

        for operation in (keyed_queue.renew, keyed_queue.release, keyed_queue.block, keyed_queue.settle):
            operation([expired.receipt, "not a lease"])
        assert keyed_queue.requeue([(expired.receipt, Outgoing(b"stale"))]) == [False]
        assert keyed_queue.depth() == Depth(0, 1, 0, parked=1)
        expiring_queue.renew([delivery.receipt])
        wait_until(lambda: keyed_queue.depth().ready == 1, "the renewed lease to expire")
        keyed_queue.release([delivery.receipt])
        assert [(released.payload, released.redelivered) for released in keyed_queue.fetch(10)] == [(b"1", False)]

    def test_delayed_or_blocked_message_holds_only_its_ordering_key(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue)
        keyed_queue.send([_create_message(b"late", "d", "c", 1, delay=3600), _create_message(b"d2", "d")])
        keyed_queue.send([_create_message(name.encode(), name[0], "c", 1) for name in ("a1", "a2", "b1", "b2")])
        [first] = keyed_queue.fetch(10)
        keyed_queue.block([first.receipt])
        [second] = keyed_queue.fetch(10)
        assert keyed_queue.requeue([(second.receipt, Outgoing(b"b1 retry", 0.05))]) == [True]
        assert (first.payload, second.payload) == (b"a1", b"b1")
        assert keyed_queue.list_blocked(0, 10) == [(first.receipt, b"a1")]

        wait_until(lambda: keyed_queue.depth().ready == 1, "the retry to become due")
        assert keyed_queue.depth()._replace(next_due=None) == Depth(1, 0, 1, parked=3, blocked_keys=1)
        [retry] = keyed_queue.fetch(10)
        assert keyed_queue.requeue([(first.receipt, Outgoing(b"a1 again"))]) == [True]
        assert (retry.payload, keyed_queue.fetch(10), keyed_queue.count_blocked()) == (b"b1 retry", [], 0)
        keyed_queue.settle([retry.receipt])
        assert list(_fetch_by_payload(keyed_queue)) == [b"a1 again"]

    def test_keys_are_served_in_rotation(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue)
        keyed_queue.send([_create_message(b"backlog", "", "a", 500)] * 1000)
        assert keyed_queue.depth() == Depth(500, 0, 0, parked=500)
        keyed_queue.settle([delivery.receipt for delivery in keyed_queue.fetch(50)])
        keyed_queue.send([_create_message(b"other", "", "b", 1), _create_message(b"ordered", "c")])
        assert set(_fetch_by_payload(keyed_queue, 4)) == {b"backlog", b"other", b"ordered"}

    def test_keyed_fetch_is_bounded_by_bytes(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue)
        for key in "abc":
            keyed_queue.send([_create_message(bytes(BATCH_BYTES // 2 + 1), key)])
        for expected_count in (2, 1):
            deliveries = keyed_queue.fetch(10)
            keyed_queue.settle([delivery.receipt for delivery in deliveries])
            assert len(deliveries) == expected_count

    def test_removing_browsed_messages_admits_successors(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue)
        keyed_queue.send([_create_message(name.encode(), name[0]) for name in ("a1", "a2", "b1", "b2", "b3", "b4")])
        keyed_queue.send([_create_message(name.encode(), "", "c", 1) for name in ("c1", "c2")])
        keyed_queue.fetch(1)
        stored = {message.payload: message for page in keyed_queue.pages() for message in page}
        assert [payload for payload, message in stored.items() if message.is_leased] == [b"a1"]
        assert [payload for payload in stored if payload.startswith(b"b")] == [b"b1", b"b2", b"b3", b"b4"]
        keyed_queue.remove([stored[payload] for payload in (b"a2", b"b1", b"b2", b"b4", b"c1")])
        assert set(_fetch_by_payload(keyed_queue)) == {b"b3", b"c2"}
        assert keyed_queue.depth() == Depth(0, 3, 0)

    def test_message_with_expired_lease_can_be_removed(self, queue: QueueUnderTest) -> None:
        keyed_queue = _open_keyed_queue(queue, lease_seconds=0.05)
        keyed_queue.send([_create_message(b"a1", "a", "c", 1), _create_message(b"a2", "a", "c", 1)])
        keyed_queue.fetch(1)
        wait_until(lambda: keyed_queue.depth().ready == 1, "the lease to expire")
        first, _ = (message for page in keyed_queue.pages() for message in page)
        assert not first.is_leased
        keyed_queue.remove([first])
        assert list(_fetch_by_payload(keyed_queue)) == [b"a2"]

    def test_random_operations_keep_order_and_limits(self, queue: QueueUnderTest) -> None:
        keyed_queue, rng = _open_keyed_queue(queue), random.Random(1)
        unsent = [
            _create_message(b"%d" % index, rng.choice(["", *"abcdef"]), str(limit := rng.randint(1, 3)), limit)
            for index in range(60)
        ]
        keys = {message.payload: message.keys for message in unsent}
        backlogs: defaultdict[str, deque[bytes]] = defaultdict(deque)
        held: list[KeyedDelivery] = []
        while keys:
            batch, unsent = unsent[:7], unsent[7:]
            for message in batch:
                backlogs[message.keys.ordering].append(message.payload)
            if batch:
                keyed_queue.send(batch)
            held += keyed_queue.fetch(rng.randint(1, 6))
            assert held, "the queue has messages, and admits none"
            running = [(delivery.payload, keys[delivery.payload]) for delivery in held]
            assert all(backlogs[digests.ordering][0] == payload for payload, digests in running if digests.ordering)
            assert all(count <= limit for limit, count in Counter(digests.limit for _, digests in running).items())
            delivery, action = held.pop(rng.randrange(len(held))), rng.random()
            if action < 0.1:
                keyed_queue.release([delivery.receipt])
            elif action < 0.2:
                keyed_queue.requeue([(delivery.receipt, Outgoing(delivery.payload))])
            else:
                keyed_queue.settle([delivery.receipt])
                backlogs[keys.pop(delivery.payload).ordering].remove(delivery.payload)
        assert keyed_queue.depth() == Depth(0, 0, 0)
