"""No handler can end its worker or the event loop, or make a handler that has finished run again."""

import asyncio
import os
import signal
import sys
import threading
import time
import weakref

import pytest
from greenlet import GreenletExit

from stampbus import App, DispatchAfterCurrentBusStamp, TransportNamesStamp, wait_for
from stampbus.worker import StopReason
from tests.support.apps.simple import Order, Receipt, create_queued_app, get_depth, run_worker, sync_and_async


class CustomBaseException(BaseException):
    pass


BASE_EXCEPTIONS = pytest.mark.parametrize(
    "create_error",
    [
        SystemExit,
        KeyboardInterrupt,
        GeneratorExit,
        GreenletExit,
        asyncio.CancelledError,
        CustomBaseException,
        pytest.param(lambda: BaseExceptionGroup("group", [SystemExit()]), id="BaseExceptionGroup"),
    ],
)


def create_raising_handler(origin, create_error):
    def raise_error(message):
        raise create_error()

    async def raise_in_coroutine(message):
        raise create_error()

    async def raise_in_subtask(message):
        try:
            await asyncio.create_task(raise_in_coroutine(message))
        finally:
            await asyncio.sleep(0)

    return {"def": raise_error, "async": raise_in_coroutine, "subtask": raise_in_subtask}[origin]


def cancel_all_tasks():
    for task in asyncio.all_tasks():
        task.cancel()


def get_error_classes(app):
    return [failure.error_class for failure in app.failures.find()]


def run_to_limit(app, limit, **options):
    assert run_worker(app, limit=limit, **options) is StopReason.MESSAGE_LIMIT
    assert get_depth(app)[:3] == (0, 0, 0)


@BASE_EXCEPTIONS
@pytest.mark.parametrize("origin", ["def", "async", "subtask"])
@pytest.mark.parametrize("is_deferred", [False, True], ids=["received", "deferred"])
def test_base_exception_fails_only_its_handler(create_error, origin, is_deferred):
    app, calls = create_queued_app(retry={"max_retries": 1}, routing={"tests.support.apps.simple.Order": "async"}), []

    @app.handler(priority=1)
    async def handle_order(message: Order):
        calls.append(message)
        await app.adispatch(Receipt(), DispatchAfterCurrentBusStamp())

    @app.handler(priority=1)
    async def handle_receipt(message: Receipt):
        calls.append(message)

    app.handler(create_raising_handler(origin, create_error), handles=Receipt if is_deferred else Order)
    app.dispatch(Order())
    run_to_limit(app, 2)
    assert calls == [Order(), Receipt()]
    error = create_error()
    assert get_error_classes(app) == [type(getattr(error, "exceptions", [error])[0]).__name__]


@BASE_EXCEPTIONS
def test_callback_exception_and_loop_stop_fail_no_message(create_error):
    app, handled = create_queued_app(), []

    @app.handler
    async def handle(message: Order):
        asyncio.get_running_loop().call_soon(create_raising_handler("def", create_error), message)
        await asyncio.sleep(0)
        asyncio.get_running_loop().stop()
        await asyncio.sleep(0)
        handled.append(message.number)

    app.dispatch_many(map(Order, range(4)))
    run_to_limit(app, 4, concurrency=2)
    assert sorted(handled) == [0, 1, 2, 3]


CANCELLATIONS = {
    "immediately": lambda loop, task: task.cancel(),
    "all_tasks": lambda loop, task: cancel_all_tasks(),
    "call_soon": lambda loop, task: loop.call_soon(task.cancel),
    "call_later": lambda loop, task: loop.call_later(0.002, task.cancel),
    "all_tasks_later": lambda loop, task: loop.call_later(0.002, cancel_all_tasks),
    "weak_reference": lambda loop, task: loop.call_soon(lambda ref: ref() and ref().cancel(), weakref.ref(task)),
    "other_thread": lambda loop, task: threading.Timer(0.002, loop.call_soon_threadsafe, [task.cancel]).start(),
}


@pytest.mark.parametrize("cancel", CANCELLATIONS.values(), ids=CANCELLATIONS)
@pytest.mark.parametrize("next_step", ["message", "middleware", "def_handler"])
def test_cancellation_after_handler_return_is_ignored(cancel, next_step):
    middleware_names = ["suspend"] if next_step == "middleware" else []
    app, calls = (
        create_queued_app(retry={"max_retries": 0}, buses={"default": {"middleware": middleware_names}}),
        [],
    )

    @app.middleware(name="suspend")
    def suspend_afterwards(envelope, call_next):
        envelope = call_next(envelope)
        wait_for(asyncio.sleep(0.01))
        return envelope

    @app.handler(priority=1)
    async def cancel_own_task(message: Order):
        calls.append(message)
        cancel(asyncio.get_running_loop(), asyncio.current_task())

    @app.handler
    async def suspend(message: Receipt):
        await asyncio.sleep(0.02)
        calls.append(message)

    if next_step == "def_handler":
        app.handler(lambda message: None, handles=Order)
    app.dispatch_many([Order(), Receipt()] * 2)
    run_to_limit(app, 4)
    assert (calls, get_error_classes(app)) == ([Order(), Receipt()] * 2, [])


def test_finished_handler_cannot_cancel_next_handler():
    app = create_queued_app(retry={"max_retries": 0})

    @app.handler(priority=1)
    async def cancel_later(message: Order):
        asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    @app.handler
    async def suspend(message: Order):
        await asyncio.sleep(0.01)

    app.dispatch(Order())
    run_to_limit(app, 1)
    assert get_error_classes(app) == []


@pytest.mark.parametrize("cancel", CANCELLATIONS.values(), ids=CANCELLATIONS)
def test_running_handler_can_be_cancelled(cancel):
    app = create_queued_app(retry={"max_retries": 0})

    @app.handler
    async def handle(message: Order):
        cancel(asyncio.get_running_loop(), asyncio.current_task())
        await asyncio.Event().wait()

    app.dispatch_many([Order()] * 2)
    run_to_limit(app, 2)
    assert get_error_classes(app) == ["CancelledError"] * 2


def test_background_task_can_cancel_later_handler():
    app, handler_tasks, background_tasks = create_queued_app(retry={"max_retries": 0}), asyncio.Queue(), []

    async def cancel_next_handler():
        (await handler_tasks.get()).cancel()

    @app.handler
    async def start_background_task(message: Order):
        background_tasks.append(asyncio.create_task(cancel_next_handler()))

    @app.handler
    async def hang(message: Receipt):
        handler_tasks.put_nowait(asyncio.current_task())
        await asyncio.Event().wait()

    app.dispatch_many([Order(), Receipt()])
    run_to_limit(app, 2)
    assert get_error_classes(app) == ["CancelledError"]


def test_system_exit_in_deferred_handler_does_not_repeat_batch():
    transports = {"async": {"dsn": "in-memory://", "retry_strategy": {"max_retries": 0}, "batch": {"size": 2}}}
    app, batches = create_queued_app(transports=transports, routing={"tests.support.apps.simple.Order": "async"}), []

    @app.handler
    def handle_orders(messages: list[Order]):
        batches.append(messages)
        app.dispatch(Receipt(), DispatchAfterCurrentBusStamp())

    app.handler(create_raising_handler("def", SystemExit), handles=Receipt)
    app.dispatch_many([Order(1), Order(2)])
    run_to_limit(app, 2)
    assert (batches, get_error_classes(app)) == ([[Order(1), Order(2)]], ["SystemExit"])


def test_asyncio_timeout_works_in_middleware_handler_and_nested_dispatch():
    config = {"buses": {"default": {"middleware": ["timeout"]}}, "routing": {}}
    app, timeout_origins = create_queued_app(**config), []

    async def time_out(origin, awaitable):
        try:
            async with asyncio.timeout(0.005):
                await awaitable
        except TimeoutError:
            timeout_origins.append(origin)

    @app.middleware(name="timeout")
    def time_out_afterwards(envelope, call_next):
        envelope = call_next(envelope)
        wait_for(time_out("middleware", asyncio.Event().wait()))
        return envelope

    @app.handler
    async def handle_order(message: Order):
        await time_out("handler", app.adispatch(Receipt()))

    @app.handler
    async def hang(message: Receipt):
        await asyncio.Event().wait()

    app.dispatch(Order(), TransportNamesStamp("async"))
    timeout_origins.clear()
    run_to_limit(app, 1)
    assert timeout_origins == ["handler", "middleware"]


def test_handler_timeout_retry_skips_succeeded_handlers():
    app, calls = create_queued_app(options={"handler_timeout": 0.05}, retry={"max_retries": 1}), []

    @app.handler(priority=1)
    async def finish(message: Order):
        calls.append(message)

    @app.handler
    async def hang(message: Order):
        await asyncio.Event().wait()

    app.dispatch(Order())
    run_to_limit(app, 2)
    assert (calls, get_error_classes(app)) == ([Order()], ["HandlerTimeoutError"])


def test_non_suspending_handlers_do_not_starve_event_loop():
    app, handled, callback_lags = create_queued_app(), [], []

    @app.handler
    async def handle(message: Order):
        handled.append(message)
        asyncio.get_running_loop().call_soon(lambda: callback_lags.append(len(handled) - message.number))
        time.sleep(0.002)

    app.dispatch_many(map(Order, range(1, 51)))
    run_to_limit(app, 50)
    assert max(callback_lags) <= 10


@sync_and_async
@pytest.mark.parametrize("error_class", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
@pytest.mark.parametrize("origin", ["def", "async"])
def test_base_exception_propagates_outside_worker(dispatch, error_class, origin):
    app = App({})
    app.handler(create_raising_handler(origin, error_class), handles=Order)
    with pytest.raises(error_class):
        dispatch(app, Order())


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async"])
@pytest.mark.parametrize(("code", "expected_status"), [(None, 0), (7, 7), ("message", 1)])
def test_system_exit_in_forked_child_ends_only_that_child(is_async, code, expected_status):
    app, statuses = create_queued_app(), []

    def fork_and_wait(message):
        if not (pid := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(10)
            sys.exit(code)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    async def fork_in_coroutine(message):
        fork_and_wait(message)

    app.handler(fork_in_coroutine if is_async else fork_and_wait, handles=Order)
    app.dispatch(Order())
    run_to_limit(app, 1)
    assert statuses == [expected_status]
