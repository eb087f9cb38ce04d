from dataclasses import FrozenInstanceError, dataclass
from datetime import timedelta
from uuid import UUID

import pytest

import stampbus
from stampbus import DelayStamp, EncodeError, Envelope, NonSendableStamp, Stamp
from stampbus.testing import Harness
from tests.support.apps.simple import Order, browse_frames, create_queued_app


@dataclass(frozen=True)
class TenantStamp(Stamp):
    tenant: UUID
    key: bytes = b"\xff"


@dataclass(frozen=True)
class LocalStamp(NonSendableStamp):
    connection: object


def test_envelope_is_immutable():
    plain = Envelope.wrap(Order())
    stamped = plain.with_stamps(DelayStamp(1), DelayStamp(2), LocalStamp(None))
    assert plain.all() == []
    assert stamped.without_all(DelayStamp).all() == [LocalStamp(None)]
    assert stamped.all(DelayStamp) == [DelayStamp(1), DelayStamp(2)]
    assert (stamped.last(DelayStamp), stamped.last(TenantStamp)) == (DelayStamp(2), None)
    with pytest.raises(AttributeError):
        stamped.message = Order(2)
    with pytest.raises(FrozenInstanceError):
        stamped.last(DelayStamp).delay = 3


def test_wrap_does_not_nest_envelopes():
    assert Envelope.wrap(Envelope.wrap(Order()), DelayStamp(1)) == Envelope(Order(), [DelayStamp(1)])


@pytest.mark.parametrize("value", [DelayStamp, 5000, None])
def test_wrap_rejects_non_stamp_values(value):
    with pytest.raises(TypeError, match="instance of a Stamp"):
        Envelope.wrap(Order(), value)


def test_delay_stamp_converts_timedelta_to_milliseconds():
    assert DelayStamp(timedelta(seconds=5)) == DelayStamp(5000)


@pytest.mark.parametrize("delay", [timedelta(days=367), float("inf"), float("nan")])
def test_delay_over_limit_is_rejected(delay):
    with pytest.raises(ValueError, match="at most 366 days"):
        DelayStamp(delay)


def test_custom_stamps_are_sent_in_order_except_non_sendable():
    app, seen = create_queued_app(), []

    @app.handler
    def handle(message: Order, envelope: Envelope):
        seen.append(envelope)

    tenants = [TenantStamp(UUID(int=1)), TenantStamp(UUID(int=2))]
    with Harness(app) as bus:
        sent = app.dispatch(Order(), *tenants, LocalStamp(object()))
        bus.drain()
    (received,) = seen
    assert received.all(TenantStamp) == tenants
    assert received.last(LocalStamp) is received.last(stampbus.SentStamp) is None
    assert received.last(stampbus.ReceivedStamp).transport_name == "async"
    for stamp_class in (stampbus.MessageIdStamp, stampbus.CorrelationStamp, stampbus.BusNameStamp):
        assert received.all(stamp_class) == [sent.last(stamp_class)]


def test_undecodable_stamp_is_rejected_at_dispatch():
    app = create_queued_app()
    with pytest.raises(EncodeError, match=r"TenantStamp.*tenant"):
        app.dispatch(Order(), TenantStamp("acme"))
    assert browse_frames(app) == []


def test_correlation_id_with_lone_surrogate_is_rejected():
    with pytest.raises(EncodeError, match="not valid text"):
        create_queued_app().dispatch(Order(), stampbus.CorrelationStamp("\ud800"))
