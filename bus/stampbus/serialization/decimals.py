"""Preserves every digit of a JSON number in a Decimal field. pydantic would parse the number as a float first."""

import json
import re
from decimal import Decimal
from typing import Any

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_DECIMAL_TEXT = re.compile(_NUMBER)
_FRACTION = re.compile(rb"[:,\[]\s*-?\d+[.eE][-+\deE]+\s*[,\]}]")


def has_fractions(body: bytes) -> bool:
    """Return whether `body` may contain a JSON number that is not an integer."""
    return _FRACTION.search(body) is not None


def quote_decimals(body: bytes, dumped: bytes) -> bytes:
    """Return `body` with a string for each number at whose path `dumped`, its re-encoding, has a Decimal's string."""
    return json.dumps(_quote_numbers(json.loads(body, parse_float=Decimal), json.loads(dumped)), default=float).encode()


def _quote_numbers(original: Any, dumped: Any) -> Any:
    if isinstance(original, dict) and isinstance(dumped, dict):
        # A field is accepted under its name and under its camelCase alias.
        by_name = {_normalize_key(key): item for key, item in dumped.items()}
        return {
            key: _quote_numbers(item, dumped.get(key, by_name.get(_normalize_key(key))))
            for key, item in original.items()
        }
    if isinstance(original, list) and isinstance(dumped, list):
        # A set is dumped in another order, and may have fewer members.
        return [
            _quote_numbers(item, dumped[min(index, len(dumped) - 1)] if dumped else None)
            for index, item in enumerate(original)
        ]
    if isinstance(original, Decimal) and isinstance(dumped, str) and _DECIMAL_TEXT.fullmatch(dumped):
        return str(original)
    return original


def _normalize_key(key: str) -> str:
    return key.replace("_", "").lower()
