import asyncio
import sys
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import Base64Bytes, BaseModel, Field, Json, model_validator

from stampbus import (
    App,
    ConfigError,
    DeduplicateStamp,
    DispatchAfterCurrentBusStamp,
    EncodeError,
    Envelope,
    HandledStamp,
    InGroup,
    NoHandlerError,
    ReceivedStamp,
    ValidationFailedError,
    ValidationStamp,
    wait_for,
)
from stampbus.testing import Harness
from tests.support.apps.simple import Order, browse_frames, create_queued_app, sync_and_async


@dataclass
class Item:
    quantity: Annotated[int, Field(gt=0)]


@dataclass
class Basket:
    items: list[Item]
    card: Annotated[str, InGroup("paid", Field(min_length=4))] = ""


class Span(BaseModel):
    start: int = Field(alias="from")
    end: int

    @model_validator(mode="after")
    def _validate_order(self):
        if self.end < self.start:
            raise ValueError("ends before it starts")
        return self


def create_validating_app():
    return create_queued_app(buses={"bus": {"middleware": ["validation"]}})


@sync_and_async
def test_middleware_order_is_per_bus(dispatch):
    app = App({"default_bus": "x", "buses": {"x": {"middleware": ["a", "b"]}, "y": {"middleware": ["b", "a"]}}})
    calls = []
    for name in "ab":

        @app.middleware(name=name)
        def record(envelope, call_next, name=name):
            calls.append(wait_for(asyncio.sleep(0, name)))
            envelope = call_next(envelope)
            calls.append(name.upper())
            return envelope

    app.handler(lambda message: calls.append("!"), handles=Order)
    dispatch(app, Order())
    dispatch(app.bus("y"), Order())
    assert "".join(calls) == "ab!BAba!AB"


def test_middleware_runs_at_dispatch_and_again_in_the_worker_on_the_same_bus():
    app, calls = create_queued_app(default_bus="x", buses={"x": None, "y": {"middleware": ["audit"]}}), []
    app.handler(lambda message: None, handles=Order, bus="y")

    @app.middleware
    def audit(envelope, call_next):
        calls.append(bool(envelope.last(ReceivedStamp)))
        return call_next(envelope)

    with Harness(app) as bus:
        app.bus("y").dispatch(Order())
        bus.drain()
    assert calls == [False, True]


def test_missing_handler_raises_unless_allow_no_handlers():
    app = App({"default_bus": "x", "buses": {"x": None, "events": {"default_middleware": "allow_no_handlers"}}})
    assert app.bus("events").dispatch(Order()).all(HandledStamp) == []
    with pytest.raises(NoHandlerError):
        app.dispatch(Order())
    with pytest.raises(ConfigError, match="Did you mean 'events'"):
        app.bus("event")


def test_invalid_middleware_error_names_the_middleware():
    app = App({"buses": {"bus": {"middleware": ["returns_none"]}}})

    async def asynchronous(envelope, call_next): ...

    with pytest.raises(ConfigError, match="'asynchronous' must be a plain function"):
        app.middleware(asynchronous)
    with pytest.raises(ConfigError, match=r"must take \(envelope, call_next\)"):
        app.middleware(lambda envelope: envelope)
    app.middleware(lambda envelope, call_next: None, name="returns_none")
    with pytest.raises(ConfigError, match="'returns_none' must return an Envelope"):
        app.dispatch(Order())


def build_bus_config(*names):
    return {"default_middleware": False, "middleware": [*names, "send_message", "handle_message"]}


@pytest.mark.parametrize("stamp", [DeduplicateStamp("key"), DispatchAfterCurrentBusStamp()])
def test_stamp_is_rejected_by_bus_without_its_middleware(stamp):
    app = create_queued_app(buses={"main": build_bus_config()})
    with pytest.raises(ConfigError, match=f"{type(stamp).__name__} needs the middleware"):
        app.dispatch(Order(), stamp)
    assert browse_frames(app) == []


@pytest.mark.parametrize(
    ("bus", "reason"),
    [
        ({"middleware": ["validaton"]}, "Did you mean 'validation'"),
        ({"middleware": ["transaction"]}, "session_factory"),
        ({"default_middleware": False}, "messages would be dropped"),
        (build_bus_config("transaction", "dispatch_after_current_bus"), "must come before the transaction"),
    ],
)
def test_invalid_bus_error_includes_config_path(bus, reason, monkeypatch):
    monkeypatch.delitem(sys.modules, "django.db", raising=False)  # Django would provide the session factory.
    with pytest.raises(ConfigError, match=rf"buses\.main\.middleware: .*{reason}"):
        App({"buses": {"main": bus}}).dispatch(Order())


@sync_and_async
def test_validation_reports_field_paths_and_sends_nothing(dispatch):
    app = create_validating_app()
    with pytest.raises(ValidationFailedError) as exc_info:
        dispatch(app, Basket([Item(1), Item(0)]))
    assert exc_info.value.violations == {"items.1.quantity": "Input should be greater than 0"}
    assert browse_frames(app) == []


def test_validation_stamp_selects_groups():
    app = create_validating_app()
    app.dispatch(Basket([]))
    app.dispatch(Basket([], "1234"), ValidationStamp("paid"))
    with pytest.raises(ValidationFailedError, match="card: String should have at least 4"):
        app.dispatch(Basket([]), ValidationStamp(["paid"]))
    assert len(browse_frames(app)) == 2


def test_validation_stamp_is_honoured_on_a_bus_without_validation():
    app = create_queued_app()
    app.dispatch(Basket([], "1234"), ValidationStamp("paid"))
    with pytest.raises(ValidationFailedError, match="card: String should have at least 4"):
        app.dispatch(Basket([]), ValidationStamp("paid"))
    assert len(browse_frames(app)) == 1


def test_dispatch_many_batches_replaced_messages_but_not_nested_dispatches():
    app = create_queued_app(buses={"main": {"middleware": ["replace_message"]}})

    @app.middleware
    def replace_message(envelope, call_next):
        if envelope.message.number == 1:
            app.dispatch(Order(0))
        return call_next(Envelope(Order(envelope.message.number)))

    with pytest.raises(EncodeError):
        app.dispatch_many([Order(1), Order(2), Order("three")])
    assert [frame.body for frame in browse_frames(app)] == [b'{"number":0}']


def test_validation_detects_mutated_model():
    span = Span.model_validate({"from": 1, "end": 2})
    span.end = 0
    with pytest.raises(ValidationFailedError, match="ends before it starts"):
        create_validating_app().dispatch(span)


def test_validation_accepts_types_that_convert_their_input():
    class Upload(BaseModel):
        content: Base64Bytes
        sizes: Json[list[int]]

    app = create_validating_app()
    app.dispatch(Upload(content=b"YWJj", sizes="[1]"))
    assert len(browse_frames(app)) == 1
