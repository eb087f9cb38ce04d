import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

from stampbus import App, CorrelationStamp, Envelope, HandledStamp, HandlerFailedError
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, browse_frames, create_queued_app, sync_and_async

request = ContextVar("request", default=None)


def get_result(envelope):
    return envelope.last(HandledStamp).result


@sync_and_async
@pytest.mark.parametrize("is_even_async", [True, False])
@pytest.mark.parametrize("is_odd_async", [True, False])
def test_nested_sync_and_async_handlers_inherit_context_variables(dispatch, is_even_async, is_odd_async):
    app = App({})

    def create_next_message(message):
        return (Receipt if isinstance(message, Order) else Order)(message.number - 1)

    def handle_sync(message):
        return [request.get(), *(get_result(app.dispatch(create_next_message(message))) if message.number else ())]

    async def handle_async(message):
        await asyncio.sleep(0)
        return [
            request.get(),
            *(get_result(await app.adispatch(create_next_message(message))) if message.number else ()),
        ]

    app.handler(handle_async if is_even_async else handle_sync, handles=Order, name="even")
    app.handler(handle_async if is_odd_async else handle_sync, handles=Receipt, name="odd")
    token = request.set("r")
    assert get_result(dispatch(app, Order(4))) == ["r"] * 5
    request.reset(token)


def test_adispatch_runs_async_handler_in_caller_task_and_def_handler_off_loop():
    app, is_released = App({}), threading.Event()
    app.handler(lambda message: is_released.wait(30), handles=Order)

    @app.handler
    async def release(message: Receipt):
        is_released.set()
        return asyncio.current_task()

    async def main():
        blocked = asyncio.create_task(app.adispatch(Order()))
        await asyncio.sleep(0)
        assert get_result(await app.adispatch(Receipt())) is asyncio.current_task()
        assert get_result(await blocked) is True

    asyncio.run(main())


def test_dispatch_reuses_background_loop_for_async_handlers():
    app = App({})

    @app.handler
    async def handle(message: Order):
        return asyncio.get_running_loop()

    assert get_result(app.dispatch(Order())) is get_result(app.dispatch(Order()))


def test_dispatch_in_running_loop_rejects_async_handler():
    app = App({})

    @app.handler
    async def handle(message: Order): ...

    async def main():
        app.dispatch(Order())

    with pytest.raises(HandlerFailedError, match="await adispatch"):
        asyncio.run(main())


def test_cancellation_unwinds_handler_and_middleware_and_skips_later_handlers():
    app, events = App({"buses": {"bus": {"middleware": ["cleanup"]}}}), []

    @app.middleware
    def cleanup(envelope, call_next):
        try:
            return call_next(envelope)
        finally:
            events.append("middleware")

    @app.handler
    async def wait_forever(message: Order):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            events.append("handler")

    app.handler(lambda message: events.append("second"), handles=Order)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(app.adispatch(Order()), 0.05))
    assert events == ["handler", "middleware"]


def test_timeouts_and_task_groups_work_inside_a_handler():
    app = App({})

    @app.handler
    async def inner(message: Receipt):
        await asyncio.sleep(message.number)

    @app.handler
    async def outer(message: Order):
        try:
            async with asyncio.timeout(0.02), asyncio.TaskGroup() as group:
                group.create_task(app.adispatch(Receipt(600)))
                await app.adispatch(Receipt(600))
        except TimeoutError:
            return "timed out"

    assert get_result(asyncio.run(app.adispatch(Order()))) == "timed out"


def test_nested_blocking_calls_beyond_pool_size_do_not_deadlock():
    app, barrier = App({}), threading.Barrier(256)

    @app.handler
    def outer(message: Order):
        barrier.wait(30)
        return get_result(app.dispatch(Receipt()))

    @app.handler
    async def middle(message: Receipt):
        return get_result(await app.adispatch(object()))

    app.handler(lambda message: "inner", handles=object, priority=1, name="inner")

    async def main():
        return await asyncio.wait_for(asyncio.gather(*(app.adispatch(Order()) for _ in range(256))), 60)

    assert set(map(get_result, asyncio.run(main()))) == {"inner"}


def test_correlation_id_is_isolated_per_thread_and_task():
    app = App({})

    @app.handler
    async def outer(message: Order):
        await asyncio.sleep(0.001)
        return get_result(await app.adispatch(Receipt()))

    @app.handler
    def inner(message: Receipt, envelope: Envelope):
        return envelope.last(CorrelationStamp).id

    async def dispatch_correlated(name):
        with app.correlation(name):
            return get_result(await app.adispatch(Order()))

    async def dispatch_concurrently(thread):
        return await asyncio.gather(*(dispatch_correlated(f"{thread}{number}") for number in range(10)))

    with ThreadPoolExecutor(4) as pool:
        correlation_ids = list(pool.map(lambda thread: asyncio.run(dispatch_concurrently(thread)), "abcd"))
    assert correlation_ids == [[f"{thread}{number}" for number in range(10)] for thread in "abcd"]


def test_concurrent_and_batched_adispatch_each_send_once(tmp_path):
    app = create_queued_app(f"sqlite:///{tmp_path}/bus.db")

    async def main():
        single_dispatches = (app.adispatch(Order(number)) for number in range(100))
        await asyncio.gather(*single_dispatches, app.adispatch_many(map(Order, range(100, 700))))

    asyncio.run(main())
    assert sorted(frame.body for frame in browse_frames(app)) == sorted(
        b'{"number":%d}' % number for number in range(700)
    )
    app.close()


def test_harness_adrain_uses_caller_event_loop():
    app, loops = create_queued_app(), []

    @app.handler
    async def handle(message: Order):
        loops.append(asyncio.get_running_loop())

    async def main():
        with Harness(app) as bus:
            await app.adispatch(Order())
            assert await bus.adrain() == 1
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())
