"""Kills a worker with SIGKILL between every two steps of a message under the inbox."""

import multiprocessing
import os
import signal

import pytest

from stampbus import ChainStamp, CorrelationStamp
from stampbus.concurrency.context import current_ids
from stampbus.inbox.relay import InboxRelay
from stampbus.inbox.tables import InboxTables
from stampbus.middleware import transaction
from tests.support.apps.simple import get_depth, run_worker, run_worker_thread
from tests.support.ledger import (
    INBOX_MIDDLEWARE,
    FollowUp,
    LedgerCounts,
    Transfer,
    count_ledger,
    register_ledger_handlers,
)
from tests.support.polling import wait_until

# In the order of execution. The worker is killed as it calls the function.
STEPS = [
    (InboxTables, "claim_message"),
    (InboxTables, "insert_follow_ups"),
    (InboxTables, "complete_message"),
    (transaction, "_queue_deferred"),
    (transaction, "_commit"),
    (InboxRelay, "send_follow_ups"),
    (InboxTables, "delete_follow_ups"),
    (InboxRelay, "run_maintenance_if_due"),
]


def run_until_killed(app, owner, function_name, correlation_id):
    function = getattr(owner, function_name)

    def kill_or_call(*arguments):
        if current_ids.get()[0] == correlation_id:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)

    setattr(owner, function_name, kill_or_call)
    run_worker(app, "transfers")


@pytest.mark.parametrize(
    ("database", "database_dsn", "broker"),
    [("sqlalchemy", "postgres", "redis"), ("django", "postgres", "rabbitmq"), ("django", "sqlite", "postgres")],
    indirect=True,
)
def test_effects_commit_once_and_follow_ups_arrive(make_app, database, broker, queue_name):
    transports = {
        name: {"dsn": broker.dsn, "options": {"queue_name": f"{queue_name}-{name}", "redeliver_timeout": 1}}
        for name in ("transfers", "follow_ups", "failed")
    }
    config = {"transports": transports, "routing": {Transfer: "transfers", FollowUp: "follow_ups"}}
    app = make_app(config | {"buses": {"main": INBOX_MIDDLEWARE}}, session_factory=database.session_factory)
    register_ledger_handlers(app, app, database)
    for number, step in enumerate(STEPS):
        app.dispatch(Transfer(number), CorrelationStamp(str(number)))
        database.close()  # A forked child must not inherit a connection.
        worker = multiprocessing.get_context("fork").Process(target=run_until_killed, args=(app, *step, str(number)))
        worker.start()
        worker.join(60)
        assert worker.exitcode == -signal.SIGKILL, step

    with run_worker_thread(app, "transfers", "follow_ups"):
        wait_until(lambda: len(database.count_effects()) == 4 * len(STEPS), 60, interval=0.1)
        wait_until(lambda: not any(any(get_depth(app, name)[:3]) for name in transports), 60, interval=0.1)
        wait_until(lambda: database.count_rows("stampbus_inbox_follow_ups") == 0, 60)
    assert count_ledger(database) == LedgerCounts(len(STEPS))


@pytest.mark.parametrize(("database", "database_dsn"), [("django", "postgres")], indirect=True)
def test_skipped_repeat_completes_job_and_continues_chain(make_app, database, redis_server, queue_name):
    transport = {"dsn": redis_server.dsn, "options": {"queue_name": queue_name, "redeliver_timeout": 1}}
    config = {"transports": {"transfers": transport}, "routing": {"*": "transfers"}}
    app = make_app(config | {"buses": {"main": INBOX_MIDDLEWARE}}, session_factory=database.session_factory)

    @app.handler
    def handle_transfer(transfer: Transfer):
        database.record_effect("transfer", transfer.number)
        return transfer

    jobs = []
    for number, stamps in [(1, []), (2, [ChainStamp(Transfer(3))])]:
        jobs.append(app.submit_job(Transfer(number), CorrelationStamp(str(number)), *stamps, result_type=Transfer))
        arguments = app, InboxRelay, "send_follow_ups", str(number)
        worker = multiprocessing.get_context("fork").Process(target=run_until_killed, args=arguments)
        worker.start()
        worker.join(60)
        assert worker.exitcode == -signal.SIGKILL

    with run_worker_thread(app, "transfers"):
        assert [job.get_result(timeout=60) for job in jobs] == [Transfer(1), Transfer(3)]
    assert database.count_effects() == {("transfer", number): 1 for number in (1, 2, 3)}
