"""Dispatches a received message on its bus."""

from functools import cache, partial
from types import MappingProxyType

from stampbus.concurrency.attempt_state import suspend_timeout
from stampbus.events import EventDispatcher, MessageReceivedEvent
from stampbus.middleware.follow_ups import RequeuedStamp
from stampbus.serialization.frame import get_timestamp
from stampbus.serialization.serializer import get_bus_name_stamp, to_envelope
from stampbus.stamps import DelayStamp, ReceivedStamp, TransportMessageIdStamp, TransportNamesStamp
from stampbus.telemetry import get_tracing
from stampbus.worker.attempt import Attempt
from stampbus.worker.claimed_bodies import load_claimed_frame
from stampbus.worker.jobs.workflows import begin_workflow
from stampbus.worker.key_outcomes import verify_queue
from stampbus.worker.unique_lock import acquire_key
from stampbus.worker.unknown_messages import find_unknown_name, get_remaining_grace

_get_received_stamp = cache(ReceivedStamp)


def run_attempt(attempt: Attempt, events: EventDispatcher) -> BaseException | None:
    """Return the exception, if any. Even SystemExit from a handler fails the message, and not the worker."""
    try:
        if "keys" in attempt.frame.header:
            verify_queue(attempt)
        if not attempt.decode_error and (unknown_error := find_unknown_name(attempt)):
            if get_remaining_grace(attempt) > 0:
                return unknown_error  # A requeue is not an attempt, so it has no span.
            attempt.decode_error = unknown_error
        if "unique" in attempt.frame.header and not attempt.decode_error:
            acquire_key(attempt)
        if tracing := get_tracing():
            attempt.end_span = tracing.trace_attempt(
                attempt.endpoint, attempt.frame.header, partial(_dispatch_message, attempt, events)
            )
        else:
            _dispatch_message(attempt, events)
    except BaseException as error:
        return error
    return None


def _dispatch_message(attempt: Attempt, events: EventDispatcher) -> bool:
    """Return whether the message waits for a batch."""
    if attempt.decode_error:
        raise attempt.decode_error
    runtime, header, transport_name = attempt.runtime, attempt.frame.header, attempt.endpoint.name
    if "relay_to" in header:
        return False
    stamps = begin_workflow(attempt, attempt.workflow_run) if attempt.workflow_run else []
    if stamps is None:
        return False
    if not (frame := load_claimed_frame(attempt) if "claim" in header else attempt.frame):
        return False
    if "deferred" in header:
        stamps += [DelayStamp(max(0, header.get("due_at", 0) - get_timestamp())), RequeuedStamp(transport_name)]
        stamps += [TransportNamesStamp(header["send_to"])] if "send_to" in header else []
    else:
        stamps += _get_received_stamp(transport_name), TransportMessageIdStamp(attempt.delivery.id)
        if attempt.batch_slot:
            stamps.append(attempt.batch_slot)
    if "bus" not in header:
        stamps.append(get_bus_name_stamp(attempt.bus_name))  # Otherwise `bus_name` would copy the envelope to add it.
    envelope = attempt.envelope = to_envelope(frame, runtime.registry.types, *stamps)
    if MessageReceivedEvent in events.listeners:
        with suspend_timeout():
            events.emit(MessageReceivedEvent(transport_name, MappingProxyType(header), envelope))
    attempt.handled_envelope = runtime.pipelines[attempt.bus_name](envelope)
    return attempt.batch_slot is not None and attempt.is_waiting_for_batch


def has_only_async_handlers(attempt: Attempt) -> bool:
    """Return whether the attempt should run on the event loop."""
    registry, header = attempt.runtime.registry, attempt.frame.header
    if not registry.handlers.has_async or "relay_to" in header or attempt.bus_name not in attempt.runtime.pipelines:
        return False
    if not (message_class := registry.types.find_cached(header["type"])):
        return False
    handlers = registry.handlers.find(message_class, attempt.bus_name, attempt.endpoint.name)
    for handler in handlers:
        if not handler.is_async or handler.batch_of:
            return False
    return bool(handlers)
