"""`stampbus consume` runs the messages that a crashed worker held in a child process."""

import pytest

from tests.support.apps.simple import browse_frames, get_depth
from tests.support.polling import wait_until
from tests.support.processes import (
    CONSUME,
    fetch_metric,
    fetch_status,
    is_running,
    read_integers,
    replace_in_config,
    send_orders,
    write_app,
)
from tests.support.servers.ports import find_free_port

TIMEOUT_SECONDS = 60
SUSPECT = {"crashes": 2, "suspect": True}

BLOCKING_HANDLER = """
    @app.handler
    def handle(message: Order):
        record(f"started_{message.number}", os.getpid())
        if message.number >= 100:
            wait_for_file("release")
        record("handled", message.number)
"""

# A cgroup v2 directory whose usage is the private memory of the worker and its child.
SIMULATED_CGROUP = """
    import psutil, threading
    from pathlib import Path
    from stampbus._internal import cgroup

    def read_private_bytes(process):
        try:
            return process.memory_info().rss - process.memory_info().shared
        except psutil.Error:
            return 0

    def write_usage():
        processes = [psutil.Process(), *psutil.Process().children()]
        Path("usage").write_text(str(sum(map(read_private_bytes, processes))))
        os.replace("usage", "memory.current")

    def update_usage():
        while True:
            write_usage()
            time.sleep(0.02)

    if is_first_process:
        cgroup.PROC_DIRECTORY = Path.cwd()
        Path("cgroup").write_text("0::/")
        Path("mountinfo").write_text(f"1 0 0:1 / {Path.cwd()} rw - cgroup2 cgroup2 rw")
        Path("memory.max").write_text(str(int(read_private_bytes(psutil.Process()) * LIMIT_RATIO)))
        write_usage()
        threading.Thread(target=update_usage, daemon=True).start()

    @app.handler
    def handle(message: Order):
        blocks = []
        for _ in range(message.number):
            blocks.append(b"x" * (1 << 20))
            time.sleep(0.005)
        if not is_first_process:
            time.sleep(60)
        record("handled", os.getpid())
"""


def get_failure_errors(project):
    return [(failure.error_class, failure.attempts) for failure in project.app.failures.find()]


def test_poison_message_kills_only_children_and_is_counted_by_parent(project):
    write_app(
        project,
        """
        @app.handler
        def handle(message: Order):
            if message.number == 1:
                os._exit(0)
            if message.number == 2:
                raise UnrecoverableError("invalid order")

        @app.register_listener
        def record_event(event: WorkerStartedEvent | WorkerStoppedEvent | MessageHandledEvent | MessageFailedEvent):
            record("parent" if is_first_process else "child", type(event).__name__)
        """,
    )
    send_orders(project, [1, 2, 3], crashes=1)
    port = find_free_port()
    with project.start(*CONSUME, f"--status-port={port}") as worker:
        wait_until(lambda: fetch_status(port).get("handled") == 4, TIMEOUT_SECONDS)
        names = [f"stampbus_messages_{name}_total" for name in ("handled", "retried", "failed")]
        wait_until(lambda: [fetch_metric(port, name) for name in names] == [1, 1, 2], TIMEOUT_SECONDS)
        worker.terminate()
        assert worker.wait(TIMEOUT_SECONDS) == 0
        assert "handling only this message exited with status 0" in worker.stderr.read()
    assert sorted(get_failure_errors(project)) == [("UnrecoverableError", 1), ("WorkerCrashedError", 2)]
    assert project.read_lines("parent") == ["WorkerStartedEvent", *["MessageFailedEvent"] * 2, "WorkerStoppedEvent"]
    assert [name for name in project.read_lines("child") if name.startswith("Message")] == [
        "MessageFailedEvent",
        "MessageHandledEvent",
    ]
    assert get_depth(project.app)[:3] == (0, 0, 0)


def test_one_child_handles_many_suspects_of_several_transports_within_limit(project):
    write_app(project, BLOCKING_HANDLER)
    send_orders(project, [1] * 10, **SUSPECT)
    send_orders(project, [1] * 30, "other", **SUSPECT)
    project.run("consume", "async", "other", "--app=shop:app", "--limit=30", "--concurrency=4")
    _, child_pid = read_integers(project, "starts")
    assert read_integers(project, "started_1") == [child_pid] * 30
    assert not is_running(child_pid)


def test_slow_suspect_blocks_no_other_message_and_finishes_after_sigterm(project):
    write_app(project, BLOCKING_HANDLER)
    send_orders(project, [100], **SUSPECT)
    with project.start(*CONSUME, "--concurrency=2") as worker:
        wait_until(lambda: project.read_lines("started_100"), TIMEOUT_SECONDS)
        send_orders(project, [1], **SUSPECT)
        send_orders(project, [2], crashes=1)
        send_orders(project, [3])
        wait_until(lambda: sorted(read_integers(project, "handled")) == [2, 3], TIMEOUT_SECONDS)
        worker.terminate()
        assert any("Stopping" in line for line in worker.stderr)
        (project.directory / "release").touch()
        assert worker.wait(TIMEOUT_SECONDS) == 0
    assert sorted(read_integers(project, "handled")) == [2, 3, 100]
    assert [frame.header.get("attempts") for frame in browse_frames(project.app)] == [None]


def test_child_exits_with_worker_and_its_message_loses_no_attempt(project):
    write_app(project, BLOCKING_HANDLER)
    replace_in_config(
        project, "retry_strategy: {max_retries: 1", "options: {redeliver_timeout: 1}, retry_strategy: {max_retries: 0"
    )
    send_orders(project, [100], **SUSPECT)
    with project.start(*CONSUME):
        (child_pid,) = wait_until(lambda: read_integers(project, "started_100"), TIMEOUT_SECONDS)
    wait_until(lambda: not is_running(child_pid))
    (project.directory / "release").touch()
    project.run(*CONSUME, "--limit=1")
    assert (read_integers(project, "handled"), get_failure_errors(project)) == ([100], [])


def test_handler_timeout_applies_in_child(project):
    write_app(project, BLOCKING_HANDLER)
    replace_in_config(
        project, "retry_strategy: {max_retries: 1", "options: {handler_timeout: 0.2}, retry_strategy: {max_retries: 0"
    )
    send_orders(project, [100], **SUSPECT)
    project.run(*CONSUME, "--failure-limit=1")
    assert get_failure_errors(project) == [("HandlerTimeoutError", 1)]
    assert not any(map(is_running, read_integers(project, "starts")))


def test_suspect_runs_in_worker_if_child_cannot_start(project):
    write_app(project, "    assert is_first_process" + BLOCKING_HANDLER)
    send_orders(project, [1, 1], **SUSPECT)
    assert "exited with status 1 at start-up" in project.run(*CONSUME, "--limit=2").stderr
    worker_pid, _ = read_integers(project, "starts")
    assert read_integers(project, "started_1") == [worker_pid] * 2


def test_child_is_killed_before_cgroup_memory_limit(project):
    write_app(project, "    LIMIT_RATIO = 5" + SIMULATED_CGROUP)
    send_orders(project, [300], crashes=1)
    project.run(*CONSUME, "--failure-limit=2")
    (failure,) = project.app.failures.find()
    limit_bytes = int((project.directory / "memory.max").read_text())
    assert (failure.error_class, failure.attempts) == ("WorkerCrashedError", 2)
    assert "ran out of memory" in failure.error
    assert f"memory limit of {limit_bytes >> 20} MiB" in failure.error


@pytest.mark.parametrize("limit_ratio", [1.5, 2.7], ids=["at_start", "in_handler"])
def test_memory_of_second_process_is_not_attributed_to_message(project, limit_ratio):
    write_app(project, f"    LIMIT_RATIO = {limit_ratio}" + SIMULATED_CGROUP)
    send_orders(project, [30], crashes=1)
    project.run(*CONSUME, "--limit=1")
    assert read_integers(project, "handled") == read_integers(project, "starts")[:1]


def test_probe_in_child_uses_no_attempt(project):
    write_app(
        project,
        """
        @app.handler
        def handle(message: Order):
            raise UnrecoverableError("invalid order")
        """,
    )
    replace_in_config(
        project, "retry_strategy", "circuit_breaker: {minimum_attempts: 1, pause_seconds: 0.2}, retry_strategy"
    )
    send_orders(project, [1, 2, 3], **SUSPECT)
    log = project.run(*CONSUME, "--failure-limit=3").stderr
    assert (log.count("failed with the circuit breaker open"), len(get_failure_errors(project))) == (2, 1)
