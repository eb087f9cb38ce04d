"""Contract tests of the optional protocols."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stampbus.transports import (
    Outgoing,
    Store,
    SupportsBrowse,
    SupportsDepth,
    SupportsLeaseRenewal,
    SupportsPause,
    SupportsSetup,
    SupportsStore,
)
from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT
from stampbus.transports.store import read_value
from stampbus.transports.testing.helpers import (
    browse_all,
    create_numbered_messages,
    fetch_exactly,
    fetch_for,
    get_payloads,
    pause_if_supported,
    wait_until,
)
from stampbus.transports.testing.queue import QueueUnderTest

_for_both_queue_roles = pytest.mark.parametrize("holds_failures", [False, True], ids=["work", "failures"])


class SetupTests:
    def test_setup_is_idempotent_and_safe_concurrently(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsSetup)
        transports = [queue.open() for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda transport: transport.setup(), transports))
        transports[0].send([Outgoing(b"ready")])
        transports[1].setup()
        assert get_payloads(fetch_exactly(transports[2], 1)) == [b"ready"]


class LeaseRenewalTests:
    def test_renew_extends_lease(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsLeaseRenewal)
        owner, other = queue.open_with_messages(b"leased", redeliver_timeout=2), queue.open(redeliver_timeout=2)
        if isinstance(other, SupportsSetup):
            other.setup()
        deliveries = fetch_exactly(owner, 1)
        deadline = time.monotonic() + 2.5
        while time.monotonic() < deadline:
            owner.renew(deliveries)
            assert fetch_for(other, 0.1) == []


class PauseTests:
    def test_pause_releases_prefetched_messages(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsPause)
        payloads = create_numbered_messages(20)
        first = queue.open_with_messages(*payloads)
        leased = fetch_exactly(first, 5)
        first.pause()
        first.pause()
        second = queue.open()
        remaining = fetch_exactly(second, 15)
        assert sorted(get_payloads(leased + remaining), key=int) == payloads
        assert not any(delivery.redelivered for delivery in remaining)
        second.pause()
        first.send([Outgoing(b"after")])
        assert get_payloads(fetch_exactly(first, 1)) == [b"after"]


class DepthTests:
    def test_depth_of_missing_queue_is_zero(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsDepth)
        depth = queue.open().depth()
        assert depth.ready == 0
        assert not any(depth)

    def test_depth_separates_ready_in_flight_and_delayed(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsDepth)
        queue.require_delay(900)
        transport = queue.open_with_messages(*create_numbered_messages(5))
        queue.send(transport, Outgoing(b"later", 900), Outgoing(b"sooner", 600), Outgoing(b"later", 900))
        fetch_exactly(transport, 1)
        pause_if_supported(transport)
        observer = queue.open()
        wait_until(lambda: observer.depth().ready == 4, "4 ready messages")
        depth = observer.depth()
        if queue.traits.reports_full_depth:
            assert (depth.in_flight, depth.delayed) == (1, 3)
            assert 500 < depth.next_due <= 600.1
            assert 0 <= depth.oldest_age < 100
        else:
            assert depth.in_flight in (None, 1)
            assert depth.delayed in (None, 3)

    def test_depth_counts_due_message_as_ready(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsDepth)
        queue.require_delay(0.2)
        producer = queue.open()
        producer.send([Outgoing(b"due", 0.2)])
        producer.close()
        observer = queue.open()
        wait_until(lambda: observer.depth().ready == 1, "1 ready message")
        assert not observer.depth().delayed

    def test_depth_counts_expired_lease_as_ready(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsDepth)
        owner = queue.open_with_messages(b"settled", b"expired", redeliver_timeout=1)
        owner.settle(fetch_exactly(owner, 2)[:1])
        queue.expire_leases(owner)
        observer = queue.open(redeliver_timeout=1)
        wait_until(lambda: observer.depth().ready == 1, "1 ready message")
        assert not observer.depth().in_flight


class BrowseTests:
    def test_browse_of_missing_queue_is_empty(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsBrowse)
        assert browse_all(queue.open()) == []

    def test_browse_respects_batch_bytes(self, queue: QueueUnderTest) -> None:
        queue.require_capability(SupportsBrowse)
        with queue.open_with_messages(*[bytes(3 * 1024 * 1024)] * 5).browse() as browser:
            pages = [[len(message.payload) for message in page] for page in browser.pages()]
        assert sum(map(len, pages)) == 5
        assert all(sum(sizes[:-1]) <= BATCH_BYTES for sizes in pages)

    @_for_both_queue_roles
    def test_browse_is_ordered_and_remove_is_selective(self, queue: QueueUnderTest, holds_failures: bool) -> None:
        queue.require_capability(SupportsBrowse)
        payloads = create_numbered_messages(BATCH_COUNT + 10)
        transport = queue.open_with_messages(*payloads[:10], holds_failures=holds_failures)
        queue.send(transport, *map(Outgoing, payloads[10:]))
        browsed = []
        with transport.browse() as browser:
            for page in browser.pages():
                assert len(page) <= BATCH_COUNT
                browsed += get_payloads(page)
                browser.remove([message for message in page if int(message.payload) % 100])
        assert browsed == payloads
        assert sorted(get_payloads(fetch_exactly(transport, 11)), key=int) == payloads[::100]
        assert fetch_for(transport, 0.1) == []

    @_for_both_queue_roles
    def test_browse_includes_delayed_and_excludes_leased(self, queue: QueueUnderTest, holds_failures: bool) -> None:
        queue.require_capability(SupportsBrowse)
        queue.require_delay(600)
        transport = queue.open_with_messages(b"leased", b"ready", holds_failures=holds_failures)
        transport.send([Outgoing(b"delayed", 600)])
        fetch_exactly(transport, 1)
        pause_if_supported(transport)
        delays: dict[bytes, float] = {}
        with transport.browse() as browser:
            for page in browser.pages():
                delays |= {message.payload: message.delay for message in page}
                browser.remove(page)
        assert delays.pop(b"ready") == 0
        if queue.traits.browses_delayed:
            assert 500 < delays.pop(b"delayed") <= 600.1
        assert delays == {}
        assert browse_all(transport) == []

    @_for_both_queue_roles
    def test_browse_excludes_messages_sent_after_start(self, queue: QueueUnderTest, holds_failures: bool) -> None:
        queue.require_capability(SupportsBrowse)
        transport = queue.open_with_messages(*create_numbered_messages(BATCH_COUNT + 1), holds_failures=holds_failures)
        browsed = []
        with transport.browse() as browser:
            for page in browser.pages():
                browsed += get_payloads(page)
                assert b"new" not in browsed
                queue.send(transport, Outgoing(b"new"), Outgoing(b"new", min(600, queue.driver.max_delay)))
        assert len(browsed) == BATCH_COUNT + 1

    @_for_both_queue_roles
    def test_browse_does_not_count_as_delivery(self, queue: QueueUnderTest, holds_failures: bool) -> None:
        queue.require_capability(SupportsBrowse)
        transport = queue.open_with_messages(b"browsed", holds_failures=holds_failures)
        for _ in range(25):  # By default, RabbitMQ drops a message after 20 deliveries.
            assert get_payloads(browse_all(transport)) == [b"browsed"]
        (delivery,) = fetch_exactly(transport, 1)
        assert queue.traits.browse_marks_redelivered or not delivery.redelivered


def _open_store(queue: QueueUnderTest) -> tuple[Store, str]:
    """Return the store and an unused key that contains special characters."""
    queue.require_capability(SupportsStore)
    return queue.open().store, f"{queue.name}: 'é%s {{key}}"


class StoreTests:
    def test_compare_and_set_requires_expected_value(self, queue: QueueUnderTest) -> None:
        store, key = _open_store(queue)
        for expected, new, is_set, value in [
            ("", "", True, ""),
            ("a", "b", False, ""),
            ("a", "", False, ""),
            ("", "a", True, "a"),
            ("", "b", False, "a"),
            ("", "", False, "a"),
            ("b", "c", False, "a"),
            ("b", "", False, "a"),
            ("a", "a", True, "a"),
            ("a", "é'", True, "é'"),
            ("é'", "", True, ""),
            ("", "d", True, "d"),
        ]:
            assert store.compare_and_set(key, expected, new, 60)[:2] == (is_set, value), (expected, new)
        assert read_value(store, key + "2").value == ""

    def test_store_key_expires_after_ttl(self, queue: QueueUnderTest) -> None:
        store, key = _open_store(queue)
        start = time.time()
        set_at = store.compare_and_set(key, "", "a", 0.2).now
        assert start - 0.01 <= set_at <= time.time() + 0.01, "the broker's clock must match the local clock"
        wait_until(lambda: not read_value(store, key).value, "the key to expire")
        assert read_value(store, key).now >= set_at + 0.19
        assert not store.compare_and_set(key, "a", "b", 60).is_set
        assert store.compare_and_set(key, "", "b", 60)[:2] == (True, "b")

    def test_compare_and_set_replaces_ttl(self, queue: QueueUnderTest) -> None:
        store, key = _open_store(queue)
        store.compare_and_set(key, "", "a", 10 * 366 * 24 * 3600)
        assert store.compare_and_set(key, "a", "b", 0.05).is_set
        wait_until(lambda: not read_value(store, key).value, "the key to expire")

    def test_compare_and_set_is_atomic(self, queue: QueueUnderTest) -> None:
        store, key = _open_store(queue)

        def increment_value(_: int) -> None:
            value = ""
            while not (result := store.compare_and_set(key, value, str(int(value or 0) + 1), 60)).is_set:
                value = result.value

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(increment_value, range(60)))
        assert read_value(store, key).value == "60"
