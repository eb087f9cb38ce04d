"""Calls a reconcile function when woken, and at least once per period."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from stampbus.concurrency.backoff import Backoff
from stampbus_operator.cluster.client import ApiError

STUCK_SECONDS = 300
_DEBOUNCE_SECONDS = 0.05
_MAX_CONFLICT_COUNT = 8

T = TypeVar("T")


async def run_in_own_thread(function: Callable[..., T], *arguments: object) -> T:
    """Run a blocking broker call on its own thread. Unresponsive brokers would exhaust a shared pool."""
    executor = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)
    finally:
        executor.shutdown(wait=False)


class ReconcileLoop:
    def __init__(
        self, name: str, reconcile: Callable[[], Awaitable[None]], period: float, running: set["ReconcileLoop"]
    ) -> None:
        self.name = name
        self._reconcile = reconcile
        self._period = period
        self._running = running
        self._wake_event = asyncio.Event()
        self._is_requeued = False
        self._backoff = Backoff(f"reconcile {name}", ApiError)
        self._conflict_count = 0
        self._last_reconciled_at = time.monotonic()
        self._task = asyncio.create_task(self._run(), name=name)
        running.add(self)

    def is_stalled(self, now: float) -> bool:
        return self._task.done() or now - self._last_reconciled_at > self._period + STUCK_SECONDS

    def wake(self) -> None:
        self._wake_event.set()

    def requeue(self) -> None:
        """Called during a reconcile: run the next one after a second, regardless of the period."""
        self._is_requeued = True

    def stop(self) -> None:
        self._running.discard(self)
        self._task.cancel()

    async def _run(self) -> None:
        while True:
            # Debounce: changes arrive in groups, such as the files of one `kubectl apply`.
            await asyncio.sleep(_DEBOUNCE_SECONDS)
            self._wake_event.clear()
            self._is_requeued = False
            await self._reconcile_with_backoff()
            self._last_reconciled_at = time.monotonic()
            delay = (1 if self._is_requeued else self._period) - _DEBOUNCE_SECONDS
            timer = asyncio.get_running_loop().call_later(delay, self.wake)
            await self._wake_event.wait()
            timer.cancel()

    async def _reconcile_with_backoff(self) -> None:
        try:
            await self._reconcile()
        except Exception as error:
            await asyncio.sleep(self._record_failure(error))
            self.wake()
        else:
            self._conflict_count = 0
            self._backoff.reset()

    def _record_failure(self, error: Exception) -> float:
        """Return the seconds until the next attempt. A write conflict is an error only if it persists."""
        if not isinstance(error, ApiError):
            return self._backoff.record_failure(error)
        self._conflict_count += error.is_conflict
        if error.is_conflict and self._conflict_count <= _MAX_CONFLICT_COUNT:
            return _DEBOUNCE_SECONDS * self._conflict_count
        return max(error.retry_after, self._backoff.record_failure(error))
