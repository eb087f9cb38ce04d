"""Messages whose type or bus the worker does not know, and the choice of a worker's bus."""

import json
import logging
from dataclasses import dataclass

import pytest

from stampbus import App
from stampbus.serialization.message_types import MessageTypes
from stampbus.transports import Outgoing
from stampbus.worker import StopReason, unknown_messages
from tests.support.apps.simple import Order, browse_frames, create_queued_app, get_depth, run_worker_thread
from tests.support.polling import wait_until

DEFAULT_BUS = "messenger.bus.default"


def send_headers(app, headers):
    payloads = (json.dumps({"v": 1, **header}).encode() + b"\n{}" for header in headers)
    app.reloader.endpoints["async"].send([Outgoing(payload) for payload in payloads])


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.mark.parametrize("header_key", ["type", "bus"])
def test_unknown_names_count_no_failure_and_cause_bounded_work(header_key, monkeypatch, caplog):
    app, handled = create_queued_app(buses={"a": {}, "b": {}}, default_bus="a"), []
    app.message(Order, name="order")
    app.handler(handled.append, handles=Order, name="record")
    send_headers(app, [*({"type": "order", header_key: f"new{index}"} for index in range(500)), {"type": "order"}])
    suggestions, scans = (
        count_calls(monkeypatch, unknown_messages, "format_suggestion"),
        count_calls(monkeypatch, MessageTypes, "list_classes"),
    )
    with caplog.at_level(logging.WARNING), run_worker_thread(app, failure_limit=1) as worker:
        wait_until(lambda: handled)
    assert (worker.counts.failed, worker.stop_reason) == (0, StopReason.REQUESTED)
    assert [frame.header.get("attempts") for frame in browse_frames(app)] == [None] * 500
    assert len(suggestions) == len(caplog.records) == 10
    assert len(scans) < 50


def test_redeliveries_are_throttled_within_grace():
    throttle = unknown_messages._Throttle()
    delays = [throttle.reserve_delay(30) for _ in range(20_000)]
    assert delays[5000] == pytest.approx(10, abs=2)
    assert max(delays) == 30


def test_class_loaded_after_cache_miss_is_found():
    types = MessageTypes()
    types.add(Order)
    name = f"{__name__}.LateOrder"
    assert types.find_cached(name) is None
    late_class = dataclass(frozen=True)(type("LateOrder", (Order,), {"__module__": __name__}))
    assert wait_until(lambda: types.find_cached(name)) is late_class


def test_unknown_type_uses_no_rate_limit_token():
    transport = {"dsn": "in-memory://", "rate_limit": {"limit": 1, "interval": 3600}}
    app, handled = create_queued_app(transports={"async": transport}), []
    app.handler(handled.append, handles=Order, name="record")
    send_headers(app, [{"type": "new"}] * 20)
    app.dispatch(Order())
    with run_worker_thread(app):
        wait_until(lambda: handled)


def create_app(directory, bus_names):
    """The first of `bus_names` is the default bus."""
    transport = {"dsn": f"sqlite:///{directory}/bus.db"}
    buses = {name: {} for name in bus_names}
    app = App(
        {"transports": {"async": transport}, "routing": {"*": "async"}, "buses": buses, "default_bus": bus_names[0]}
    )
    app.message(Order, name="order")
    return app


@pytest.mark.parametrize(
    ("producer_buses", "dispatch_bus", "worker_buses", "expected_buses"),
    [
        (["command", DEFAULT_BUS], DEFAULT_BUS, ["command", DEFAULT_BUS], [DEFAULT_BUS]),
        ([DEFAULT_BUS, "command"], DEFAULT_BUS, ["command", DEFAULT_BUS], [DEFAULT_BUS]),
        ([DEFAULT_BUS, "event"], DEFAULT_BUS, ["command", "event"], ["command"]),
        ([DEFAULT_BUS], DEFAULT_BUS, ["command", DEFAULT_BUS], ["command"]),
        (["command"], "command", [DEFAULT_BUS], [DEFAULT_BUS]),
        (["command"], "command", ["event", "command"], ["command"]),
        (["command", "event"], "event", ["only"], ["only"]),
        (["command", "new"], "new", ["command", "event"], []),
    ],
)
def test_worker_selects_bus(tmp_path, producer_buses, dispatch_bus, worker_buses, expected_buses):
    producer, consumer, used_buses = create_app(tmp_path, producer_buses), create_app(tmp_path, worker_buses), []
    for name in worker_buses:
        consumer.handler(lambda message, name=name: used_buses.append(name), handles=Order, bus=name, name=name)
    producer.bus(dispatch_bus).dispatch(Order())
    with run_worker_thread(consumer) as worker:
        wait_until(lambda: worker.counts.finished or worker.counts.requeued)
    assert used_buses == expected_buses
    assert sum(get_depth(consumer)[:3]) == 1 - len(expected_buses)
    producer.close()
    consumer.close()


def test_unknown_bus_is_requeued_if_default_bus_has_no_handler():
    app = create_queued_app(buses={"event": {"default_middleware": {"allow_no_handlers": True}}})
    app.message(Order, name="order")
    send_headers(app, [{"type": "order", "bus": "new"}])
    with run_worker_thread(app) as worker:
        wait_until(lambda: worker.counts.finished or worker.counts.requeued)
    assert ["unknown_since" in frame.header for frame in browse_frames(app)] == [True]
