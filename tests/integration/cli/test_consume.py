import signal

import pytest

from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, browse_frames, get_depth
from tests.support.polling import wait_until

CONSUME = ("consume", "async", "--app", "shop:app")


def queue_slow_orders(project, count):
    payload = b'{"v":1,"type":"shop.Order"}\n{"number":1,"wait_for":"release"}'
    project.app.reloader.endpoints["async"].send([Outgoing(payload)] * count)


def wait_for_log(worker, text):
    assert any(text in line for line in worker.stderr)


@pytest.mark.parametrize(
    ("option", "number", "reason", "ready_count"),
    [
        ("--limit=2", 1, "message limit", 3),
        ("--failure-limit=1", -1, "failure limit", 5),
        ("--memory-limit=1M", 1, "memory limit", 4),
    ],
)
def test_limit_exits_with_status_0(project, option, number, reason, ready_count):
    project.app.dispatch_many([Order(number)] * 5)
    assert reason in project.run(*CONSUME, option).stderr
    assert get_depth(project.app)[:3] == (ready_count, 0, 0)


def test_all_option_excludes_failure_transports(project):
    log = project.run("consume", "--all", "--time-limit=0.2", "--sleep=0.01", env={"STAMPBUS_APP": "shop:app"}).stderr
    assert '"Consuming async, other"' in log
    assert "time limit" in log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_signal_finishes_running_handlers_and_releases_other_messages(project, number):
    queue_slow_orders(project, 10)
    with project.start(*CONSUME, "--concurrency=2") as worker:
        wait_until(lambda: len(project.read_lines("started")) == 2)
        worker.send_signal(number)
        wait_for_log(worker, "Stopping")
        (project.directory / "release").touch()
        assert worker.wait(30) == 0
    assert get_depth(project.app)[:3] == (8, 0, 0)
    assert not any({"attempts", "crashes"} & set(frame.header) for frame in browse_frames(project.app))


def test_second_signal_exits_immediately_and_keeps_message(project):
    queue_slow_orders(project, 1)
    with project.start(*CONSUME) as worker:
        wait_until(lambda: project.read_lines("started"))
        worker.terminate()
        wait_for_log(worker, "Stopping")
        wait_until(lambda: worker.terminate() or worker.poll() is not None)  # The first repeats count as duplicates.
        assert worker.returncode == 128 + signal.SIGTERM
    assert sum(get_depth(project.app)[:2]) == 1


def test_recycle_restarts_with_same_pid(project):
    project.app.dispatch_many(map(Order, range(3)))
    with project.start(*CONSUME, "--limit=2", "--recycle") as worker:
        wait_until(lambda: len(project.read_lines("started")) == 3)
        worker.terminate()
        assert worker.wait(30) == 0
    assert project.read_lines("starts") == [str(worker.pid)] * 2
    assert (project.read_lines("started"), get_depth(project.app)[:3]) == (["0", "1", "2"], (0, 0, 0))


@pytest.mark.parametrize(("option", "expected"), [("--tuning", "False False False"), ("--no-tuning", "True True True")])
def test_no_tuning_keeps_interpreter_defaults(project, option, expected):
    listener = """
import gc, sys
from stampbus import WorkerStartedEvent

switch_interval, threshold = sys.getswitchinterval(), gc.get_threshold()

@app.register_listener
def print_settings(event: WorkerStartedEvent):
    print(sys.getswitchinterval() == switch_interval, gc.get_threshold() == threshold, gc.get_freeze_count() == 0)
"""
    with (project.directory / "shop.py").open("a") as source:
        source.write(listener)
    assert project.run(*CONSUME, "--time-limit=0.01", option).stdout.strip() == expected
