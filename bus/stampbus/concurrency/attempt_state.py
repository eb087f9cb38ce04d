"""Confines what a handler raises or cancels in a worker to that handler's call."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident
from typing import Any

from stampbus.concurrency.context import create_stack_variable
from stampbus.errors import StampbusError


class HandlerCall:
    __slots__ = ("attempt_id", "thread_id")

    attempt_id: object
    thread_id: int | None
    """The thread that called the handler, or None once the handler has returned."""


current_caller: "ContextVar[AttemptState | HandlerCall | None]" = create_stack_variable("stampbus.caller")
"""In a worker: the state in middleware, and the call in a handler. Callbacks and subtasks inherit the value."""


class AttemptState:
    """The attempt that an executor is running. An executor reuses the object, since binding a new one is costly."""

    __slots__ = ("_attempt_id", "_handler_call", "has_timed_out", "timeout_error", "timeout_started_at")

    def __init__(self) -> None:
        self._attempt_id = object()
        self._handler_call: HandlerCall | None = None
        self.timeout_started_at = 0.0
        self.timeout_error: StampbusError | None = None
        """Set when the task is cancelled for `handler_timeout` or with its job, until a handler has failed with it."""
        self.has_timed_out = False

    @property
    def is_in_handler(self) -> bool:
        return self._is_running_here(self._handler_call)

    def begin_attempt(self) -> float:
        """Return the start time."""
        self._attempt_id = object()
        started_at = self.timeout_started_at = time.monotonic()
        return started_at

    def begin_handler_call(self) -> HandlerCall:
        call = self._handler_call = HandlerCall()
        call.attempt_id, call.thread_id = self._attempt_id, get_ident()
        return call

    def restart_timeout(self) -> None:
        self.timeout_started_at, self.timeout_error = time.monotonic(), None

    def record_timeout(self, error: StampbusError) -> None:
        self.timeout_error, self.has_timed_out = error, True

    def allows_cancellation(self) -> bool:
        """Return whether the caller, which is on the event loop, may cancel the task of this attempt."""
        caller = current_caller.get()
        if caller is self or self._is_running_here(caller):
            return True  # Typically `asyncio.timeout` in a middleware or in the handler.
        if not self._is_running_here(self._handler_call):
            return False
        if isinstance(caller, HandlerCall) and caller.thread_id is None:
            # A finished handler started the caller. Only its background tasks may cancel, and only later messages.
            return caller.attempt_id is not self._attempt_id and bool(asyncio.current_task())
        return True

    def _is_running_here(self, call: object) -> bool:
        return isinstance(call, HandlerCall) and call.attempt_id is self._attempt_id and call.thread_id == get_ident()


@contextmanager
def suspend_timeout() -> Iterator[None]:
    """In a worker, disable `handler_timeout` inside the block, and restart it afterwards."""
    if not isinstance(state := current_caller.get(), AttemptState):
        yield
        return
    state.timeout_started_at = math.inf
    try:
        yield
    finally:
        state.restart_timeout()


class AttemptTask(asyncio.Task[None]):
    """Ignores a cancellation that would interrupt the worker, or the commit or sends that follow a handler."""

    attempt_state: AttemptState | None = None
    listener_call: HandlerCall | None = None

    def cancel(self, msg: Any = None) -> bool:
        if self.listener_call:
            if current_caller.get() is not self.listener_call:
                return False
        elif not self.attempt_state or not self.attempt_state.allows_cancellation():
            return False
        if asyncio.current_task(self.get_loop()) is self:
            # It takes effect at the next suspension, which may come after the handler has returned. Check again then.
            self.get_loop().call_soon(self.cancel, msg)
            return True
        return super().cancel(msg)

    def cancel_for_timeout(self) -> None:
        super().cancel()


def call_cancellable(function: Callable[..., None], *arguments: object) -> None:
    """Let `function` cancel the executor's task while it runs, as `asyncio.timeout` does. Call in a copied context."""
    if not (loop := asyncio._get_running_loop()) or not isinstance(task := asyncio.current_task(loop), AttemptTask):
        return function(*arguments)
    call = task.listener_call = HandlerCall()
    call.attempt_id = call.thread_id = None
    current_caller.set(call)
    try:
        return function(*arguments)
    finally:
        task.listener_call = None
