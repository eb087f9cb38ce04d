"""Jobs, chains and groups on each broker, with a worker in this process."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stampbus import (
    ChainStamp,
    DispatchOnFailureStamp,
    Envelope,
    FailedMessageStamp,
    GroupCompletedStamp,
    GroupProgress,
    HandlerFailedError,
    JobCancelledError,
    JobFailedError,
    JobStatus,
    OrderingKeyStamp,
    TransportNamesStamp,
    UnknownJobError,
)
from stampbus.admin.failures import MATCH_ALL
from stampbus.jobs import watcher
from stampbus.transports.jobs import table
from tests.support.apps.calculations import Area, Block, BlockAsync, Calculator, Finished, Square
from tests.support.apps.simple import get_depth, run_worker, run_worker_thread
from tests.support.apps.workload import Poison, Quick
from tests.support.polling import wait_until


def select_brokers(*names):
    return pytest.mark.parametrize("broker", names, indirect=True)


def test_job_outcomes_are_visible_to_an_app_without_handlers(app, calculator, create_app):
    other_app = create_app()
    calculator.rejected_numbers.add(3)
    jobs = [app.submit_job(Square(2, retry_count=1)), app.submit_job(Square(3)), app.submit_job(Square(4))]
    retried, failed, cancelled = (other_app.get_job(job.id, result_type=Area) for job in jobs)
    assert retried.get_status() is JobStatus.QUEUED
    with pytest.raises(TimeoutError, match=r"timeout=0\.01 s"):
        retried.get_result(timeout=0.01)
    assert cancelled.cancel()

    with run_worker_thread(app, "async"):
        assert retried.get_result() == Area(4)
        assert not retried.cancel()
        with pytest.raises(JobFailedError, match="UnrecoverableError: rejected 3"):
            failed.get_result()
        with pytest.raises(JobCancelledError):
            cancelled.get_result()
        calculator.rejected_numbers.clear()
        assert other_app.failures.retry().done == 1
        assert asyncio.run(failed.aget_result()) == Area(9)
    assert sorted(calculator.numbers) == [2, 2, 3, 3]
    assert get_depth(app).ready == 0


def test_failed_step_sends_failure_message_and_retry_resumes_chain(app, calculator, create_app):
    calculator.rejected_numbers.add(2)
    steps = Envelope.wrap(Square(2), TransportNamesStamp("other")), Envelope.wrap(Square(3), OrderingKeyStamp("a"))
    job = app.submit_job(Square(1), ChainStamp(*steps), DispatchOnFailureStamp(Finished()), result_type=Area)
    with run_worker_thread(app, "async", "other"):
        [envelope] = wait_until(lambda: calculator.finished)
        [failure] = app.failures.find()
        assert envelope.last(FailedMessageStamp) == FailedMessageStamp(
            failure.message_id, failure.type, "UnrecoverableError", "rejected 2", "other", failure.id
        )
        assert failure.correlation_id == job.id
        wait_until(lambda: job.get_status() is JobStatus.FAILED)
        calculator.rejected_numbers.clear()
        create_app().failures.retry()
        assert job.get_result() == Area(9)
    assert (calculator.numbers, len(calculator.finished)) == ([1, 2, 2, 3], 1)


def test_group_completes_once_and_retry_corrects_its_progress(app, calculator, create_app):
    calculator.rejected_numbers.add(7)
    group = app.submit_group((Square(number, number == 5) for number in range(520)), on_complete=Finished())
    assert group.get_progress() == GroupProgress(520, 0, 0, 0)
    with run_worker_thread(app, "async", concurrency=2):
        [envelope] = wait_until(lambda: calculator.finished)
        assert envelope.last(GroupCompletedStamp) == GroupCompletedStamp(group.id, 520, 519, 1, 0)
        assert calculator.results == [[number**2 for number in range(520) if number != 7]]
    with pytest.raises(JobFailedError, match="rejected 7"):
        list(group.iterate_outcomes())[7].get_result()

    calculator.rejected_numbers.clear()
    create_app().failures.retry()
    assert group.get_progress() == GroupProgress(520, 519, 0, 0)
    run_worker(app, "async", limit=1)
    assert (group.get_progress(), get_depth(app).ready) == (GroupProgress(520, 520, 0, 0), 0)


@select_brokers("redis")
def test_removing_a_failure_ends_what_an_interrupted_retry_reopened(app, calculator, create_app, monkeypatch):
    calculator.rejected_numbers.add(1)
    job, group = app.submit_job(Square(1)), app.submit_group([Square(1), Square(2)], on_complete=Finished())
    run_worker(app, "async", limit=2)
    failures = create_app().failures
    with monkeypatch.context() as patch:
        patch.setattr("stampbus.admin.failures.resend_failures", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            failures.retry()
    run_worker(app, "async", limit=1)
    assert (job.get_status(), group.get_progress()) == (JobStatus.QUEUED, GroupProgress(2, 1, 0, 0))

    failures.remove(MATCH_ALL)
    run_worker(app, "async", limit=1)
    assert (job.get_status(), calculator.results) == (JobStatus.FAILED, [[4]])


@select_brokers("redis", "postgres")
def test_cancellation_stops_prefetched_jobs_and_members(app, calculator):
    app.dispatch_many(map(Square, range(200)))  # Fast handlers make the worker prefetch.
    first_job, running = app.submit_job(Square(0)), app.submit_job(Block())
    job = app.submit_job(Square(-1))
    group = app.submit_group([Square(-2), Square(-3)], on_complete=Finished())
    with run_worker_thread(app, "async"):
        assert calculator.events["started"].wait(30)
        assert job.cancel()
        assert group.cancel()
        wait_until(lambda: running.get_status() is JobStatus.RUNNING)
        calculator.events["released"].set()
        [envelope] = wait_until(lambda: calculator.finished)
    assert envelope.last(GroupCompletedStamp) == GroupCompletedStamp(group.id, 2, 0, 0, 2)
    assert (min(calculator.numbers), first_job.get_result()["value"], running.get_result()) == (0, 0, None)


@select_brokers("redis", "sqlite")
def test_cancelling_interrupts_an_async_handler_and_ends_its_chain(app, calculator):
    with run_worker_thread(app, "async"):
        job = app.submit_job(BlockAsync(), ChainStamp(Square(1)), DispatchOnFailureStamp(Finished()))
        assert calculator.events["started"].wait(30)
        assert asyncio.run(job.acancel())
        assert calculator.events["cancelled"].wait(30)
        assert app.submit_job(Square(2), result_type=Area).get_result() == Area(4)
    assert (job.get_status(), calculator.numbers, calculator.finished) == (JobStatus.CANCELLED, [2], [])
    assert (list(app.failures.find()), get_depth(app).ready) == ([], 0)


@select_brokers("redis")
def test_timeout_sends_the_failure_message(create_app):
    app = create_app({"retry_strategy": {"max_retries": 0}, "options": {"queue_name": "slow", "handler_timeout": 0.1}})
    calculator = Calculator(app)
    job = app.submit_job(BlockAsync(), DispatchOnFailureStamp(Finished()))
    run_worker(app, "async", limit=2)
    assert calculator.finished[0].last(FailedMessageStamp).error_class == "HandlerTimeoutError"
    assert job.get_status() is JobStatus.FAILED


@select_brokers("redis", "postgres")
def test_waiting_callers_are_woken_by_a_notification(app, calculator, monkeypatch):
    store = app.reloader.endpoints["async"].job_store
    listener, timeouts = store.create_listener(), []
    wait_for_notification = listener.wait
    wait_for_notification(0.01)  # The first call subscribes.

    def wait_without_polling(timeout):
        timeouts.append(timeout)
        wait_until(lambda: wait_for_notification(timeout), 60)

    monkeypatch.setattr(listener, "wait", wait_without_polling)
    monkeypatch.setattr(store, "create_listener", lambda: listener)
    job = app.submit_job(Square(3), result_type=Area)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(job.get_result), pool.submit(asyncio.run, job.aget_result())]
        wait_until(lambda: timeouts and len(watcher._watchers[store].job_ids) == 2)
        run_worker(app, "async", limit=1)
        assert [future.result() for future in futures] == [Area(9)] * 2


@select_brokers("sqlite")
def test_expired_records_are_unknown_and_their_rows_are_deleted(make_app, tmp_path, monkeypatch, broker):
    monkeypatch.setattr(table, "_CLEANUP_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(table, "_CLEANUP_ROW_COUNT", 4)
    app = make_app({"transports": {"async": f"sqlite:///{tmp_path}/bus.db?result_ttl=0.05"}})
    Calculator(app)
    job, group = app.submit_job(Square(1)), app.submit_group(map(Square, range(9)))
    wait_until(lambda: job.get_status() is JobStatus.UNKNOWN and not list(_read_progress(group)))
    with pytest.raises(UnknownJobError):
        job.get_result(timeout=None)
    for number in range(4):
        app.submit_job(Square(number))
    with closing(sqlite3.connect(tmp_path / "bus.db")) as connection:
        old_rows = connection.execute("SELECT id FROM stampbus_messages_jobs WHERE id IN (?, ?)", (job.id, group.id))
        assert old_rows.fetchall() == connection.execute("SELECT * FROM stampbus_messages_members").fetchall() == []


def _read_progress(group):
    try:
        return [group.get_progress()]
    except UnknownJobError:
        return []


@select_brokers("redis")
def test_cancellation_that_a_middleware_converts_to_its_own_error_is_no_failure(create_app):
    app = create_app(buses={"command.bus": {"middleware": ["convert_errors"]}})
    calculator = Calculator(app)

    @app.middleware
    def convert_errors(envelope, call_next):
        try:
            return call_next(envelope)
        except HandlerFailedError as error:
            raise RuntimeError("converted") from error

    with run_worker_thread(app, "async"):
        job = app.submit_job(BlockAsync())
        assert calculator.events["started"].wait(30)
        job.cancel()
        assert app.submit_job(Square(2), result_type=Area).get_result() == Area(4)
    assert (list(app.failures.find()), get_depth(app).ready) == ([], 0)


@select_brokers("redis")
def test_attributed_crash_fails_the_job_and_sends_the_failure_message(make_harness, broker):
    harness = make_harness(broker.dsn, retry={"max_retries": 0}, redeliver_timeout=1)
    poison, skipped, on_failure = map(harness.create_message, (Poison, Quick, Quick))
    job = harness.app.submit_job(poison, ChainStamp(skipped), DispatchOnFailureStamp(on_failure))
    harness.start_worker()
    wait_until(lambda: harness.replace_killed_workers() or harness.event_log.get_counts("done"), 90)
    with pytest.raises(JobFailedError, match="WorkerCrashedError"):
        job.get_result()
    assert harness.event_log.get_counts("done").keys() == {on_failure.number}
