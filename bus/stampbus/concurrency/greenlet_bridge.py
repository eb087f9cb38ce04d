"""Lets one pipeline of plain functions serve both `dispatch` and `adispatch`.

Under `adispatch` the pipeline runs in a greenlet. To wait, the greenlet passes the pending future to the caller's task,
which resumes it when the future is done, so the event loop never blocks.
"""

import asyncio
import logging
import threading
import types
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import Context, ContextVar, copy_context
from copy import copy
from functools import cache, partial
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

from stampbus._internal.fork import call_after_fork
from stampbus.concurrency.context import create_stack_variable
from stampbus.concurrency.django_connections import ConnectionClosingPool
from stampbus.concurrency.thread_affinity import current_affinity, find_pinned_executor
from stampbus.concurrency.threads import MonitoredThread, find_monkey_patcher
from stampbus.errors import StampbusError

logger = logging.getLogger("stampbus")

T = TypeVar("T")

_MAX_IDLE_GREENLETS = 16
_SHIELD_SECONDS = 10
_LOOP_CHECK_SECONDS = 1
_ISOLATED_DEPTH = -1
"""The depth of the calls that are made from `create_isolated_context`."""


class _Bridge(greenlet):
    """A reusable greenlet, because starting a greenlet costs as much as a dispatch."""

    # False while a coroutine runs inside it: plain calls made by that coroutine must not suspend it.
    is_suspendable = True

    def __init__(self) -> None:
        self.calls: list[Callable[[], Any]] = []
        self.results: list[Any] = []
        super().__init__(partial(_run_calls, self.calls, self.results))

    def resume(self, *error: BaseException | None) -> Any:
        # An eager task takes its first step in its creator's greenlet, and the rest in the loop's.
        self.parent = getcurrent()
        request = self.switch(*error)
        if self.dead:
            raise request  # GreenletExit is returned, unlike any other exception.
        return request


class _GreenletPool(threading.local):
    def __init__(self) -> None:
        self.idle: list[_Bridge] = []


class _ThreadCall:
    """A call that `run_blocking` moved from an event loop to a thread. Its awaitables run on that loop."""

    def __init__(self, outer: "_ThreadCall | None") -> None:
        self.loop = asyncio.get_running_loop()
        self.depth: int = outer.depth + 1 if outer and not outer.has_ended else 0
        self.is_cancelled: bool = False
        self.has_ended: bool = False
        self.task_future: Future[Any] | None = None


_current_thread_call: ContextVar[_ThreadCall | None] = create_stack_variable("stampbus.thread_call")
_greenlet_pool = _GreenletPool()


def is_in_greenlet() -> bool:
    # A thread that has called `getcurrent` takes a global mutex of greenlet's as it exits. A child that is forked just
    # then inherits the mutex locked, and its own threads can never exit. So threads without a loop do not call it.
    if asyncio._get_running_loop() is None:
        return False
    current = getcurrent()
    return type(current) is _Bridge and current.is_suspendable


async def run_in_greenlet(function: Callable[..., T], *args: Any) -> T:
    """Call a plain function that may use `wait_for` and `run_blocking`."""
    idle_bridges = _greenlet_pool.idle
    bridge = idle_bridges.pop() if idle_bridges else _Bridge()
    bridge.gr_context = copy_context()
    bridge.calls.append(partial(function, *args))
    request = bridge.resume()
    while not bridge.results:
        # Caught in this frame, because a GeneratorExit from an awaited future closes every generator below it.
        try:
            await _yield_to_task(request)
        except BaseException as error:
            request = bridge.resume(error)
        else:
            request = bridge.resume(None)
    result: T = bridge.results.pop()
    if len(idle_bridges) < _MAX_IDLE_GREENLETS:
        bridge.gr_context = None
        idle_bridges.append(bridge)
    return result


def wait_for(awaitable: Awaitable[T]) -> T:
    """`await`, for middleware: works under `dispatch`, under `adispatch` and in a worker."""
    if asyncio._get_running_loop() is None:
        return _wait_from_thread(awaitable)
    bridge = getcurrent()
    if type(bridge) is _Bridge and bridge.is_suspendable:
        return _drive_awaitable(awaitable, bridge)
    _discard_awaitable(awaitable)
    raise StampbusError("dispatch() cannot wait for async code inside a running event loop. Use `await adispatch()`.")


def run_blocking(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a blocking `function`: on a pool thread under `adispatch`, and otherwise on the current thread."""
    if not is_in_greenlet():
        return function(*args, **kwargs)
    thread_call, context = _ThreadCall(_current_thread_call.get()), copy_context()
    context.run(_current_thread_call.set, thread_call)
    try:
        call = partial(context.run, function, *args, **kwargs)
        executor = find_pinned_executor() or _get_thread_pool(thread_call.depth)
        get_result = wait_for(thread_call.loop.run_in_executor(executor, _capture_outcome, call))
        return get_result()
    except asyncio.CancelledError:
        thread_call.is_cancelled = True
        if thread_call.task_future:
            thread_call.task_future.cancel()
        raise
    finally:
        thread_call.has_ended = True


def run_shielded(function: Callable[[], T]) -> T:
    """Call `function` so that cancelling the caller's task, however often, takes effect only when it has returned.

    A `function` that still runs `_SHIELD_SECONDS` after the first cancellation is cancelled itself.
    """
    context = copy_context()
    if thread_call := copy(_current_thread_call.get()):
        thread_call.is_cancelled = False
        context.run(_current_thread_call.set, thread_call)
    if not is_in_greenlet():
        return context.run(function)
    loop, task, cancellation = asyncio.get_running_loop(), None, None
    while not task or not task.done() or task.cancelled():
        if not task or task.cancelled():  # `_capture_outcome` raises nothing, so a cancelled task had not started.
            task = loop.create_task(run_in_greenlet(_capture_outcome, function), context=context)
        try:
            wait_for(asyncio.wait([task]))
        except asyncio.CancelledError as error:
            if not cancellation:
                loop.call_later(_SHIELD_SECONDS, task.cancel)
            cancellation = error
    if cancellation:
        raise cancellation
    get_result: Callable[[], T] = task.result()
    return get_result()


def create_isolated_context() -> Context:
    """Return an empty context with its own thread pool, for a task that callers at any nesting depth wait for."""
    context, thread_call = Context(), _ThreadCall(None)
    thread_call.depth = _ISOLATED_DEPTH - 1
    context.run(_current_thread_call.set, thread_call)
    return context


def raise_if_cancelled() -> None:
    """Raise CancelledError on a pool thread whose calling task was cancelled. Call before an irreversible step."""
    thread_call = _current_thread_call.get()
    if thread_call and thread_call.is_cancelled and asyncio._get_running_loop() is None:
        raise asyncio.CancelledError


def yield_to_event_loop() -> None:
    """Let other tasks run during a long computation. Outside a greenlet, do nothing."""
    if is_in_greenlet():
        wait_for(asyncio.sleep(0))


def get_background_loop() -> asyncio.AbstractEventLoop:
    """Return the loop that runs async handlers for sync callers. It persists, so clients bound to it stay usable."""
    with _loop_lock:
        if _start_loop().is_closed():
            _start_loop.cache_clear()
        return _start_loop()


def get_target_loop() -> asyncio.AbstractEventLoop:
    """Return the loop on which `wait_for` runs the caller's awaitables."""
    if loop := asyncio._get_running_loop():
        return loop
    thread_call = _current_thread_call.get()
    return thread_call.loop if thread_call and thread_call.loop.is_running() else get_background_loop()


def get_loop_result(future: Future[T], loop: asyncio.AbstractEventLoop) -> T:
    """Block until `loop` has completed `future`. Raise StampbusError if `loop` is closed before that."""
    while True:
        try:
            future.exception(_LOOP_CHECK_SECONDS)
        except TimeoutError:
            if loop.is_closed() and not future.done():
                raise StampbusError("The event loop was closed while a thread was waiting for it.") from None
        else:
            return future.result()


def _run_calls(calls: list[Callable[[], Any]], results: list[Any]) -> None:
    """Between calls this references neither its greenlet nor a result, so both can be garbage-collected."""
    while True:
        results.append(calls.pop()())
        getcurrent().parent.switch()  # type: ignore[union-attr]


@types.coroutine
def _yield_to_task(request: object) -> Generator[Any, Any, None]:
    yield request


def _drive_awaitable(awaitable: Awaitable[T], bridge: _Bridge) -> T:
    iterator: Any = awaitable if type(awaitable) is types.CoroutineType else awaitable.__await__()
    bridge.is_suspendable = False
    try:
        request = iterator.send(None)
        while True:
            error = bridge.parent.switch(request)  # type: ignore[union-attr]
            request = iterator.send(None) if error is None else iterator.throw(error)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        bridge.is_suspendable = True


def _wait_from_thread(awaitable: Awaitable[T]) -> T:
    if library := find_monkey_patcher("threading"):
        _discard_awaitable(awaitable)
        raise StampbusError(
            f"dispatch() cannot run async code, because {library} has monkey-patched `threading` and the event loop "
            "needs an operating system thread. Use a `def` handler, or route the message to a transport."
        )
    if (affinity := current_affinity.get()) and affinity.thread_id == threading.get_ident():
        return affinity.serve_while_waiting(awaitable, _wait_from_thread)
    thread_call, loop = _current_thread_call.get(), get_target_loop()
    # Separate from the task's result, which is lost if the awaitable cancels its own task and then returns.
    outcome: Future[Callable[[], T]] = Future()

    def run_awaitable() -> None:
        get_result = _capture_outcome(lambda: wait_for(awaitable))
        with suppress(InvalidStateError):
            outcome.set_result(get_result)

    task_future = asyncio.run_coroutine_threadsafe(run_in_greenlet(run_awaitable), loop)
    task_future.add_done_callback(lambda _: outcome.cancel())
    if thread_call:
        thread_call.task_future = task_future
    try:
        return get_loop_result(outcome, loop)()
    except CancelledError:
        raise_if_cancelled()
        raise


def _discard_awaitable(awaitable: Awaitable[object]) -> None:
    if isinstance(awaitable, types.CoroutineType):
        awaitable.close()


def _capture_outcome(function: Callable[[], T]) -> Callable[[], T]:
    """Call `function`, and return a callable that returns its result or raises its exception.

    This passes an outcome between threads: a future cannot hold StopIteration, and SystemExit would stop its loop.
    """
    try:
        result = function()
    except BaseException as error:

        def raise_error(error: BaseException = error) -> T:
            raise error

        return raise_error
    return lambda: result


@cache
def _get_thread_pool(depth: int) -> ThreadPoolExecutor:
    # A pool for each depth, or threads that wait for nested calls could leave none to run them.
    return ConnectionClosingPool(256, thread_name_prefix="stampbus-blocking")


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ConnectionClosingPool(thread_name_prefix="asyncio"))
    MonitoredThread(target=partial(_run_loop, loop), name="stampbus-loop").start()
    return loop


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    """All handlers share `loop`, so it resumes after `loop.stop()`, SystemExit and KeyboardInterrupt."""
    with closing(loop):
        while True:
            try:
                loop.run_forever()
            except (SystemExit, KeyboardInterrupt) as error:
                logger.warning("A task or callback raised %r. The event loop continues.", error)


@call_after_fork
def _reset_after_fork() -> None:
    global _loop_lock
    _loop_lock = threading.Lock()
    _get_thread_pool.cache_clear()
    _start_loop.cache_clear()
    if isinstance(current := getcurrent(), _Bridge):
        current.is_suspendable = False


_loop_lock = threading.Lock()
