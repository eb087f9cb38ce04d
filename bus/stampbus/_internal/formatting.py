"""Builds the text of error messages."""

from collections.abc import Iterable, Mapping

from pydantic import ValidationError

from stampbus._internal.redaction import redact

_MAX_LISTED_VIOLATIONS = 5
_MAX_LISTED_NAMES = 16


def get_error_message(error: BaseException) -> str:
    try:
        return redact(str(error))
    except Exception:
        return "<the error's __str__ failed>"


def format_error(error: BaseException) -> str:
    message = get_error_message(error)
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def ensure_period(text: str) -> str:
    """Return `text` with exactly one terminal punctuation mark."""
    text = text.rstrip(":. ")
    return text if text.endswith(("?", "!")) else f"{text}."


def get_violations(error: ValidationError) -> dict[str, str]:
    """Map each field path to pydantic's message. Input values are omitted, because they may be secret or large."""
    details = error.errors(include_url=False, include_context=False, include_input=False)
    return {".".join(map(str, detail["loc"])): detail["msg"].removeprefix("Value error, ") for detail in details}


def format_violations(violations: Mapping[str, str]) -> str:
    lines = [f"{path}: {message}" if path else message for path, message in violations.items()]
    omitted_count = len(lines) - _MAX_LISTED_VIOLATIONS
    return "; ".join(lines[:_MAX_LISTED_VIOLATIONS]) + (f"; and {omitted_count} more" if omitted_count > 0 else "")


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a suffix for an error message: the closest match to `name`, or else `known_names` if there are few."""
    from difflib import get_close_matches

    names = sorted(known_names)
    if matches := get_close_matches(name, names, n=1):
        return f" Did you mean {matches[0]!r}?"
    return f" Known: {', '.join(names)}." if 0 < len(names) <= _MAX_LISTED_NAMES else ""
