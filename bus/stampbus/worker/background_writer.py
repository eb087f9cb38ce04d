"""A queue whose thread writes requests in batches, and repeats a write until it succeeds."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.threads import MonitoredThread
from stampbus.transports.base import BATCH_COUNT, is_batch_full

Request = TypeVar("Request")


class BackgroundWriter(Generic[Request]):
    """Its thread starts with the first request."""

    def __init__(
        self,
        thread_name: str,
        backoff: Backoff,
        write_batch: Callable[[list[Request]], None],
        *,
        on_written: Callable[[Request], None] = lambda request: None,
        count_bytes: Callable[[Request], int] = lambda request: 0,
        min_interval_seconds: float = 0,
    ) -> None:
        """An error in `write_batch` repeats its requests. An error in `on_written` ends the thread.

        Under load, requests accumulate for `min_interval_seconds`. A single one is written at once.
        """
        self.backoff = backoff
        self._thread_name = thread_name
        self._write_batch = write_batch
        self._on_written = on_written
        self._count_bytes = count_bytes
        self._min_interval_seconds = min_interval_seconds
        self._requests: deque[Request] = deque()
        self._has_requests = threading.Event()
        self._start_lock = threading.Lock()
        self._is_closed = False

    def add_request(self, request: Request) -> None:
        self._requests.append(request)
        if not self._has_requests.is_set():
            self._has_requests.set()
            if self._start_lock.acquire(blocking=False):
                MonitoredThread(target=self._run, name=self._thread_name).start()

    def close(self) -> None:
        self._is_closed = True
        self._has_requests.set()

    def _run(self) -> None:
        batch_size = BATCH_COUNT
        while not self._is_closed and self._has_requests.wait():
            self._has_requests.clear()
            while self._requests and not self._is_closed:
                batch = self._pop_batch(batch_size)
                try:
                    self._write_batch(batch)
                except Exception as error:
                    # Continue one at a time, round-robin: a request that keeps failing must not block the others.
                    batch_size = 1
                    self._requests.extend(batch)
                    time.sleep(self.backoff.record_failure(error))
                else:
                    batch_size = min(batch_size * 2, BATCH_COUNT)
                    self.backoff.reset()
                    for request in batch:
                        self._on_written(request)
                    if self._min_interval_seconds and len(batch) > 1 and len(self._requests) < batch_size:
                        time.sleep(self._min_interval_seconds)

    def _pop_batch(self, max_count: int) -> list[Request]:
        batch: list[Request] = []
        byte_count = 0
        while self._requests and not is_batch_full(len(batch), byte_count, max_count):
            batch.append(self._requests.popleft())
            byte_count += self._count_bytes(batch[-1])
        return batch
