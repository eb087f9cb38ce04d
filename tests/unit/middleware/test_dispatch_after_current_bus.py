import asyncio
import threading
from contextlib import suppress

import pytest

from stampbus import App, DeferredDispatchError, DispatchAfterCurrentBusStamp, HandledStamp, HandlerFailedError
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, browse_frames, create_queued_app, sync_and_async

AFTER = DispatchAfterCurrentBusStamp()


def create_recording_app():
    app, seen = App({"default_bus": "commands", "buses": {"commands": None, "events": None}}), []
    app.handler(lambda message: seen.append(message.number), handles=Receipt, name="record")
    return app, seen


def test_deferral_stamp_outside_dispatch_has_no_effect():
    app, seen = create_recording_app()
    app.dispatch(Receipt(1), AFTER)
    assert seen == [1]


@sync_and_async
def test_deferred_messages_run_fifo_after_outermost_dispatch(dispatch):
    app, seen = create_recording_app()

    @app.handler
    def dispatch_nested(message: Order):
        app.bus("events").dispatch(Receipt(message.number), AFTER)
        if message.number == 1:
            app.bus("events").dispatch(Order(2))
            seen.append("end")

    @app.handler(bus="events")
    def defer_follow_up(message: Receipt):
        if message.number == 1:
            app.dispatch(Receipt(3), AFTER)

    dispatch(app, Order(1))
    assert seen == ["end", 1, 2, 3]


@sync_and_async
def test_handler_failure_discards_only_its_deferred_messages(dispatch):
    app, seen = create_recording_app()
    app.handler(lambda message: app.dispatch(Receipt(1), AFTER), handles=Order, name="succeeds")
    app.handler(lambda message: (app.dispatch(Receipt(2), AFTER), 1 / 0), handles=Order, name="fails")
    with pytest.raises(HandlerFailedError):
        dispatch(app, Order())
    assert seen == [1]


def test_failed_deferred_message_is_reported_and_others_continue():
    app, seen = create_recording_app()
    app.handler(lambda message: 1 / message.number, handles=Receipt, name="divide")
    app.handler(lambda message: app.dispatch_many([Receipt(0), Receipt(1)], AFTER), handles=Order, name="defer")
    with pytest.raises(DeferredDispatchError, match="Order was handled") as exc_info:
        app.dispatch(Order())
    assert seen == [0, 1]
    assert [undelivered.envelope.message for undelivered in exc_info.value.undelivered] == [Receipt(0)]
    assert exc_info.value.envelope.last(HandledStamp).handler_name == "defer"


def test_worker_retries_failed_deferred_message_without_its_parent():
    app, calls = create_queued_app(routing={Order: "async"}), []

    @app.handler
    def place_order(message: Order):
        calls.append("order")
        app.dispatch(Receipt(), AFTER)

    @app.handler
    def send_receipt(message: Receipt):
        calls.append("receipt")
        if len(calls) < 4:
            raise OSError

    with Harness(app) as bus:
        app.dispatch(Order())
        bus.drain()
    assert calls == ["order", "receipt", "receipt", "receipt"]


def test_unencodable_deferred_message_fails_its_handler():
    app = create_queued_app(routing={Receipt: "async"})
    app.handler(lambda message: app.dispatch(Receipt("one"), AFTER), handles=Order)
    with pytest.raises(HandlerFailedError, match="EncodeError"):
        app.dispatch(Order())


def test_deferred_message_is_dispatched_by_its_own_app():
    first, second = App({}), create_queued_app()
    first.handler(lambda message: (second.dispatch(Receipt(), AFTER), len(browse_frames(second)))[1], handles=Order)
    assert first.dispatch(Order()).last(HandledStamp).result == 0
    assert len(browse_frames(second)) == 1


def test_deferral_scope_is_isolated_per_task():
    app, seen = create_recording_app()

    @app.handler
    async def place_order(message: Order):
        await app.adispatch(Receipt(message.number), AFTER)
        await asyncio.sleep(0.001)
        if message.number % 2:
            raise OSError

    async def main():
        await asyncio.gather(*(app.adispatch(Order(number)) for number in range(20)), return_exceptions=True)

    asyncio.run(main())
    assert sorted(seen) == list(range(0, 20, 2))


def test_deferral_scope_is_isolated_per_thread():
    app, seen = create_recording_app()
    barrier = threading.Barrier(2)

    @app.handler
    def place_order(message: Order):
        app.dispatch(Receipt(message.number), AFTER)
        barrier.wait(30)
        return 1 / message.number

    def run(number):
        with suppress(HandlerFailedError):
            app.dispatch(Order(number))

    threads = [threading.Thread(target=run, args=[number]) for number in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1]


def test_message_deferred_after_scope_closes_is_dispatched():
    app, seen = create_recording_app()

    @app.handler
    async def place_order(message: Order):
        return asyncio.create_task(app.adispatch(Receipt(5), AFTER))

    async def main():
        await (await app.adispatch(Order())).last(HandledStamp).result

    asyncio.run(main())
    assert seen == [5]


def test_undelivered_excludes_nested_dispatch_of_middleware():
    app = App({"buses": {"main": {"middleware": ["dispatch_nested"]}}})
    app.handler(lambda order: app.dispatch(Receipt(7), AFTER) if order.number else 1 / 0, handles=Order)

    @app.middleware
    def dispatch_nested(envelope, call_next):
        if envelope.message == Receipt(7):
            app.dispatch(Order(0))
        return call_next(envelope)

    with pytest.raises(DeferredDispatchError) as exc_info:
        app.dispatch(Order(1))
    assert [undelivered.envelope.message for undelivered in exc_info.value.undelivered] == [Receipt(7)]
