"""Runs this process's command line again in a child that cannot outlive it, with a channel between the two."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from stampbus._internal.fork import register_fork_reset

_ENVIRONMENT_VARIABLE = "STAMPBUS_PARENT_LINK"


@dataclass(frozen=True)
class Command:
    """Create it before the app is imported, which may change the directory and the environment."""

    arguments: list[str] = field(default_factory=lambda: [sys.executable, *sys.orig_argv[1:]])
    directory: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=os.environ.copy, repr=False)


class Channel:
    """One end of a socket pair that carries pickled objects. Any thread may send, and one may receive."""

    def __init__(self, connection: "Connection[Any, Any]") -> None:
        self._connection = connection
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        """Discard `message` if the other process has exited."""
        with self._send_lock, suppress(OSError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Return None after `timeout` seconds. Raise EOFError if the other process has closed the channel."""
        try:
            return self._connection.recv() if self._connection.poll(timeout) else None
        except OSError as error:
            raise EOFError from error

    def close(self) -> None:
        with self._send_lock:
            self._connection.close()


class ChildProcess:
    """The child leads a new session, so that terminal signals reach it only through its parent.

    It inherits the read end of a liveness pipe. When the write end closes, the child's process group is killed.
    """

    def __init__(self, command: Command, role: str, descriptors: Mapping[str, int] | None = None) -> None:
        parent_end, child_end = Pipe()
        read_descriptor, write_descriptor = os.pipe()
        self.channel = Channel(parent_end)
        self._liveness_pipe = open(write_descriptor, "wb", buffering=0)  # noqa: SIM115
        register_fork_reset(self, lambda process: process._liveness_pipe.close())
        descriptors = {**(descriptors or {}), "channel": child_end.fileno(), "liveness": read_descriptor}
        with child_end, open(read_descriptor, "rb", buffering=0):
            self._process = subprocess.Popen(
                command.arguments,
                cwd=command.directory,
                env=command.environment | {_ENVIRONMENT_VARIABLE: json.dumps([role, descriptors])},
                pass_fds=list(descriptors.values()),
                start_new_session=True,
            )
            self.pid = self._process.pid
            if sys.platform == "linux":
                # The kernel sends the signal, so this also ends a child that is stopped or that holds the GIL.
                fcntl.fcntl(read_descriptor, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(read_descriptor, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(read_descriptor, fcntl.F_SETFL, os.O_ASYNC)

    def get_exit_code(self) -> int | None:
        """Return None while the child runs, and the negated signal number if a signal ended it."""
        return self._process.poll()

    def wait_for_exit(self) -> None:
        self._process.wait()

    def send_signal(self, number: int) -> None:
        self._process.send_signal(number)

    def kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill what remains of the child's process group, and return the child's exit code."""
        self.kill_group()
        exit_code = self._process.wait()
        self._liveness_pipe.close()
        self.channel.close()
        return exit_code


class ParentLink(NamedTuple):
    role: str
    channel: Channel
    descriptors: Mapping[str, int]


def connect_to_parent() -> ParentLink | None:
    """Return None unless a `ChildProcess` started this process. Its own subprocesses do not inherit the link."""
    if not (value := os.environ.pop(_ENVIRONMENT_VARIABLE, None)):
        return None
    role, descriptors = json.loads(value)
    for name, descriptor in descriptors.items():
        os.set_inheritable(descriptor, name == "liveness")
    # This covers other platforms, and a parent that died before it had configured the pipe.
    threading.Thread(target=_exit_with_parent, args=[descriptors["liveness"]], daemon=True).start()
    return ParentLink(role, Channel(Connection(descriptors["channel"])), descriptors)


def _exit_with_parent(liveness_descriptor: int) -> None:
    os.read(liveness_descriptor, 1)
    os.killpg(0, signal.SIGKILL)


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"was killed by signal {-exit_code}"
