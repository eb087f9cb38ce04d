"""`stampbus consume --processes` and `--reload`."""

import os
import re
import signal

import pytest

from tests.support.apps.simple import get_depth
from tests.support.polling import wait_until
from tests.support.processes import (
    CONSUME,
    fetch_metric,
    fetch_path,
    fetch_status,
    is_running,
    read_integers,
    send_orders,
    write_app,
)
from tests.support.servers.ports import find_free_port

TIMEOUT_SECONDS = 60

HANDLER = """
    signal.signal(signal.SIGUSR1, lambda *_: record("signalled", os.getpid()))

    @app.handler
    def handle(message: Order):
        if message.number < 0:
            raise UnrecoverableError("negative number")
        if message.number >= 100:
            record("subprocesses", subprocess.Popen(["sleep", "60"], stderr=subprocess.DEVNULL).pid)
            record("blocked", os.getpid())
            wait_for_file("release")
        record("handled", message.number)
"""


def wait_for_lines(project, name, count):
    wait_until(lambda: len(project.read_lines(name)) >= count, TIMEOUT_SECONDS, description=f"{count} lines in {name}")
    return read_integers(project, name)


def block_two_workers(project):
    send_orders(project, [100, 101])
    return wait_for_lines(project, "blocked", 2)


def test_status_is_summed_dead_worker_is_replaced_and_sigterm_finishes_handlers(project):
    write_app(project, HANDLER)
    port = find_free_port()
    with project.start(*CONSUME, "--processes=2", f"--status-port={port}") as supervisor:
        worker_pids = block_two_workers(project)
        assert len({*worker_pids, supervisor.pid}) == 3
        status = fetch_status(port)
        assert (status["in_flight"], status["processes"], status["config"]["error"]) == ({"async": 2}, 2, None)
        assert [fetch_path(port, path)[0] for path in ("/livez", "/readyz")] == [200, 200]
        supervisor.send_signal(signal.SIGUSR1)
        assert sorted(wait_for_lines(project, "signalled", 2)) == sorted(worker_pids)

        (project.directory / "release").touch()
        wait_until(lambda: fetch_metric(port, "stampbus_messages_handled_total") == 2, TIMEOUT_SECONDS)
        wait_until(lambda: fetch_status(port)["in_flight"] == {"async": 0}, TIMEOUT_SECONDS)
        (project.directory / "release").unlink()
        os.kill(worker_pids[0], signal.SIGKILL)
        wait_for_lines(project, "starts", 3)
        send_orders(project, [102, 103])
        wait_for_lines(project, "blocked", 4)
        assert fetch_status(port)["handled"] == fetch_metric(port, "stampbus_handler_duration_seconds_count") == 2

        supervisor.terminate()
        wait_until(lambda: fetch_path(port, "/readyz")[0] == 503, TIMEOUT_SECONDS)
        (project.directory / "release").touch()
        assert supervisor.wait(TIMEOUT_SECONDS) == 0
        assert f"Worker process {worker_pids[0]} was killed by SIGKILL" in supervisor.stderr.read()
    assert sorted(read_integers(project, "handled")) == [100, 101, 102, 103]
    assert get_depth(project.app)[:3] == (0, 0, 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "second_signal"])
def test_no_process_outlives_supervisor(project, number):
    write_app(project, HANDLER)
    with project.start(*CONSUME, "--processes=2") as supervisor:
        worker_pids = block_two_workers(project)
        os.kill(worker_pids[0], signal.SIGSTOP)
        wait_until(lambda: supervisor.send_signal(number) or supervisor.poll() is not None, TIMEOUT_SECONDS)
        assert supervisor.returncode == (-number if number == signal.SIGKILL else 128 + number)
        wait_until(lambda: not any(map(is_running, worker_pids + read_integers(project, "subprocesses"))))
    assert sum(get_depth(project.app)[:2]) == 2


def test_limit_is_exact_total_of_all_processes(project):
    write_app(
        project,
        """
        @app.handler
        def handle(message: Order):
            record("handled", os.getpid())
            while len(set(open("handled"))) < 2:
                time.sleep(0.01)
        """,
    )
    send_orders(project, range(50))
    assert "message limit" in project.run(*CONSUME, "--processes=2", "--limit=21").stderr
    assert (len(project.read_lines("handled")), get_depth(project.app)[:3]) == (21, (29, 0, 0))


def test_failure_limit_sums_over_workers_that_memory_limit_replaces(project):
    write_app(project, HANDLER)
    send_orders(project, [-1, -2])
    log = project.run(*CONSUME, "--processes=1", "--failure-limit=2", "--memory-limit=1M").stderr
    assert "Stopping the worker processes, because it reached its failure limit" in log
    assert log.count("Consuming async") == 2


def test_time_limit_stops_command(project):
    assert "time limit" in project.run(*CONSUME, "--processes=1", "--time-limit=0.1").stderr


def test_recycle_applies_limit_to_each_process(project):
    write_app(project, HANDLER)
    send_orders(project, range(3))
    with project.start(*CONSUME, "--processes=1", "--limit=2", "--recycle") as supervisor:
        assert wait_for_lines(project, "handled", 3) == [0, 1, 2]
        supervisor.terminate()
        assert supervisor.wait(TIMEOUT_SECONDS) == 0
    assert len(set(project.read_lines("starts"))) == 2


def test_error_at_first_start_is_exit_status(project):
    log = project.run("consume", "missing", "--app=shop:app", "--processes=1", status=os.EX_CONFIG).stderr
    assert "'missing'" in log


def test_invalid_process_count_is_usage_error(project):
    assert "neither 'auto' nor a number" in project.run(*CONSUME, "--processes=0", status=2).stderr


def test_backoff_doubles_while_workers_keep_crashing(project):
    write_app(
        project,
        """
        if not is_first_process:
            os._exit(0)

        @app.register_listener
        def exit_at_start(event: WorkerStartedEvent):
            os._exit(3)
        """,
    )
    with project.start(*CONSUME, "--processes=1") as supervisor:
        matches = (re.search(r"status (\d). It is replaced in ([\d.]+) s", line) for line in supervisor.stderr)
        replacements = filter(None, matches)
        assert [next(replacements).groups() for _ in range(2)] == [("3", "0.25"), ("0", "0.5")]


def test_reload_restarts_on_source_change_and_survives_syntax_error(project):
    write_app(project, HANDLER)
    with project.start(*CONSUME, "--reload") as supervisor:
        send_orders(project, [1])
        wait_for_lines(project, "handled", 1)
        write_app(project, "def broken(")
        assert any("restarted when a source file changes" in line for line in supervisor.stderr)
        send_orders(project, [2])
        write_app(project, HANDLER.replace('"handled", message.number', '"handled", -message.number'))
        assert wait_for_lines(project, "handled", 2) == [1, -2]
        supervisor.send_signal(signal.SIGINT)
        assert supervisor.wait(TIMEOUT_SECONDS) == 0
