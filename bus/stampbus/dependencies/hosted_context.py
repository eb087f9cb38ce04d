"""Enters and exits an async context manager in one task of its own, on behalf of threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from threading import get_ident
from typing import Any

from stampbus.concurrency.greenlet_bridge import get_loop_result
from stampbus.errors import StampbusError


def get_exc_info(error: BaseException | None) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


def reject_running_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    if loop and loop is asyncio._get_running_loop():
        raise StampbusError(
            "dispatch() cannot wait for an async provider inside a running event loop. Use `await adispatch()`."
        )


class HostedContext:
    """Task groups, cancel scopes and context variable tokens require one task for both halves.

    If the task is cancelled, as when `asyncio.run` ends, it awaits `before_cancelled_exit` and exits without an error.
    Without that callback, the cancellation is an error, so that a transaction rolls back and its attempt fails.
    """

    def __init__(
        self,
        manager: AbstractAsyncContextManager[Any],
        loop: asyncio.AbstractEventLoop,
        context: Context,
        before_cancelled_exit: Callable[[], Any] | None = None,
    ) -> None:
        self.loop = loop
        self._exited: Future[None] = Future()
        self._manager = manager
        self._context = context
        self._before_cancelled_exit = before_cancelled_exit
        self._entered: Future[Any] = Future()
        self._exit_request: Future[BaseException | None] = Future()

    def __enter__(self) -> Any:
        reject_running_loop(self.loop)
        self.loop.call_soon_threadsafe(self._start_task)
        try:
            return get_loop_result(self._entered, self.loop)
        except BaseException as error:
            self._exit_request.set_result(error)  # After Ctrl-C, the task may still be entering.
            raise

    def __exit__(self, error_class: object, error: BaseException | None, traceback: object) -> None:
        self._exit_request.set_result(error)
        is_loop_stopped = not self.loop.is_running() and not self.loop.is_closed()
        # Another thread would race with the loop's own, which may be about to resume it.
        if is_loop_stopped and self._loop_thread_id == get_ident() and not self._exited.done():
            self._run_stopped_loop()
        if self._exited.done() or not self.loop.is_closed():
            get_loop_result(self._exited, self.loop)

    def cancel(self) -> None:
        """Call on the loop."""
        if not self.task.cancelling():
            self.task.cancel()

    def _run_stopped_loop(self) -> None:
        """After `run_until_complete`, as in a test's teardown, nothing else would resume the task."""
        if asyncio._get_running_loop() is None:
            self.loop.run_until_complete(self.task)
        else:
            with ThreadPoolExecutor(1) as executor:
                executor.submit(self._run_stopped_loop).result()

    def _start_task(self) -> None:
        self._loop_thread_id = get_ident()
        self.task = self.loop.create_task(self._run(), context=self._context)

    async def _run(self) -> None:
        try:
            self._entered.set_result(await self._manager.__aenter__())
        except BaseException as entry_error:
            self._entered.set_exception(entry_error)
            self._exited.set_result(None)
            return
        try:
            try:
                error = await asyncio.shield(asyncio.wrap_future(self._exit_request))
            except asyncio.CancelledError as cancellation:
                if not self._before_cancelled_exit:
                    await self._manager.__aexit__(*get_exc_info(cancellation))
                    raise StampbusError("An async provider was cancelled before its handler returned") from cancellation
                error = None
                with suppress(asyncio.CancelledError):
                    await self._before_cancelled_exit()
            await self._manager.__aexit__(*get_exc_info(error))
        except BaseException as exit_error:
            self._exited.set_exception(exit_error)
        else:
            self._exited.set_result(None)
