import re
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

import stampbus
from stampbus.serialization.frame import Header
from stampbus.testing import Harness
from stampbus.transports import Outgoing
from tests.support.apps.simple import browse_frames, create_queued_app

DOCS_PAGE = (Path(__file__).parents[3] / "docs/wire-format.md").read_text()

# Format 1, as stored in users' queues. Add samples, but never change one.
MINIMAL_PAYLOAD = b'{"v":1,"type":"receipt.send"}\n{"order_id":7,"total":"9.50"}'
ALL_TYPES_PAYLOAD = (
    b'{"v":1,"type":"receipt.send","due_at":1767225600000,"bus":"messenger.bus.default","id":"m","correlation_id":"c"}\n'
    b'{"order_id":7,"total":"9.50","token":"00000000-0000-0000-0000-000000000001","at":"2026-01-01T00:00:00Z",'
    b'"pdf":"-_8="}'
)
RETRIED_PAYLOAD = (
    b'{"v":1,"type":"receipt.send","id":"m","correlation_id":"c","attempts":2,"handled":["done"],"failed_on":"async",'
    b'"error":{"type":"OSError","message":"busy"},'
    b'"stamps":[{"type":"stampbus.stamps.ValidationStamp","fields":{"groups":["paid"]}}]}\n'
    b'{"order_id":7,"total":"9.50"}'
)
FAILED_PAYLOAD = (
    b'{"v":1,"type":"receipt.send","id":"m","correlation_id":"c","attempts":4,'
    b'"error":{"type":"OSError","message":"full"},'
    b'"trace":{"traceparent":"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"},'
    b'"failure":{"id":"f","transport":"async","failed_at":1767225600000,"traceback":"Traceback"}}\n'
    b'{"order_id":7,"total":"9.50"}'
)


@dataclass
class SendReceipt:
    order_id: int
    total: Decimal
    token: UUID | None = None
    at: datetime | None = None
    pdf: bytes = b""


MINIMAL_RECEIPT = SendReceipt(7, Decimal("9.50"))
FULL_RECEIPT = SendReceipt(7, Decimal("9.50"), UUID(int=1), datetime(2026, 1, 1, tzinfo=UTC), b"\xfb\xff")


def create_receipt_app():
    app = create_queued_app()
    app.message(SendReceipt, name="receipt.send")
    return app


def consume_payload(payload):
    app, envelopes = create_receipt_app(), []
    app.handler(lambda message: 1 / ("handled" not in payload.decode()), handles=SendReceipt, name="done")

    @app.handler
    def record_envelope(message: SendReceipt, envelope: stampbus.Envelope):
        envelopes.append(envelope)

    with Harness(app) as harness:
        app.reloader.endpoints["async"].send([Outgoing(payload)])
        harness.drain()
    (envelope,) = envelopes
    return envelope


def test_documented_example_is_consumed():
    envelope = consume_payload(re.search(r"```json\n(.*?)```", DOCS_PAGE, re.DOTALL)[1].encode())
    assert (envelope.message, envelope.last(stampbus.CorrelationStamp).id) == (MINIMAL_RECEIPT, "order-7")


def test_every_header_key_is_documented():
    assert set(re.findall(r"(?m)^\| `(\w+)` \|", DOCS_PAGE.partition("## Body")[0])) == set(Header.__annotations__)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (MINIMAL_PAYLOAD, MINIMAL_RECEIPT),
        (MINIMAL_PAYLOAD.replace(b"\n", b"\r\n"), MINIMAL_RECEIPT),
        (ALL_TYPES_PAYLOAD, FULL_RECEIPT),
        (ALL_TYPES_PAYLOAD.replace(b"-_8=", b"+/8="), FULL_RECEIPT),
    ],
    ids=["smallest", "crlf", "every type", "standard base64"],
)
def test_format_1_message_is_decoded(payload, message):
    assert consume_payload(payload).message == message


def test_format_1_retry_is_decoded_with_its_stamps():
    stamps = consume_payload(RETRIED_PAYLOAD).all()
    expected = [
        stampbus.MessageIdStamp("m"),
        stampbus.RedeliveryStamp(2),
        stampbus.ErrorDetailsStamp("OSError", "busy"),
        stampbus.ValidationStamp("paid"),
        stampbus.SentToFailureTransportStamp("async"),
    ]
    assert [stamp for stamp in expected if stamp not in stamps] == []


def test_format_1_failure_is_decoded():
    app = create_queued_app()
    app.reloader.endpoints["async_failed"].send([Outgoing(FAILED_PAYLOAD)])
    (failure,) = app.failures.find()
    assert (failure.id, failure.error, failure.attempts, failure.failed_at) == (
        "f",
        "OSError: full",
        4,
        FULL_RECEIPT.at,
    )
    assert failure.trace_id == "0af7651916cd43dd8448eb211c80319c"


def test_dispatch_encodes_format_1():
    app = create_receipt_app()
    app.dispatch(FULL_RECEIPT)
    (frame,) = browse_frames(app)
    assert (frame.header["v"], frame.body) == (1, ALL_TYPES_PAYLOAD.partition(b"\n")[2])
