"""Producers that idle, fork, share an app between threads, or send to a stalled broker."""

import asyncio
import subprocess
import time

import pytest

from stampbus import TransportError
from tests.support.servers.brokers import NETWORKED
from tests.support.servers.proxy import Proxy
from tests.support.servers.sqlite import SqliteServer
from tests.support.worker_harness import DeliveryCounts


def test_confirmed_message_survives_producer_crash(harness):
    script = (
        "import os, stampbus, tests.support.apps.workload as workload\n"
        "stampbus.App().dispatch(workload.Quick(1))\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run(**harness.build_python_options("-c", script), timeout=90).returncode == -9
    harness.sent.add(1)
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=1, handled=1)


def test_producer_sends_from_threads_and_forked_children(harness):
    subprocess.run(**harness.build_python_options("-m", "tests.support.apps.producers"), check=True, timeout=90)
    harness.sent.update(range(400))
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=400, handled=400)


@pytest.mark.parametrize("broker", NETWORKED, indirect=True)
def test_idle_clients_survive_heartbeat_timeout_and_dropped_connections(make_harness, broker):
    with Proxy(broker) as proxy:
        harness = make_harness(proxy.dsn, timeout=3)
        harness.start_worker()
        harness.wait_for_event("done", harness.send())
        time.sleep(7)
        harness.wait_for_event("done", harness.send())
        time.sleep(1)
        proxy.drop_connections()
        time.sleep(1)
        harness.send()
        assert harness.drain_and_count() == DeliveryCounts(sent=3, handled=3)


@pytest.fixture
def stall_controls(broker):
    """Yield a DSN, a function that stalls its broker, and a function that resumes it."""
    if broker.name == "sqlite":
        with SqliteServer() as server:
            yield server.dsn, server.stop, server.start
    else:
        with Proxy(broker) as proxy:
            yield proxy.dsn, proxy.pause_forwarding, proxy.recover


def test_stalled_broker_does_not_block_event_loop(make_harness, stall_controls):
    dsn, stall, recover = stall_controls
    harness = make_harness(dsn, timeout=60)
    harness.send()
    messages = [harness.create_message() for _ in range(50)]

    async def dispatch_during_stall():
        stall()
        dispatches = asyncio.gather(*map(harness.app.adispatch, messages))
        for _ in range(20):
            await asyncio.sleep(0.01)
        assert not dispatches.done()
        recover()
        await dispatches

    asyncio.run(dispatch_during_stall())
    harness.sent.update(message.number for message in messages)
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=51, handled=51)


def test_adispatch_to_stalled_broker_times_out(make_harness, stall_controls):
    dsn, stall, _ = stall_controls
    harness = make_harness(dsn, timeout=1)
    stall()

    async def dispatch_concurrently():
        dispatches = (harness.app.adispatch(harness.create_message()) for _ in range(100))
        return await asyncio.wait_for(asyncio.gather(*dispatches, return_exceptions=True), 20)

    errors = asyncio.run(dispatch_concurrently())
    assert {(type(error), error.outcome_unknown) for error in errors} == {(TransportError, False)}
