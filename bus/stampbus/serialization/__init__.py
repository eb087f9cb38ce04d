"""Converts an envelope to a `Frame`, and a frame to bytes. docs/extending.md describes how to add a `Serializer`."""

from stampbus.serialization.frame import Frame
from stampbus.serialization.registry import Serializer, get_serializer

__all__ = ["Frame", "Serializer", "get_serializer"]
