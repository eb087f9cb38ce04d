from dataclasses import dataclass

import pytest

from stampbus import (
    App,
    ConfigError,
    DelayStamp,
    EncodeError,
    Envelope,
    HandledStamp,
    NoSenderError,
    ReceivedStamp,
    SentStamp,
    TransportMessageIdStamp,
    TransportNamesStamp,
)
from stampbus.testing import Harness, assert_all_routed
from tests.support.apps.simple import Order, Receipt, browse_frames, create_queued_app, get_depth, sync_and_async

MODULE = __name__


@dataclass
class Event:
    pass


@dataclass
class Paid(Event):
    pass


def create_routed_app(routing, **config):
    transports = dict.fromkeys("abc", "in-memory://") | {"now": "sync://"}
    app = App({"transports": transports, "routing": routing, **config})
    app.handler(lambda message: "handled", handles=Event)
    return app


def get_destinations(envelope):
    return "".join(stamp.transport_name for stamp in envelope.all(SentStamp))


@pytest.mark.parametrize(
    ("routing", "expected"),
    [
        ({f"{MODULE}.Paid": "a"}, "a"),
        ({Paid: {"senders": ["b", "a"]}}, "ba"),
        ({"order.paid": "a"}, "a"),
        ({Event: ["b", "a"], Paid: "a"}, "ab"),
        ({Event: "a", f"{MODULE}.*": "b", "*": "b"}, "a"),
        ({"*": "b", "tests.*": "b", f"{MODULE}.*": "a"}, "a"),
        ({"order.*": "a", "*": "b"}, "a"),
        ({"*": "b"}, "b"),
        ({Paid: [], "*": "a"}, ""),
        ({}, "c"),
    ],
)
def test_precedence_is_exact_routes_then_longest_wildcard_then_declaration(routing, expected):
    app = create_routed_app(routing)
    app.message(Paid, name="order.paid", transport="c")
    assert get_destinations(app.dispatch(Paid())) == expected
    assert "".join(name for name in "abc" if browse_frames(app, name)) == "".join(sorted(expected))


def test_declared_transports_are_inherited():
    app = create_routed_app({})
    app.message(Event, transport="a")
    app.message(transport="b")(Paid)
    assert get_destinations(app.dispatch(Paid())) == "ba"


def test_last_transport_names_stamp_replaces_all_routing():
    app = create_routed_app({Paid: "a"})
    assert get_destinations(app.dispatch(Paid(), TransportNamesStamp("c"), TransportNamesStamp(["b"]))) == "b"
    with pytest.raises(ConfigError, match="unknown transport 'z'"):
        app.dispatch(Paid(), TransportNamesStamp("z"))


@sync_and_async
def test_only_unrouted_message_is_handled_synchronously(dispatch):
    app = create_routed_app({Paid: "a"})
    sent = dispatch(app, Paid())
    assert (sent.last(HandledStamp), sent.last(TransportMessageIdStamp).id) == (None, "1")
    assert dispatch(app, Event()).last(HandledStamp).result == "handled"


def test_sync_transport_handles_with_received_stamp():
    envelope = create_routed_app({Paid: "now"}).dispatch(Paid())
    assert (envelope.last(ReceivedStamp).transport_name, envelope.last(HandledStamp).result) == ("now", "handled")


@pytest.mark.parametrize("bus", [{"allow_no_senders": False}, {"default_middleware": {"allow_no_senders": False}}])
def test_allow_no_senders_false_rejects_unrouted_message(bus):
    with pytest.raises(NoSenderError, match="Paid has no route"):
        create_routed_app({}, buses={"strict": bus}).dispatch(Paid())


@pytest.mark.parametrize(
    ("route", "nearest"),
    [(f"{MODULE}.Payd", f"{MODULE}.Paid"), ("old.home.Paid", f"{MODULE}.Paid"), (f"{MODULE[:-1]}.*", f"{MODULE}.*")],
)
def test_unmatched_route_is_logged_once_with_suggestion(route, nearest, caplog):
    app = create_routed_app({route: "a"})
    app.dispatch(Paid())
    app.message(Order)
    app.dispatch(Paid())
    assert caplog.messages == [f"The route {route!r} matches no known message. Did you mean {nearest!r}?"]


def test_route_scan_does_not_evaluate_lazy_proxy(monkeypatch):
    class Proxy:
        @property
        def __class__(self):
            raise RuntimeError("not configured yet")

    monkeypatch.setitem(globals(), "settings", Proxy())
    assert get_destinations(create_routed_app({f"{MODULE}.*": "a"}).dispatch(Paid())) == "a"


def test_wire_name_defaults_to_qualified_name_and_is_unique():
    app = create_queued_app()
    app.message(Receipt, name="receipt.send", aliases=["receipt.old"])
    app.dispatch_many([Order(), Receipt()])
    assert [frame.header["type"] for frame in browse_frames(app)] == ["tests.support.apps.simple.Order", "receipt.send"]
    with pytest.raises(ConfigError, match=r"both named 'receipt\.old'"):
        app.message(Order, name="receipt.old")


def test_dispatch_many_preserves_order_and_per_message_stamps():
    app = create_queued_app()
    envelopes = app.dispatch_many([*map(Order, range(1500)), Envelope.wrap(Receipt(), DelayStamp(60_000))])
    assert [int(envelope.last(TransportMessageIdStamp).id) for envelope in envelopes] == list(range(1, 1502))
    assert get_depth(app)[:3] == (1500, 0, 1)
    assert len({frame.header["id"] for frame in browse_frames(app)}) == 1501


def test_dispatch_many_sends_nothing_if_one_is_rejected():
    app = create_queued_app()
    with pytest.raises(EncodeError):
        app.dispatch_many([Order(1), Order("two")])
    assert browse_frames(app) == []


def test_harness_records_sent_messages_and_drain_skips_delays():
    app, seen = create_queued_app(retry={"delay": 3_600_000}), []

    @app.handler
    def place_order(message: Order):
        app.dispatch(Receipt(message.number), DelayStamp(3_600_000))

    @app.handler
    def send_receipt(message: Receipt):
        seen.append(message)
        raise OSError("mailbox full")

    with Harness(app) as bus:
        app.dispatch(Order(7))
        assert bus.drain(raise_failures=False) == 5
        assert (bus.sent(), bus.sent(Receipt)) == ([Order(7), Receipt(7)], [Receipt(7)])
        assert bus.envelopes()[1].last(DelayStamp) == DelayStamp(3_600_000)
        assert [failure.error for failure in bus.failures] == ["OSError: mailbox full"]
        app.dispatch(Receipt())
        with pytest.raises(OSError, match="mailbox full"):
            bus.drain()
    assert len(seen) == 8
    assert browse_frames(app) == []


def test_assert_all_routed_reports_unrouted_classes():
    app = create_routed_app({})
    with pytest.raises(AssertionError, match="Paid has no route"):
        assert_all_routed(app)
    assert_all_routed(app, except_for=[Paid])
    assert_all_routed(create_routed_app({Event: "a"}))
