"""Ordering keys and concurrency keys across real workers that crash."""

import random
from operator import attrgetter

import pytest

from stampbus import OrderingKeyStamp
from stampbus.admin.failures import FailureFilter
from tests.support import key_history
from tests.support.apps.workload import Keyed, Poison
from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS, create_durable_server

KEY_COUNT = 200
MESSAGE_COUNT = 600
CONCURRENCY_LIMIT = 2


@pytest.mark.parametrize("broker_name", BROKERS)
def test_history_keeps_order_and_limits_across_errors_crashes_and_restart(request, make_harness, broker_name):
    """The server that holds the keyed messages is the one that restarts. For RabbitMQ that is its store."""
    rng = random.Random(15)
    with create_durable_server("redis" if broker_name == "rabbitmq" else broker_name) as server:
        dsn = request.getfixturevalue("rabbitmq_server").dsn if broker_name == "rabbitmq" else server.dsn
        store_dsn = server.dsn if broker_name == "rabbitmq" else None
        harness = make_harness(dsn, store_dsn=store_dsn, retry={"delay": 10, "multiplier": 1})
        workers = [harness.start_worker("--concurrency=3") for _ in range(4)]

        def send_messages(count):
            messages = []
            for key in rng.choices(range(KEY_COUNT), k=count):
                retry_count, seconds = rng.choices([0, 1, 2], [85, 10, 5])[0], rng.uniform(0, 0.006)
                messages.append(harness.create_message(Keyed, f"key-{key}", f"tenant-{key % 5}", retry_count, seconds))
            harness.send_keyed(messages, CONCURRENCY_LIMIT)

        def wait_until_handled(count):
            wait_until(lambda: len(harness.event_log.get_counts("done")) >= count, 90, interval=0.005)

        for worker in workers:
            worker.wait_until_ready()
        send_messages(MESSAGE_COUNT * 2 // 3)
        wait_until_handled(100)
        # The worker that handled the latest message is likely to hold others.
        latest_pid = harness.event_log.get_entries("done")[-1].pid
        workers.sort(key=lambda worker: worker.pid != latest_pid)
        workers[0].kill()
        workers[0].wait()
        key_history.append_event(key_history.Event("killed", workers[0].pid), harness.directory)
        harness.workers.remove(workers[0])
        send_messages(MESSAGE_COUNT // 3)
        wait_until_handled(200)
        server.restart()
        wait_until_handled(300)
        workers[1].terminate()
        assert workers[1].wait(90) == 0
        counts = harness.drain_and_count()

    history = key_history.read_history(harness.directory)
    assert (counts.sent, counts.handled, counts.lost, counts.misordered) == (MESSAGE_COUNT, MESSAGE_COUNT, 0, 0)
    assert key_history.find_late_starts(history) == []
    assert key_history.compute_peak_running_count(history, attrgetter("ordering_key")) == 1
    assert key_history.compute_peak_running_count(history, attrgetter("concurrency_key")) == CONCURRENCY_LIMIT
    assert any(event.kind == "raised" for event in history)


def test_poison_message_blocks_its_key_until_it_is_removed(make_harness, redis_server):
    harness = make_harness(redis_server.dsn, retry={"max_retries": 0}, redeliver_timeout=1)
    harness.send(1, Poison, stamps=[OrderingKeyStamp("a")])
    [successor] = harness.send(stamps=[OrderingKeyStamp("a")])
    harness.start_worker()
    endpoint = harness.app.reloader.endpoints["work"]
    wait_until(lambda: harness.replace_killed_workers() or endpoint.get_depth().blocked_keys, 90)
    [failure] = harness.list_failures()
    assert (failure.error_class, failure.blocked_key, endpoint.get_depth().parked) == ("WorkerCrashedError", "a", 1)

    harness.app.failures.remove(FailureFilter(ids=failure.id))
    harness.wait_for_event("done", [successor])
