"""Closes Django's broken and expired connections around each unit of work, as Django does around each request.

Django keeps connections for each thread, so this runs on every thread that can execute a handler's code.
"""

import asyncio
import logging
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from typing import Any, TypeVar

from stampbus._internal.formatting import format_error
from stampbus.errors import ConfigError

logger = logging.getLogger("stampbus")

T = TypeVar("T")


def is_django_configured() -> bool:
    if "django.db" not in sys.modules:
        return False
    from django.conf import settings

    return bool(settings.configured)


def route_sync_to_async(executor: Executor) -> AbstractAsyncContextManager[object]:
    """Inside the block, `sync_to_async` and the async methods of Django's ORM run on `executor`."""
    from asgiref.sync import ThreadSensitiveContext

    try:
        return ThreadSensitiveContext(executor=executor)
    except TypeError:
        raise ConfigError(
            "With Django, `async def` handlers need asgiref 3.14 or later: pip install 'stampbus[django]'"
        ) from None


class ConnectionClosingPool(ThreadPoolExecutor):
    """In a Django project, each call is a unit of work."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if is_django_configured():
            return super().submit(_call_with_fresh_connections, function, *args, **kwargs)
        return super().submit(function, *args, **kwargs)


class _SyncToAsyncThread(ThreadPoolExecutor):
    """A unit of work is an attempt, because a cursor may stay open from one call to the next."""

    def __init__(self) -> None:
        super().__init__(1, "stampbus-sync-to-async")
        self._is_in_use = False

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if not self._is_in_use:
            self._is_in_use = True
            super().submit(_close_connections)
        return super().submit(function, *args, **kwargs)

    def end_attempt(self) -> None:
        if self._is_in_use:
            self._is_in_use = False
            super().submit(_close_connections)


class AttemptConnections:
    """The connections of one of a worker's executors: those of its thread, and of its own `sync_to_async` thread.

    On the process-wide `sync_to_async` thread, one attempt would close the connection that another is using.
    """

    def __init__(self) -> None:
        self._sync_to_async_thread = _SyncToAsyncThread()

    def bind_context(self, context: Context) -> None:
        """Route `sync_to_async` in `context` and its copies. That never ends, since tasks can outlive a handler."""
        entering = route_sync_to_async(self._sync_to_async_thread).__aenter__()
        with suppress(StopIteration):  # It never suspends, and this thread may have no event loop to await it.
            context.run(entering.send, None)

    def run_attempt(self, function: Callable[..., T], *args: Any) -> T:
        try:
            return function(*args) if asyncio._get_running_loop() else _call_with_fresh_connections(function, *args)
        finally:
            self._sync_to_async_thread.end_attempt()


def _call_with_fresh_connections(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    _close_connections()
    try:
        return function(*args, **kwargs)
    finally:
        _close_connections()


def _close_connections() -> None:
    """Close the connections of this thread that are broken, or older than CONN_MAX_AGE."""
    from django.db import connections

    for connection in connections.all(initialized_only=True):
        try:
            if not connection.in_atomic_block:  # A test may run a worker inside its own transaction.
                connection.close_if_unusable_or_obsolete()
        except Exception as error:
            logger.warning("Closing the Django connection %r failed: %s", connection.alias, format_error(error))
