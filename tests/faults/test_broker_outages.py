"""Broker restarts, network faults, memory exhaustion and queue deletion while workers run."""

import time

import pytest

from stampbus import DelayStamp, TransportError
from tests.support.apps.workload import Blocked, Flaky, Rejected, Slow
from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS, NETWORKED
from tests.support.servers.proxy import Proxy
from tests.support.servers.rabbitmq import RabbitMQServer
from tests.support.servers.redis import RedisServer
from tests.support.servers.redis_topologies import RedisSentinel, run_command
from tests.support.servers.sqlite import SqliteServer
from tests.support.worker_harness import LEASE_SECONDS, DeliveryCounts

on_networked_brokers = pytest.mark.parametrize("broker", NETWORKED, indirect=True)


def assert_all_handled(harness, *, max_repeated):
    counts = harness.drain_and_count()
    assert counts._replace(repeated=0, misattributed=0) == DeliveryCounts(
        sent=len(harness.sent), handled=len(harness.sent)
    )
    assert counts.repeated <= max_repeated
    assert counts.misattributed == 0
    assert all(worker.returncode == 0 for worker in harness.workers)


@pytest.mark.timeout(400)
def test_broker_restarts_preserve_ready_running_and_delayed_messages(make_harness, dedicated_broker):
    harness = make_harness(dedicated_broker.dsn, timeout=3)
    harness.set_up()
    worker = harness.start_worker()
    harness.wait_for_event("started", harness.send(1, Blocked))
    harness.send(100)
    delayed_numbers = harness.send(20, stamps=[DelayStamp(6000)])
    time.sleep(1.5)  # RabbitMQ can lose a quorum queue that is younger than this.
    for shut_down in (dedicated_broker.kill, dedicated_broker.stop, dedicated_broker.kill):
        shut_down()
        with pytest.raises(TransportError):
            harness.send()
        dedicated_broker.start()
        wait_until(lambda: harness.try_to_send(10))
    harness.unblock_handlers()
    # RabbitMQ duplicates a delayed message that was moving between two delay queues when it stopped.
    assert_all_handled(
        harness, max_repeated=1 + (len(delayed_numbers) if dedicated_broker.dsn.startswith("amqp") else 0)
    )
    assert harness.workers == [worker]


@on_networked_brokers
def test_dropped_connections_under_load_lose_no_messages(make_harness, broker):
    with Proxy(broker) as proxy:
        harness = make_harness(proxy.dsn)
        harness.start_worker()
        harness.start_worker()
        for _ in range(5):
            numbers = wait_until(lambda: harness.try_to_send(100, Slow, 0.004))
            harness.wait_for_event("done", numbers[:10])
            proxy.drop_connections()
        assert_all_handled(harness, max_repeated=5 * 50)


@on_networked_brokers
@pytest.mark.parametrize("replies_only", [False, True], ids=["both-ways", "replies"])
def test_unresponsive_network_times_out_dispatch_and_worker_reconnects(make_harness, broker, replies_only):
    with Proxy(broker) as proxy:
        harness = make_harness(proxy.dsn, timeout=2)
        worker = harness.start_worker()
        harness.wait_for_event("done", harness.send(100, Slow, 0.004)[:10])
        proxy.pause_forwarding(replies_only=replies_only)
        start_time, unconfirmed_message = time.monotonic(), harness.create_message()
        with pytest.raises(TransportError, match=r"outcome is unknown|Nothing was sent") as error_info:
            harness.app.dispatch(unconfirmed_message)
        assert time.monotonic() - start_time < 15
        worker.wait_for_log("will keep trying")
        proxy.recover()
        wait_until(lambda: harness.try_to_send(10))
        assert_all_handled(harness, max_repeated=100)
    assert error_info.value.outcome_unknown or unconfirmed_message.number not in harness.event_log.get_counts("done")


def delete_queue(broker, harness):
    broker.delete_queue(harness.get_queue_name())


def delete_group(broker, harness):
    assert run_command(broker, "XGROUP", "DESTROY", harness.get_queue_name(), "stampbus") == 1


def drop_table(broker, harness):
    with broker.client() as client:
        client.execute(f"DROP TABLE {harness.config['transports']['work']['options']['table_name']}")


@pytest.mark.parametrize(
    ("broker", "delete"),
    [
        ("sqlite", drop_table),
        ("postgres", drop_table),
        ("redis", delete_queue),
        ("redis", delete_group),
        ("rabbitmq", delete_queue),
    ],
    indirect=["broker"],
)
def test_idle_worker_recovers_from_queue_deletion(make_harness, broker, delete, queue_name):
    table_options = {"table_name": queue_name.replace("-", "_")} if delete is drop_table else {}
    harness = make_harness(broker.dsn, **table_options)
    harness.start_worker()
    for _ in range(2):
        harness.wait_for_event("done", harness.send(10))
        wait_until(lambda: not any(harness.get_transport().depth()))
        delete(broker, harness)
    harness.send(10)
    assert harness.drain_and_count() == DeliveryCounts(sent=30, handled=30)


def test_workers_and_producers_reconnect_after_sentinel_failover(make_harness):
    with RedisSentinel() as deployment:
        harness = make_harness(deployment.dsn, timeout=60)
        harness.start_worker()
        harness.wait_for_event("started", harness.send(1, Blocked))
        harness.send(100)
        harness.send(10, stamps=[DelayStamp(2000)])
        deployment.primary.kill()
        harness.send(100)
        harness.unblock_handlers()
        assert_all_handled(harness, max_repeated=1)


def test_workers_drain_redis_at_memory_limit(make_harness):
    with RedisServer() as server:
        harness = make_harness(server.dsn)
        republished_numbers = harness.send(1, Flaky) + harness.send(1, Rejected)
        quick_numbers = harness.send(500) + harness.send(10, stamps=[DelayStamp(500)])
        run_command(server, "CONFIG", "SET", "maxmemory", 1)
        with pytest.raises(TransportError, match=r"out of memory.*Nothing was sent"):
            harness.send()
        harness.start_worker().wait_for_log("out of memory")
        harness.wait_for_event("done", quick_numbers)
        wait_until(lambda: run_command(server, "XLEN", harness.get_queue_name()) == len(republished_numbers))
        run_command(server, "CONFIG", "SET", "maxmemory", 0)
        assert harness.drain_and_count() == DeliveryCounts(sent=512, handled=511, failed=1)


def test_rabbitmq_memory_alarm_times_out_dispatch_and_workers_drain(make_harness):
    with RabbitMQServer() as server:
        harness = make_harness(server.dsn, timeout=3)
        harness.set_up()
        harness.send(1, Flaky)
        quick_numbers = harness.send(200)
        server.ctl("set_vm_memory_high_watermark", "0")
        start_time = time.monotonic()
        with pytest.raises(TransportError, match="low on memory"):
            harness.send()
        assert time.monotonic() - start_time < 15
        harness.start_worker()
        harness.wait_for_event("done", quick_numbers)
        server.ctl("set_vm_memory_high_watermark", "0.6")
        wait_until(lambda: harness.try_to_send(10))
        assert_all_handled(harness, max_repeated=3)


@pytest.mark.parametrize(
    ("broker", "outcome"),
    [*((name, "recovery") for name in BROKERS), ("rabbitmq", "sigterm"), ("postgres", "sigterm"), ("redis", "kill")],
    indirect=["broker"],
)
def test_failure_transport_outage_does_not_rerun_handler(make_harness, broker, outcome):
    with SqliteServer() as failure_store:
        harness = make_harness(broker.dsn, failure_dsn=f"{failure_store.dsn}?timeout=0.5", timeout=3)
        harness.set_up()
        failure_store.stop()
        harness.send(3, Rejected)
        worker = harness.start_worker().wait_for_log("Cannot republish messages to")
        harness.wait_for_event("done", harness.send(20))
        time.sleep(LEASE_SECONDS * 1.5)
        assert harness.event_log.get_counts("started").total() == 3
        assert worker.log.count("Cannot republish messages") == 1
        if outcome == "sigterm":
            harness.stop_workers()
            harness.start_worker()
        elif outcome == "kill":
            worker.kill()
            worker.wait()
        failure_store.start()
        assert harness.drain_and_count() == DeliveryCounts(sent=23, handled=20, failed=3)
        assert [failure.error_class for failure in harness.list_failures()] == ["UnrecoverableError"] * 3
