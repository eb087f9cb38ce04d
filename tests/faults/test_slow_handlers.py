"""Slow and hanging handlers, graceful shutdown, and delays."""

import time

import pytest

from stampbus import DelayStamp
from tests.support.apps.workload import AsyncSlow, Blocked, Slow
from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS
from tests.support.worker_harness import LEASE_SECONDS, DeliveryCounts


def test_lease_renewal_prevents_redelivery_during_slow_handler(harness):
    harness.start_worker("--concurrency=3")
    harness.start_worker("--concurrency=3")
    harness.send(1, Slow, LEASE_SECONDS * 3)
    harness.send(1, AsyncSlow, LEASE_SECONDS * 3, blocks_the_loop=True)
    assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=2)
    assert harness.event_log.get_counts("started").total() == 2


@pytest.mark.parametrize(
    ("broker", "message_arguments", "restart_count"),
    [
        *(pytest.param(name, (Slow, 600), 2, id=f"{name}-def") for name in BROKERS),
        pytest.param("redis", (AsyncSlow, 600), 0, id="redis-async"),
        pytest.param("redis", (AsyncSlow, 600, True), 2, id="redis-async-that-blocks"),
    ],
    indirect=["broker"],
)
def test_handler_timeout_counts_attempt_and_worker_continues(make_harness, broker, message_arguments, restart_count):
    harness = make_harness(broker.dsn, handler_timeout=1, retry={"max_retries": 1})
    harness.send(10)
    harness.send(1, *message_arguments)
    harness.send(10)
    worker = harness.start_worker()
    wait_until(harness.list_failures, 90, interval=0.2)
    worker.wait_for_log("Consuming", count=1 + restart_count)
    harness.send(10)

    assert harness.drain_and_count() == DeliveryCounts(sent=31, handled=30, failed=1)
    (failure,) = harness.list_failures()
    assert (failure.error_class, failure.attempts) == ("HandlerTimeoutError", 2)
    assert [entry.retries for entry in harness.event_log.get_entries("started")] == [0, 1]
    assert harness.workers == [worker]
    assert worker.log.count("Consuming") == 1 + restart_count


def send_blocked_between_quick_messages(harness):
    """The first Quick messages raise the prefetch count, so many are prefetched when the Blocked one starts."""
    harness.send(200)
    blocked_numbers = harness.send(1, Blocked)
    return blocked_numbers, harness.send(200)


def test_sigterm_finishes_running_and_releases_unstarted_messages(make_harness, broker):
    # With these settings only a release frees a message in time, and one counted attempt would fail it.
    harness = make_harness(broker.dsn, redeliver_timeout=600, retry={"max_retries": 0})
    blocked_numbers, _ = send_blocked_between_quick_messages(harness)
    stopping_worker = harness.start_worker()
    harness.wait_for_event("started", blocked_numbers)
    stopping_worker.terminate()
    stopping_worker.wait_for_log("Stopping")
    done_count_at_sigterm = len(harness.event_log.get_counts("done"))
    harness.unblock_handlers()
    assert stopping_worker.wait(60) == 0
    assert [entry.number for entry in harness.event_log.get_entries("done")[done_count_at_sigterm:]] == blocked_numbers

    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=401, handled=401)
    assert {entry.retries for entry in harness.event_log.get_entries("done")} == {0}


def test_rolling_restart_under_load_repeats_no_messages(make_harness, broker):
    harness = make_harness(broker.dsn, redeliver_timeout=600, retry={"max_retries": 0})
    for _ in range(3):
        harness.send(500, AsyncSlow, 0.005)
        done_count = len(harness.event_log.get_counts("done"))
        harness.start_worker("--concurrency=8")
        wait_until(lambda done_count=done_count: len(harness.event_log.get_counts("done")) > done_count + 200, 90)
        harness.stop_workers()
    harness.start_worker("--concurrency=8")
    assert harness.drain_and_count() == DeliveryCounts(sent=1500, handled=1500)


def test_busy_worker_releases_prefetched_messages(make_harness, broker):
    harness = make_harness(broker.dsn, redeliver_timeout=600)
    blocked_numbers, later_numbers = send_blocked_between_quick_messages(harness)
    harness.start_worker()
    harness.wait_for_event("started", blocked_numbers)
    harness.start_worker()
    harness.wait_for_event("done", later_numbers)
    assert blocked_numbers[0] not in harness.event_log.get_counts("done")
    harness.unblock_handlers()
    assert harness.drain_and_count() == DeliveryCounts(sent=401, handled=401)


def test_delays_survive_worker_crash_and_expire_in_due_order(harness):
    harness.app.dispatch(harness.create_message(), DelayStamp(3_600_000))
    due_times = {}
    for seconds in (6, 4.5, 3):
        due_time = time.time() + seconds
        due_times[harness.send(stamps=[DelayStamp(int(seconds * 1000))])[0]] = due_time
    first_worker = harness.start_worker().wait_until_ready()
    first_worker.kill()
    first_worker.wait()
    harness.start_worker().wait_until_ready()
    ready_at = time.time()

    assert harness.drain_and_count() == DeliveryCounts(sent=3, handled=3)
    done = harness.event_log.get_entries("done")
    assert [entry.number for entry in done] == sorted(due_times, key=due_times.get)
    for entry in done:
        # Event log timestamps are rounded to milliseconds. The upper bound allows for a loaded machine.
        assert due_times[entry.number] - 0.001 <= entry.time < max(due_times[entry.number], ready_at) + 5
