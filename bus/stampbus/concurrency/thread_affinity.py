"""Keeps the blocking calls of async code on one thread, for a transaction that is bound to that thread.

While the pinned thread waits for an awaitable, it executes the blocking calls that the awaitable makes.
"""

import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from stampbus.concurrency.context import create_stack_variable

T = TypeVar("T")

ExecutorBinder = Callable[[Executor], AbstractAsyncContextManager[object]]
"""Makes a framework submit its own blocking calls to an executor."""


class _CallerExecutor(Executor):
    """Executes calls on the thread that is in `run_until_closed`."""

    def __init__(self) -> None:
        self.is_open = True
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self.is_open:
                raise RuntimeError("The handler that started this task has returned, and its transaction is ending")
            self._calls.put((future, partial(function, *args, **kwargs)))
        return future

    def close(self) -> None:
        with self._lock:
            self.is_open = False
            self._calls.put(None)

    def run_until_closed(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)


@dataclass(frozen=True)
class ThreadAffinity:
    thread_id: int
    bind_executor: ExecutorBinder
    executor: _CallerExecutor | None = None
    """Set in the context of the awaitable that the thread is waiting for."""

    def serve_while_waiting(self, awaitable: Awaitable[T], wait_for: Callable[[Awaitable[T]], T]) -> T:
        """Call on the pinned thread. `wait_for` blocks another thread, so that this one is free."""
        executor, waiter = _CallerExecutor(), ThreadPoolExecutor(1, "stampbus-waiter")

        async def await_with_executor() -> T:
            current_affinity.set(replace(self, executor=executor))
            async with self.bind_executor(executor):
                return await awaitable

        outcome = waiter.submit(copy_context().run, wait_for, await_with_executor())
        waiter.shutdown(wait=False)
        outcome.add_done_callback(lambda _: executor.close())
        executor.run_until_closed()
        return outcome.result()


current_affinity: ContextVar[ThreadAffinity | None] = create_stack_variable("stampbus.thread_affinity")


@contextmanager
def pin_current_thread(bind_executor: ExecutorBinder) -> Iterator[None]:
    token = current_affinity.set(ThreadAffinity(threading.get_ident(), bind_executor))
    try:
        yield
    finally:
        current_affinity.reset(token)


def find_pinned_executor() -> Executor | None:
    """A task can outlive the wait that it was started in."""
    affinity = current_affinity.get()
    return affinity.executor if affinity and affinity.executor and affinity.executor.is_open else None
