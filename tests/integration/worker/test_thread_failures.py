"""A worker raises an error after a thread failure, and in a monkey-patched process."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import ThreadingHTTPServer

import httpx
import pytest

from stampbus import StampbusError, Worker
from stampbus.concurrency.greenlet_bridge import get_background_loop
from stampbus.scheduler import Scheduler
from stampbus.transports.memory import MemoryTransport
from stampbus.worker import republisher
from stampbus.worker import worker as worker_module
from stampbus.worker.executor import Executor
from stampbus.worker.receiver import Receiver
from tests.support.apps.simple import Order, create_queued_app, run_worker
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port


def raise_system_exit(*_, **__):
    raise SystemExit("injected")


@pytest.fixture(autouse=True)
def shorten_grace_period(monkeypatch):
    monkeypatch.setattr(worker_module, "_FAILURE_GRACE_SECONDS", 0.2)


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        pytest.param(MemoryTransport, "fetch", id="fetch"),
        pytest.param(MemoryTransport, "settle", id="lease"),
        pytest.param(republisher, "_send_to_endpoint", id="republisher"),
        pytest.param(Scheduler, "run_due", id="scheduler"),
        pytest.param(ThreadingHTTPServer, "service_actions", id="status"),
        pytest.param(Receiver, "_close", id="close"),
        pytest.param(Worker, "_supervise_executors", id="supervisor"),
        pytest.param(Executor, "_complete_attempt", id="executor"),
    ],
)
def test_thread_failure_raises_from_run(monkeypatch, owner, attribute):
    app = create_queued_app(retry={"max_retries": 0})
    app.handler(lambda message: 1 / 0, handles=Order)
    app.dispatch(Order())
    monkeypatch.setattr(owner, attribute, raise_system_exit)
    with pytest.raises(StampbusError, match="one of its threads failed: SystemExit: injected"):
        run_worker(app, status_port=find_free_port(), time_limit=0.1 if attribute == "_close" else 1000)


def test_failed_event_loop_stops_worker_and_is_replaced(monkeypatch):
    app, failed_loop = create_queued_app(), get_background_loop()

    def raise_os_error():
        raise OSError("injected")

    @app.handler
    async def handle(message: Order):
        monkeypatch.setattr(failed_loop, "run_forever", raise_os_error)
        failed_loop.stop()
        await asyncio.Event().wait()

    app.dispatch(Order())
    with pytest.raises(StampbusError, match="OSError: injected"):
        run_worker(app, time_limit=1000)
    assert get_background_loop() is not failed_loop


def test_probes_fail_after_thread_failure(monkeypatch):
    monkeypatch.setattr(worker_module, "_FAILURE_GRACE_SECONDS", 30)
    app, port, started, release = create_queued_app(), find_free_port(), threading.Event(), threading.Event()
    app.handler(lambda message: (started.set(), release.wait(30)), handles=Order)
    app.dispatch(Order())
    with (
        ThreadPoolExecutor(1) as executor,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        outcome = executor.submit(run_worker, app, status_port=port)
        assert started.wait(30)
        assert client.get("/livez").status_code == 200
        monkeypatch.setattr(Scheduler, "run_due", raise_system_exit)
        wait_until(lambda: client.get("/livez").status_code == 503)
        assert client.get("/readyz").status_code == 503
        release.set()
        assert isinstance(outcome.exception(30), StampbusError)


PATCHED_PROGRAM = """
from dataclasses import dataclass
from stampbus import App, StampbusError, TransportNamesStamp, Worker

app = App({"transports": {"work": "sqlite:///bus.db"}})

@dataclass
class Order:
    number: int

@dataclass
class Receipt:
    pass

@app.handler
def handle_order(message: Order):
    print("handled")

@app.handler
async def handle_receipt(message: Receipt):
    pass

app.dispatch(Order(1))
app.dispatch(Order(2), TransportNamesStamp("work"))
print(app.reloader.endpoints["work"].transport.depth().ready)
for call in lambda: app.dispatch(Receipt()), Worker(app).run:
    try:
        call()
    except StampbusError as error:
        print(error)
"""

PATCHES = {
    "gevent": "import gevent.monkey; gevent.monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}


@pytest.mark.parametrize("library", PATCHES)
@pytest.mark.parametrize("first_line", ["", "from stampbus import App, Worker"], ids=["patch_first", "import_first"])
def test_monkey_patching_allows_only_sync_dispatch(tmp_path, library, first_line):
    command = [sys.executable, "-c", "\n".join([first_line, PATCHES[library], PATCHED_PROGRAM])]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    handled, ready_count, dispatch_error, worker_error = result.stdout.splitlines()
    assert (handled, ready_count) == ("handled", "1")
    assert f"cannot run async code, because {library}" in dispatch_error
    assert f"A worker cannot run in a process that {library}" in worker_error
