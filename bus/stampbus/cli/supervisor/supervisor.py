import logging
import math
import os
import signal
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue

from stampbus._internal.formatting import format_error
from stampbus.cli.process.shutdown import force_exit
from stampbus.cli.supervisor.pool import WorkerPool
from stampbus.cli.supervisor.worker_process import WorkerProcess
from stampbus.concurrency.threads import listen_for_thread_failures
from stampbus.events import StopReason
from stampbus.telemetry import configure_logging
from stampbus.worker.limits import Limits
from stampbus.worker.monitoring.status_server import serve_status
from stampbus.worker.process.child import Command, describe_exit
from stampbus.worker.process.shared_limit import SharedAttemptLimit
from stampbus.worker.process.signals import handle_stop_signals

logger = logging.getLogger("stampbus")

_CHECK_SECONDS = 0.1
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.25, 16
_STABLE_SECONDS = 20
"""A worker that has run this long resets the backoff of its slot."""
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class _Slot:
    process: WorkerProcess | None = None
    start_at: float = 0
    backoff_seconds: float = 0

    def schedule_restart(self) -> None:
        self.backoff_seconds = min(max(_MIN_BACKOFF_SECONDS, self.backoff_seconds * 2), _MAX_BACKOFF_SECONDS)
        self.start_at = time.monotonic() + self.backoff_seconds


class Supervisor:
    """Keeps `process_count` workers running. Of `limits`, it enforces all but `memory_limit`, over their sum."""

    def __init__(self, command: Command, process_count: int, limits: Limits) -> None:
        self._command = command
        self._limits = limits
        self._slots = [_Slot() for _ in range(process_count)]
        self._pool = WorkerPool()
        self._notifications: SimpleQueue[set[Path]] = SimpleQueue()
        """Wakes the main loop, with the files that have changed."""
        self._descriptors: dict[str, int] = {}
        self._attempt_limit: SharedAttemptLimit | None = None
        self._deadline = math.inf
        self._is_reloading_enabled = self._has_worker_started = self._is_stop_requested = False
        self._exit_code = 0

    def run(self, status_port: int | None, reloaded_app: str | None) -> int:
        """Return the exit code. `reloaded_app` is the `MODULE:NAME` of the app whose sources to watch, if any."""
        configure_logging()
        with ExitStack() as stack:
            stack.enter_context(listen_for_thread_failures(lambda _: self._request_stop(exit_code=1)))
            stack.enter_context(handle_stop_signals(self._request_stop, force_exit))
            for number in _FORWARDED_SIGNALS:
                signal.signal(number, self._forward_signal)
            if status_port is not None:
                stack.enter_context(serve_status(self._pool, status_port))
            if reloaded_app:
                from stampbus.cli.supervisor.source_watcher import watch_sources

                self._is_reloading_enabled = True
                stack.enter_context(watch_sources(reloaded_app, self._notifications.put))
            if self._limits.limit:
                descriptor = self._descriptors["attempt_limit"] = stack.enter_context(tempfile.TemporaryFile()).fileno()
                self._attempt_limit = SharedAttemptLimit(descriptor)
                self._attempt_limit.add_attempts(self._limits.limit)
            while not self._pool.is_stopping or self._pool.processes:
                self._supervise_workers()
                with suppress(Empty):
                    self._reload_workers(self._notifications.get(timeout=_CHECK_SECONDS))
        return self._exit_code

    def _request_stop(self, exit_code: int = 0) -> None:
        """Safe in any thread or signal handler."""
        self._is_stop_requested, self._exit_code = True, self._exit_code or exit_code
        self._wake_loop()

    def _wake_loop(self) -> None:
        self._notifications.put(set())

    def _forward_signal(self, number: int, _frame: object) -> None:
        for process in self._pool.processes:
            if process.report:  # Before that, the app may not have installed its handler.
                process.send_signal(number)

    def _supervise_workers(self) -> None:
        if not self._has_worker_started and any(process.report for process in self._pool.processes):
            self._has_worker_started = True
            self._deadline = time.monotonic() + (self._limits.time_limit or math.inf)
        for slot in self._slots:
            if slot.process and slot.process.exit_code is not None:
                self._handle_exit(slot, slot.process, slot.process.exit_code)
        if not self._pool.is_stopping and (reason := self._find_stop_reason()):
            logger.info("Stopping the worker processes, because %s", reason)
            self._pool.is_stopping = True
            for process in self._pool.processes:
                process.request_stop()
        for slot in self._slots:
            if not self._pool.is_stopping and not slot.process and slot.start_at <= time.monotonic():
                self._start_worker(slot)
        if os.getpid() == 1:
            self._reap_orphans()

    def _find_stop_reason(self) -> str | None:
        if self._is_stop_requested:
            return "of an error" if self._exit_code else StopReason.REQUESTED
        if self._attempt_limit and not self._attempt_limit.read_remaining_count():
            return StopReason.MESSAGE_LIMIT
        if self._pool.count_failed_attempts() >= (self._limits.failure_limit or math.inf):
            return StopReason.FAILURE_LIMIT
        return StopReason.TIME_LIMIT if time.monotonic() >= self._deadline else None

    def _start_worker(self, slot: _Slot) -> None:
        try:
            slot.process = WorkerProcess(self._command, self._descriptors, self._wake_loop)
        except OSError as error:
            slot.schedule_restart()
            logger.error("Cannot start a worker process: %s", format_error(error))
        else:
            self._pool.add_process(slot.process)

    def _handle_exit(self, slot: _Slot, process: WorkerProcess, exit_code: int) -> None:
        self._pool.remove_process(process)
        slot.process, report = None, process.report
        self._has_worker_started |= report is not None
        if report and time.monotonic() - process.started_at > _STABLE_SECONDS:
            slot.backoff_seconds = 0
        was_terminated_at_start = process.is_stop_requested and not report and exit_code in (0, -signal.SIGTERM)
        if was_terminated_at_start or (exit_code == 0 and report and report.stop_reason):
            return
        description = f"Worker process {process.pid} {describe_exit(exit_code)}"
        if self._is_reloading_enabled and not report and not self._pool.is_stopping:
            if not process.is_stop_requested:
                slot.start_at = math.inf
                logger.error("%s at start-up. It is restarted when a source file changes.", description)
        elif self._pool.is_stopping or not self._has_worker_started:
            logger.error("%s", description)
            self._request_stop(exit_code=max(1, exit_code))
        else:
            slot.schedule_restart()
            logger.error("%s. It is replaced in %g s.", description, slot.backoff_seconds)

    def _reload_workers(self, changed_paths: set[Path]) -> None:
        """A running worker reloads a YAML file by itself."""
        if source_paths := sorted(path for path in changed_paths if path.suffix not in (".yaml", ".yml")):
            logger.info("Restarting the worker processes, because %s has changed", source_paths[0])
            for process in self._pool.processes:
                process.request_stop()
        for slot in self._slots if changed_paths else ():
            slot.start_at = slot.backoff_seconds = 0

    def _reap_orphans(self) -> None:
        """In a container, the subprocesses of a dead worker become children of process 1."""
        worker_pids = {process.pid for process in self._pool.processes}
        with suppress(ChildProcessError):
            while (child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and (
                child.si_pid not in worker_pids
            ):
                os.waitpid(child.si_pid, 0)
