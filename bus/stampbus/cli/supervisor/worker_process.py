"""The supervisor's handle on one worker."""

import signal
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from stampbus.cli.supervisor.reporter import ReportRequest, StatusReport
from stampbus.concurrency.threads import MonitoredThread
from stampbus.worker.process.child import ChildProcess, Command

_ROLE = "worker"
_RECEIVE_SECONDS = 0.1
_UNRESPONSIVE_SECONDS = 60


class WorkerProcess:
    """A thread receives its reports, and calls `on_change` after each and after the exit."""

    def __init__(self, command: Command, descriptors: Mapping[str, int], on_change: Callable[[], None]) -> None:
        self._child = ChildProcess(command, _ROLE, descriptors)
        self.pid = self._child.pid
        self.started_at = time.monotonic()
        self.is_stop_requested = False
        self.report: StatusReport | None = None
        """None until the worker has started."""
        self.exit_code: int | None = None
        """Set after the last report was received."""
        self._reported_at = self.started_at
        self._has_current_report = threading.Event()
        self._on_change = on_change
        MonitoredThread(target=self._receive_reports, name="stampbus-worker-process").start()

    @property
    def is_live(self) -> bool:
        if not self.report or self.report.stop_reason:
            return True
        return self.report.is_live and time.monotonic() - self._reported_at < _UNRESPONSIVE_SECONDS

    def send_signal(self, number: int) -> None:
        self._child.send_signal(number)

    def request_stop(self) -> None:
        """Send SIGTERM once, since a second one would interrupt the worker's handlers."""
        if not self.is_stop_requested:
            self.is_stop_requested = True
            self.send_signal(signal.SIGTERM)

    def request_report(self) -> None:
        """At most one request is pending, so an unresponsive worker cannot fill the channel."""
        if self._has_current_report.is_set() and self.exit_code is None:
            self._has_current_report.clear()
            self._child.channel.send(ReportRequest())

    def wait_for_report(self, deadline: float) -> None:
        if self.report and self.exit_code is None:
            self._has_current_report.wait(max(0, deadline - time.monotonic()))

    def _receive_reports(self) -> None:
        # The channel may stay open after the exit, in a process that a handler has forked.
        with suppress(EOFError):
            while True:
                has_exited = self._child.get_exit_code() is not None
                if report := self._child.channel.receive(0 if has_exited else _RECEIVE_SECONDS):
                    self.report, self._reported_at = report, time.monotonic()
                    self._has_current_report.set()
                    self._on_change()
                elif has_exited:
                    break
        self._child.wait_for_exit()
        self.exit_code = self._child.close()
        self._has_current_report.set()
        self._on_change()
