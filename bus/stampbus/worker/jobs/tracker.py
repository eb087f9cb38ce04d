"""Reads the statuses of one receiver's jobs in batches, and cancels the handlers of running ones."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.concurrency.threads import MonitoredThread
from stampbus.errors import DecodeError
from stampbus.jobs.stores import CONFIRM_RUNNING, START, STATUS_MAX_AGE, add_step_delays
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Header, Workflow
from stampbus.transports import Delivery
from stampbus.transports.base import BATCH_COUNT
from stampbus.transports.jobs.base import PENDING_STATUSES, JobStatus, JobStore, Transition

_MONITOR_SECONDS = 0.05
_MAX_IDLE_CYCLES = 20
_MIN_READ_AHEAD = 4
_MAX_READ_AHEAD = 500


@dataclass(slots=True, eq=False)
class WorkflowRun:
    """The state of an attempt whose header has `workflow`."""

    tracker: "JobTracker"
    store: JobStore | None = None
    job_id: str = ""
    is_skipped: bool = False
    """The job was cancelled, or has succeeded before. The message is settled, whatever its handlers did."""
    cancel_handler: Callable[[], object] | None = None
    cause: Header | None = None
    """The header with the trace context of the attempt's span."""


class JobTracker:
    """A status is read at most STATUS_MAX_AGE before a start. One read serves all jobs that start in that time."""

    def __init__(self, endpoint: Endpoint, peek_deliveries: Callable[[int], Iterable[Delivery]] | None = None) -> None:
        """Without `peek_deliveries`, it reads no status ahead and starts no thread."""
        self._endpoint = endpoint
        self._peek_deliveries = peek_deliveries
        self._statuses: dict[str, tuple[JobStatus, float]] = {}
        """With the time at which each becomes stale."""
        self._hit_count = 0
        self._lock = threading.Lock()
        self._running: dict[WorkflowRun, None] = {}
        self._is_monitoring = False

    def may_start_member(self, store: JobStore, group_id: str) -> bool:
        if not (status := self._get_fresh_status(group_id)):
            status = run_blocking(self._read_statuses, store, [group_id])[0]
        return status is not JobStatus.CANCELLED

    def start_job(self, run: WorkflowRun, store: JobStore, workflow: Workflow) -> bool:
        """Return False if the job must not run. A job that was read ahead becomes RUNNING when the monitor sees it."""
        if self._get_fresh_status(run.job_id) in PENDING_STATUSES:
            self._statuses.pop(run.job_id, None)
            self._hit_count += 1
        elif not run_blocking(self._start_and_read_ahead, store, run.job_id, add_step_delays(START, workflow)):
            return False
        if self._peek_deliveries:
            with self._lock:
                self._running[run] = None
                if not self._is_monitoring:
                    self._is_monitoring = True
                    MonitoredThread(target=self._monitor_jobs, name="stampbus-job-monitor").start()
        return True

    def end_job(self, run: WorkflowRun) -> None:
        self._running.pop(run, None)
        run.cancel_handler = None  # It refers to the attempt, which would make a reference cycle.

    def _get_fresh_status(self, job_id: str) -> JobStatus | None:
        entry = self._statuses.get(job_id)
        return entry[0] if entry and time.monotonic() < entry[1] else None

    def _start_and_read_ahead(self, store: JobStore, job_id: str, transition: Transition) -> bool:
        count, self._hit_count = min(_MAX_READ_AHEAD, _MIN_READ_AHEAD + self._hit_count * 3 // 2), 0
        store_prefix, next_ids = job_id.rpartition("-")[0], []
        for delivery in self._peek_deliveries(count) if self._peek_deliveries else ():
            with suppress(DecodeError):
                next_id = self._endpoint.codec.decode(delivery.payload).header.get("workflow", {}).get("job", "")
                if next_id.startswith(store_prefix):
                    next_ids.append(next_id)
        is_started = bool(store.update_jobs(transition, {job_id: ""}))
        if next_ids:
            self._read_statuses(store, next_ids)
        return is_started

    def _read_statuses(self, store: JobStore, ids: list[str]) -> list[JobStatus]:
        stale_at = (now := time.monotonic()) + STATUS_MAX_AGE
        statuses = [record.status for record in store.read_jobs(ids)]
        fresh_entries = {key: entry for key, entry in self._statuses.copy().items() if entry[1] > now}
        self._statuses = fresh_entries | {key: (status, stale_at) for key, status in zip(ids, statuses, strict=True)}
        return statuses

    def _monitor_jobs(self) -> None:
        backoff, idle_cycles = Backoff("read the status of running jobs"), 0
        while True:
            time.sleep(_MONITOR_SECONDS)
            with self._lock:
                runs = list(self._running.copy())
                if (idle_cycles := 0 if runs else idle_cycles + 1) > _MAX_IDLE_CYCLES:
                    self._is_monitoring = False
                    return
            batches = defaultdict(list)
            for index, run in enumerate(runs):
                batches[run.store, index // BATCH_COUNT].append(run)
            try:
                for (store, _), batch in batches.items():
                    assert store
                    self._synchronize_runs(store, batch)
            except Exception as error:
                time.sleep(backoff.record_failure(error))
            else:
                backoff.reset()

    def _synchronize_runs(self, store: JobStore, runs: list[WorkflowRun]) -> None:
        queued_ids = {}
        for run, record in zip(runs, store.read_jobs([run.job_id for run in runs]), strict=True):
            if record.status is JobStatus.QUEUED and run in self._running:
                queued_ids[run.job_id] = ""
            elif record.status is JobStatus.CANCELLED:
                run.is_skipped = True
                if cancel_handler := run.cancel_handler:
                    cancel_handler()
        if queued_ids:
            store.update_jobs(CONFIRM_RUNNING, queued_ids)
