"""Wakes the callers that wait for jobs. One thread for each store listens, and reads all awaited jobs in one batch."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, contextmanager, suppress

from stampbus._internal.fork import call_after_fork
from stampbus.concurrency.backoff import Backoff
from stampbus.transports.base import BATCH_COUNT
from stampbus.transports.jobs.base import PENDING_STATUSES, JobListener, JobRecord, JobStore

_IDLE_SECONDS = 2
_MAX_WAIT_SECONDS = 0.5
"""A notification can be lost, and none is sent when a record expires."""

_lock = threading.RLock()
_watchers: dict[JobStore, "_Watcher"] = {}


def is_pending(record: JobRecord) -> bool:
    return record.status in PENDING_STATUSES


@contextmanager
def watch_job(store: JobStore, job_id: str) -> Iterator[Future[JobRecord]]:
    """Yield a future for the job's final record. The caller must then read once, in case it is final already."""
    future = Future[JobRecord]()
    with _lock:
        watcher = _watchers[store] = _watchers.get(store) or _Watcher(store)
        watcher.job_ids[future] = job_id
        watcher.has_jobs.notify()
    try:
        yield future
    finally:
        with _lock:
            watcher.job_ids.pop(future, None)


class _Watcher:
    def __init__(self, store: JobStore) -> None:
        self.job_ids: dict[Future[JobRecord], str] = {}
        self.has_jobs = threading.Condition(_lock)
        self._store = store
        threading.Thread(target=self._run, name="stampbus-job-watcher", daemon=True).start()

    def _run(self) -> None:
        backoff = Backoff("read the status of awaited jobs")
        with closing(self._store.create_listener()) as listener:
            while self._wait_for_jobs():
                try:
                    self._resolve_and_wait(listener)
                except Exception as error:
                    listener.close()
                    time.sleep(min(backoff.record_failure(error), _MAX_WAIT_SECONDS))
                else:
                    backoff.reset()

    def _wait_for_jobs(self) -> bool:
        with self.has_jobs:
            if not self.has_jobs.wait_for(lambda: self.job_ids, _IDLE_SECONDS):
                del _watchers[self._store]
            return bool(self.job_ids)

    def _resolve_and_wait(self, listener: JobListener) -> None:
        listener.clear()
        with _lock:
            waiters = list(self.job_ids.items())
        for start in range(0, len(waiters), BATCH_COUNT):
            futures, job_ids = zip(*waiters[start : start + BATCH_COUNT], strict=True)
            for future, record in zip(futures, self._store.read_jobs(job_ids), strict=True):
                if not is_pending(record):
                    with _lock, suppress(InvalidStateError):  # The caller may have been cancelled.
                        self.job_ids.pop(future, None)
                        future.set_result(record)
        if self.job_ids:
            listener.wait(_MAX_WAIT_SECONDS)


@call_after_fork
def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _watchers.clear()
