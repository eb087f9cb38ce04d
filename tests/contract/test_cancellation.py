"""Sends that are interrupted by Ctrl-C, a connection reset, `close` or event loop shutdown."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop

from stampbus import TransportError
from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.transports import Outgoing
from tests.support.polling import wait_until
from tests.support.transport_helpers import fetch_exactly, get_payloads

pytestmark = pytest.mark.requires("supports_proxy")
for_each_event_loop = pytest.mark.parametrize(
    "new_loop", [asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uv"]
)


@pytest.fixture
def sender(queue, proxy):
    """A transport that has sent one message, and receives no further replies."""
    transport = queue.open_with_messages(b"first", dsn=proxy.dsn)
    proxy.pause_forwarding(replies_only=True)
    return transport


def create_send_coroutine(transport, payload):
    return run_in_greenlet(transport.send, [Outgoing(payload)])


def wait_for_ready_count(queue, count):
    observer = queue.open()
    wait_until(lambda: observer.depth().ready == count)


@for_each_event_loop
def test_connection_reset_raises_in_task_and_next_send_succeeds(queue, proxy, new_loop):
    sender = queue.open(proxy.dsn)

    async def main():
        await create_send_coroutine(sender, b"first")
        proxy.pause_forwarding(replies_only=True)
        task = asyncio.create_task(create_send_coroutine(sender, b"cut"))
        await asyncio.to_thread(wait_for_ready_count, queue, 2)
        proxy.drop_connections()
        proxy.recover()
        with pytest.raises(TransportError, match=r"lost|closed") as caught:
            await task
        assert caught.value.outcome_unknown
        await create_send_coroutine(sender, b"next")

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())
    assert get_payloads(fetch_exactly(queue.open(), 3)) == [b"first", b"cut", b"next"]


@for_each_event_loop
def test_loop_closed_during_send_leaks_no_connection(queue, proxy, new_loop):
    transport = queue.open_with_messages(b"first", dsn=proxy.dsn, timeout=10)
    tasks = []
    for _ in range(20):
        transport.send([Outgoing(b"between")])
        proxy.pause_forwarding(replies_only=True)
        loop = new_loop()
        tasks.append(loop.create_task(create_send_coroutine(transport, b"abandoned")))
        loop.call_soon(loop.stop)
        loop.run_forever()
        loop.close()
        proxy.recover()
    transport.send([Outgoing(b"last")])
    assert not any(task.done() for task in tasks)
    # An abandoned send may or may not have reached the broker.
    observer, found = queue.open(), []
    wait_until(lambda: found.extend(get_payloads(observer.fetch(50, 0.1))) or b"last" in found)
    assert [payload for payload in found if payload != b"abandoned"] == [b"first", *[b"between"] * 20, b"last"]


def test_ctrl_c_interrupts_send_and_next_send_gets_own_reply(queue, proxy, sender):
    def interrupt():
        wait_for_ready_count(queue, 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                sender.send([Outgoing(b"interrupted")])
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    proxy.recover()
    [id] = sender.send([Outgoing(b"next")])
    last = fetch_exactly(queue.open(), 3)[-1]
    assert last.payload == b"next"
    assert id in (last.id, None)


_RANDOM_INTERRUPT_SCRIPT = """
import random, signal, sys
from concurrent.futures import ThreadPoolExecutor
from stampbus.transports import Dsn, Outgoing, TransportSpec, get_driver

def send():
    transport.send([Outgoing(b"sent")])

def send_under_alarm():
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 3e-4))
    send()

def interrupt_where_expected(_, frame):
    # An alarm can be handled after its timer was stopped.
    while frame:
        if frame.f_code is send_under_alarm.__code__:
            raise KeyboardInterrupt
        frame = frame.f_back

dsn = Dsn.parse(sys.argv[1])
driver = get_driver(dsn.scheme)
transport = driver.create(TransportSpec(dsn, driver.options(queue_name=sys.argv[2], timeout=20)))
signal.signal(signal.SIGALRM, interrupt_where_expected)
random.seed(1)
interrupted = 0
for _ in range(int(sys.argv[3])):
    send()
    try:
        send_under_alarm()
    except KeyboardInterrupt:
        interrupted += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
ThreadPoolExecutor().submit(send).result()
print(interrupted)
"""


def test_ctrl_c_at_random_points_leaves_transport_usable(queue):
    rounds = 1000 if queue.variant.name == "redis" else 150
    command = [sys.executable, "-c", _RANDOM_INTERRUPT_SCRIPT, queue.server.dsn, queue.name, str(rounds)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-3000:]
    assert int(done.stdout) > 0


def test_close_during_send_succeeds_or_has_unknown_outcome(queue, proxy, sender):
    with ThreadPoolExecutor(1) as pool:
        in_flight = pool.submit(sender.send, [Outgoing(b"in flight")])
        wait_for_ready_count(queue, 2)
        sender.close()
        proxy.recover()
        error = in_flight.exception()
    assert error is None or error.outcome_unknown
    sender.send([Outgoing(b"next")])
    wait_for_ready_count(queue, 3)
