"""register_stamp and `__message_name__`: wire names, aliases, unknown stamps and propagation."""

import asyncio
from dataclasses import dataclass, make_dataclass

import pytest
from pydantic import BaseModel

from stampbus import App, ConfigError, DelayStamp, DispatchAfterCurrentBusStamp, Envelope, Stamp, TransportNamesStamp
from stampbus.admin.move import move_backlog
from stampbus.serialization import native
from stampbus.testing import Harness, assert_all_routed
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, Receipt, browse_frames, create_queued_app, run_worker


@dataclass(frozen=True)
class TenantStamp(Stamp):
    tenant_id: str


@dataclass(frozen=True)
class LocaleStamp(Stamp):
    locale: str


@dataclass(frozen=True, slots=True)
class OrderPlaced:
    __message_name__ = "orders.placed"
    number: int


@dataclass(frozen=True)
class RushOrderPlaced(OrderPlaced):
    pass


class OrderShipped(BaseModel):
    __message_name__ = "orders.shipped"
    number: int


def send_wire_stamp(app, stamp_name, **header):
    wire_stamp = {"type": stamp_name, "fields": {"tenant_id": "acme"}}
    header = {"v": 1, "type": "tests.support.apps.simple.Order", "stamps": [wire_stamp], **header}
    app.get_transport("async").send([Outgoing(native.encode(native.Frame(header, b"{}")))])
    return wire_stamp


def record_envelopes(app, message_class):
    envelopes = []

    @app.handler(handles=message_class, name=f"record_{message_class.__name__}")
    def record_envelope(message, envelope: Envelope):
        envelopes.append(envelope)

    return envelopes


def test_registered_name_is_sent():
    app = create_queued_app()
    app.register_stamp(TenantStamp, name="tenant", aliases=["old.TenantStamp"])
    app.dispatch(Order(), TenantStamp("acme"))
    assert browse_frames(app)[0].header["stamps"] == [{"type": "tenant", "fields": {"tenant_id": "acme"}}]


@pytest.mark.parametrize("name", ["tenant", "old.TenantStamp", f"{__name__}.TenantStamp"])
def test_name_alias_and_qualified_name_are_decoded(name):
    app = create_queued_app()
    app.register_stamp(name="tenant", aliases="old.TenantStamp")(TenantStamp)
    envelopes = record_envelopes(app, Order)
    with Harness(app) as harness:
        send_wire_stamp(app, name)
        harness.drain()
    assert envelopes[0].all(TenantStamp) == [TenantStamp("acme")]


def test_moved_class_without_alias_is_logged_once(caplog):
    app = create_queued_app()
    record_envelopes(app, Order)
    with Harness(app) as harness:
        for _ in range(2):
            send_wire_stamp(app, "old.LocaleStamp")
        harness.drain()
    assert caplog.text.count(f"has moved to {__name__}.LocaleStamp") == 1


def test_unknown_stamp_survives_retry_failure_resend_and_move(tmp_path):
    dsn = f"sqlite:///{tmp_path}/bus.db"
    transports = {"async": {"dsn": dsn, "retry_strategy": {"delay": 0, "max_retries": 1}}, "other": dsn}
    old_app, new_app = App({"transports": transports}), App({"transports": transports})
    old_app.handler(lambda message: 1 / 0, handles=Order)
    new_app.register_stamp(TenantStamp, name="tenant")
    envelopes = record_envelopes(new_app, Order)

    send_wire_stamp(old_app, "tenant")
    run_worker(old_app, "async", limit=2)
    assert old_app.failures.retry().done == 1
    assert move_backlog("async", "other", old_app.reloader.endpoints, old_app.reloader.config, int) == 1
    run_worker(new_app, "other", limit=1)
    assert envelopes[0].all(TenantStamp) == [TenantStamp("acme")]


def test_unknown_stamp_survives_the_dispatch_of_a_requeued_deferred_message():
    app = create_queued_app(transports={"async": "in-memory://", "other": "in-memory://"})
    app.message(Order)
    with Harness(app) as harness:
        wire_stamp = send_wire_stamp(app, "tenant", deferred=True, send_to=["other"])
        harness.drain("async")
        assert browse_frames(app, "other")[0].header["stamps"] == [wire_stamp]


@pytest.mark.parametrize(
    ("stamp_class", "options", "expected"),
    [
        (Order, {}, "subclasses Stamp"),
        (TenantStamp("acme"), {}, "subclasses Stamp"),
        (DelayStamp, {}, "built-in stamp"),
        (TenantStamp, {}, "registered already"),
        (LocaleStamp, {"name": ""}, "non-empty str"),
        (LocaleStamp, {"aliases": ["tenant"]}, "both named 'tenant'"),
    ],
)
def test_invalid_registration_is_rejected(stamp_class, options, expected):
    app = create_queued_app()
    app.register_stamp(TenantStamp, name="tenant")
    with pytest.raises(ConfigError, match=expected):
        app.register_stamp(stamp_class, **options)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("stamps", [[], [DispatchAfterCurrentBusStamp()], [TransportNamesStamp([])]])
def test_follow_up_messages_inherit_only_propagated_stamps(is_async, stamps):
    app = create_queued_app()
    app.register_stamp(TenantStamp, propagate=True)
    app.register_stamp(LocaleStamp)
    envelopes = record_envelopes(app, Receipt)

    def handle_order(message: Order):
        app.dispatch(Order(0) if message.number else Receipt(), *stamps)

    async def handle_order_async(message: Order):
        await asyncio.sleep(0)
        await app.adispatch_many([Order(0) if message.number else Receipt()], *stamps)

    app.handler(handle_order_async if is_async else handle_order)
    with Harness(app) as harness:
        app.dispatch(Order(), TenantStamp("acme"), LocaleStamp("de"))
        harness.drain()
        app.dispatch(Order())
        harness.drain()
    assert [envelope.all(TenantStamp) for envelope in envelopes] == [[TenantStamp("acme")], []]
    assert envelopes[0].last(LocaleStamp) is None


def test_explicit_stamp_replaces_one_that_a_middleware_added():
    app = App({"buses": {"main": {"middleware": ["add_tenant"]}}})
    app.register_stamp(TenantStamp, propagate=True)
    envelopes = record_envelopes(app, Receipt)

    @app.middleware
    def add_tenant(envelope, call_next):
        return call_next(envelope.with_stamps(TenantStamp("acme")) if envelope.message == Order() else envelope)

    @app.handler
    def handle_order(message: Order):
        app.dispatch(Receipt(), TenantStamp("other"))
        app.dispatch(Receipt())

    app.dispatch(Order())
    assert [envelope.all(TenantStamp) for envelope in envelopes] == [[TenantStamp("other")], [TenantStamp("acme")]]


@pytest.mark.parametrize(("second_tenant", "expected"), [("acme", [TenantStamp("acme")]), ("other", [])])
def test_batch_propagates_only_equal_stamps(second_tenant, expected):
    transport = {"dsn": "in-memory://", "batch": {"size": 2, "wait": 20_000}}
    app = create_queued_app(transports={"async": transport})
    app.register_stamp(TenantStamp, propagate=True)
    envelopes = record_envelopes(app, Receipt)

    @app.handler
    def handle_orders(messages: list[Order]):
        app.dispatch(Receipt(), TransportNamesStamp([]))

    for tenant_id in ("acme", second_tenant):
        app.dispatch(Order(), TenantStamp(tenant_id))
    run_worker(app, limit=2)
    assert [envelope.all(TenantStamp) for envelope in envelopes] == [expected]


def test_message_name_is_sent_routed_and_not_inherited():
    app = create_queued_app(routing={"orders.*": "async", f"{__name__}.RushOrderPlaced": "async"})
    envelopes = record_envelopes(app, OrderPlaced)
    app.handler(lambda message: None, handles=OrderShipped)
    with Harness(app) as harness:
        app.dispatch_many([OrderPlaced(1), RushOrderPlaced(2), OrderShipped(number=3)])
        names = [frame.header["type"] for frame in browse_frames(app)]
        assert harness.drain() == 3
    assert names == ["orders.placed", f"{__name__}.RushOrderPlaced", "orders.shipped"]
    assert [envelope.message for envelope in envelopes] == [OrderPlaced(1), RushOrderPlaced(2)]


def test_declared_name_takes_precedence_and_message_name_is_accepted():
    app = create_queued_app()
    app.message(OrderShipped, name="shipped")
    types = app.reloader.get_runtime().registry.types
    assert (types.get_wire_name(OrderShipped), types.find("orders.shipped")) == ("shipped", OrderShipped)


def test_route_to_an_unregistered_named_class_is_matched():
    assert_all_routed(create_queued_app(routing={"orders.placed": "async", "orders.ship*": "async"}))
    with pytest.raises(AssertionError, match=r"Did you mean 'orders\.placed'"):
        assert_all_routed(create_queued_app(routing={"orders.plaecd": "async"}))


@pytest.mark.parametrize(("name", "expected"), [("orders.shipped", "both named"), (7, "non-empty str, got 7")])
def test_invalid_message_name_is_rejected(name, expected):
    app = create_queued_app()
    other_class = make_dataclass("Other", [], namespace={"__message_name__": name})
    app.handler(lambda message: None, handles=OrderShipped | other_class)
    with pytest.raises(ConfigError, match=expected):
        app.dispatch(Order())
