"""Workers that receive SIGKILL or SIGSTOP, or crash on a poison message."""

import random
import signal
import time

import psutil
import pytest

from stampbus import TransportNamesStamp
from tests.support.apps.workload import AsyncSlow, Blocked, Poison, Quick, Slow
from tests.support.polling import wait_until
from tests.support.worker_harness import LEASE_SECONDS, DeliveryCounts


def test_random_sigkill_under_load_loses_no_messages(harness):
    rng = random.Random(1)
    for _ in range(2):
        harness.start_worker()
    for _ in range(4):
        target_worker = rng.choice(harness.running_workers).wait_until_ready()
        numbers = harness.send(150, Slow, 0.004)
        harness.wait_for_event("done", [rng.choice(numbers[:75])])
        target_worker.kill()
        target_worker.wait()
        harness.replace_killed_workers()

    counts = harness.drain_and_count()
    assert (counts.sent, counts.handled, counts.lost) == (600, 600, 0)
    assert counts.repeated <= 4 * 50


def test_random_sigstop_loses_no_messages_and_workers_resume(harness):
    rng = random.Random(2)
    workers = [harness.start_worker(), harness.start_worker()]
    for target_worker in workers:
        target_worker.wait_until_ready()
    for target_worker in workers:
        numbers = harness.send(150, Slow, 0.004)
        harness.wait_for_event("done", [rng.choice(numbers[:75])])
        target_worker.send_signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS * rng.uniform(1.2, 1.8))
        target_worker.send_signal(signal.SIGCONT)
    harness.wait_for_event("done", harness.sent)

    blocked_numbers = harness.send(1, Blocked)
    harness.wait_for_event("started", blocked_numbers)
    blocked_numbers += harness.send(1, Blocked)
    harness.wait_for_event("started", blocked_numbers)
    harness.unblock_handlers()
    counts = harness.drain_and_count()
    assert (counts.sent, counts.handled, counts.lost) == (302, 302, 0)
    assert counts.repeated <= 2 * 50
    assert len(harness.workers) == 2


def test_ten_workers_with_same_config_handle_each_message_once(make_harness, broker):
    harness = make_harness(broker.dsn, redeliver_timeout=30)
    for _ in range(10):
        harness.start_worker()
    # Each Blocked message occupies one worker, so all ten workers participate.
    harness.wait_for_event("started", harness.send(10, Blocked))
    harness.send(2000)
    harness.unblock_handlers()
    assert harness.drain_and_count() == DeliveryCounts(sent=2010, handled=2010)
    assert len({entry.pid for entry in harness.event_log.get_entries("started")}) == 10


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_expired_lease_is_redelivered_without_counting_attempt(harness, signal_number):
    target_worker = harness.start_worker()
    harness.wait_for_event("started", harness.send(1, Blocked))
    surviving_worker = harness.start_worker().wait_until_ready()
    target_worker.send_signal(signal_number)
    signal_time = time.time()
    wait_until(lambda: len(harness.event_log.get_entries("started")) == 2)
    (child_process,) = psutil.Process(surviving_worker.pid).children()
    target_worker.kill()
    target_worker.wait()
    harness.unblock_handlers()
    harness.wait_for_event("done", harness.sent)
    harness.stop_workers()

    redelivery = harness.event_log.get_entries("started")[1]
    assert (redelivery.pid, redelivery.retries) == (child_process.pid, 0)
    assert redelivery.time - signal_time < LEASE_SECONDS + 8
    assert harness.count_deliveries() == DeliveryCounts(sent=1, handled=1)


def test_crash_does_not_repeat_settled_messages(harness):
    harness.send(50)
    blocked_numbers = harness.send(1, Blocked)
    target_worker = harness.start_worker()
    harness.wait_for_event("started", blocked_numbers)
    time.sleep(1)
    target_worker.kill()
    target_worker.wait()
    harness.unblock_handlers()
    assert harness.drain_and_count() == DeliveryCounts(sent=51, handled=51)


def assert_only_poison_failed(harness, poison_messages, handled_count):
    counts = harness.drain_and_count()
    assert counts._replace(repeated=0) == DeliveryCounts(
        handled_count + len(poison_messages), handled=handled_count, failed=len(poison_messages)
    )
    assert {(failure.error_class, failure.attempts) for failure in harness.list_failures()} == {
        ("WorkerCrashedError", 1)
    }


def test_poison_message_exhausts_its_attempts(make_harness, broker):
    harness = make_harness(broker.dsn, retry={"max_retries": 1}, redeliver_timeout=1)
    harness.send(1, Poison)
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=1, handled=0, failed=1)
    assert [entry.retries for entry in harness.event_log.get_entries("started")] == [0, 0, 1]
    (failure,) = harness.list_failures()
    assert (failure.error_class, failure.attempts) == ("WorkerCrashedError", 2)
    assert len(harness.workers) == 2


# With no retries, one misattributed crash would send a non-poison message to the failure transport.
NO_RETRIES = {"max_retries": 0}


def test_poison_crash_is_not_attributed_to_prefetched_messages(make_harness, broker):
    harness = make_harness(broker.dsn, retry=NO_RETRIES)
    messages = [harness.create_message(Poison if index % 60 == 30 else Quick) for index in range(180)]
    harness.send_all(messages)
    harness.start_worker()
    assert_only_poison_failed(harness, messages[30::60], handled_count=177)


def test_poison_crash_is_not_attributed_to_concurrent_handlers(make_harness, broker):
    harness = make_harness(broker.dsn, retry=NO_RETRIES)
    harness.send(2, Slow, 0.3)
    poison_messages = harness.send(1, Poison, 0.1)
    harness.send(4, AsyncSlow, 0.3)
    harness.start_worker("--concurrency=4")
    assert_only_poison_failed(harness, poison_messages, handled_count=6)


def test_poison_crash_is_not_attributed_to_other_transport(make_harness, broker):
    harness = make_harness(broker.dsn, transports=("work", "other"), retry=NO_RETRIES)
    poison_messages = harness.send(1, Poison, 0.2)
    harness.send(6, Slow, 0.3, stamps=[TransportNamesStamp(["other"])])
    harness.start_worker("--concurrency=3")
    assert_only_poison_failed(harness, poison_messages, handled_count=6)
