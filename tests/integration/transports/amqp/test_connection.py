"""The RabbitMQ connection when a caller is cancelled, a host is silent or descriptors run out, and crash markers."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.store import read_value
from tests.support.polling import wait_until
from tests.support.servers.proxy import Proxy
from tests.support.transport_helpers import fetch_exactly, get_payloads


@pytest.fixture
def proxy(rabbitmq_server):
    with Proxy(rabbitmq_server) as proxy:
        yield proxy


def test_silent_hosts_leave_time_for_a_healthy_one(rabbitmq_server, open_transport):
    with ExitStack() as stack:
        silent_servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        addresses = "".join(f"127.0.0.1:{server.getsockname()[1]}," for server in silent_servers)
        threads_before = set(threading.enumerate())
        transport = open_transport(rabbitmq_server.dsn.replace("@", f"@{addresses}"), timeout=20)
        transport.send([Outgoing(b"sent")])
        transport.close()
        wait_until(lambda: set(threading.enumerate()) <= threads_before, 5)
    assert get_payloads(fetch_exactly(open_transport(rabbitmq_server.dsn), 1)) == [b"sent"]


def test_send_right_after_a_lost_send_uses_a_new_connection(rabbitmq_server, proxy, open_transport, monkeypatch):
    """pika closes the channels before it reports the lost connection. The delay widens that interval."""
    sender, observer = open_transport(proxy.dsn), open_transport(rabbitmq_server.dsn)
    sender.send([Outgoing(b"first")])
    abort = Connection.abort
    monkeypatch.setattr(Connection, "abort", lambda *arguments: time.sleep(0.2) or abort(*arguments))
    proxy.pause_forwarding(replies_only=True)
    with ThreadPoolExecutor(1) as executor:
        sending = executor.submit(sender.send, [Outgoing(b"interrupted")])
        wait_until(lambda: observer.depth().ready == 2)
        proxy.drop_connections()
        proxy.recover()
        assert sending.exception().outcome_unknown
    sender.send([Outgoing(b"next")])
    assert get_payloads(fetch_exactly(observer, 3)) == [b"first", b"interrupted", b"next"]


def test_a_host_name_that_cannot_be_resolved_does_not_hide_the_next_host(rabbitmq_server, open_transport):
    # The empty label fails in the IDNA codec, before any DNS query.
    assert open_transport(rabbitmq_server.dsn.replace("@", "@two..dots,")).depth().ready == 0


def test_cancelled_tasks_do_not_exhaust_the_channels(rabbitmq_server, open_transport):
    transport = open_transport(rabbitmq_server.dsn, timeout=30, queue_type="classic")
    transport.send([Outgoing(b"first")])

    async def cancel_sends():
        # The broker allows 2,047 channels on a connection.
        for _ in range(22):
            tasks = [asyncio.create_task(run_in_greenlet(transport.send, [Outgoing(b"cancelled")])) for _ in range(100)]
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await run_in_greenlet(transport.send, [Outgoing(b"completed")])

    asyncio.run(cancel_sends())
    assert transport.depth().ready >= 23


class TestCrashMarkers:
    def test_a_marker_outlives_its_process_and_is_deleted_when_it_is_read(
        self, rabbitmq_server, open_transport, queue_name
    ):
        worker, markers = (
            open_transport(rabbitmq_server.dsn, timeout=29),
            open_transport(rabbitmq_server.dsn).crash_markers,
        )
        for key in ("crashed", "finished"):
            worker.crash_markers.compare_and_set(f"{queue_name}-{key}", "", "1", 600)
        worker.crash_markers.compare_and_set(f"{queue_name}-finished", "1", "", 600)
        worker.close()
        keys = ["finished", "never set", "crashed", "crashed"]
        assert [read_value(markers, f"{queue_name}-{key}").value for key in keys] == ["", "", "1", ""]

    def test_a_live_worker_that_loses_its_connection_deletes_its_marker(
        self, rabbitmq_server, proxy, open_transport, queue_name
    ):
        worker, other = open_transport(proxy.dsn), open_transport(rabbitmq_server.dsn)
        worker.send([Outgoing(b"harmless")])
        fetch_exactly(worker, 1)
        worker.crash_markers.compare_and_set(queue_name, "", "1", 600)
        proxy.drop_connections()
        assert fetch_exactly(other, 1)[0].redelivered
        assert read_value(other.crash_markers, queue_name).value == ""

    def test_a_deletion_that_failed_is_repeated(self, rabbitmq_server, proxy, open_transport, queue_name):
        worker = open_transport(proxy.dsn)
        worker.crash_markers.compare_and_set(queue_name, "", "1", 600)
        proxy.refuse_connections()
        with pytest.raises(TransportError):
            worker.crash_markers.compare_and_set(queue_name, "1", "", 600)
        proxy.recover()
        assert read_value(open_transport(rabbitmq_server.dsn).crash_markers, queue_name).value == ""

    def test_an_unreachable_broker_is_no_evidence_of_a_crash(self, proxy, open_transport, queue_name):
        proxy.refuse_connections()
        assert read_value(open_transport(proxy.dsn).crash_markers, queue_name).value == ""


_EXHAUST_DESCRIPTORS_SCRIPT = """
import os, resource, sys
from stampbus.errors import TransportError
from stampbus.transports import Dsn, Outgoing, TransportSpec, amqp

def create_transport():
    options = amqp.AmqpOptions(queue_name=sys.argv[2], timeout=10)
    return amqp.DRIVER.create(TransportSpec(Dsn.parse(sys.argv[1]), options))

transport = create_transport()
transport.send([Outgoing(b"first")])
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for free_count in range(12):
    transport.close()
    descriptors = []
    try:
        while True:
            descriptors.append(os.dup(0))
    except OSError:
        pass
    for _ in range(free_count):
        os.close(descriptors.pop())
    try:
        transport.send([Outgoing(b"short")])
    except TransportError as error:
        assert "Too many open files" in str(error), error
    for descriptor in descriptors:
        os.close(descriptor)
    transport.send([Outgoing(b"recovered")])
    print(free_count)
"""


def test_a_process_that_ran_out_of_descriptors_gets_an_error_and_recovers(rabbitmq_server, queue_name):
    command = [sys.executable, "-c", _EXHAUST_DESCRIPTORS_SCRIPT, rabbitmq_server.dsn, queue_name]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == [str(count) for count in range(12)], result.stderr[-3000:]


def test_close_ends_a_send_that_is_still_connecting(proxy, open_transport):
    transport = open_transport(proxy.dsn, timeout=10)
    proxy.pause_forwarding()
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(transport.send, [Outgoing(b"never")])
        wait_until(lambda: proxy.connections)
        transport.close()
        assert "was closed" in str(sending.exception())
