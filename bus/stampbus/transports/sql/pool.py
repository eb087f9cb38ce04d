"""A pool of idle connections, and the semaphore that limits how many are in use."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class PoolTimeoutError(Exception):
    pass


class Connection(Protocol):
    """In autocommit mode, so that a client that stalls between statements holds no lock."""

    def execute(self, statement: str, /, **parameters: object) -> list[Any]: ...

    def check_health(self) -> bool:
        """Called each time that the connection leaves the pool. Return False if it is unusable."""

    def close(self) -> None: ...


class Pool:
    def __init__(self) -> None:
        self._idle_connections: list[Connection] = []
        self._is_closed = False

    def acquire(self) -> Connection | None:
        """Return the most recently used connection. If it is unusable close all, since each check can take seconds."""
        if connection := self._pop_idle():
            if connection.check_health():
                return connection
            connection.close()
            self._close_idle()
        return None

    def release(self, connection: Connection) -> None:
        self._idle_connections.append(connection)
        if self._is_closed:
            self._close_idle()

    def close(self) -> None:
        """Connections that are in use are closed when they are released."""
        self._is_closed = True
        self._close_idle()

    def _close_idle(self) -> None:
        while connection := self._pop_idle():
            connection.close()

    def _pop_idle(self) -> Connection | None:
        try:
            return self._idle_connections.pop()
        except IndexError:
            return None


class FifoSemaphore:
    """Unlike threading.Semaphore, it cannot starve a lease renewal, and loses no permit to a KeyboardInterrupt."""

    def __init__(self, permit_count: int) -> None:
        self._permit_count = permit_count
        self._callers: dict[SimpleQueue[None], None] = {}
        """The wake-up queue of each caller, in order of arrival. The first `permit_count` hold a permit."""

    def run_with_permit(self, operation: Callable[[], T], timeout: float) -> T:
        caller: SimpleQueue[None] = SimpleQueue()
        try:
            self._callers[caller] = None
            if len(self._callers) > self._permit_count:
                self._wake_holders()
                with suppress(Empty):
                    caller.get(timeout=timeout)
                if caller not in self._get_holders():
                    raise PoolTimeoutError
            return operation()
        finally:
            # Inline, because a KeyboardInterrupt can be raised on entry to a method or a context manager.
            self._callers.pop(caller, None)
            if self._callers:
                self._wake_holders()

    def _wake_holders(self) -> None:
        for caller in self._get_holders():
            if caller.empty():
                caller.put(None)

    def _get_holders(self) -> list[SimpleQueue[None]]:
        return list(self._callers)[: self._permit_count]
