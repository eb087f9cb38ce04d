"""Symfony's environment variable processors that are functions of the value alone, as in `%env(int:NAME)%`."""

import base64
import json
import os
from collections.abc import Callable, Mapping
from urllib.parse import quote

from pydantic import TypeAdapter


def format_scalar(value: object) -> str:
    """Return `value` as a part of a longer string."""
    if isinstance(value, Mapping | list):
        raise ValueError("a list or a mapping cannot be part of a string")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _parse_boolean(text: str) -> bool:
    return TypeAdapter(bool).validate_python(text or False)


def _decode_base64(text: str) -> str:
    # As in Symfony, the URL-safe alphabet is accepted and padding is optional.
    digits = "".join(text.split()).rstrip("=")
    return base64.b64decode(digits + "=" * (-len(digits) % 4), altchars=b"-_", validate=True).decode()


PROCESSORS: Mapping[str, Callable[[str], object]] = {
    "base64": _decode_base64,
    "bool": _parse_boolean,
    "float": float,
    "int": int,
    "json": json.loads,
    "not": lambda text: not _parse_boolean(text),
    "string": str,
    "trim": str.strip,
    "urlencode": lambda text: quote(os.fsencode(text), safe=""),
}
