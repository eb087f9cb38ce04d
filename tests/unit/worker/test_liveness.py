"""Interleavings in which a worker must not stop consuming, and must not hang at shutdown."""

import asyncio
import logging
import threading

import pytest

from stampbus import MessageHandledEvent, MessageReceivedEvent, Worker
from stampbus.serialization import native
from stampbus.transports import Outgoing
from stampbus.worker import StopReason, executor
from stampbus.worker import worker as worker_module
from stampbus.worker.capacity import Capacity
from stampbus.worker.receiver import ReceiverState
from tests.support.apps.simple import (
    Order,
    Receipt,
    browse_frames,
    create_queued_app,
    get_depth,
    run_worker,
    run_worker_thread,
)
from tests.support.polling import wait_until


@pytest.fixture
def unblocked(monkeypatch):
    """The event that a blocking handler waits for."""
    monkeypatch.setattr(executor, "_CANCEL_GRACE_SECONDS", 0.05)
    monkeypatch.setattr(worker_module, "_LISTENER_GRACE_SECONDS", 0.05)
    event = threading.Event()
    yield event
    event.set()


def run_until_stopped(worker):
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    thread.join(10)
    assert not thread.is_alive()
    return worker.stop_reason


def test_executor_is_notified_if_receiver_enters_standby_before_it_waits(monkeypatch):
    app, handled, has_raced = create_queued_app(), [], threading.Event()
    app.handler(handled.append, handles=Order)
    wait_for_notification = Capacity.wait_for_notification

    def wait_after_standby(capacity, known_count, timeout):
        wait_until(lambda: workers)
        [receiver] = workers[0]._queue.receivers
        if receiver.is_empty and capacity.notification_count == known_count and not has_raced.is_set():
            wait_until(lambda: receiver._state is ReceiverState.STANDBY)
            has_raced.set()
        wait_for_notification(capacity, known_count, timeout if has_raced.is_set() else 0.01)

    workers = []
    monkeypatch.setattr(Capacity, "wait_for_notification", wait_after_standby)
    with run_worker_thread(app) as worker:
        workers.append(worker)
        assert has_raced.wait(10)
        app.dispatch(Order())
        wait_until(lambda: handled, 10)


@pytest.mark.parametrize(("event_class", "ready_count"), [(MessageReceivedEvent, 2), (MessageHandledEvent, 1)])
def test_listener_of_other_message_on_blocked_event_loop_does_not_prevent_shutdown(unblocked, event_class, ready_count):
    app, is_listening = create_queued_app(options={"handler_timeout": 0.5}), asyncio.Event()
    app.handler(lambda message: None, handles=Receipt)

    @app.handler
    async def block_event_loop(message: Order):
        await is_listening.wait()
        unblocked.wait(60)

    @app.register_listener
    async def suspend(event: event_class):
        if event.envelope.message == Receipt():
            is_listening.set()
            await asyncio.sleep(0.2)

    app.dispatch_many([Receipt(), Order()])
    assert run_until_stopped(Worker(app, concurrency=2)) is StopReason.STUCK_HANDLER
    assert get_depth(app)[:2] == (ready_count, 0)


def test_batch_timeout_before_isolated_message_does_not_prevent_shutdown(unblocked):
    transport = {"dsn": "in-memory://", "options": {"handler_timeout": 0.05}, "batch": {"size": 10, "wait": 30_000}}
    app = create_queued_app(transports={"async": {**transport, "retry_strategy": {"delay": 0}}})

    @app.handler
    def block(messages: list[Order]):
        unblocked.wait(60)

    app.dispatch(Order())
    suspect_frame = browse_frames(app)[0].replace_headers(id="suspect", crashes=1, suspect=True)
    app.reloader.endpoints["async"].send([Outgoing(native.encode(suspect_frame), 0)])
    assert run_until_stopped(Worker(app)) is StopReason.STUCK_HANDLER
    assert get_depth(app)[:2] == (2, 0)


@pytest.mark.parametrize("attribute_name", ["correlation_id", "message_id", "trace_id"])
def test_failure_is_logged_if_log_record_factory_sets_same_attribute(attribute_name, caplog):
    app, create_record = create_queued_app(retry={"max_retries": 0}), logging.getLogRecordFactory()
    app.handler(lambda message: 1 / 0, handles=Order)

    def create_record_with_attribute(*args, **kwargs):
        record = create_record(*args, **kwargs)
        setattr(record, attribute_name, "")
        return record

    app.dispatch(Order())
    logging.setLogRecordFactory(create_record_with_attribute)
    try:
        assert run_worker(app, limit=1) is StopReason.MESSAGE_LIMIT
    finally:
        logging.setLogRecordFactory(create_record)
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert record.message_id


@pytest.mark.parametrize("options", [{}, {"handler_timeout": 0.5}], ids=["without_timeout", "with_timeout"])
def test_handler_on_blocked_event_loop_is_released_without_attempt(unblocked, options):
    transports = {
        "async": {"dsn": "in-memory://", "options": {"handler_timeout": 0.5}},
        "other": {"dsn": "in-memory://", "options": options},
    }
    routing = {"tests.support.apps.simple.Order": "async", "tests.support.apps.simple.Receipt": "other"}
    app, has_started = create_queued_app(transports=transports, routing=routing), asyncio.Event()

    @app.handler
    async def block_event_loop(message: Order):
        await has_started.wait()
        unblocked.wait(60)

    @app.handler
    async def suspend(message: Receipt):
        has_started.set()
        await asyncio.sleep(0.2)

    app.dispatch_many([Order(), Receipt()])
    assert run_until_stopped(Worker(app, concurrency=2)) is StopReason.STUCK_HANDLER
    assert get_depth(app, "other")[:2] == (1, 0)
    assert "attempts" not in browse_frames(app, "other")[0].header
    assert browse_frames(app)[0].header["attempts"] == 1
