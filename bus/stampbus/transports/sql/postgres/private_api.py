"""All that reaches past psycopg's public API. pyproject.toml caps psycopg at the minor version that this was tested on.

Read deadlines: libpq has no read timeout, and keepalives do not detect a proxy that acknowledges but does not forward.

OpenSSL after a fork: OpenSSL frees a thread's state under one global lock, after Python has seen the thread end. A
child that is forked just then inherits the lock held, and its first connection blocks indefinitely. So that state is
freed earlier, while the thread has the GIL, which a fork needs too.
"""

import ctypes
import select
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.waiting import Wait

from stampbus.transports.sql.deadline import get_remaining_seconds

T = TypeVar("T")

_MIN_WAIT_SECONDS = 0.1


class ReadTimeoutError(psycopg.OperationalError):
    """The statement is still active, so the connection must be closed."""


class DeadlineConnection(psycopg.Connection[Any]):
    def wait(self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        """Replaces psycopg's, which has no deadline, and after a KeyboardInterrupt waits for the server again."""
        timeout = get_remaining_seconds()
        deadline = time.monotonic() + timeout
        try:
            event = next(gen)
            while True:
                # Past the deadline, continue only while bytes keep arriving.
                now = time.monotonic()
                deadline = max(deadline, now + _MIN_WAIT_SECONDS)
                if not self.wait_for_socket(deadline - now, select.POLLOUT if event & Wait.W else select.POLLIN):
                    raise ReadTimeoutError("the server did not answer in time")
                if time.monotonic() > deadline:
                    deadline = time.monotonic() + timeout  # This thread was suspended, and not the server.
                event = gen.send(event)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def wait_for_socket(self, timeout: float, event: int = select.POLLIN) -> bool:
        poller = select.poll()
        poller.register(self.fileno(), event)
        return bool(poller.poll(timeout * 1000))


def _find_thread_stop() -> Callable[[], object] | None:
    """Through psycopg's extension, because its wheel bundles an OpenSSL. PyDLL keeps the GIL during a call."""
    try:
        return ctypes.PyDLL(sys.modules[pq.PGconn.__module__].__file__).OPENSSL_thread_stop
    except (OSError, AttributeError):
        return None  # psycopg without its extension, or libpq without OpenSSL.


_thread_stop = _find_thread_stop()
_thread_state = threading.local()


class _ThreadFinalizer:
    """Lives as long as its thread. Not weakref.finalize, whose exit hook fails if a thread ends while it runs."""

    def __init__(self) -> None:
        # The module's globals may be cleared before the interpreter deletes this object.
        self._get_thread_id, self._thread_stop = threading.get_ident, _thread_stop
        self._thread_id = threading.get_ident()

    def __del__(self) -> None:
        # A forked child deletes the finalizers of the threads that it did not inherit.
        if self._thread_stop and self._thread_id == self._get_thread_id():
            self._thread_stop()


def register_openssl_cleanup() -> None:
    """Call on every thread that uses libpq."""
    if not hasattr(_thread_state, "finalizer"):
        _thread_state.finalizer = _ThreadFinalizer()
