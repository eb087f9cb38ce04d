"""The current database transaction, and exclusive access to its session."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from stampbus.concurrency.context import create_stack_variable
from stampbus.concurrency.greenlet_bridge import wait_for
from stampbus.errors import StampbusError, TransportError
from stampbus.middleware.sessions.base import SessionAdapter, SessionFactory

T = TypeVar("T")


class Transaction:
    """A transaction, or a savepoint in one. As a context manager, it is the value of `variable`."""

    __slots__ = ("_is_locked", "_mutex", "_token", "_variable", "_waiters", "adapter", "factory", "is_open", "outer")

    def __init__(
        self,
        variable: "ContextVar[Transaction | None]",
        adapter: SessionAdapter,
        factory: SessionFactory | None = None,
        outer: "Transaction | None" = None,
    ) -> None:
        self.adapter: SessionAdapter | None = adapter
        """None after the transaction has ended. A task that was started inside it can outlive it."""
        self.factory = factory
        """None in `app.outbox()`."""
        self.outer = outer
        self.is_open = True
        """Whether a dispatch may begin in it. Those that have begun may still finish."""
        self._variable = variable
        self._is_locked = False
        self._waiters: list[Future[None]] = []
        self._mutex = threading.RLock()
        """Guards `_is_locked` and `_waiters`. It is never held while waiting."""

    def __enter__(self) -> None:
        self._token = self._variable.set(self)

    def __exit__(self, error_class: object, error: object, traceback: object) -> None:
        """Wait until running dispatches have released the session, so that its owner can commit."""
        self._variable.reset(self._token)
        if not self._close() and error_class is None:
            raise StampbusError("A task is still dispatching on this session. Await it before you leave app.outbox().")

    def run_exclusively(self, function: Callable[[SessionAdapter], T]) -> T:
        """Call `function` with the session lock, granted in FIFO order. A session allows no concurrent operations."""
        if (adapter := self.adapter) and adapter.is_thread_bound:
            return function(adapter)
        self._acquire_lock()
        try:
            if not (adapter := self.adapter):
                raise TransportError(
                    "The transaction ended while the dispatch was waiting for the session lock. Nothing was sent."
                )
            return function(adapter)
        finally:
            self._release_lock()

    def _acquire_lock(self) -> None:
        with self._mutex:
            if not self._is_locked:
                self._is_locked = True
                return
            self._waiters.append(waiter := Future[None]())
        try:
            wait_for(_wait_for_release(waiter))
        except BaseException:
            with self._mutex:
                if waiter.done():
                    self._release_lock()
                else:
                    self._waiters.remove(waiter)
            raise

    def _release_lock(self) -> None:
        with self._mutex:
            if self._waiters:
                self._waiters.pop(0).set_result(None)
            else:
                self._is_locked = False

    def _close(self) -> bool:
        """Return False if the session is still locked, because a plain `with` in a coroutine cannot wait."""
        self.is_open = False
        try:
            while True:
                with self._mutex:
                    if not self._is_locked:
                        self.adapter = None  # Under the mutex, so that no later waiter gets it.
                        return True
                self._acquire_lock()
                self._release_lock()
        except StampbusError:
            return False
        finally:
            self.adapter = None


current_transaction: ContextVar[Transaction | None] = create_stack_variable("stampbus.transaction")


def get_if_open(transaction: Transaction | None) -> Transaction | None:
    return transaction if transaction and transaction.is_open else None


def get_current_session() -> Any:
    transaction = get_if_open(current_transaction.get())
    return transaction and transaction.adapter and transaction.adapter.session


async def _wait_for_release(waiter: Future[None]) -> None:
    await asyncio.shield(asyncio.wrap_future(waiter))
