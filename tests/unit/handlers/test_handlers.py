import abc
import functools
import gc
import logging
import weakref
from dataclasses import dataclass
from typing import Annotated, Any

import pytest

from stampbus import App, ConfigError, Envelope, HandledStamp, HandlerFailedError, NoHandlerError, TransportNamesStamp
from stampbus.testing import Harness
from tests.support.apps import postponed_annotations as postponed
from tests.support.apps.simple import Order, Receipt, create_queued_app, run_worker, sync_and_async


@dataclass(frozen=True)
class RushOrder(Order):
    pass


def get_results(envelope):
    return [stamp.result for stamp in envelope.all(HandledStamp)]


class Service:
    def method(self, message: Order):
        return "method"

    async def __call__(self, message: Order):
        return "object"

    @classmethod
    def class_method(cls, message: Order):
        return "class"


def decorate(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@sync_and_async
def test_any_callable_is_a_handler(dispatch):
    app = App({})

    def prefixed(message: Annotated[Order, "note"], text):
        return text

    @decorate
    async def wrapped(message: "Order"):
        return "wrapped"

    for handler in (
        Service().method,
        Service(),
        Service.class_method,
        functools.partial(prefixed, text="part"),
        wrapped,
    ):
        assert app.handler(handler) is handler
    envelope = dispatch(app, Order())
    assert get_results(envelope) == ["method", "object", "class", "part", "wrapped"]
    assert envelope.all(HandledStamp)[0].handler_name == f"{__name__}.Service.method"


def test_base_classes_and_unions_match_by_descending_priority():
    app = App({})
    app.handler(lambda message: "exact", handles=RushOrder, name="exact", priority=-1)
    app.handler(lambda message: "any", handles=object, name="any")

    @app.handler(priority=5)
    def union(message: Order | RushOrder | Receipt):
        return "union"

    assert get_results(app.dispatch(RushOrder())) == ["union", "any", "exact"]
    assert get_results(app.dispatch(Order())) == get_results(app.dispatch(Receipt())) == ["union", "any"]


def test_abstract_class_matches_virtual_subclasses():
    class Audited(abc.ABC):  # noqa: B024
        pass

    app = App({})
    app.handler(lambda message: "first", handles=Order, name="first")
    app.handler(lambda message: "audit", handles=Audited, name="audit")
    app.handler(lambda message: "last", handles=(Order, RushOrder), name="last")
    Audited.register(RushOrder)
    assert get_results(app.dispatch(RushOrder(1))) == ["first", "audit", "last"]
    assert get_results(app.dispatch(Order(1))) == ["first", "last"]


def test_dispatching_a_class_raises_type_error():
    app = App({"buses": {"events": {"default_middleware": "allow_no_handlers"}}})
    with pytest.raises(TypeError, match=r"Give an instance: Order\(\.\.\.\)"):
        app.dispatch(Order)


@pytest.mark.parametrize(("text", "expected"), [("Is it up?", "OSError: Is it up? Kept"), ("", "OSError. Kept")])
def test_logged_error_has_one_terminal_punctuation_mark(caplog, text, expected):
    app = create_queued_app(retry={"max_retries": 0})

    @app.handler
    def raise_error(order: Order):
        raise OSError(text)

    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    assert expected in caplog.text


def test_postponed_annotation_resolves_in_handler_module():
    app = App({})
    exec("app.handler(handle)", {"app": app, "handle": postponed.handle, "Order": Order})
    assert get_results(app.dispatch(postponed.Order())) == [postponed.Order()]


def test_postponed_annotation_resolves_local_class():
    app = App({})

    @dataclass
    class Local:
        pass

    @app.handler
    def handle(message: "Local"):
        return "found"

    assert get_results(app.dispatch(Local())) == ["found"]


def test_slotted_subclass_matches_its_handler_in_worker():
    app, seen = create_queued_app(), []
    gc.disable()  # The class that slots=True replaced lives until the next collection.
    try:

        @dataclass(slots=True)
        class Event:
            pass

        @dataclass(slots=True)
        class Paid(Event):
            pass

        app.handler(lambda message: seen.append("paid"), handles=Paid, name="paid")
        app.handler(lambda message: seen.append("event"), handles=Event, name="event")
        with Harness(app) as bus:
            app.dispatch(Paid())
            bus.drain()
    finally:
        gc.enable()
    assert seen == ["paid", "event"]


@sync_and_async
def test_one_failing_handler_does_not_stop_the_others(dispatch):
    app = App({})
    app.handler(lambda message: 1 / 0, handles=Order, name="first")
    app.handler(lambda message: "done", handles=Order, name="second")
    app.handler(lambda message: next(iter(())), handles=Order, name="third")
    with pytest.raises(HandlerFailedError, match="first raised ZeroDivisionError") as exc_info:
        dispatch(app, Order())
    assert [type(error) for error in exc_info.value.exceptions] == [ZeroDivisionError, StopIteration]
    assert get_results(exc_info.value.envelope) == ["done"]


def test_bus_option_restricts_handler():
    app = App({"default_bus": "a", "buses": {"a": None, "b": None}})
    app.handler(lambda message: "b", handles=Order, bus="b")
    assert get_results(app.bus("b").dispatch(Order())) == ["b"]
    with pytest.raises(NoHandlerError, match="Order on the bus 'a'"):
        app.dispatch(Order())


def test_from_transport_restricts_only_received_messages():
    app, seen = create_queued_app(transports={"async": "in-memory://", "other": "in-memory://"}), []
    for name in ("async", "other"):
        app.handler(lambda message, name=name: seen.append(name), handles=Order, name=name, from_transport=name)
    with Harness(app) as bus:
        app.dispatch(Order())
        bus.drain()
        assert seen == ["async"]
        app.dispatch(Order(), TransportNamesStamp([]))
    assert seen == ["async", "async", "other"]


def no_hint(message): ...
def builtin_hint(message: dict): ...
def any_hint(message: Any): ...
def envelope_first(envelope: Envelope): ...
def unknown_hint(message: "Missing"): ...  # noqa: F821
def no_parameters(): ...
def uninjectable(message: Order, mailer): ...
def generator(message: Order):
    yield


@pytest.mark.parametrize(
    ("handler", "reason"),
    [
        (no_hint, "no_hint needs a type hint on 'message'"),
        (builtin_hint, "builtin_hint takes"),
        (any_hint, "any_hint takes"),
        (envelope_first, "envelope_first takes"),
        (unknown_hint, "unknown_hint.*Missing"),
        (no_parameters, "no_parameters must take the message"),
        (uninjectable, "'mailer' that stampbus cannot inject"),
        (generator, "is a generator"),
        (7, "a function, a method, a class or a callable object"),
        (Service.method, "Service.method is not bound"),
    ],
)
def test_invalid_handler_is_rejected_at_registration(handler, reason):
    with pytest.raises(ConfigError, match=reason):
        App({}).handler(handler)


def test_duplicate_handler_name_is_rejected():
    app = App({})
    app.handler(Service().method)
    with pytest.raises(ConfigError, match=r"Two handlers are named .*Service\.method"):
        app.handler(Service().method)


@pytest.mark.parametrize(
    ("option", "nearest"), [({"bus": "comand"}, "command"), ({"from_transport": "asinc"}, "async")]
)
def test_unknown_bus_or_transport_is_rejected_at_registration(option, nearest):
    with pytest.raises(ConfigError, match=f"Did you mean '{nearest}'"):
        create_queued_app(buses={"command": None}).handler(Service().method, **option)


@pytest.mark.parametrize("is_batch", [False, True])
def test_worker_frees_message_without_garbage_collection(is_batch, monkeypatch):
    # pytest retains log records, and the `exc_info` of a failure references its message.
    monkeypatch.setattr(logging.getLogger("stampbus"), "propagate", False)
    app, seen = create_queued_app(retry={"max_retries": 0}), []

    def raise_error(order: Order):
        seen.append(weakref.ref(order))
        raise OSError

    def handle_batch(orders: list[Order]):
        seen.extend(map(weakref.ref, orders))

    app.handler(handle_batch if is_batch else raise_error)
    app.dispatch_many(map(Order, range(3)))
    gc.disable()
    try:
        run_worker(app, "async", limit=3)
        assert [order() for order in seen] == [None] * 3
    finally:
        gc.enable()
