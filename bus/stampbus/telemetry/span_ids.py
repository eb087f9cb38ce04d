"""Reads the ids of the current span without importing OpenTelemetry."""

import sys


def get_current_span_ids() -> tuple[str | None, str | None]:
    """Return the trace id and the span id. Log filters call this, so it neither imports nor logs."""
    get_current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if get_current_span and (span_context := get_current_span().get_span_context()).is_valid:
        return f"{span_context.trace_id:032x}", f"{span_context.span_id:016x}"
    return None, None
