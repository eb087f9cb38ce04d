"""Converts between a transport's payloads and AMQP messages, in the native format or in Symfony's."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any, NamedTuple

from pika import BasicProperties
from pika.exceptions import AMQPError

from stampbus.errors import TransportError

_BROKER_HEADERS = ("x-death", "x-first-death-", "x-last-death-", "x-delivery-count", "x-acquired-count")
_RETRY_HEADER = r"X-Message-Stamp-Symfony\Component\Messenger\Stamp\RedeliveryStamp"
_REQUEUED_HEADER = "X-Stampbus-Requeued"
_PACKED_HEADER = "X-Stampbus-Packed"
_MAX_PROPERTIES_SIZE = 110 * 1024

_Headers = dict[str | bytes, str | bytes]


class Route(NamedTuple):
    exchange: str
    routing_key: str


class Publication(NamedTuple):
    route: Route
    properties: BasicProperties
    body: bytes
    properties_size: int = 0
    """The encoded size of `properties`, if they have headers."""


def _create_properties(content_type: Any = None, headers: _Headers | None = None) -> BasicProperties:
    return BasicProperties(content_type, headers=headers, delivery_mode=2)


_PERSISTENT_PROPERTIES = _create_properties()
# PHP deletes a message that it cannot decode. This class is part of Messenger, and holds any array.
_PACKED_PROPERTIES = _create_properties(
    "application/json", {_PACKED_HEADER: "1", "type": r"Symfony\Component\Messenger\Stamp\SerializerStamp"}
)


class MessageFormat:
    """The payload is the body, published through the default exchange."""

    def encode_message(self, payload: bytes, queue_name: str, route: Route | None = None) -> Publication:
        """Without `route`, the message takes the format's own route to `queue_name`."""
        return Publication(route or Route("", queue_name), _PERSISTENT_PROPERTIES, payload)

    def decode_message(self, properties: BasicProperties, body: bytes) -> bytes:
        return body


class SymfonyMessageFormat(MessageFormat):
    """The payload is `{"body": ..., "headers": ...}`, published to a fanout exchange named like the queue.

    Bytes that are not UTF-8 appear in its strings as lone surrogates, and are encoded as the same bytes again.
    """

    def encode_message(self, payload: bytes, queue_name: str, route: Route | None = None) -> Publication:
        body, headers = _split_payload(payload)
        # Other queues that are bound to the exchange must receive new messages only.
        is_new = _RETRY_HEADER not in headers and _REQUEUED_HEADER not in headers
        route = route or (Route(queue_name, "") if is_new else Route("", queue_name))
        properties = _create_properties(headers.pop("Content-Type", None), headers)
        try:
            size = sum(map(len, properties.encode()))
        except AMQPError:
            size = None
        if _REQUEUED_HEADER in headers and (size is None or size > _MAX_PROPERTIES_SIZE):
            # A worker cannot settle a message until its retry or failure copy is stored, in whatever form.
            return Publication(route, _PACKED_PROPERTIES, b'{"context":{"packed":"%b"}}' % b64encode(payload))
        if size is None:
            raise TransportError("RabbitMQ allows 255 bytes for a header's name or a content type")
        return Publication(route, properties, body, size)

    def decode_message(self, properties: BasicProperties, body: bytes) -> bytes:
        headers = _extract_headers(properties)
        if _PACKED_HEADER not in headers:
            return json.dumps({"body": _decode_field(body), "headers": headers}).encode()
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            return b64decode(json.loads(body)["context"]["packed"])
        return body


def get_delivery_count(properties: BasicProperties) -> int:
    """Return how often a quorum queue has requeued the message."""
    count = (properties.headers or {}).get("x-delivery-count")
    return count if isinstance(count, int) else 0


def _split_payload(payload: bytes) -> tuple[bytes, _Headers]:
    with suppress(ValueError, RecursionError):
        match json.loads(payload):
            case {"body": str(body), "headers": dict(headers)} if all(isinstance(v, str) for v in headers.values()):
                return body.encode(errors="surrogateescape"), {
                    _encode_field(name): _encode_field(value)
                    for name, value in headers.items()
                    if not _is_broker_header(name)
                }
    return payload, {}


def _extract_headers(properties: BasicProperties) -> dict[str, str]:
    fields = dict(properties.headers or {})
    if properties.content_type:
        fields["Content-Type"] = properties.content_type
    return {
        _decode_field(name): _decode_field(value)
        for name, value in fields.items()
        if isinstance(value, str | bytes | int) and not _is_broker_header(_decode_field(name))
    }


def _is_broker_header(name: str) -> bool:
    # Before 4.0 the broker trusts a republished x-death, and would detect a cycle in the message's second delay.
    return name.startswith(_BROKER_HEADERS)


def _decode_field(value: str | bytes | int) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _encode_field(text: str) -> str | bytes:
    """Return `text` if it is valid UTF-8, because pika gives bytes a different field type."""
    raw = text.encode(errors="surrogateescape")
    return text if raw.decode(errors="replace") == text else raw
