"""What the transport keeps in Redis, and how it copes with what others do there."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT
from tests.support.polling import wait_until
from tests.support.servers.redis import RedisServer
from tests.support.transport_helpers import browse_all, create_numbered_messages, fetch_exactly, fetch_for, get_payloads

GROUP = "stampbus"


@pytest.fixture
def client(redis_server):
    with redis_server.client() as client:
        yield client


@pytest.fixture
def connect(redis_server, open_transport):
    return lambda **options: open_transport(redis_server.dsn, **options)


def send(transport, sent, delay=0):
    for start in range(0, len(sent), BATCH_COUNT):
        transport.send([Outgoing(payload, delay) for payload in sent[start : start + BATCH_COUNT]])


class TestKeys:
    def test_the_stream_has_the_name_of_the_queue_and_is_empty_once_drained(self, connect, client, queue_name):
        transport = connect()
        ids = transport.send([Outgoing(b"soon", 0.05), Outgoing(b"now")])
        assert ids[0] is None
        assert client.xrange(queue_name) == [(ids[1].encode(), {b"message": b"now"})]
        assert sorted(client.keys(f"*{queue_name}*")) == [queue_name.encode(), f"{{{queue_name}}}:delayed".encode()]
        transport.settle(fetch_exactly(transport, 2))
        assert client.keys(f"*{queue_name}*") == [queue_name.encode()]
        assert (client.xlen(queue_name), client.xpending(queue_name, GROUP)["pending"]) == (0, 0)

    def test_the_path_selects_the_database(self, redis_server, open_transport, client, queue_name):
        open_transport(f"{redis_server.dsn}/3").send([Outgoing(b"third")])
        with redis_server.client(db=3) as third:
            assert (third.xlen(queue_name), client.xlen(queue_name)) == (1, 0)

    def test_counting_and_browsing_create_nothing(self, connect, client, queue_name):
        transport = connect()
        assert transport.depth().ready == len(browse_all(transport)) == 0
        assert client.keys(f"*{queue_name}*") == []

    def test_without_auto_setup_a_send_says_what_to_run(self, connect, client, queue_name):
        with pytest.raises(TransportError, match="stampbus setup"):
            connect(auto_setup=False).send([Outgoing(b"later", 5)])
        assert client.keys(f"*{queue_name}*") == []

    def test_a_key_of_another_type_is_reported_and_so_is_a_batch_that_was_partly_written(
        self, connect, client, queue_name
    ):
        client.set(queue_name, "not a stream")
        transport = connect()
        for batch, unknown in ([Outgoing(b"now")], False), ([Outgoing(b"later", 5), Outgoing(b"now")], True):
            with pytest.raises(TransportError, match="WRONGTYPE") as caught:
                transport.send(batch)
            assert caught.value.outcome_unknown == unknown
        with pytest.raises(TransportError, match="WRONGTYPE"):
            transport.fetch(1, 0)


class TestOtherWriters:
    @pytest.mark.parametrize("waiting", [False, True], ids=["backlog", "waiting worker"])
    def test_entries_with_other_fields_arrive_as_lossless_json(self, connect, client, queue_name, waiting):
        transport = connect()
        with ThreadPoolExecutor() as pool:
            if waiting:
                received = pool.submit(fetch_exactly, transport, 3)
                wait_until(lambda: client.info("clients")["blocked_clients"])
            client.execute_command("XADD", queue_name, "*", "a", b'\xff"\n', "a", "ž")
            client.xadd(queue_name, {"source": "cron", "message": "second"})
            client.xadd(queue_name, {"message": "third", "source": "cron"})
            deliveries = received.result() if waiting else fetch_exactly(transport, 3)
        assert get_payloads(deliveries) == [b'{"a":"\xff\\"\\n","a":"\xc5\xbe"}', b"second", b"third"]

    def test_a_held_entry_that_somebody_deleted_is_acknowledged(self, connect, client, queue_name):
        transport = connect()
        send(transport, [b"deleted", b"kept"])
        held = fetch_exactly(transport, 2)
        transport.release(held)
        client.xdel(queue_name, held[0].id)
        assert get_payloads(fetch_exactly(transport, 1)) == [b"kept"]
        assert transport.depth()[:2] == (0, 1)

    @pytest.mark.parametrize("what", ["stream", "group"])
    def test_a_waiting_worker_outlives_deletion(self, connect, client, queue_name, what):
        transport = connect()
        with ThreadPoolExecutor() as pool:
            received = pool.submit(fetch_exactly, transport, 1)
            wait_until(lambda: client.info("clients")["blocked_clients"])
            assert client.delete(queue_name) if what == "stream" else client.xgroup_destroy(queue_name, GROUP)
            client.xadd(queue_name, {"message": "after"})
            assert get_payloads(received.result()) == [b"after"]

    def test_a_stream_that_another_group_reads_is_rejected_and_not_modified(self, connect, client, queue_name):
        client.xgroup_create(queue_name, "theirs", mkstream=True)
        transport = connect()
        send(transport, [b"for them"])
        for join in (transport.setup, lambda: transport.fetch(1, 0)):
            with pytest.raises(TransportError, match=r": the stream has another consumer group.*`queue_name`$"):
                join()
        assert get_payloads(fetch_exactly(connect(group="theirs"), 1)) == [b"for them"]

    def test_flushed_scripts_are_loaded_again_and_nothing_is_sent_twice(self, connect, client, queue_name):
        transport = connect()
        send(transport, [b"before"])
        client.script_flush()
        send(transport, [b"after"])
        assert client.xlen(queue_name) == 2


class TestLeases:
    def test_a_lease_lasts_for_the_redeliver_timeout_of_its_owner(self, connect):
        long_lease, short_lease = connect(redeliver_timeout=600), connect(redeliver_timeout=1)
        send(long_lease, [b"long", b"short"])
        fetch_exactly(long_lease, 1)
        fetch_exactly(short_lease, 1)
        wait_until(lambda: long_lease.depth()[:2] == (1, 1))
        assert get_payloads(browse_all(long_lease)) == [b"short"]
        assert get_payloads(fetch_exactly(long_lease, 1)) == [b"short"]
        assert fetch_for(short_lease) == []

    def test_a_lease_that_a_live_worker_does_not_renew_is_redelivered(self, connect):
        holder, other = connect(redeliver_timeout=1), connect()
        send(holder, [b"renewed", b"neglected"])
        renewed, _ = fetch_exactly(holder, 2)
        wait_until(lambda: holder.renew([renewed]) or other.depth()[:2] == (1, 1))
        holder.renew([renewed])
        assert [(found.payload, found.redelivered) for found in fetch_exactly(other, 1)] == [(b"neglected", True)]

    def test_an_old_delivery_cannot_release_a_later_lease_of_the_same_worker(self, connect):
        transport = connect()
        send(transport, [b"twice"])
        first = fetch_exactly(transport, 1)
        transport.release(first)
        second = fetch_exactly(transport, 1)
        transport.release(first)
        assert transport.depth()[:2] == (0, 1)
        transport.release(second)
        assert transport.depth()[:2] == (1, 0)

    def test_a_dead_worker_is_removed_once_all_that_it_held_is_recovered(self, connect, client, queue_name):
        dead, live = connect(redeliver_timeout=1), connect()
        sent = create_numbered_messages(6500)
        send(dead, sent)
        fetch_exactly(dead, len(sent))
        wait_until(lambda: live.depth()[:2] == (len(sent), 0))
        recovered = fetch_exactly(live, len(sent))
        assert get_payloads(recovered) == sent
        assert all(delivery.redelivered for delivery in recovered)
        wait_until(lambda: not live.fetch(1, 0.1) and len(client.xinfo_consumers(queue_name, GROUP)) == 1)
        live.renew(recovered)
        live.settle(recovered)
        assert (client.xlen(queue_name), live.depth()[:2]) == (0, (0, 0))


class TestSizes:
    def test_fetch_with_limit_zero_returns_nothing(self, connect):
        transport = connect()
        send(transport, [b"waiting"])
        assert transport.fetch(0, 0.1) == []

    @pytest.mark.parametrize("delay", [0, 0.001], ids=["ready", "delayed"])
    def test_huge_messages_after_small_ones_come_a_few_at_a_time_and_in_order(self, connect, queue_name, delay):
        transport = connect()
        send(transport, create_numbered_messages(40), delay)
        for number in range(20):
            send(transport, [b"%d" % (40 + number) + b" " * (BATCH_BYTES // 4)], delay)
        seen = []
        while len(seen) < 60:
            batch = wait_until(lambda: transport.fetch(BATCH_COUNT, 0.1))
            assert sum(map(len, get_payloads(batch[:-1]))) <= BATCH_BYTES
            assert not any(delivery.redelivered for delivery in batch)
            seen += [int(delivery.payload) for delivery in batch]
            transport.settle(batch)
        assert seen == list(range(60))

    def test_browsing_misses_none_of_many_messages_due_at_one_instant(self, connect, client, queue_name):
        transport = connect()
        sent = create_numbered_messages(2500)
        send(transport, sent, 600)
        key = f"{{{queue_name}}}:delayed"
        client.zadd(key, dict.fromkeys(client.zrange(key, 0, -1), 4_000_000_000_000))
        seen = []
        with transport.browse() as browser:
            for page in browser.pages():
                seen += get_payloads(page)
                browser.remove([message for message in page if int(message.payload) % 3])
        assert seen == sent
        assert get_payloads(browse_all(transport)) == sent[::3]


class TestMemory:
    def test_a_full_server_rejects_sends_and_is_still_drained(self, open_transport):
        with RedisServer() as server, server.client() as client:
            transport = open_transport(server.dsn)
            transport.send([Outgoing(b"ready"), Outgoing(b"delayed", 0.05)])
            client.config_set("maxmemory", 1)
            with pytest.raises(TransportError, match="out of memory") as caught:
                transport.send([Outgoing(b"refused"), Outgoing(b"refused", 1)])
            assert not caught.value.outcome_unknown
            held = fetch_exactly(transport, 2)
            transport.renew(held)
            transport.release(held)
            held = fetch_exactly(transport, 2)
            transport.settle(held)
            assert get_payloads(held) == [b"ready", b"delayed"]
            assert not any(transport.depth())

    def test_missing_append_only_file_is_logged_once(self, open_transport, connect, caplog):
        with RedisServer(config={"appendonly": "no"}) as server, caplog.at_level(logging.WARNING):
            for transport in (connect(), open_transport(server.dsn), open_transport(server.dsn)):
                send(transport, [b"at risk"])
        (warning,) = caplog.messages
        assert "appendonly" in warning
        assert server.address in warning
