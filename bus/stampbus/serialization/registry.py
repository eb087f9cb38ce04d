"""Serializers by name: the built-in ones, and those of the `stampbus.serializers` entry-point group."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from stampbus._internal.formatting import format_error
from stampbus.errors import DecodeError, EncodeError
from stampbus.plugins import PluginRegistry
from stampbus.serialization.frame import Frame


@dataclass(frozen=True)
class Serializer:
    """A wire format. `decode(encode(frame))` must preserve the body and every header key."""

    encode: Callable[[Frame], bytes]
    decode: Callable[[bytes], Frame]
    _: KW_ONLY
    layout: str | None = None
    """For a queue that is shared with another framework: the name, in `Driver.layouts`, of its broker layout."""
    default_queue_name: str | None = None
    """Replaces the transport's name as the default `queue_name`."""


@dataclass(frozen=True)
class Codec:
    """Calls a serializer, and converts its exceptions to EncodeError and DecodeError."""

    name: str
    serializer: Serializer

    def encode(self, frame: Frame) -> bytes:
        try:
            payload = self.serializer.encode(frame)
        except EncodeError:
            raise
        except Exception as error:
            raise EncodeError(f"The serializer {self.name!r} raised {format_error(error)}") from error
        if not isinstance(payload, bytes):
            raise EncodeError(f"The serializer {self.name!r} must return bytes, got {type(payload).__name__}")
        return payload

    def decode(self, payload: bytes) -> Frame:
        try:
            frame = self.serializer.decode(payload)
        except DecodeError:
            raise
        except Exception as error:
            raise DecodeError(f"The serializer {self.name!r} raised {format_error(error)}") from error
        if not isinstance(frame, Frame):
            raise DecodeError(f"The serializer {self.name!r} must return a Frame, got {type(frame).__name__}")
        return frame


SERIALIZERS = PluginRegistry(
    "stampbus.serializers",
    Serializer,
    {
        "native": "stampbus.serialization.native:SERIALIZER",
        "symfony": "stampbus.serialization.symfony.codec:SERIALIZER",
    },
)


def get_serializer(name: str) -> Serializer:
    return SERIALIZERS.load(name)
