import signal
import subprocess
import sys
import time

from tests.support.polling import wait_until

APP = """
import multiprocessing, signal, threading, time
from dataclasses import dataclass
from stampbus import App, Worker

app = App({"transports": {"work": "in-memory://"}, "routing": {"*": "work"}})

@dataclass
class Step:
    number: int
"""


def run_program(program):
    result = subprocess.run([sys.executable, "-c", APP + program], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_idle_worker_stops_on_signal_to_other_thread():
    program = """
worker = Worker(app)

def signal_this_thread():
    while not worker._capacity.idle_count:
        time.sleep(0.01)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

threading.Thread(target=signal_this_thread).start()
print(worker.run().name)
"""
    assert run_program(program) == ["REQUESTED"]


def test_sigterm_to_forked_child_does_not_stop_worker():
    program = """
@app.handler
def step(message: Step):
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(50)))
    child.start()
    started.wait()
    child.terminate()
    child.join()
    print(child.exitcode)

app.dispatch_many([Step(1), Step(2), Step(3)])
print(Worker(app, limit=3).run().name)
"""
    assert run_program(program) == ["-15", "-15", "-15", "MESSAGE_LIMIT"]


def test_second_signal_has_its_default_action():
    program = """
@app.handler
def block(message: Step):
    print("started", flush=True)
    threading.Event().wait(50)

app.dispatch(Step(1))
Worker(app).run()
"""
    with subprocess.Popen([sys.executable, "-c", APP + program], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        first_signal_at = time.monotonic()
        wait_until(lambda: process.terminate() or process.poll() is not None)
    assert process.returncode == -signal.SIGTERM
    assert time.monotonic() - first_signal_at > 0.5  # Earlier signals are duplicates of the first.
