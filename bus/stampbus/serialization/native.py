"""The native wire format: one line of JSON for the header, then the message's JSON."""

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from stampbus._internal.formatting import format_violations, get_violations
from stampbus.errors import DecodeError, EncodeError
from stampbus.serialization.frame import FORMAT_VERSION, Frame, Header
from stampbus.serialization.registry import Serializer

_parse_header = TypeAdapter(Header).validator.validate_json


def encode(frame: Frame) -> bytes:
    try:
        return b"%b\n%b" % (to_json(frame.header), frame.body)
    except PydanticSerializationError as error:
        raise EncodeError(f"An id or a name of the message is not valid text: {error}") from None


def decode(payload: bytes) -> Frame:
    header, _, body = payload.partition(b"\n")
    try:
        return Frame(_parse_header(header), body)
    except ValidationError as error:
        for detail in error.errors():
            if detail["loc"] == ("v",) and isinstance(version := detail["input"], int):
                raise DecodeError(f"The message has format version {version}; expected {FORMAT_VERSION}") from None
        raise DecodeError(f"The message's header is not valid: {format_violations(get_violations(error))}") from None


SERIALIZER = Serializer(encode, decode)
