"""Escapes, redacts and truncates text from applications and brokers for resources and terminals."""

from datetime import UTC, datetime

from stampbus._internal.redaction import redact
from stampbus.serialization.error_records import truncate


def format_timestamp(value: datetime | None = None) -> str:
    """Format `value`, or the current time, as a Kubernetes timestamp."""
    return (value or datetime.now(UTC)).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _escape_unprintable(text: str) -> str:
    return "".join(
        char if char.isprintable() or char == "\n" else char.encode("unicode_escape").decode() for char in text
    )


def format_name(text: str, limit: int = 300) -> str:
    """Escape and truncate without redaction: a transport named postgres may equal a registered password."""
    return truncate(_escape_unprintable(" ".join(text.split())[: limit + 1]), limit, keep="start")


def format_line(text: str, limit: int = 300) -> str:
    return format_name(redact(text), limit)


def format_tail(text: str, limit: int) -> str:
    """Redact `text` and keep its last `limit` characters and its line breaks. A traceback ends with its cause."""
    return truncate(_escape_unprintable(redact(text)[-limit - 1 :]), limit, keep="end")
