import asyncio
import threading
import time

import pytest

from stampbus import (
    ConfigError,
    DecodeError,
    DispatchAfterCurrentBusStamp,
    MessageFailedEvent,
    MessageHandledEvent,
    MessageReceivedEvent,
    WorkerStartedEvent,
    WorkerStoppedEvent,
    events,
)
from stampbus.errors import HandlerTimeoutError, WorkerCrashedError
from stampbus.testing import Harness
from stampbus.transports import Outgoing
from stampbus.worker import StopReason, executor
from stampbus.worker import worker as worker_module
from tests.support.apps.simple import Order, Receipt, create_queued_app, get_depth, run_worker, run_worker_thread
from tests.support.polling import wait_until

AnyEvent = WorkerStartedEvent | WorkerStoppedEvent | MessageReceivedEvent | MessageHandledEvent | MessageFailedEvent

def_and_async_handler = pytest.mark.parametrize("is_async_handler", [False, True], ids=["def", "async"])
def_and_async_listener = pytest.mark.parametrize("is_async_listener", [False, True], ids=["def", "async"])


def add_listener(app, function, hint=AnyEvent, is_async=False):
    def call(event: hint):
        function(event)

    async def call_after_timeout(event: hint):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await asyncio.Event().wait()
        function(event)

    app.register_listener(call_after_timeout if is_async else call)


def record_events(app, hint=AnyEvent, is_async=False):
    recorded = []
    add_listener(app, recorded.append, hint, is_async)
    return recorded


def add_inverting_handler(app, is_async=False):
    async def invert(message):
        return 1 / message.number

    app.handler(invert if is_async else lambda message: 1 / message.number, handles=Order, name="invert")


@def_and_async_handler
@def_and_async_listener
def test_events_are_emitted_in_order_with_results_and_errors(is_async_handler, is_async_listener):
    app = create_queued_app(retry={"max_retries": 1})
    add_inverting_handler(app, is_async_handler)
    recorded = record_events(app, is_async=is_async_listener)
    app.dispatch_many([Order(2), Order(0)])
    run_worker(app, limit=3)
    started, received, handled, _, retried, _, failed, stopped = recorded
    assert (started, stopped) == (WorkerStartedEvent(("async",)), WorkerStoppedEvent(StopReason.MESSAGE_LIMIT))
    assert (type(received), received.envelope.message, received.transport_name) == (
        MessageReceivedEvent,
        Order(2),
        "async",
    )
    assert handled.results == {"invert": 0.5}
    assert [(event.will_retry, type(event.error), event.envelope.message) for event in (retried, failed)] == [
        (True, ZeroDivisionError, Order(0)),
        (False, ZeroDivisionError, Order(0)),
    ]


@def_and_async_handler
@def_and_async_listener
@pytest.mark.parametrize("error_class", [ValueError, SystemExit, asyncio.CancelledError])
def test_listener_error_is_logged_and_changes_no_outcome(is_async_handler, is_async_listener, error_class, caplog):
    def raise_error(event):
        raise error_class

    app = create_queued_app(retry={"max_retries": 0})
    add_inverting_handler(app, is_async_handler)
    add_listener(app, raise_error, is_async=is_async_listener)
    recorded = record_events(app)
    app.dispatch_many([Order(1), Order(0)])
    assert run_worker(app, limit=2) is StopReason.MESSAGE_LIMIT
    assert [failure.error_class for failure in app.failures.find()] == ["ZeroDivisionError"]
    assert (get_depth(app)[:3], len(recorded), caplog.text.count("raised an exception on")) == ((0, 0, 0), 6, 6)


def test_batch_emits_one_event_for_each_message():
    transport = {"dsn": "in-memory://", "retry_strategy": {"max_retries": 0}, "batch": {"size": 2}}
    app = create_queued_app(transports={"async": transport})
    app.handler(lambda messages: ["done", KeyError()], handles=list[Order], name="batch")
    recorded = record_events(app, MessageHandledEvent | MessageFailedEvent)
    app.dispatch_many([Order(1), Order(2)])
    run_worker(app, limit=2)
    handled, failed = recorded
    assert (handled.results, failed.envelope.message, type(failed.error)) == ({"batch": "done"}, Order(2), KeyError)


def test_failed_deferred_message_has_its_own_event():
    app = create_queued_app(retry={"max_retries": 0}, routing={"tests.support.apps.simple.Order": "async"})
    app.handler(lambda message: app.dispatch(Receipt(), DispatchAfterCurrentBusStamp()), handles=Order, name="defer")
    app.handler(lambda message: 1 / 0, handles=Receipt, name="fail")
    recorded = record_events(app, MessageHandledEvent | MessageFailedEvent)
    app.dispatch(Order())
    run_worker(app, limit=1)
    assert [(type(event), event.envelope.message) for event in recorded] == [
        (MessageFailedEvent, Receipt()),
        (MessageHandledEvent, Order()),
    ]


def test_undecodable_message_fails_without_envelope():
    app = create_queued_app()
    recorded = record_events(app, MessageReceivedEvent | MessageFailedEvent)
    app.reloader.endpoints["async"].send([Outgoing(b"garbage")])
    run_worker(app, limit=1)
    [event] = recorded
    assert (event.envelope, event.will_retry, type(event.error)) == (None, False, DecodeError)


def test_crash_of_isolated_message_emits_failed_event(monkeypatch):
    monkeypatch.setattr("stampbus.worker.error_policy.was_running", lambda attempt: True)
    app = create_queued_app(retry={"max_retries": 0})
    recorded = record_events(app, MessageFailedEvent)
    endpoint = app.reloader.endpoints["async"]
    endpoint.send([Outgoing(b'{"v":1,"type":"order","suspect":true}\n{}')])
    [delivery] = endpoint.transport.fetch(1, 0)
    endpoint.transport._leases[delivery] = 0
    with run_worker_thread(app):
        [event] = wait_until(lambda: recorded)
    assert (type(event.error), event.will_retry, event.header["type"]) == (WorkerCrashedError, False, "order")


@def_and_async_handler
def test_timeout_emits_failed_event(is_async_handler):
    app, unblocked = create_queued_app(options={"handler_timeout": 0.05}), threading.Event()

    async def wait_forever(message):
        await asyncio.Event().wait()

    app.handler(wait_forever if is_async_handler else lambda message: unblocked.wait(30), handles=Order)
    recorded = record_events(app, MessageFailedEvent)
    app.dispatch(Order())
    run_worker(app, limit=1)
    unblocked.set()
    [event] = recorded
    assert (type(event.error), event.will_retry, event.envelope.message) == (HandlerTimeoutError, True, Order())


def test_async_listener_on_blocked_event_loop_does_not_prevent_shutdown(monkeypatch):
    monkeypatch.setattr(executor, "_CANCEL_GRACE_SECONDS", 0.05)
    monkeypatch.setattr(worker_module, "_LISTENER_GRACE_SECONDS", 0.05)
    app, unblocked = create_queued_app(options={"handler_timeout": 0.05}), threading.Event()

    @app.handler
    async def block_event_loop(message: Order):
        unblocked.wait(30)

    recorded = record_events(app, MessageFailedEvent | WorkerStoppedEvent, is_async=True)
    app.dispatch(Order())
    assert (run_worker(app), recorded, get_depth(app)[:2]) == (StopReason.STUCK_HANDLER, [], (1, 0))
    unblocked.set()
    wait_until(lambda: len(recorded) == 2)


@def_and_async_handler
def test_slow_received_listener_does_not_count_toward_handler_timeout(is_async_handler):
    app = create_queued_app(options={"handler_timeout": 0.3})
    add_inverting_handler(app, is_async_handler)
    add_listener(app, lambda event: time.sleep(0.6), MessageReceivedEvent)
    recorded = record_events(app, MessageHandledEvent | MessageFailedEvent)
    app.dispatch(Order())
    run_worker(app, limit=1)
    assert [type(event) for event in recorded] == [MessageHandledEvent]


@pytest.mark.parametrize("has_listener", [False, True])
def test_message_events_are_allocated_only_for_listeners(monkeypatch, has_listener):
    allocated = []
    for event_class in (events.MessageReceivedEvent, events.MessageHandledEvent):
        monkeypatch.setattr(event_class, "__init__", lambda event, *fields: allocated.append(type(event)))
    app = create_queued_app()
    add_inverting_handler(app)
    if has_listener:
        record_events(app, MessageHandledEvent)
    app.dispatch_many([Order()] * 3)
    with run_worker_thread(app) as worker:
        wait_until(lambda: worker.counts.finished == 3)
    assert allocated == [MessageHandledEvent] * 3 * has_listener


def test_harness_emits_message_events():
    app = create_queued_app()
    add_inverting_handler(app)
    recorded = record_events(app)
    with Harness(app) as harness:
        app.dispatch(Order())
        harness.drain()
    assert [type(event) for event in recorded] == [MessageReceivedEvent, MessageHandledEvent]


def listen_to_message(event: Order):
    pass


@pytest.mark.parametrize("listener", [listen_to_message, lambda event: None, Order, None])
def test_invalid_listener_is_rejected(listener):
    with pytest.raises(ConfigError, match=r"Listener .* hinted as one or more of WorkerStartedEvent"):
        create_queued_app().register_listener(listener)
