"""redis-py's connection pools behind one blocking interface: one for threads, and one for each event loop.

Commands go through `Connection`, not the `Redis` class. That class cannot say whether a failed command was written
to the socket, nor run WAIT on the connection that made the write.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import hiredis
import redis
import redis.asyncio
from redis import exceptions

from stampbus.concurrency.greenlet_bridge import wait_for

Argument = bytes | str | int
Command = tuple[Argument, ...]
Execute = Callable[[Sequence[Command]], list[Any]]
"""Pipelines commands on one connection and returns a reply for each. An error reply is returned, not raised."""

T = TypeVar("T")

# Firewalls drop idle connections without notifying either end, and a send on one would have an unknown outcome.
MAX_IDLE_SECONDS = 15.0
_TRUSTED_IDLE_SECONDS = 0.01
_TIMEOUT_GRACE_SECONDS = 0.1

# redis-py raises the last two as connection errors, although they are replies to a command that did not run.
_ERROR_REPLIES = (exceptions.ResponseError, exceptions.AuthenticationError, exceptions.BusyLoadingError)


class ConnectError(exceptions.RedisError):
    """No connection could be opened, so no command was sent."""


class NoReplyError(exceptions.RedisError):
    """The connection failed after a command was written, so the command may have run."""


class PoolTimeoutError(exceptions.RedisError):
    """All `max_connections` connections stayed in use."""


class Pool(ABC):
    """The connections to one server."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._user_count = 0
        self._is_closed = False
        self._last_used_at: dict[object, float] = {}

    def run(self, operation: Callable[[Execute], T]) -> T:
        """Call `operation` with exclusive use of one connection."""
        try:
            with self._lock:
                self._user_count += 1
            connection = self._acquire_or_raise()
            try:
                return operation(partial(self._execute_or_raise, connection))
            finally:
                self._last_used_at[connection] = time.monotonic()
                self._release(connection)
        finally:
            with self._lock:
                self._user_count -= 1
            if self._is_closed:
                self.close()

    def close(self) -> None:
        """Disconnect as soon as no operation is running."""
        with self._lock:
            self._is_closed = True
            if self._user_count <= 0:
                self._disconnect()

    def _get_idle_seconds(self, connection: object) -> float:
        now = time.monotonic()
        return now - self._last_used_at.get(connection, now)

    def _acquire_or_raise(self) -> Any:
        try:
            return self._acquire()
        except _ERROR_REPLIES:
            raise
        except exceptions.RedisError as error:
            if str(error).startswith("No connection available"):
                raise PoolTimeoutError("timed out waiting for one of the max_connections connections") from None
            raise ConnectError(str(error)) from None

    def _execute_or_raise(self, connection: Any, commands: Sequence[Command]) -> list[Any]:
        try:
            return self._execute(connection, [b"".join(map(_pack_command, commands))], len(commands))
        except _ERROR_REPLIES:
            raise
        except exceptions.RedisError as error:
            raise NoReplyError(f"the connection was lost or timed out: {error}") from None

    @abstractmethod
    def _acquire(self) -> Any: ...

    @abstractmethod
    def _execute(self, connection: Any, request: list[bytes], reply_count: int) -> list[Any]: ...

    @abstractmethod
    def _release(self, connection: Any) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...


class ThreadPool(Pool):
    def __init__(self, settings: dict[str, Any], *, use_tls: bool, timeout: float, max_connections: int) -> None:
        super().__init__()
        self._pool: Any = redis.BlockingConnectionPool(  # type: ignore[no-untyped-call]
            max_connections=max_connections,
            timeout=timeout / 2,
            connection_class=redis.SSLConnection if use_tls else redis.Connection,
            socket_timeout=timeout,
            **settings,
        )

    def _acquire(self) -> Any:
        connection = self._pool.get_connection()
        if self._get_idle_seconds(connection) > MAX_IDLE_SECONDS:
            del self._last_used_at[connection]
            connection.disconnect()
            self._pool.release(connection)
            return self._acquire()
        return connection

    def _execute(self, connection: Any, request: list[bytes], reply_count: int) -> list[Any]:
        replies: list[Any] = []
        try:
            connection.send_packed_command(request)
            for _ in range(reply_count):
                try:
                    replies.append(connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error)
        except BaseException:
            # An unread reply would be returned to the next command.
            connection.disconnect()
            raise
        return replies

    def _release(self, connection: Any) -> None:
        self._pool.release(connection)

    def _disconnect(self) -> None:
        self._pool.disconnect()


class EventLoopPool(Pool):
    """For use under `adispatch`, on the loop that created it. The send coalescer uses one connection at a time."""

    def __init__(self, settings: dict[str, Any], *, use_tls: bool, timeout: float) -> None:
        super().__init__()
        self._timeout = timeout
        self._pool: Any = redis.asyncio.ConnectionPool(
            connection_class=redis.asyncio.SSLConnection if use_tls else redis.asyncio.Connection,
            socket_timeout=None,
            **settings,
        )
        self._finalizer: AsyncIterator[None] | None = None
        self._reserved_connection: Any = None

    def _acquire(self) -> Any:
        """Reuse the last connection if it just got a reply. That saves the health check of redis-py's pool."""
        connection, self._reserved_connection = self._reserved_connection, None
        if connection and connection.is_connected and self._get_idle_seconds(connection) < _TRUSTED_IDLE_SECONDS:
            return connection
        return wait_for(self._run_with_timeout(self._check_out(connection)))

    async def _check_out(self, previous_connection: Any) -> Any:
        if not self._finalizer:
            self._finalizer = _disconnect_when_finalized(self._pool)
            await anext(self._finalizer)
        if previous_connection:
            if self._get_idle_seconds(previous_connection) > MAX_IDLE_SECONDS:
                await previous_connection.disconnect(nowait=True)
            await self._pool.release(previous_connection)
            # A loop that was stopped or blocked needs two iterations to see that the server closed a connection.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
        return await self._pool.get_connection()

    def _execute(self, connection: Any, request: list[bytes], reply_count: int) -> list[Any]:
        return wait_for(self._run_with_timeout(self._execute_async(connection, request, reply_count)))

    async def _execute_async(self, connection: Any, request: list[bytes], reply_count: int) -> list[Any]:
        replies: list[Any] = []
        try:
            await connection.send_packed_command(request)
            for _ in range(reply_count):
                try:
                    replies.append(await connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error)
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return replies

    async def _run_with_timeout(self, awaitable: Awaitable[T]) -> T:
        """The grace period lets a loop that was blocked past the timeout read a reply that arrived in time."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(None) as scope:
                timer = loop.call_later(self._timeout, lambda: scope.reschedule(loop.time() + _TIMEOUT_GRACE_SECONDS))
                try:
                    return await awaitable
                finally:
                    timer.cancel()
        except TimeoutError:
            raise exceptions.TimeoutError(f"no reply within {self._timeout:g} s") from None

    def _release(self, connection: Any) -> None:
        previous_connection, self._reserved_connection = self._reserved_connection, connection
        if previous_connection:
            wait_for(previous_connection.disconnect(nowait=True))
            wait_for(self._pool.release(previous_connection))

    def _disconnect(self) -> None:
        self._finalizer = None


async def _disconnect_when_finalized(pool: redis.asyncio.ConnectionPool) -> AsyncIterator[None]:
    """asyncio finalizes a generator on its own loop, when any thread drops it or when `asyncio.run` ends."""
    try:
        yield
    finally:
        with suppress(exceptions.RedisError):
            await pool.disconnect()


def _pack_command(command: Command) -> bytes:
    # hiredis segfaults if a signal handler raises, as on Ctrl-C, while it formats an integer.
    if int in map(type, command):
        command = tuple(b"%d" % argument if type(argument) is int else argument for argument in command)
    packed: bytes = hiredis.pack_command(command)  # type: ignore[arg-type]
    return packed
