"""The format of Symfony's JSON serializer: `{"body": "<JSON>", "headers": {"<name>": "<text>"}}`.

The headers that arrive are kept in the frame, as JSON under the key `php`, and are sent again with each copy.
"""

import json
import zlib
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from stampbus._internal.formatting import format_violations, get_violations
from stampbus.errors import DecodeError, EncodeError
from stampbus.serialization.error_records import truncate
from stampbus.serialization.frame import ATTEMPT_KEYS, FORMAT_VERSION, Frame, Header
from stampbus.serialization.registry import Serializer
from stampbus.serialization.symfony.fields import is_php_name
from stampbus.serialization.symfony.stamps import REDELIVERY, Headers, drop_earlier_errors, read_stamps, write_stamps

STAMPBUS_HEADER = "X-Stampbus"
"""Holds the header keys that have no PHP stamp. PHP deletes a message with a stamp class that it cannot load."""
REQUEUED_HEADER = "X-Stampbus-Requeued"
"""Marks a copy for one queue, which must not be published to the other queues of its exchange."""

# RabbitMQ accepts 112 KiB of headers. The remainder is reserved for the stamps that retries add.
_MAX_NEW_HEADER_BYTES = 64 * 1024
_MAX_HEADER_BYTES = 96 * 1024

_TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_KEYS_IN_OTHER_HEADERS = ("type", "bus", "handled", "error", "trace", "php")
_PER_ATTEMPT_KEYS = (*ATTEMPT_KEYS, "due_at", "failure")

# PHP deletes a message that it cannot decode, and then stops. An undecodable failure is therefore wrapped in a class
# that ships with Messenger and preserves any array across PHP's retries.
_WRAPPER_CLASS = "Symfony\\Component\\Messenger\\Stamp\\SerializerStamp"

_parse_header = TypeAdapter(Header).validator.validate_json
_dump_json = json.JSONEncoder(separators=(",", ":")).encode


def encode(frame: Frame) -> bytes:
    """Raises EncodeError for a new message that PHP would delete, but never for one that a worker has received."""
    header: Any = frame.header
    is_new = "php" not in header and "failure" not in header
    if is_new:
        _validate_new_header(header)
    headers: Headers = {"Content-Type": "application/json", **json.loads(header.get("php", "{}"))}
    headers["type"], body = _encode_type_and_body(frame)
    if not is_new or "failed_on" in header:
        headers[REQUEUED_HEADER] = "1"
    write_stamps(header, headers)

    trace = dict(header.get("trace", {}))
    headers |= {name: trace.pop(name) for name in _TRACE_HEADERS if name in trace}
    stampbus_keys = {key: value for key, value in header.items() if key not in _KEYS_IN_OTHER_HEADERS} | (
        {"trace": trace} if trace else {}
    )
    stampbus_keys["redelivery"] = _compute_redelivery_checksum(headers)
    try:
        headers[STAMPBUS_HEADER] = to_json(stampbus_keys).decode()
    except PydanticSerializationError as error:
        raise EncodeError(f"The ids and stamps of {header['type']} cannot be sent: {error}") from None

    byte_count = sum(len(text.encode(errors="surrogatepass")) for pair in headers.items() for text in pair)
    if is_new and byte_count > _MAX_NEW_HEADER_BYTES:
        limit = f"{_MAX_NEW_HEADER_BYTES >> 10} KiB"
        raise EncodeError(
            f"The stamps of {header['type']} take {byte_count:,} bytes, over the limit of {limit} for Symfony"
        )
    if byte_count > _MAX_HEADER_BYTES:
        drop_earlier_errors(header, headers)
    return _dump_json({"body": body, "headers": headers}).encode()


def decode(payload: bytes) -> Frame:
    body, headers = _parse_payload(payload)
    stampbus_keys = _pop_stampbus_header(headers)
    header = (
        read_stamps(headers, body)
        | stampbus_keys
        | {"v": stampbus_keys.get("v", FORMAT_VERSION), "type": headers.pop("type")}
    )
    if trace := {name: truncate(headers.pop(name), 8192) for name in _TRACE_HEADERS if name in headers}:
        other_trace = header.get("trace")
        header["trace"] = other_trace | trace if isinstance(other_trace, dict) else trace
    header["php"] = _dump_json(headers)
    if "failure" not in header:
        header.pop("deferred", None)
    try:
        content = b"{}" if body == "[]" else body.encode()
    except UnicodeError:
        raise DecodeError("The message's body is not UTF-8") from None
    if header["type"] == _WRAPPER_CLASS:
        content = _unwrap_body(header, content)
    try:
        return Frame(_parse_header(json.dumps(header)), content)
    except ValidationError as error:
        raise DecodeError(f"The message's headers are not valid: {format_violations(get_violations(error))}") from None


def _validate_new_header(header: Header) -> None:
    name = header["type"]
    if not is_php_name(name):
        example = f'name=r"App\\Message\\{name.rpartition(".")[2]}"'
        raise EncodeError(f"PHP would delete {name}, which is not a PHP class name. Give app.message() {example}.")
    if "claim" in header:
        raise EncodeError(f"The body of {name} is in a claim check, which PHP cannot read")
    if header.get("deferred"):
        raise EncodeError(f"{name} is deferred, and cannot be stored in a queue that PHP may consume")


def _encode_type_and_body(frame: Frame) -> tuple[str, str]:
    header = frame.header
    if not header.get("raw") and ("php" in header or is_php_name(header["type"])):
        with suppress(UnicodeError):
            return header["type"], "[]" if frame.body == b"{}" else frame.body.decode()
    context = {"type": header["type"], "raw": bool(header.get("raw")), "base64": b64encode(frame.body).decode()}
    return _WRAPPER_CLASS, _dump_json({"context": context})


def _unwrap_body(header: dict[str, Any], body: bytes) -> bytes:
    with suppress(ValueError, RecursionError):
        match json.loads(body):
            case {"context": {"type": str(name), "raw": bool(raw), "base64": str(content)}}:
                body = b64decode(content, validate=True)
                header |= {"type": name, "raw": True} if raw else {"type": name}
                if "failure" in header:
                    del header["php"]  # PHP has never decoded it, so `encode` must validate it as a new message.
    return body


def _parse_payload(payload: bytes) -> tuple[str, Headers]:
    try:
        parsed = json.loads(payload)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"body": str(body), "headers": {"type": str()} as headers}:
            return body, {name: text if isinstance(text, str) else _dump_json(text) for name, text in headers.items()}
        # PHP's serialize() of an object, which Messenger puts in base64 if it is not UTF-8.
        case {"body": str(body)} if body.startswith(("O:", "Tzo")):
            raise DecodeError(
                "The message is PHP-serialized. In PHP's messenger.yaml, give this transport "
                "`serializer: messenger.transport.symfony_serializer`"
            )
        case {"body": str()}:
            raise DecodeError("The message has no `type` header to name its class")
    raise DecodeError("The message is not in Symfony's format, a JSON object with a `body` and `headers`")


def _pop_stampbus_header(headers: Headers) -> dict[str, Any]:
    """Remove the X-Stampbus headers from `headers`, and return the keys that they hold."""
    headers.pop(REQUEUED_HEADER, None)
    try:
        stampbus_keys = json.loads(headers.pop(STAMPBUS_HEADER, "{}"))
    except (ValueError, RecursionError):
        stampbus_keys = None
    if not isinstance(stampbus_keys, dict):
        raise DecodeError(f"The message's {STAMPBUS_HEADER} header is not a JSON object")
    # On RabbitMQ, PHP copies X-Stampbus into its retries and failures, but adds a RedeliveryStamp to each.
    stale_keys = (
        _PER_ATTEMPT_KEYS if stampbus_keys.pop("redelivery", None) != _compute_redelivery_checksum(headers) else ()
    )
    return {key: value for key, value in stampbus_keys.items() if key not in stale_keys}


def _compute_redelivery_checksum(headers: Headers) -> int:
    return zlib.crc32(headers.get(REDELIVERY, "").encode(errors="surrogatepass"))


SERIALIZER = Serializer(encode, decode, layout="symfony", default_queue_name="messages")
