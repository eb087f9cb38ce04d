"""A real Symfony application and a stampbus app, given the same DSNs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.symfony.python_side import create_app
from tests.support.polling import wait_until

TEST_DIRECTORY = Path(__file__).parent


class SharedQueues:
    """Both sides retry twice, 50 ms apart. `run_php` and `run_stampbus` wait for a command and return its output."""

    def __init__(self, dsn, queue_name, directory, php_project):
        self.directory = directory
        dsns = {"async": f"{dsn}/{queue_name}", "failed": f"{dsn}/{queue_name}-failed"}
        transports = {name: {"dsn": dsn, "serializer": "symfony"} for name, dsn in dsns.items()}
        transports["async"]["retry_strategy"] = {"max_retries": 2, "delay": 50, "multiplier": 1}
        config = {"transports": transports, "routing": {"App\\Message\\*": "async"}}
        (directory / "stampbus.yaml").write_text(json.dumps(config))
        self.app = create_app(config)
        self._environment = os.environ | {
            "ASYNC_DSN": dsns["async"],
            "FAILED_DSN": dsns["failed"],
            "PROJECT_DIR": str(php_project),
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TEST_DIRECTORY)])),
            "COLUMNS": "200",
        }

    def run_php(self, *arguments):
        return self._run("php", TEST_DIRECTORY / "php" / "console.php", *arguments)

    def run_stampbus(self, *arguments):
        return self._run(sys.executable, "-m", "stampbus", *arguments)

    def run_worker(self, side, attempt_count=1):
        """Run a worker of `side` until it has made `attempt_count` attempts."""
        if side == "php":
            return self.run_php("messenger:consume", "async", f"--limit={attempt_count}", "--sleep=0.02")
        return self.run_stampbus("consume", "async", f"--limit={attempt_count}", "--app=python_side:app")

    def fix_charge_handler(self):
        (self.directory / "repaired").touch()

    def read_log(self, handler):
        entries = map(json.loads, (self.directory / "calls.log").read_text().splitlines())
        return [entry for entry in entries if entry["handler"] == handler]

    def get_calls(self, handler):
        return [(entry["side"], entry["retries"]) for entry in self.read_log(handler)]

    def list_failures(self):
        return list(self.app.failures.find())

    def wait_for_failure(self):
        """PHP publishes without waiting for the broker."""
        (failure,) = wait_until(self.list_failures, interval=0.1)
        return failure

    def _run(self, *command):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        result = subprocess.run(command, cwd=self.directory, env=self._environment, text=True, timeout=60, **streams)
        assert result.returncode == 0, result.stdout
        return result.stdout


@pytest.fixture(scope="session")
def php_project(tmp_path_factory):
    """Where Symfony keeps its compiled container."""
    return tmp_path_factory.mktemp("php")


@pytest.fixture(params=["redis", "rabbitmq"])
def shared(request, queue_name, tmp_path, php_project):
    queues = SharedQueues(request.getfixturevalue(f"{request.param}_server").dsn, queue_name, tmp_path, php_project)
    yield queues
    queues.app.close()
