"""Converts envelopes to frames and back."""

from functools import lru_cache
from typing import Any

from stampbus._internal.constants import DEFAULT_BUS, MAX_MESSAGE_BYTES
from stampbus.envelope import Envelope
from stampbus.errors import EncodeError
from stampbus.serialization.frame import Frame, create_header
from stampbus.serialization.message_types import MessageTypes
from stampbus.serialization.schema import get_wire_schema
from stampbus.serialization.stamp_types import OpaqueStamp
from stampbus.stamps import (
    DEFAULT_UNIQUE_TTL,
    BusNameStamp,
    ChainStamp,
    ConcurrencyKeyStamp,
    CorrelationStamp,
    DeduplicateStamp,
    DelayStamp,
    DispatchOnFailureStamp,
    ErrorDetailsStamp,
    HandledStamp,
    MessageIdStamp,
    NonSendableStamp,
    OrderingKeyStamp,
    RedeliveryStamp,
    SentToFailureTransportStamp,
    Stamp,
    WorkflowStamp,
)

get_bus_name_stamp = lru_cache(maxsize=256)(BusNameStamp)


def get_delay_seconds(envelope: Envelope[Any]) -> float:
    stamp = envelope.last(DelayStamp)
    return max(0, stamp.delay / 1000) if stamp else 0


def validate_size(wire_name: str, encoded: bytes, max_size: int = MAX_MESSAGE_BYTES) -> None:
    if len(encoded) > max_size:
        raise EncodeError(f"{wire_name} takes {len(encoded):,} bytes, over the limit of {max_size / 2**20:g} MiB")


def to_frame(envelope: Envelope[Any], types: MessageTypes, max_body_size: int = MAX_MESSAGE_BYTES) -> Frame:
    message = envelope.message
    wire_name = types.get_wire_name(type(message))
    schema = get_wire_schema(type(message), wire_name)
    body = schema.dump(message)
    validate_size(wire_name, body, max_body_size)
    corrections = schema.verify_round_trip(message, body)

    header = create_header(wire_name, get_delay_seconds(envelope))
    if wire_name[-1] == "]" and (type_arguments := types.get_type_argument_names(type(message))):
        header["type_arguments"] = type_arguments
    if corrections:
        header["corrections"] = corrections
    for stamp in envelope.all():
        if type(stamp) is MessageIdStamp:
            header["id"] = str(stamp.id)
        elif type(stamp) is CorrelationStamp:
            header["correlation_id"] = str(stamp.id)
        elif type(stamp) is BusNameStamp:
            if stamp.bus_name != DEFAULT_BUS:
                header["bus"] = stamp.bus_name
        elif type(stamp) is DeduplicateStamp:
            header["unique"] = stamp.key
            if stamp.ttl != DEFAULT_UNIQUE_TTL:
                header["unique_ttl"] = stamp.ttl
        elif type(stamp) is OrderingKeyStamp:
            header.setdefault("keys", {})["ordering"] = stamp.key
        elif type(stamp) is ConcurrencyKeyStamp:
            header.setdefault("keys", {}).update({"concurrency": stamp.key, "limit": stamp.limit})
        elif type(stamp) is HandledStamp:
            header.setdefault("handled", []).append(stamp.handler_name)
        elif type(stamp) is WorkflowStamp:
            header["workflow"] = stamp.workflow
        elif not isinstance(stamp, NonSendableStamp):
            if isinstance(stamp, ChainStamp | DispatchOnFailureStamp):
                raise EncodeError(
                    f"{wire_name} cannot be sent with a {type(stamp).__name__}: the stamp and the route must be "
                    "known when dispatch() is called, before any middleware runs"
                )
            header.setdefault("stamps", []).append(types.stamps.encode(stamp))
    return Frame(header, body)


def to_envelope(frame: Frame, types: MessageTypes, *extra_stamps: Stamp) -> Envelope[Any]:
    """The header must have `id` and `correlation_id`. Raises DecodeError."""
    header = frame.header
    schema = get_wire_schema(types.get_class(header["type"], header.get("type_arguments", ())), header["type"])
    message = schema.load(frame.body, header.get("corrections", ()))
    if "php" in header:
        schema.require_matching_field(message, frame.body)
    stamps = [MessageIdStamp(header["id"]), CorrelationStamp(header["correlation_id"]), *extra_stamps]
    if "bus" in header:
        stamps.append(get_bus_name_stamp(header["bus"]))
    if "stamps" in header:
        for wire_stamp in header["stamps"]:
            if stamp := types.stamps.decode(wire_stamp):
                stamps.append(stamp)
            elif "deferred" in header:  # It is sent from its envelope, and not from this frame.
                stamps.append(OpaqueStamp(wire_stamp))
    if header.get("unique"):
        stamps.append(DeduplicateStamp(header["unique"][:4096], header.get("unique_ttl", DEFAULT_UNIQUE_TTL)))
    if "keys" in header:
        keys = header["keys"]
        if "ordering" in keys:
            stamps.append(OrderingKeyStamp(keys["ordering"]))
        if "concurrency" in keys:
            stamps.append(ConcurrencyKeyStamp(keys["concurrency"], keys.get("limit", 1)))
    if "handled" in header:
        stamps.extend(HandledStamp(None, wire_name) for wire_name in header["handled"])
    if "attempts" in header:
        stamps.append(RedeliveryStamp(header["attempts"]))
    if "error" in header:
        stamps.append(ErrorDetailsStamp(header["error"]["type"], header["error"]["message"]))
    if "failed_on" in header:
        stamps.append(SentToFailureTransportStamp(header["failed_on"]))
    return Envelope(message, stamps)
