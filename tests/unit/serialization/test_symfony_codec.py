"""Symfony's format, without PHP. tests/e2e/symfony runs against a real Symfony application."""

import json
from dataclasses import dataclass, field, make_dataclass
from datetime import date
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from stampbus import App, ConfigError, Envelope, Stamp
from stampbus.errors import DecodeError, EncodeError
from stampbus.serialization import native
from stampbus.serialization.frame import Frame, wrap_raw_payload
from stampbus.serialization.message_types import Declaration, MessageTypes
from stampbus.serialization.serializer import to_envelope, to_frame
from stampbus.serialization.symfony import codec as symfony

PREFIX = "X-Message-Stamp-Symfony\\Component\\Messenger\\Stamp\\"
TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"
FAILURE = {"id": "abc", "transport": "async", "failed_at": 1_900_000_000_123, "traceback": "Traceback"}
ERROR = {"type": "ValueError", "message": "no"}
PING = Frame({"v": 1, "type": "App\\Ping", "id": "m", "correlation_id": "c"}, b'{"n":1}')


def build_php_payload(body="{}", headers=None, **stamps):
    stamps = {f"{PREFIX}{name}Stamp": json.dumps(value) for name, value in stamps.items()}
    return json.dumps({"body": body, "headers": {"type": "App\\Ping", **(headers or {}), **stamps}}).encode()


def encode_headers(frame):
    return json.loads(symfony.encode(frame))["headers"]


def encode_stamps(frame, name):
    return json.loads(encode_headers(frame)[f"{PREFIX}{name}Stamp"])


def encode_and_decode(frame):
    return symfony.decode(symfony.encode(frame))


def build_redeliveries(*retry_counts):
    return [{"retryCount": retry_count, "redeliveredAt": "2030-01-01T01:00:00+01:00"} for retry_count in retry_counts]


@pytest.mark.parametrize(
    "extra_headers",
    [
        {},
        {"bus": "command.bus", "due_at": 5, "stamps": [{"type": "shop.Tenant", "fields": {"name": "ž"}}], "new": [1]},
        {"trace": {"traceparent": TRACEPARENT, "baggage": "a=b", "b3": "1"}},
        {"attempts": 2, "handled": ["shop.audit"], "error": ERROR, "crashes": 2, "suspect": True, "unknown_since": 9},
        {"attempts": 4, "error": ERROR, "failure": FAILURE, "deferred": True, "send_to": ["other"]},
        {"failed_on": "async", "trace_link": TRACEPARENT},
    ],
    ids=["bare", "stamped", "traced", "retried", "failed", "resent"],
)
def test_every_header_key_round_trips(extra_headers):
    frame = PING.replace_headers(**extra_headers)
    assert encode_and_decode(frame).replace_headers("php") == frame
    assert encode_and_decode(encode_and_decode(frame)).replace_headers("php") == frame


def test_new_message_has_plain_traceparent_and_no_custom_stamp_headers():
    headers = encode_headers(
        PING.replace_headers(trace={"traceparent": TRACEPARENT}, stamps=[{"type": "shop.T", "fields": {}}])
    )
    assert set(headers) == {"type", "Content-Type", "traceparent", "X-Stampbus"}
    assert headers["traceparent"] == TRACEPARENT


def test_bus_name_round_trips():
    bus_name = "messenger.bus.default"
    assert symfony.decode(build_php_payload(BusName=[{"busName": bus_name}])).header["bus"] == bus_name
    assert symfony.decode(build_php_payload(BusName=[{"busName": "event.bus"}])).header["bus"] == "event.bus"
    assert encode_stamps(PING.replace_headers(bus="event.bus"), "BusName") == [{"busName": "event.bus"}]


def test_php_stamps_and_unknown_headers_survive_retry_and_native_codec():
    unknown_headers = {"X-Message-Stamp-App\\Tenant": '[{"id": 1}]', "x-odd": "\udcff"}
    audited = {"result": {"rows": 3}, "handlerName": "App\\Audit::__invoke"}
    frame = symfony.decode(build_php_payload("[]", unknown_headers, Handled=[audited]))
    retry = frame.replace_headers(attempts=1, error=ERROR, handled=[*frame.header["handled"], "shop.audit"])
    retry = native.decode(native.encode(retry))
    assert unknown_headers.items() <= encode_headers(retry).items()
    assert encode_stamps(retry, "Handled") == [audited, {"result": None, "handlerName": "shop.audit"}]
    assert json.loads(symfony.encode(retry))["body"] == "[]"


def test_header_size_is_bounded_over_retries():
    frame, sizes = symfony.decode(build_php_payload()), []
    for attempt in range(100, 160):
        frame = encode_and_decode(
            frame.replace_headers(attempts=attempt, error={"type": "E", "message": f"attempt {attempt}"})
        )
        sizes.append(len(frame.header["php"]))
    assert len(set(sizes[10:])) == 1
    assert [stamp["retryCount"] for stamp in encode_stamps(frame, "Redelivery")] == [100, *range(151, 160)]


def test_php_stack_traces_are_dropped_above_header_size_limit():
    details = {"exceptionClass": "E", "exceptionMessage": "m" * 50_000, "flattenException": {"trace": ["x" * 60_000]}}
    failure = FAILURE | {"traceback": "🐎" * 12_000}
    failed = symfony.decode(build_php_payload(ErrorDetails=[details])).replace_headers(failure=failure)
    assert sum(len(text.encode()) for text in encode_headers(failed).values()) < 96 * 1024
    assert encode_and_decode(failed).header["failure"] == failure


@pytest.mark.parametrize(
    "stampbus_headers", [{}, {"attempts": 1, "suspect": True}, {"attempts": 9, "failure": FAILURE}]
)
def test_php_retry_count_overrides_copied_stampbus_header(stampbus_headers):
    copied = {"X-Stampbus": encode_headers(PING.replace_headers(**stampbus_headers))["X-Stampbus"]}
    assert symfony.decode(build_php_payload('{"n":1}', copied, Redelivery=build_redeliveries(1, 2))).replace_headers(
        "php"
    ) == PING.replace_headers(attempts=2)


@pytest.mark.parametrize(("history", "attempts"), [((), 1), ((0,), 1), ((1, 2, 3, 0), 4), ((1, 2, 3, 0, 1, 2), 6)])
def test_php_failure_attempts_are_derived_from_redeliveries(history, attempts):
    payload = build_php_payload(
        Redelivery=build_redeliveries(*history), SentToFailureTransport=[{"originalReceiverName": "async"}]
    )
    assert symfony.decode(payload).header["attempts"] == attempts


def test_php_failure_id_depends_on_content_not_header_order():
    stamps = {"Redelivery": build_redeliveries(0), "SentToFailureTransport": [{"originalReceiverName": "async"}]}
    failure = symfony.decode(build_php_payload(**stamps)).header["failure"]
    assert (failure["transport"], failure["failed_at"]) == ("async", 1_893_456_000_000)
    assert symfony.decode(build_php_payload(**dict(reversed(stamps.items())))).header["failure"] == failure
    assert symfony.decode(build_php_payload('{"n":2}', **stamps)).header["failure"]["id"] != failure["id"]


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.binary(), st.sampled_from(["raw", "App\\Ping", "shop.Ping"]))
def test_failure_with_arbitrary_bytes_is_encoded_as_ascii_json(content, name):
    frame = wrap_raw_payload(content) if name == "raw" else Frame({"v": 1, "type": name}, b"\xff" + content)
    frame = frame.replace_headers(failure=FAILURE, attempts=1)
    assert json.loads(symfony.encode(frame))["body"].isascii()
    assert encode_and_decode(frame) == frame


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (rb'{"body": "O:36:\\\"Symfony", "headers": []}', "serializer: messenger.transport.symfony_serializer"),
        (b'{"body": "TzozNjpc", "headers": {"Content-Type": "text/plain"}}', "PHP-serialized"),
        (b'{"body": "{}", "headers": []}', "no `type` header"),
        (b'{"body": {}, "headers": {"type": "A"}}', "not in Symfony's format"),
        (native.encode(PING), "not in Symfony's format"),
        (b"\xff", "not in Symfony's format"),
        (b"[" * 100_000, "not in Symfony's format"),
        (build_php_payload("\udcff"), "not UTF-8"),
        (build_php_payload(headers={"type": "\udcff"}), "headers are not valid"),
        (build_php_payload(headers={"X-Stampbus": "[]"}), "X-Stampbus"),
        (build_php_payload(headers={"X-Stampbus": '{"v": 2}'}), "v: "),
        (build_php_payload(Redelivery=[{"retryCount": -1}]), "RedeliveryStamp is not valid: 0.retryCount"),
        (build_php_payload(Handled={}), "HandledStamp is not valid"),
    ],
    ids=range(13),
)
def test_decode_error_names_cause(payload, cause):
    with pytest.raises(DecodeError, match=cause):
        symfony.decode(payload)


@dataclass(frozen=True)
class NoteStamp(Stamp):
    text: str


@dataclass(frozen=True)
class Ship:
    order_id: int
    by_sku: dict[str, int] = field(default_factory=dict)


def create_shared_app():
    app = App({"transports": {"php": {"dsn": "in-memory://", "serializer": "symfony"}}, "routing": {"*": "php"}})
    app.message(Ship, name="App\\Ship")
    return app


def test_dispatch_rejects_class_without_php_name():
    with pytest.raises(EncodeError, match=r'name=r"App\\Message\\Card"'):
        create_shared_app().dispatch(Card(card_number="1"))


def test_dispatch_rejects_stamps_over_header_size_limit():
    with pytest.raises(EncodeError, match="64 KiB"):
        create_shared_app().dispatch(Ship(1), NoteStamp("x" * 70_000))


def test_deferred_message_raises_encode_error():
    with pytest.raises(EncodeError, match="is deferred"):
        symfony.encode(PING.replace_headers(deferred=True))


@pytest.mark.parametrize("dsn", ["sqlite:///bus.db", "postgresql://localhost/shop"])
def test_sql_transport_rejects_symfony_serializer(dsn):
    with pytest.raises(ConfigError, match=r"transports\.async\.serializer: 'symfony' needs the 'symfony' queue layout"):
        App({"transports": {"async": {"dsn": dsn, "serializer": "symfony"}}})


class Card(BaseModel):
    payment_kind: Literal["card"] = "card"
    card_number: str


class Cash(BaseModel):
    payment_kind: Literal["cash"] = "cash"


class Pay(BaseModel):
    paid_with: Annotated[Card | Cash, Field(discriminator="payment_kind")]
    user_id: Annotated[int, Field(alias="userID")]
    line_2: dict[int, Ship]
    either: dict[str, int] | list[int]


def create_types(message_class, name):
    types = MessageTypes()
    types.declare(message_class, Declaration(name))
    return types


def decode_body(message_class, body):
    return to_envelope(Frame(PING.header, body), create_types(message_class, "App\\Ping")).message


def test_nested_fields_are_camel_case_except_dict_keys_and_aliases():
    pay = Pay(paid_with=Card(card_number="4"), userID=1, line_2={5: Ship(2, {"red_hat": 3})}, either=[])
    body = to_frame(Envelope(pay), create_types(Pay, "App\\Ping")).body
    assert json.loads(body) == {
        "paidWith": {"paymentKind": "card", "cardNumber": "4"},
        "userID": 1,
        "line2": {"5": {"orderId": 2, "bySku": {"red_hat": 3}}},
        "either": [],
    }
    assert decode_body(Pay, body) == pay


def test_class_without_php_name_keeps_snake_case():
    assert to_frame(Envelope(Ship(1)), create_types(Ship, "ship")).body == b'{"order_id":1,"by_sku":{}}'


def test_both_field_spellings_and_php_list_as_dict_are_decoded():
    assert decode_body(Ship, b'{"order_id": 1, "bySku": []}') == Ship(1)
    assert decode_body(Ship, b'{"orderId": 1, "bySku": [4, 5]}') == Ship(1, {"0": 4, "1": 5})


def test_php_message_with_no_matching_property_is_a_decode_error():
    message_class = make_dataclass("Receipt", [("order_id", int, 0), ("note", str, "")])
    types = create_types(message_class, "App\\Ping")

    def decode(body):
        return to_envelope(
            symfony.decode(build_php_payload(body)).replace_headers(id="m", correlation_id="c"), types
        ).message

    with pytest.raises(DecodeError, match=r"orderID.*order_id"):
        decode('{"orderID": 7}')
    assert decode('{"orderId": 7, "added": 1}') == message_class(7)
    assert decode("[]") == message_class()


class Calendar(BaseModel, strict=True):
    by_name: dict[str, date]
    parent: "Calendar | None" = None


def test_strict_model_decodes_dates_inside_dict():
    calendar = Calendar(by_name={"due_on": date(2030, 1, 2)}, parent=Calendar(by_name={}))
    body = to_frame(Envelope(calendar), create_types(Calendar, "App\\Ping")).body
    assert body == b'{"byName":{"due_on":"2030-01-02"},"parent":{"byName":{},"parent":null}}'
    assert decode_body(Calendar, body) == calendar
