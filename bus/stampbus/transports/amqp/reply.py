"""The result of an operation on an I/O thread, which threads and tasks can wait for."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from stampbus.concurrency.greenlet_bridge import is_in_greenlet, wait_for
from stampbus.errors import TransportError


class ChannelError(TransportError):
    """The broker closed a channel with the AMQP reply code `code`."""

    def __init__(self, reason: str, code: int = 0) -> None:
        super().__init__(reason)
        self.code = code


class Reply:
    """A future on which the first outcome wins.

    Unlike `concurrent.futures.Future` it has no shared lock, which KeyboardInterrupt could leave held.
    """

    def __init__(self) -> None:
        self.is_request_sent = False
        self._outcomes: list[tuple[Any, str | None, int]] = []
        self._callbacks: list[Callable[[], object]] = []

    @property
    def is_done(self) -> bool:
        return bool(self._outcomes)

    def set_result(self, result: object = None) -> None:
        self._outcomes.append((result, None, 0))
        self._run_callbacks()

    def set_error(self, reason: str, code: int = 0) -> None:
        self._outcomes.append((None, reason, code))
        self._run_callbacks()

    def get_result(self) -> Any:
        result, reason, code = self._outcomes[0]
        if reason is not None:
            raise ChannelError(reason, code) if code else TransportError(reason)
        return result

    def wait_until_done(self, timeout: float) -> bool:
        """Return False after `timeout` seconds. Under `adispatch`, only the calling task is suspended."""
        if not self._outcomes and timeout > 0:
            if is_in_greenlet():
                self._suspend_task(timeout)
            else:
                self._block_thread(timeout)
        return bool(self._outcomes)

    def _block_thread(self, timeout: float) -> None:
        lock = threading.Lock()
        lock.acquire()
        self._callbacks.append(lock.release)
        if not self._outcomes:
            lock.acquire(timeout=timeout)

    def _suspend_task(self, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._callbacks.append(partial(loop.call_soon_threadsafe, _resolve_future, future))
        if not self._outcomes:
            timer = loop.call_later(timeout, _resolve_future, future)
            try:
                wait_for(future)
            finally:
                timer.cancel()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            # IndexError: another thread took the last callback. RuntimeError: the waiter's event loop is closed.
            with suppress(IndexError, RuntimeError):
                self._callbacks.pop()()


def _resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
