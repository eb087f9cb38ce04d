"""The parent's handle on one suspect process."""

import enum
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from stampbus._internal.cgroup import find_memory_cgroup
from stampbus.concurrency.threads import MonitoredThread
from stampbus.worker.process.child import ChildProcess, Command
from stampbus.worker.suspects.memory_monitor import MemoryExhaustion, MemoryMonitor
from stampbus.worker.suspects.protocol import SUSPECT_ROLE, Progress, Report, RunRequest, StopRequest

_CHECK_SECONDS = 0.05
_IDLE_SECONDS = 5
_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 30


class State(enum.Enum):
    STARTING = enum.auto()
    IDLE = enum.auto()
    REQUESTED = enum.auto()
    """The child has not fetched the delivery, so it cannot have died of it."""
    RUNNING = enum.auto()


class SuspectProcess:
    """A thread receives the child's reports, monitors its memory, and stops it when it is idle or unresponsive.

    `state` keeps its last value after the child has exited.
    """

    def __init__(self, command: Command, on_report: Callable[[Report], None]) -> None:
        self._child = ChildProcess(command, SUSPECT_ROLE)
        self.pid = self._child.pid
        self._on_report = on_report
        self._memory = MemoryMonitor(cgroup, self.pid) if (cgroup := find_memory_cgroup()) else None

        self._changed = threading.Condition()
        self.state, self._state_changed_at = State.STARTING, time.monotonic()
        self.completed_count = 0
        self.was_settled = False
        """Whether the last completed delivery was settled, and not released."""
        self.is_stopping = False
        self.exit_code: int | None = None
        self.memory_exhaustion: MemoryExhaustion | None = None
        self._thread = MonitoredThread(target=self._monitor_child, name="stampbus-suspect")
        self._thread.start()

    @property
    def seconds_in_state(self) -> float:
        return time.monotonic() - self._state_changed_at

    def run_delivery(self, request: RunRequest, should_stop: Callable[[], bool]) -> bool:
        """Return whether the child completed the delivery. Otherwise it has exited."""
        self._wait_until(lambda: self.state is State.IDLE, should_stop)
        with self._changed:
            is_accepting = self.exit_code is None and not self.is_stopping
            completed_count = self.completed_count
            if is_accepting:
                self._set_state(State.REQUESTED)
                if self._memory:
                    self._memory.record_baseline()
        if is_accepting:
            self._child.channel.send(request)
        self._wait_until(lambda: self.completed_count > completed_count, should_stop)
        return self.completed_count > completed_count

    def close(self) -> None:
        self._request_stop()
        self._thread.join(_STOP_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._child.kill_group()
            self._thread.join()

    def _wait_until(self, condition: Callable[[], bool], should_stop: Callable[[], bool]) -> None:
        """Also return when the child has exited."""
        with self._changed:
            while not self._changed.wait_for(lambda: condition() or self.exit_code is not None, _CHECK_SECONDS):
                if should_stop():
                    self._request_stop()

    def _request_stop(self) -> None:
        """The child finishes a running handler."""
        with self._changed:
            if not self.is_stopping:
                self.is_stopping = True
                if self.state is State.STARTING:
                    self._child.send_signal(signal.SIGTERM)
                else:
                    self._child.channel.send(StopRequest())

    def _set_state(self, state: State) -> None:
        self.state, self._state_changed_at = state, time.monotonic()
        self._changed.notify_all()

    def _monitor_child(self) -> None:
        try:
            while self._child.get_exit_code() is None:
                interval = min(self._memory.get_check_interval(), _CHECK_SECONDS) if self._memory else _CHECK_SECONDS
                try:
                    self._receive_report(interval)
                except EOFError:
                    time.sleep(interval)
                self._enforce_limits()
            with suppress(EOFError):
                while self._receive_report(0):
                    pass
        finally:
            exit_code = self._child.close()
            with self._changed:
                if self._memory and exit_code == -signal.SIGKILL and not self.memory_exhaustion:
                    self.memory_exhaustion = self._memory.check_oom_kill()
                self.exit_code = exit_code
                self._changed.notify_all()

    def _receive_report(self, timeout: float) -> bool:
        if not (report := self._child.channel.receive(timeout)):
            return False
        self._on_report(report)
        with self._changed:
            if report.subject is Progress.FETCHED:
                self._set_state(State.RUNNING)
            elif report.subject in (Progress.SETTLED, Progress.RELEASED):
                self.completed_count += 1
                self.was_settled = report.subject is Progress.SETTLED
                self._set_state(State.IDLE)
            elif report.subject is Progress.READY and self.state is State.STARTING:
                self._set_state(State.IDLE)
        return True

    def _enforce_limits(self) -> None:
        with self._changed:
            if self._memory and not self.memory_exhaustion:
                self.memory_exhaustion = self._memory.check_threshold()
            if self.memory_exhaustion:
                self._child.kill_group()
            elif self.state is State.IDLE:
                if self.seconds_in_state > _IDLE_SECONDS:
                    self._request_stop()
            elif self.state is not State.RUNNING and self.seconds_in_state > _START_TIMEOUT_SECONDS:
                self._child.kill_group()
