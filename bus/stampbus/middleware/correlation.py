from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stampbus._internal.identifiers import generate_id
from stampbus.concurrency.context import current_ids
from stampbus.envelope import Envelope
from stampbus.middleware import Next
from stampbus.stamps import CorrelationStamp, MessageIdStamp
from stampbus.telemetry import get_tracing


def assign_ids(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
    """The `correlation` middleware: add missing message and correlation ids, and bind them during the dispatch."""
    tracing = get_tracing()
    id_stamp, correlation_stamp = envelope.last(MessageIdStamp), envelope.last(CorrelationStamp)
    if not id_stamp or not correlation_stamp:
        new_stamps: list[Any] = []
        if not id_stamp:
            new_stamps.append(id_stamp := MessageIdStamp(generate_id()))
        if not correlation_stamp:
            inherited_id = current_ids.get()[0] or (tracing and tracing.get_ambient_correlation_id())
            new_stamps.append(correlation_stamp := CorrelationStamp(inherited_id or id_stamp.id))
        envelope = envelope.with_stamps(*new_stamps)

    token = current_ids.set((correlation_stamp.id, id_stamp.id))
    try:
        return (
            tracing.call_with_correlation(correlation_stamp.id, call_next, envelope) if tracing else call_next(envelope)
        )
    finally:
        current_ids.reset(token)


@contextmanager
def bind_correlation_id(correlation_id: object) -> Iterator[None]:
    token = current_ids.set((str(correlation_id), current_ids.get()[1]))
    try:
        yield
    finally:
        current_ids.reset(token)
