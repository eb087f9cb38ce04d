"""`in-memory://`: a queue in the memory of one process."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from stampbus.transports.base import (
    Delivery,
    Depth,
    Outgoing,
    Stored,
    TransportOptions,
    TransportSpec,
    split_into_batches,
)
from stampbus.transports.capabilities import Browser
from stampbus.transports.driver import Driver
from stampbus.transports.jobs.in_memory import create_memory_job_store
from stampbus.transports.keyed.base import KeyedQueue
from stampbus.transports.keyed.in_memory import MemoryTable
from stampbus.transports.store import CompareAndSetResult


class _Entry(NamedTuple):
    due: float
    id: int
    payload: bytes
    redelivered: bool = False


class MemoryTransport:
    has_blocking_fetch = True

    def __init__(self, spec: TransportSpec[TransportOptions], get_time: Callable[[], float] = time.monotonic) -> None:
        self.store = MemoryStore()
        self._keyed_table = MemoryTable(get_time)
        self.job_store = create_memory_job_store(get_time)
        self._get_time = get_time
        self._lease_seconds = spec.options.redeliver_timeout
        self._id_counter = itertools.count(1)
        self._changed = threading.Condition()
        self._queue: list[_Entry] = []
        self._leases: dict[Delivery, float] = {}

    def setup(self) -> None:
        pass

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        now = self._get_time()
        with self._changed:
            entries = [_Entry(now + delay, next(self._id_counter), payload) for payload, delay in messages]
            self._enqueue(entries)
        return [str(entry.id) for entry in entries]

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        with self._changed:
            self._expire_leases()
            self._changed.wait(min(wait, self._queue[0].due - self._get_time()) if self._queue else wait)
            now = self._get_time()
            entries = next(split_into_batches(self._pop_due_entries(now), limit), [])
            deliveries = [Delivery(str(entry.id), entry.payload, entry.redelivered, entry) for entry in entries]
            self._leases.update(dict.fromkeys(deliveries, now + self._lease_seconds))
            return deliveries

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            for delivery in deliveries:
                self._leases.pop(delivery, None)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            deadline = self._get_time() + self._lease_seconds
            self._leases.update(dict.fromkeys(self._leases.keys() & deliveries, deadline))

    def release(self, deliveries: Sequence[Delivery]) -> None:
        with self._changed:
            self._enqueue([delivery.receipt for delivery in deliveries if self._leases.pop(delivery, None)])

    def pause(self) -> None:
        pass

    def depth(self) -> Depth:
        with self._changed:
            self._expire_leases()
            now = self._get_time()
            ages = [now - entry.due for entry in self._queue if entry.due <= now]
            delays = [entry.due - now for entry in self._queue if entry.due > now]
            return Depth(len(ages), len(self._leases), len(delays), min(delays, default=None), max(ages, default=None))

    def browse(self) -> AbstractContextManager[Browser]:
        return nullcontext(self)

    def pages(self) -> Iterator[list[Stored]]:
        with self._changed:
            self._expire_leases()
            entries = sorted(self._queue)
        for page in split_into_batches(entries):
            now = self._get_time()
            yield [Stored(entry.payload, max(0, entry.due - now), entry.id) for entry in page]

    def remove(self, messages: Sequence[Stored]) -> None:
        removed_ids = {message.receipt for message in messages}
        with self._changed:
            self._queue = sorted(entry for entry in self._queue if entry.id not in removed_ids)

    def open_keyed_queue(self, name: str, lease_seconds: float) -> KeyedQueue:
        return self._keyed_table.open_queue(name, lease_seconds)

    def close(self) -> None:
        pass

    def _pop_due_entries(self, now: float) -> Iterator[_Entry]:
        while self._queue and self._queue[0].due <= now:
            yield heapq.heappop(self._queue)

    def _enqueue(self, entries: Sequence[_Entry]) -> None:
        for entry in entries:
            heapq.heappush(self._queue, entry)
        if entries:
            self._changed.notify_all()

    def _expire_leases(self) -> None:
        now = self._get_time()
        expired = [delivery for delivery, deadline in self._leases.items() if deadline <= now]
        self.settle(expired)
        self._enqueue([delivery.receipt._replace(redelivered=True) for delivery in expired])


class MemoryStore:
    def __init__(self, get_time: Callable[[], float] = time.time) -> None:
        self.get_time = get_time
        self._lock = threading.Lock()
        self._values: dict[str, tuple[str, float]] = {}

    def compare_and_set(self, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        with self._lock:
            now = self.get_time()
            value, expires_at = self._values.get(key, ("", 0))
            if (value := value if expires_at > now else "") != expected:
                return CompareAndSetResult(False, value, now)
            self._values.pop(key, None)
            if new:
                self._values[key] = new, now + ttl
            return CompareAndSetResult(True, new, now)


DRIVER = Driver(MemoryTransport, durable=False, has_store=True, has_nonblocking_send=True)
