"""Formats exceptions for storage and display: bounded in length, valid UTF-8, and with credentials masked."""

import traceback
from typing import Literal

from stampbus._internal.formatting import get_error_message
from stampbus._internal.redaction import redact
from stampbus.errors import DeferredDispatchError, HandlerFailedError
from stampbus.serialization.frame import ErrorRecord

_MAX_MESSAGE_LENGTH = 1000
_MAX_TRACEBACK_LENGTH = 12_000
_MAX_CAUSE_COUNT = 5
_CONTROL_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def get_causes(error: BaseException) -> list[BaseException]:
    """Return the exceptions that the handlers raised, unwrapping HandlerFailedError and groups recursively."""
    if isinstance(error, HandlerFailedError | BaseExceptionGroup):
        return [cause for wrapped in error.exceptions for cause in get_causes(wrapped)]
    return [error]


def create_error_record(error: BaseException) -> ErrorRecord:
    first_cause = get_causes(error)[0]
    return {
        "type": truncate(type(first_cause).__name__, 200),
        "message": truncate(get_error_message(first_cause), _MAX_MESSAGE_LENGTH),
    }


def format_traceback(error: BaseException) -> str:
    if isinstance(error, DeferredDispatchError):
        return format_traceback(error.undelivered[0].error)
    causes = _unwrap_handler_errors(error)[:_MAX_CAUSE_COUNT]
    # Each part is truncated separately, so that a very long message cannot displace the stack frames.
    parts = [
        truncate(redact(part), 2 * _MAX_MESSAGE_LENGTH) for cause in causes for part in _format_from_user_frame(cause)
    ]
    return truncate("".join(parts), _MAX_TRACEBACK_LENGTH)


def _format_from_user_frame(error: BaseException) -> list[str]:
    """Format `error` without the leading stampbus frames, which are the same for every error."""
    user_traceback = error.__traceback__
    while user_traceback and str(user_traceback.tb_frame.f_globals.get("__name__")).startswith("stampbus."):
        user_traceback = user_traceback.tb_next
    return traceback.format_exception(type(error), error, user_traceback or error.__traceback__)


def _unwrap_handler_errors(error: BaseException) -> list[BaseException]:
    """Like `get_causes`, but keep exception groups: a member that was never raised has no traceback of its own."""
    if isinstance(error, HandlerFailedError):
        return [cause for wrapped in error.exceptions for cause in _unwrap_handler_errors(wrapped)]
    return [error]


def truncate(text: str, max_length: int, keep: Literal["start", "end", "both"] = "both") -> str:
    if len(text) > max_length:
        if keep == "both":
            omitted = f"[{len(text) - max_length:,} characters left out]"
            text = f"{text[: max_length // 2]} {omitted} {text[-max_length // 2 :]}"
        else:
            text = f"{text[: max_length - 1]}…" if keep == "start" else f"…{text[1 - max_length :]}"
    return text.encode(errors="backslashreplace").decode()


def escape_control_characters(text: str, *, one_line: bool = False) -> str:
    """Escape the control characters that a terminal would interpret."""
    text = text.translate(_CONTROL_ESCAPES)
    return " ".join(text.split()) if one_line else text
