"""RabbitMQ-specific behaviour: queues, publishing, prefetching, delays and browsing."""

import hashlib
import os
import signal
import struct
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.amqp import delays
from stampbus.transports.amqp.consumer import MAX_BUFFERED_BYTES
from stampbus.transports.amqp.reply import Reply
from stampbus.transports.base import BATCH_COUNT
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy
from tests.support.transport_helpers import browse_all, create_numbered_messages, fetch_exactly, fetch_for, get_payloads

both_types = pytest.mark.parametrize("queue_type", ["quorum", "classic"])

USER_QUORUM_ARGUMENTS = {"x-queue-type": "quorum", "x-delivery-limit": 2}
MIB = 1024 * 1024


@pytest.fixture
def connect(rabbitmq_server, open_transport):
    def connect(*initial_payloads, **options):
        transport = open_transport(rabbitmq_server.dsn, **{"timeout": 30, **options})
        for start in range(0, len(initial_payloads), BATCH_COUNT):
            transport.send([Outgoing(payload) for payload in initial_payloads[start : start + BATCH_COUNT]])
        return transport

    return connect


@pytest.fixture
def channel(rabbitmq_server):
    with rabbitmq_server.client() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


class DeeplyNestedProperties(pika.BasicProperties):
    """Headers with 40 nested tables, which pika's own encoder rejects."""

    def encode(self):
        table = struct.pack(">I", 0)
        for _ in range(40):
            field = b"\x01aF" + table
            table = struct.pack(">I", len(field)) + field
        return [struct.pack(">H", self.FLAG_HEADERS), table]


def get_buffer_name(queue_name):
    return f"stampbus.delay.buffer.{hashlib.sha256(queue_name.encode()).hexdigest()[:32]}"


def count_ready(channel, queue_name):
    return channel.queue_declare(queue_name, passive=True).method.message_count


def read_first_page(transport):
    with transport.browse() as browser:
        return get_payloads(next(browser.pages()))


class TestQueues:
    @pytest.mark.parametrize(
        ("options", "other_type", "actual_type"),
        [
            ({}, "classic", "quorum"),
            ({"queue_type": "classic"}, "quorum", "classic"),
        ],
    )
    def test_a_queue_of_another_type_is_rejected_with_advice(self, connect, options, other_type, actual_type):
        connect(b"first", **options)
        with pytest.raises(TransportError, match=r"inequivalent arg.*set `queue_type`") as caught:
            connect(b"second", queue_type=other_type)
        assert not caught.value.outcome_unknown
        assert get_payloads(fetch_exactly(connect(queue_type=actual_type), 1)) == [b"first"]

    def test_depth_and_browsing_create_no_queue(self, connect, channel, queue_name):
        transport = connect()
        assert (transport.depth().ready, browse_all(transport)) == (0, [])
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="NOT_FOUND"):
            channel.queue_declare(queue_name, passive=True)

    def test_setup_without_auto_setup_keeps_a_queue_that_its_user_declared(self, connect, channel, queue_name):
        channel.queue_declare(queue_name, durable=True, arguments=USER_QUORUM_ARGUMENTS)
        transport = connect(auto_setup=False)
        transport.setup()
        transport.send([Outgoing(b"delayed", 0.1)])
        assert get_payloads(fetch_exactly(transport, 1)) == [b"delayed"]

    def test_transports_of_one_broker_share_a_thread_and_a_connection(self, rabbitmq_server, open_transport):
        with Proxy(rabbitmq_server) as proxy:
            before = set(threading.enumerate())
            transports = [open_transport(proxy.dsn, queue_name=f"absent-{number}") for number in range(50)]
            assert {transport.depth().ready for transport in transports} == {0}
            (thread,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "stampbus-amqp")
            assert proxy.connections == 1
            for transport in transports:
                transport.close()
            wait_until(lambda: not thread.is_alive() and proxy.connections == 0)

    @both_types
    def test_a_waiting_worker_declares_a_deleted_queue_again(self, connect, rabbitmq_server, queue_name, queue_type):
        worker = connect(queue_type=queue_type)
        worker.fetch(1, 0)
        rabbitmq_server.delete_queue(queue_name)
        producer = connect(auto_setup=False)

        def try_send():
            worker.fetch(1, 0.05)
            try:
                return producer.send([Outgoing(b"after")])
            except TransportError:
                return False

        wait_until(try_send)
        assert get_payloads(fetch_exactly(worker, 1)) == [b"after"]

    def test_no_number_of_crashes_makes_a_quorum_queue_drop_a_message(self, connect):
        transport = connect(b"poison")
        for crash_count in range(25):
            (delivery,) = fetch_exactly(transport, 1)
            assert delivery.redelivered == (crash_count > 0)
            transport.close()


class TestPublishing:
    def test_messages_are_persistent(self, connect, channel, queue_name):
        connect(b"durable")
        _, properties, body = channel.basic_get(queue_name)
        assert (properties.delivery_mode, body) == (2, b"durable")

    @pytest.mark.parametrize("count", [1, 3])
    def test_a_send_to_a_missing_queue_fails_with_a_known_outcome(self, connect, queue_name, count):
        with pytest.raises(TransportError, match=f"no queue '{queue_name}'.*stampbus setup") as caught:
            connect(*create_numbered_messages(count), auto_setup=False)
        assert not caught.value.outcome_unknown

    def test_a_batch_that_was_stored_in_part_has_an_unknown_outcome(self, connect, channel, queue_name):
        channel.queue_declare(queue_name, durable=True, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
        with pytest.raises(TransportError, match="full") as caught:
            connect(*create_numbered_messages(3), auto_setup=False)
        assert caught.value.outcome_unknown

    def test_a_batch_reaches_a_deleted_queue_once_and_in_order(self, connect, rabbitmq_server, queue_name):
        transport = connect(b"deleted")
        rabbitmq_server.delete_queue(queue_name)
        transport.send([Outgoing(payload) for payload in create_numbered_messages(50)])
        assert get_payloads(fetch_exactly(transport, 50) + fetch_for(transport, 0.1)) == create_numbered_messages(50)

    def test_a_rejected_send_does_not_fail_concurrent_sends(self, connect, queue_name):
        good, bad = connect(b"first"), connect(auto_setup=False, queue_name=f"{queue_name}-missing")

        def send(number):
            if number % 2:
                good.send([Outgoing(b"%d" % number)])
            else:
                with pytest.raises(TransportError):
                    bad.send([Outgoing(b"refused")])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, range(60)))
        assert len(set(get_payloads(fetch_exactly(good, 31)))) == 31


class TestConsuming:
    @both_types
    def test_the_window_grows_with_the_limit_and_a_lower_limit_cancels_nothing(self, connect, queue_type):
        worker = connect(*create_numbered_messages(3000), queue_type=queue_type)
        received = fetch_exactly(worker, 1)
        assert worker.depth().ready == 2999
        received += fetch_exactly(worker, 100)
        wait_until(lambda: worker.depth().ready < 2899)
        worker.settle(received)
        while len(received) < 600:
            received += (batch := worker.fetch(5, 0.2))
            worker.settle(batch)
        assert not any(delivery.redelivered for delivery in received)

    @both_types
    def test_large_messages_after_small_ones_stay_in_the_broker_until_there_is_room(self, connect, queue_type):
        worker = connect(*create_numbered_messages(300), queue_type=queue_type)
        worker.settle(fetch_exactly(worker, 300))
        producer = connect(queue_type=queue_type, timeout=29)
        tracemalloc.start()
        try:
            for number in range(80):
                producer.send([Outgoing(bytes([number]) * MIB)])
            worker.pause()
            received = []
            while len(received) < 80:
                batch = worker.fetch(300, 0.2)
                received += [(delivery.payload[0], delivery.redelivered) for delivery in batch]
                worker.settle(batch)
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert sorted(received) == [(number, False) for number in range(80)]
        assert peak_bytes < 3.5 * MAX_BUFFERED_BYTES

    @both_types
    def test_a_message_whose_headers_pika_cannot_decode_is_delivered(self, connect, channel, queue_name, queue_type):
        transport = connect(b"first", queue_type=queue_type)
        channel.basic_publish("", queue_name, b"nested", DeeplyNestedProperties())
        assert get_payloads(fetch_exactly(transport, 2)) == [b"first", b"nested"]

    def test_pausing_during_a_burst_marks_nothing_as_redelivered(self, connect):
        worker, producer = connect(), connect(timeout=29)
        worker.fetch(100, 0)
        received = []
        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(lambda: [producer.send([Outgoing(b"burst")] * 200) for _ in range(20)])
            while len(received) < 4000:
                received += (batch := fetch_exactly(worker, 100))
                worker.settle(batch)
                worker.pause()
            sending.result()
        assert not any(delivery.redelivered for delivery in received)

    def test_the_window_is_small_for_large_messages(self, connect):
        worker = connect(queue_type="classic")
        for _ in range(20):
            worker.send([Outgoing(bytes(3_000_000))])
        worker.settle(fetch_exactly(worker, 1))
        wait_until(lambda: worker.fetch(1000, 0.2))
        time.sleep(0.2)
        assert worker.depth().ready >= 10

    @both_types
    def test_settling_out_of_order_removes_those_and_no_others(self, connect, queue_type):
        worker = connect(*create_numbered_messages(10), queue_type=queue_type)
        held = fetch_exactly(worker, 10)
        worker.settle([held[number] for number in (7, 1, 0, 3, 1)])
        worker.settle([held[number] for number in (2, 9)])
        worker.close()
        assert sorted(get_payloads(fetch_exactly(worker, 4) + fetch_for(worker, 0.1))) == [b"4", b"5", b"6", b"8"]

    def test_many_single_acknowledgements_survive_closing(self, connect):
        worker = connect(*create_numbered_messages(1000))
        worker.settle(fetch_exactly(worker, 1000)[1:])
        worker.close()
        assert get_payloads(fetch_exactly(worker, 1) + fetch_for(worker, 0.1)) == [b"0"]

    @both_types
    def test_pausing_during_deliveries_marks_nothing_as_redelivered(self, connect, queue_type):
        worker = connect(*create_numbered_messages(3000), queue_type=queue_type)
        received = []
        while len(received) < 3000:
            for _ in range(3):
                received += (batch := worker.fetch(100, 0.2))
                worker.settle(batch)
            worker.pause()
        assert sorted(get_payloads(received), key=int) == create_numbered_messages(3000)
        assert not any(delivery.redelivered for delivery in received)

    @both_types
    def test_a_redelivered_message_stays_marked_when_it_is_released(self, connect, queue_type):
        worker = connect(*create_numbered_messages(6), queue_type=queue_type)
        fetch_exactly(worker, 6)
        worker.close()
        held = fetch_exactly(worker, 1) + fetch_exactly(worker, 2)
        wait_until(lambda: worker.depth().ready < 3)
        worker.release(held)
        worker.pause()
        assert [delivery.redelivered for delivery in fetch_exactly(connect(queue_type=queue_type), 6)] == [True] * 6

    def test_a_slow_worker_releases_its_prefetched_messages_without_a_pause(self, connect):
        slow = connect(*create_numbered_messages(100))
        held = fetch_exactly(slow, 1) + fetch_exactly(slow, 30)
        wait_until(lambda: slow.depth().ready < 60)
        held += fetch_exactly(slow, 1)
        time.sleep(1)
        held += fetch_exactly(slow, 1)
        assert len(fetch_exactly(connect(), 100 - len(held))) == 67

    def test_a_frozen_worker_loses_its_messages_and_an_idle_one_does_not(self, connect, rabbitmq_server, queue_name):
        idle = connect(b"kept", b"frozen", redeliver_timeout=1)
        fetch_exactly(idle, 1)
        script = f"""
import struct
import time
import tracemalloc
from stampbus.transports import Dsn, TransportSpec, amqp
options = amqp.AmqpOptions(queue_name={queue_name!r}, redeliver_timeout=1)
transport = amqp.DRIVER.create(TransportSpec(Dsn.parse({rabbitmq_server.dsn!r}), options))
print(len(transport.fetch(1, 30)), flush=True)
time.sleep(60)
"""
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as worker:
            try:
                assert worker.stdout.readline() == b"1\n"
                os.kill(worker.pid, signal.SIGSTOP)
                other = connect()
                (delivery,) = fetch_exactly(other, 1, timeout=15)
            finally:
                worker.kill()
        assert (delivery.payload, delivery.redelivered) == (b"frozen", True)
        assert fetch_for(other) == []


class TestDelays:
    def test_every_level_of_a_delay_is_served(self, connect):
        transport = connect()
        expected_delays = [ticks * delays.TICK_MS / 1000 for ticks in range(12, 0, -1)]
        transport.send([Outgoing(b"declare", 2)])
        start = time.monotonic()
        transport.send([Outgoing(str(delay).encode(), delay) for delay in expected_delays])
        elapsed = {fetch_exactly(transport, 1)[0].payload: time.monotonic() - start for _ in range(13)}
        assert all(elapsed[str(delay).encode()] >= delay for delay in expected_delays)

    def test_the_longest_delay_waits_in_the_top_level_and_a_longer_one_is_rejected(self, connect, channel):
        transport = connect()
        transport.send([Outgoing(b"next year", MAX_DELAY_SECONDS)])
        assert channel.queue_declare("stampbus.delay.27", passive=True).method.message_count >= 1
        with pytest.raises(TransportError, match="at most"):
            transport.send([Outgoing(b"never", 2 * MAX_DELAY_SECONDS)])

    def test_queues_with_odd_names_get_their_own_delayed_messages(self, connect, queue_name):
        names = [queue_name + suffix for suffix in ("", ".#", ".*", ".1.0", " ž", "x" * (200 - len(queue_name)))]
        transports = {name: connect(queue_name=name, queue_type="classic") for name in names}
        for name, transport in transports.items():
            transport.send([Outgoing(name.encode(), 0.3)])
        for name, transport in transports.items():
            assert get_payloads(fetch_exactly(transport, 1) + transport.fetch(10, 0)) == [name.encode()]

    def test_a_delayed_send_declares_a_deleted_queue_again(self, connect, rabbitmq_server, queue_name):
        producer = connect()
        producer.send([Outgoing(b"declare", 60)])
        rabbitmq_server.delete_queue(queue_name)
        producer.send([Outgoing(b"delayed", 0.1)])
        assert get_payloads(fetch_exactly(connect(auto_setup=False), 1)) == [b"delayed"]

    @pytest.mark.parametrize("defect", ["full", "deleted"])
    def test_a_queue_that_accepts_no_due_messages_delays_no_other(self, connect, channel, queue_name, defect):
        channel.queue_declare(queue_name, durable=True, arguments={"x-max-length": 1, "x-overflow": "reject-publish"})
        producer, other = connect(auto_setup=False), connect(queue_name=f"{queue_name}-other")
        producer.setup()
        # More than the 32 that the broker dead-letters at a time.
        producer.send([Outgoing(payload, 0.5) for payload in create_numbered_messages(100)])
        if defect == "deleted":
            channel.queue_delete(queue_name)
        other.send([Outgoing(b"other", 0.5)])
        assert get_payloads(fetch_exactly(other, 1)) == [b"other"]

    def test_a_delayed_message_reaches_a_queue_that_its_user_recreated(self, connect, channel, queue_name):
        connect().send([Outgoing(b"delayed", 2)])
        channel.queue_delete(queue_name)
        channel.queue_declare(queue_name, durable=True)
        assert get_payloads(fetch_exactly(connect(auto_setup=False), 1)) == [b"delayed"]

    @pytest.mark.parametrize("get_name", [str, get_buffer_name], ids=["destination", "buffer"])
    def test_without_auto_setup_a_missing_queue_is_named(self, connect, channel, queue_name, get_name):
        transport = connect(auto_setup=False)
        transport.setup()
        transport.send([Outgoing(b"first", 60)])
        channel.queue_delete(get_name(queue_name))
        with pytest.raises(TransportError, match=f"no queue '{get_name(queue_name)}'.*stampbus setup") as caught:
            transport.send([Outgoing(b"second", 60)])
        assert not caught.value.outcome_unknown

    def test_a_starting_worker_recovers_due_messages_whose_buffer_was_deleted(self, connect, channel, queue_name):
        connect().send([Outgoing(payload, 1) for payload in create_numbered_messages(40)])
        channel.queue_delete(get_buffer_name(queue_name))
        wait_until(lambda: count_ready(channel, delays.ORPHANED_QUEUE_NAME) == 40)
        assert sorted(get_payloads(fetch_exactly(connect(), 40)), key=int) == create_numbered_messages(40)
        assert count_ready(channel, delays.ORPHANED_QUEUE_NAME) == 0


class TestFailureQueues:
    @pytest.mark.parametrize(("options", "suffix"), [({}, ".quorum"), ({"queue_type": "classic"}, "")])
    def test_a_failure_queue_has_the_configured_type(self, connect, channel, queue_name, options, suffix):
        connect(b"failure", holds_failures=True, **options)
        assert count_ready(channel, queue_name + suffix) == 1
        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match=f"current is .*'{suffix[1:] or 'classic'}'"):
            channel.queue_declare(queue_name + suffix, durable=True, arguments={"x-queue-type": "stream"})

    def test_an_older_classic_queue_is_read_before_the_quorum_queue(self, connect, channel, queue_name):
        connect(b"old 1", b"old 2", holds_failures=True, queue_type="classic")
        transport = connect(b"new 1", b"new 2", holds_failures=True)
        assert (count_ready(channel, queue_name), transport.depth().ready) == (2, 4)
        with transport.browse() as browser:
            for page in browser.pages():
                browser.remove(page[:1])
        assert get_payloads(browse_all(transport)) == [b"old 2", b"new 2"]

    def test_without_auto_setup_the_classic_queue_is_used_until_setup(self, connect, channel, queue_name):
        connect(b"old", holds_failures=True, queue_type="classic")
        transport = connect(b"before setup", holds_failures=True, auto_setup=False)
        transport.setup()
        transport.send([Outgoing(b"after setup")])
        assert [count_ready(channel, queue_name + suffix) for suffix in ("", ".quorum")] == [2, 1]

    @pytest.mark.parametrize("auto_setup", [True, False])
    def test_browsing_deletes_nothing_from_a_queue_with_a_delivery_limit(
        self, connect, channel, queue_name, auto_setup
    ):
        channel.queue_declare(queue_name, durable=True, arguments=USER_QUORUM_ARGUMENTS)
        transport = connect(*create_numbered_messages(1050), holds_failures=True, auto_setup=auto_setup)
        for _ in range(4):
            assert read_first_page(transport) == create_numbered_messages(BATCH_COUNT)
        assert get_payloads(browse_all(transport)) == create_numbered_messages(1050)
        assert count_ready(channel, queue_name) == 1050

    def test_browsing_deletes_nothing_under_a_policy_with_a_delivery_limit(self, connect, rabbitmq_server, queue_name):
        transport = connect(*create_numbered_messages(3), holds_failures=True)
        for _ in range(5):
            browse_all(transport)
        rabbitmq_server.ctl("set_policy", queue_name, f"^{queue_name}", '{"delivery-limit": 3}', "--apply-to", "queues")
        for _ in range(6):
            assert get_payloads(browse_all(transport)) == create_numbered_messages(3)


class TestBrowsing:
    @both_types
    def test_a_large_failure_queue_keeps_its_order_from_one_browser_to_the_next(self, connect, queue_type):
        sent = create_numbered_messages(5000)
        transport = connect(*sent, holds_failures=True, queue_type=queue_type)
        for _ in range(2):
            assert read_first_page(transport) == sent[:BATCH_COUNT]
            assert get_payloads(browse_all(transport)) == sent
        with transport.browse() as browser:
            first_page = next(browser.pages())
            browser.remove(first_page[1:])
        assert get_payloads(browse_all(transport)) == sent[:1] + sent[BATCH_COUNT:]

    def test_a_second_browser_waits_for_the_lock(self, connect):
        first = connect(*create_numbered_messages(3), holds_failures=True)
        with ThreadPoolExecutor() as pool:
            with first.browse() as browser:
                next(browser.pages())
                waiting = pool.submit(browse_all, connect(holds_failures=True))
                with pytest.raises(TransportError, match="another client is browsing"):
                    browse_all(connect(holds_failures=True, timeout=2))
            assert get_payloads(waiting.result()) == create_numbered_messages(3)

    def test_concurrent_browsers_each_see_every_message(self, connect):
        connect(*create_numbered_messages(50), holds_failures=True)
        transports = [connect(holds_failures=True, timeout=30 + index) for index in range(4)]
        with ThreadPoolExecutor(4) as pool:
            assert list(map(get_payloads, pool.map(browse_all, transports * 2))) == [create_numbered_messages(50)] * 8

    @both_types
    def test_a_work_queue_that_was_browsed_in_part_has_no_redelivered_messages(self, connect, queue_type):
        transport = connect(*create_numbered_messages(1100), queue_type=queue_type)
        read_first_page(transport)
        received = fetch_exactly(transport, 1100)
        assert sorted(get_payloads(received), key=int) == create_numbered_messages(1100)
        assert not any(delivery.redelivered for delivery in received)

    def test_an_interrupted_browser_acknowledges_only_what_it_copied(self, connect, channel, queue_name, monkeypatch):
        channel.queue_declare(queue_name, durable=True, arguments=USER_QUORUM_ARGUMENTS)
        sent = create_numbered_messages(50)
        transport = connect(*sent, holds_failures=True)
        wait_until_done = Reply.wait_until_done

        def interrupt_after_deliveries(reply, timeout):
            monkeypatch.undo()
            assert wait_until_done(reply, timeout)
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt), transport.browse() as browser:  # noqa: PT012
            monkeypatch.setattr(Reply, "wait_until_done", interrupt_after_deliveries)
            next(browser.pages())
        assert sorted(get_payloads(browse_all(transport)), key=int) == sent

    def test_messages_whose_headers_pika_cannot_decode_are_listed(self, connect, channel, queue_name):
        channel.queue_declare(queue_name, durable=True, arguments={"x-queue-type": "classic"})
        for payload in create_numbered_messages(3):
            channel.basic_publish("", queue_name, payload, DeeplyNestedProperties())
        assert [get_payloads(browse_all(connect(holds_failures=True))) for _ in range(2)] == [
            create_numbered_messages(3)
        ] * 2

    def test_a_disconnected_browser_raises_and_loses_nothing(self, connect, rabbitmq_server, open_transport):
        direct = connect(*create_numbered_messages(3), holds_failures=True)
        with Proxy(rabbitmq_server) as proxy, open_transport(proxy.dsn, holds_failures=True).browse() as browser:
            page = next(browser.pages())
            proxy.drop_connections()
            with pytest.raises(TransportError):
                browser.remove(page)
        assert sorted(get_payloads(browse_all(direct))) == create_numbered_messages(3)
