"""Dependencies in `stampbus debug`, and in the processes that `stampbus consume` starts."""

import json
import subprocess
import sys

from tests.support.polling import wait_until
from tests.support.processes import CONSUME, send_orders, write_app

TIMEOUT_SECONDS = 30

APP = """
    from collections.abc import AsyncIterator

    class Pool: ...

    @app.register_provider
    async def open_pool() -> AsyncIterator[Pool]:
        record("events", "open")
        while not os.path.exists("available"):
            await asyncio.sleep(0.01)
        yield Pool()
        record("events", "close")

    @app.handler
    def handle_order(order: Order, pool: Pool):
        record("events", "handle")
"""


def test_sigterm_ends_a_worker_whose_provider_is_waiting(project):
    write_app(project, APP)
    with project.start(*CONSUME) as worker:
        wait_until(lambda: project.read_lines("events"), TIMEOUT_SECONDS)
        worker.terminate()
        assert worker.wait(TIMEOUT_SECONDS) == 0
    assert project.read_lines("events") == ["open"]


def test_dependencies_close_before_recycling_and_after_sigterm(project):
    write_app(project, APP)
    (project.directory / "available").touch()
    send_orders(project, [1])
    with project.start(*CONSUME, "--limit=1", "--recycle") as worker:
        wait_until(lambda: project.read_lines("events").count("open") == 2, TIMEOUT_SECONDS)
        worker.terminate()
        assert worker.wait(TIMEOUT_SECONDS) == 0
    assert project.read_lines("events") == ["open", "handle", "close", "open", "close"]


def test_debug_shows_what_each_handler_receives(tmp_path):
    (tmp_path / "shop.py").write_text(
        "from dataclasses import dataclass\nimport stampbus\napp = stampbus.App({})\n"
        "@dataclass\nclass Command: ...\n@app.register_provider\nclass Pool: ...\n"
        "@app.handler\nclass Handle:\n def __init__(self, pool: Pool): ...\n"
        " def __call__(self, message: Command, stamp: stampbus.DelayStamp | None): ...\n"
    )
    command = [sys.executable, "-m", "stampbus", "debug", "--app", "shop:app", "--format", "json"]
    report = json.loads(subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stdout)
    assert report["dependencies"]["shop.Handle"] == {
        "self": "Handle, from shop.Handle (message scope)",
        "self.pool": "Pool, from shop.Pool (app scope)",
        "stamp": "DelayStamp, from the message",
    }
