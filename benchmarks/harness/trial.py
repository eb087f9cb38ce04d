"""One library in one scenario, with its directory, queue and processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.harness import node_peers, peer_venv
from benchmarks.harness.brokers import Broker
from benchmarks.libraries.registry import NODE_PEERS, PEERS, STAMPBUS, Library
from benchmarks.workload import Scenario
from tests.support.servers.ports import find_free_port

_BYTECODE_DIRECTORY = peer_venv.REPOSITORY_ROOT / ".bench_cache"


class TrialError(Exception):
    """The library did not complete the workload, so the trial has no metrics."""


@dataclass
class Trial:
    library: Library
    scenario: Scenario
    broker: Broker
    directory: Path
    environment: dict[str, str] = field(default_factory=dict)

    def produce(self, mode: str, start: int = 0, stop: int | None = None) -> None:
        self.run_module(*self._build_producer_arguments(mode, start, stop))

    def produce_in_iterations(self, mode: str, start: int = 0) -> Iterator[None]:
        """Yield between the producer's iterations. The producer blocks while this generator is suspended."""
        control_socket, child_socket = socket.socketpair()
        control_socket.settimeout(120)
        with (
            control_socket,
            child_socket,
            self._spawn(*self._build_producer_arguments(mode, start), stdin=child_socket.fileno()) as process,
        ):
            child_socket.close()
            try:
                while control_socket.recv(1):
                    yield
                    control_socket.send(b"!")
            except OSError as error:
                raise self.create_error(f"the producer did not finish its iteration: {error}") from None
            if exit_code := process.wait():
                raise self.create_error(f"the producer exited with {exit_code}")

    def run_module(self, *arguments: str) -> float:
        """Run `python -m ARGUMENTS` until it exits, and return the elapsed seconds."""
        start_time = time.monotonic()
        with self._spawn(*arguments) as process:
            # With a timeout, `wait` would poll, in steps of up to 50 ms.
            if exit_code := process.wait():
                raise self.create_error(f"{arguments[0]} exited with {exit_code}")
        return time.monotonic() - start_time

    @contextmanager
    def start_worker(self) -> Iterator[subprocess.Popen[bytes]]:
        arguments = self.library.worker_command.format(module=self.library.module).split()
        if self.library is STAMPBUS:
            arguments += [f"--concurrency={self.scenario.concurrency}"]
            arguments += [f"--status-port={find_free_port()}"] if self.scenario.has_status_port else []
        with self._spawn(*arguments) as process:
            yield process

    def read_event(self, event: str) -> dict[str, Any]:
        """Return the data that `write_event` stored for `event`."""
        return json.loads((self.directory / f"{event}.json").read_text())

    def wait_for_event(
        self, event: str, worker: subprocess.Popen[bytes], on_poll: Callable[[], object] = lambda: None
    ) -> dict[str, Any]:
        deadline = time.monotonic() + (30 if event == "first" else 120)
        while not (self.directory / f"{event}.json").exists():
            if worker.poll() is not None or time.monotonic() > deadline:
                raise self.create_error(f"the worker exited or timed out before its {event} message")
            on_poll()
            time.sleep(0.05)
        return self.read_event(event)

    def check_count(self, description: str, actual: int, expected: int) -> None:
        if actual != expected:
            raise self.create_error(f"expected {expected} {description}, got {actual}")

    def read_output(self) -> str:
        return (self.directory / "output.log").read_text(errors="replace")

    def create_error(self, message: str) -> TrialError:
        return TrialError(f"{message}\n{self.read_output()[-3000:]}")

    def _build_producer_arguments(self, mode: str, start: int, stop: int | None = None) -> list[str]:
        return ["benchmarks.harness.producer", self.library.module, mode, str(start), str(stop or self.scenario.count)]

    @contextmanager
    def _spawn(self, *arguments: str, stdin: int = subprocess.DEVNULL) -> Iterator[subprocess.Popen[bytes]]:
        environment = self._build_environment()
        if self.library in NODE_PEERS:
            command = ["node", node_peers.SCRIPT_DIRECTORY / f"{self.library.distribution}.js"]
            environment["NODE_PATH"] = str(node_peers.install_packages())
        else:
            command = [peer_venv.install_peers() if self.library in PEERS else sys.executable, "-m"]
        with open(self.directory / "output.log", "ab") as log:
            streams: dict[str, Any] = {"stdin": stdin, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [*command, *arguments],
                cwd=self.directory,
                env=environment,
                start_new_session=True,
                **streams,
            )
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _build_environment(self) -> dict[str, str]:
        """Inherit no variable that could configure a library or disable Python's bytecode cache."""
        common = {
            "PYTHONPATH": str(peer_venv.REPOSITORY_ROOT),
            "PYTHONPYCACHEPREFIX": str(_BYTECODE_DIRECTORY),
            "PYTHONHASHSEED": "0",
        }
        common |= {"PATH": os.environ["PATH"], "HOME": str(self.directory), "LC_ALL": "C.UTF-8"}
        return common | self.scenario.to_environment() | self.library.environment | self.environment


@contextmanager
def prepare_trial(library: Library, scenario: Scenario, broker: Broker) -> Iterator[Trial]:
    with tempfile.TemporaryDirectory(prefix="stampbus-benchmark-") as directory_name:
        scenario = replace(scenario, queue=f"orders-{uuid.uuid4().hex[:8]}")
        with broker.allocate_namespace(scenario, Path(directory_name)) as dsn:
            yield Trial(library, replace(scenario, dsn=dsn), broker, Path(directory_name))
