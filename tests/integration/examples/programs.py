"""Runs the examples as subprocesses."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx

from tests.support.polling import wait_until

EXAMPLES = Path(__file__).parents[3] / "examples"


class ProcessRunner:
    """Runs Python processes in one working directory, and kills them when its block exits."""

    def __init__(self, directory, **environment):
        self._options = {
            "cwd": directory,
            "env": os.environ | {name: str(value) for name, value in environment.items()},
        }
        self._directory = directory
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.wait()

    def run(self, *arguments):
        result = subprocess.run(
            [sys.executable, *arguments], capture_output=True, text=True, timeout=90, **self._options
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def start(self, name, *arguments):
        with open(self._directory / f"{name}.log", "w") as log:
            self._processes.append(
                subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, **self._options)
            )
        return self._processes[-1]

    def read_log(self, name):
        return (self._directory / f"{name}.log").read_text()


def connect_client(port):
    """Wait until the server on `port` responds, and return a client for it."""
    url = f"http://127.0.0.1:{port}"

    def probe_server():
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False)

    wait_until(probe_server, 60, interval=0.1)
    return httpx.Client(base_url=url, timeout=60, trust_env=False)
