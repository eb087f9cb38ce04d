"""Base classes of the test servers: a directory, a port, and a process to start, stop and kill."""

import os
import shutil
import signal
import subprocess
import tempfile
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tests.support.polling import wait_until
from tests.support.servers.install import install
from tests.support.servers.ports import find_free_port, get_address

PASSWORD = "correct-horse-battery"


class Broker(ABC):
    """A context manager that runs the broker inside its block, and then deletes its directory."""

    name: str
    dsn: str

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix=f"stampbus-{self.name}-"))

    @abstractmethod
    def start(self):
        """Block until the broker accepts clients. Does nothing if it is already running."""

    @abstractmethod
    def stop(self):
        """Shut down cleanly."""

    @abstractmethod
    def kill(self):
        """Terminate abruptly, as in a crash."""

    @abstractmethod
    def delete_queue(self, queue_name):
        """Delete a queue and its messages directly on the broker."""

    def restart(self):
        """Restart at the same address with the same data."""
        self.stop()
        self.start()

    def destroy(self):
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.destroy()
            raise
        return self

    def __exit__(self, *_):
        self.destroy()


class Server(Broker):
    """`config` overrides the server's settings. STAMPBUS_TEST_<NAME>_BIN overrides the directory of its binaries."""

    package: str
    stop_signal = signal.SIGTERM
    kill_signal = signal.SIGKILL

    def __init__(self, host="127.0.0.1", config=None, password=PASSWORD):
        super().__init__()
        self.host = host
        self.port = find_free_port(host)
        self.config = dict(config or {})
        self.password = password
        self.process = None

    @property
    def address(self):
        return get_address(self.host, self.port)

    @cached_property
    def binaries(self):
        return Path(os.environ.get(f"STAMPBUS_TEST_{self.name.upper()}_BIN") or install(self.package))

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return (self.directory / "server.log").read_text(errors="replace")

    def start(self):
        if not self.running:
            self.process = self._launch()
            wait_until(self._has_started, 120, interval=0.05, description=f"{self.name} to start")

    def stop(self):
        self._terminate(self.stop_signal)

    def kill(self):
        self._terminate(self.kill_signal)

    @abstractmethod
    def _launch(self):
        """Write the configuration, and return the result of `_spawn`."""

    @abstractmethod
    def _is_ready(self):
        """Return whether the server accepts a client connection."""

    def _spawn(self, command, **options):
        with open(self.directory / "server.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, cwd=self.directory, start_new_session=True, **streams, **options)

    def _has_started(self):
        assert self.running, f"{self.name} exited:\n{self.log[-4000:]}"
        return self._is_ready()

    def _terminate(self, signal_number):
        if not self.running:
            return
        os.killpg(self.process.pid, signal_number)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        if self.running:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
