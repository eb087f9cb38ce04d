"""How the process of `stampbus consume` restarts and exits."""

import signal
import subprocess
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests.support.apps.simple import Order, get_depth
from tests.support.polling import wait_until

CONSUME = ("consume", "async", "--app", "shop:app")

APP = """\
import atexit, logging.handlers, multiprocessing, os, subprocess, sys, threading, time
from dataclasses import dataclass
from stampbus import App

app = App()

@dataclass
class Order:
    number: int

def record(name, value="done"):
    with open(name, "a") as file:
        print(value, file=file)

record("starts", os.getpid())
"""

START_PROCESSES = """
def start_processes():
    daemon = multiprocessing.Process(target=time.sleep, args=(60,), daemon=True)
    daemon.start()
    zombie = subprocess.Popen(["true"])
    orphan = subprocess.run("sleep 60 >/dev/null 2>&1 & echo $!", shell=True, stdout=subprocess.PIPE, env={})
    parent = subprocess.Popen("sleep 60 & echo $!; wait", shell=True, stdout=subprocess.PIPE, start_new_session=True)
    for pid in daemon.pid, zombie.pid, int(orphan.stdout), parent.pid, int(parent.stdout.readline()):
        record("pids", pid)
    return parent
"""


def write_app(project, *parts, handler_timeout=None):
    (project.directory / "shop.py").write_text(APP + "".join(map(textwrap.dedent, parts)))
    if handler_timeout:
        config_file = project.directory / "stampbus.yaml"
        options = f"options: {{handler_timeout: {handler_timeout}}}, retry_strategy: {{max_retries: 0"
        config_file.write_text(config_file.read_text().replace("retry_strategy: {max_retries: 1", options))
    project.app.dispatch(Order())


def get_running_pids(project):
    running_pids = []
    for pid in map(int, project.read_lines("pids")):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                running_pids.append(pid)
    return running_pids


def wait_for_restart(project, worker):
    wait_until(lambda: len(project.read_lines("starts")) == 2 or worker.poll() is not None, 60)
    assert project.read_lines("starts") == [str(worker.pid)] * 2


def test_recycle_runs_interpreter_shutdown_and_terminates_descendants(project):
    handler = """
        buffered_file = open("buffered", "a")
        audit_logger = logging.Logger("audit")
        audit_logger.addHandler(logging.handlers.MemoryHandler(100, target=logging.FileHandler("logged")))

        @app.handler
        def handle(message: Order):
            start_processes()
            atexit.register(record, "hook")
            multiprocessing.util.Finalize(None, record, ["finalizer"], exitpriority=0)
            threading.Thread(target=lambda: (threading.main_thread().join(), record("thread"))).start()
            buffered_file.write("done")
            audit_logger.info("done")
            atexit.register(print, "done")
    """
    write_app(project, START_PROCESSES, handler)
    with project.start(*CONSUME, "--limit=1", "--recycle") as worker:
        wait_for_restart(project, worker)
        assert (len(project.read_lines("pids")), get_running_pids(project)) == (5, [])
        assert psutil.Process(worker.pid).children() == []
        worker.terminate()
        assert (worker.wait(30), worker.stdout.read()) == (0, "done\n")
    assert [project.read_lines(name) for name in ("hook", "finalizer", "thread", "buffered", "logged")] == [
        ["done"]
    ] * 5


@pytest.mark.parametrize("ending", ["restart", "limit", "signal"])
def test_timed_out_handler_does_not_resume_and_descendants_are_terminated(project, ending):
    handler = """
        buffered_file = open("buffered", "a")

        @app.handler
        def handle(message: Order):
            atexit.register(record, "hook")
            buffered_file.write("done")
            start_processes().wait()
            record("resumed")
    """
    write_app(project, START_PROCESSES, handler, handler_timeout=1)
    with project.start(*CONSUME, *["--limit=1"] * (ending == "limit")) as worker:
        wait_until(lambda: len(project.read_lines("pids")) == 5, 60)
        if ending == "restart":
            wait_for_restart(project, worker)
            assert psutil.Process(worker.pid).children() == []
        if ending != "limit":
            worker.terminate()
        assert worker.wait(30) == 0
    assert get_running_pids(project) == []
    assert [project.read_lines(name) for name in ("hook", "buffered", "resumed")] == [["done"], ["done"], []]


def test_restart_tolerates_non_daemon_thread_and_child_ignoring_sigterm(project):
    handler = """
        sys.modules["stampbus.cli.process.shutdown"]._THREAD_JOIN_SECONDS = 0.2

        def print_forever():
            while True:
                print("output", flush=True)

        @app.handler
        def handle(message: Order):
            child = subprocess.Popen("trap '' TERM; echo; exec sleep 60", shell=True, stdout=subprocess.PIPE)
            child.stdout.readline()
            record("pids", child.pid)
            atexit.register(record, "hook")
            threading.Thread(target=print_forever).start()
    """
    write_app(project, handler)
    with project.start(*CONSUME, "--limit=1", "--recycle", stdout=subprocess.DEVNULL) as worker:
        wait_for_restart(project, worker)
    assert (project.read_lines("hook"), get_running_pids(project)) == (["done"], [])


def test_stop_request_during_exit_hooks_cancels_restart(project):
    handler = """
        @app.handler
        def handle(message: Order):
            atexit.register(record, "hook")
            atexit.register(os.kill, os.getpid(), 15)
    """
    write_app(project, handler)
    project.run(*CONSUME, "--limit=1", "--recycle")
    assert (project.read_lines("hook"), len(project.read_lines("starts"))) == (["done"], 1)


def test_blocked_event_loop_releases_unstarted_message(project):
    handler = """
        @app.handler
        async def handle(message: Order):
            if not os.path.exists("blocked"):
                record("blocked")
                time.sleep(60)
            record("handled", message.number)
    """
    write_app(project, handler, handler_timeout=0.5)
    project.app.dispatch(Order(2))
    project.run(*CONSUME, "--limit=2", "--concurrency=2")
    assert (len(project.read_lines("handled")), len(list(project.app.failures.find()))) == (1, 1)
    assert get_depth(project.app)[:3] == (0, 0, 0)


def test_thread_failure_exits_while_handler_blocks_main_thread(project):
    handler = """
        from stampbus.scheduler import Scheduler

        sys.modules["stampbus.cli.process.shutdown"]._FAILURE_EXIT_SECONDS = 1

        @app.handler
        def handle(message: Order):
            Scheduler.run_due = sys.exit
            time.sleep(100)
    """
    write_app(project, handler)
    assert "'stampbus-schedules' terminated" in project.run(*CONSUME, status=1).stderr


@pytest.mark.parametrize("repeated_signal", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_duplicate_stop_signal_lets_handler_finish(project, repeated_signal):
    handler = f"""
        @app.handler
        def handle(message: Order):
            atexit.register(record, "hook")
            for number in 15, {repeated_signal.value}:
                os.kill(os.getpid(), number)
                time.sleep(0.05)
            record("handled")
    """
    write_app(project, handler)
    project.run(*CONSUME)
    assert (project.read_lines("handled"), project.read_lines("hook")) == (["done"], ["done"])
