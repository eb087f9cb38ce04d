"""Emits the events for the outcome of an attempt, and logs failures."""

import logging
from collections.abc import Sequence
from types import MappingProxyType

from stampbus._internal.formatting import ensure_period
from stampbus.errors import HandlerFailedError
from stampbus.events import (
    EventDispatcher,
    MessageFailedEvent,
    MessageHandledEvent,
    MessageRelayedEvent,
    MessageRequeuedEvent,
    MessageSkippedEvent,
)
from stampbus.serialization.error_records import truncate
from stampbus.serialization.frame import get_trace_id
from stampbus.worker.attempt import Attempt, Republish

logger = logging.getLogger("stampbus")


def emit_outcome(events: EventDispatcher, attempt: Attempt, republishes: Sequence[Republish], duration: float) -> None:
    if republishes:
        emit_failures(events, attempt, republishes, duration)
        transport_name, header = attempt.endpoint.name, attempt.frame.header
        if republishes[0].is_requeue:
            if MessageRequeuedEvent in events.listeners:
                events.emit(MessageRequeuedEvent(transport_name, MappingProxyType(header)))
        elif republishes[0].error is None and MessageRelayedEvent in events.listeners:
            events.emit(MessageRelayedEvent(transport_name, MappingProxyType(header), duration))
        if any(republish.frame.header["id"] == header["id"] for republish in republishes):
            return
    if (envelope := attempt.handled_envelope) is None:
        events.emit(MessageSkippedEvent(attempt.endpoint.name, MappingProxyType(attempt.frame.header)))
    elif MessageHandledEvent in events.listeners:
        events.emit(
            MessageHandledEvent(attempt.endpoint.name, MappingProxyType(attempt.frame.header), envelope, duration)
        )


def emit_failures(
    events: EventDispatcher, attempt: Attempt, republishes: Sequence[Republish], duration: float | None = None
) -> None:
    """Emit an event for each retry or failure, of the attempt's own message or of one that its handlers deferred."""
    for republish in republishes:
        if (error := republish.error) is None:
            continue
        # Error trackers group by the exception's class and frames, so a single handler's error is unwrapped.
        while isinstance(error, HandlerFailedError) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        next_header = republish.frame.header
        is_deferred = next_header["id"] != attempt.frame.header["id"]
        event = MessageFailedEvent(
            attempt.endpoint.name,
            MappingProxyType(next_header if is_deferred else attempt.frame.header),
            republish.envelope,
            error,
            retry_delay=None if republish.is_failure else republish.delay,
            duration=None if is_deferred else duration,
            next_header=MappingProxyType(next_header),
        )
        events.emit(event)


def log_failure(event: MessageFailedEvent) -> None:
    level = logging.WARNING if event.will_retry else logging.ERROR
    if not logger.isEnabledFor(level):
        return
    header, error = event.next_header, event.error
    cause = ensure_period(f"{header['error']['type']}: {header['error']['message']}")
    action = (
        f"Retrying in {event.retry_delay:.1f} s" if event.will_retry else f"Kept as failure {header['failure']['id']}"
    )
    attempt_count = header.get("attempts", 0)
    is_counted = attempt_count > (0 if event.duration is None else event.header.get("attempts", 0))
    occasion = f"on attempt {attempt_count}" if is_counted else "with the circuit breaker open"
    text = f"{truncate(header['type'], 200)} failed {occasion}: {cause} {action}."
    exc_info = None if event.will_retry else (type(error), error, error.__traceback__)
    file_name, line_number, function_name, _ = logger.findCaller()
    record = logger.makeRecord(logger.name, level, file_name, line_number, "%s", (text,), exc_info, function_name)
    # `extra` raises KeyError for an attribute that the application's record factory has set.
    vars(record).update(
        correlation_id=header.get("correlation_id", ""), message_id=header["id"], trace_id=get_trace_id(header) or ""
    )
    if exc_info:
        # Formatters print `exc_text` if it is set. Unlike `exc_info`, it is truncated and has no credentials.
        record.exc_text = header["failure"]["traceback"].rstrip() or None
    logger.handle(record)
