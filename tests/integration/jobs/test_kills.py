"""Kills a worker after each attempt and each call to the broker or the store, and lets another finish the work."""

import itertools
import multiprocessing
import os
import signal
from contextlib import closing

import pytest

from stampbus import (
    App,
    ChainStamp,
    DispatchOnFailureStamp,
    Envelope,
    GroupProgress,
    JobStatus,
    MessageIdStamp,
    ReceivedStamp,
    TransportNamesStamp,
    UnrecoverableError,
    Worker,
)
from stampbus.worker import executor
from tests.support.apps.calculations import Area, Finished, Square
from tests.support.apps.simple import run_worker_thread
from tests.support.polling import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

MAX_STEP_COUNT = 24


def submit_job_chain(app, route):
    job = app.submit_job(Square(2), route, ChainStamp(Square(3)), result_type=Area)
    return lambda: job.get_status() is JobStatus.SUCCEEDED and job.get_result() == Area(9)


def submit_failing_job(app, route):
    job = app.submit_job(Square(-1), route, DispatchOnFailureStamp(Finished()))
    return lambda: job.get_status() is JobStatus.FAILED


def submit_group(app, route):
    group = app.submit_group([Square(2)], route, on_complete=Finished())
    return lambda: group.get_progress() == GroupProgress(1, 1, 0, 0)


SCENARIOS = [submit_job_chain, submit_failing_job, submit_group]


def create_app(config, log_path, is_async):
    """The log has a line for each handler call: the transport's name and the message's id."""
    app = App(config)

    def record_call(message: Square | Finished, envelope: Envelope) -> Area | None:
        with log_path.open("a") as log:
            print(envelope.last(ReceivedStamp).transport_name, envelope.last(MessageIdStamp).id, file=log)
        if isinstance(message, Square) and message.number < 0:
            raise UnrecoverableError("rejected")
        return Area(message.number**2) if isinstance(message, Square) else None

    async def record_async_call(message: Square | Finished, envelope: Envelope) -> Area | None:
        return record_call(message, envelope)

    app.handler(record_async_call if is_async else record_call)
    return app


def run_until_killed(config, log_path, is_async, transport_name, fatal_step):
    """Exit normally if both messages are handled in fewer steps."""
    app, steps = create_app(config, log_path, is_async), itertools.count()
    endpoints = app.reloader.endpoints
    store = endpoints[app.reloader.config.transports[transport_name].store].job_store

    def count_steps(target, name):
        function = getattr(target, name)

        def call_between_steps(*arguments):
            result = function(*arguments)
            if next(steps) == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(target, name, call_between_steps)

    for name in ("update_jobs", "read_jobs", "update_members", "read_members"):
        count_steps(store, name)
    for name, method in [(transport_name, "send"), (transport_name, "settle"), ("failed", "send")]:
        count_steps(endpoints[name].transport, method)
    count_steps(executor, "run_attempt")
    Worker(app, [transport_name], limit=2, time_limit=30, sleep=0.01).run()


@pytest.mark.parametrize(
    ("broker", "is_async"),
    [("sqlite", True), ("postgres", False), ("redis", True), ("rabbitmq", False)],
    indirect=["broker"],
)
def test_workflows_finish_after_a_kill_at_each_step(broker, is_async, store_dsn, queue_name, tmp_path):
    names = [f"queue-{number}" for number in range(len(SCENARIOS) * MAX_STEP_COUNT)]
    transports = {
        name: {"dsn": broker.dsn, "options": {"queue_name": f"{queue_name}-{name}", "redeliver_timeout": 1}}
        for name in (*names, "failed")
    }
    log_path, conditions, unused_names = tmp_path / "calls.log", {}, iter(names)
    log_path.touch()

    def build_config(*selected_names):
        config = {"transports": {name: transports[name] for name in (*selected_names, "failed")}}
        if store_dsn:
            config["transports"]["state"], config["store"] = store_dsn, "state"
        return config

    with closing(create_app(build_config(*names), log_path, is_async)) as app:
        for submit in SCENARIOS:
            for fatal_step in range(MAX_STEP_COUNT):
                name = next(unused_names)
                conditions[name] = submit(app, TransportNamesStamp(name))
                arguments = build_config(name), log_path, is_async, name, fatal_step
                process = multiprocessing.get_context("fork").Process(target=run_until_killed, args=arguments)
                process.start()
                process.join(60)
                if process.exitcode != -signal.SIGKILL:
                    break
            assert process.exitcode == 0
            assert fatal_step > 5

        def read_ids(name):
            return {line.split()[1] for line in log_path.read_text().splitlines() if line.split()[0] == name}

        def is_finished(name):
            depth = app.reloader.endpoints[name].get_depth()
            return conditions[name]() and len(read_ids(name)) >= 2 and not depth.ready and not depth.in_flight

        with run_worker_thread(app, *conditions):
            for name in conditions:
                wait_until(lambda name=name: is_finished(name), 60, description=f"the workflow on {name}")
    # The second message of each workflow has the same id, however often it was sent.
    assert {len(read_ids(name)) for name in conditions} == {2}
