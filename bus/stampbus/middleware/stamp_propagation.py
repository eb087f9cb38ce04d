"""Copies the stamps that are registered with `propagate=True` to the messages that a message's handlers dispatch."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from stampbus.envelope import Envelope
from stampbus.middleware import Next
from stampbus.stamps import ReceivedStamp, Stamp

_current_stamps: ContextVar[Sequence[Stamp]] = ContextVar("stampbus.propagated_stamps", default=())


@dataclass(frozen=True)
class StampPropagation:
    """Its methods are middleware. Only the buses of an app that has such stamps include them."""

    stamp_classes: frozenset[type[Stamp]]

    def inherit_stamps(self, envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        """Add the current stamps of each class that `envelope` lacks."""
        if (current_stamps := _current_stamps.get()) and not envelope.last(ReceivedStamp):
            missing_classes = {stamp_class for stamp_class in self.stamp_classes if not envelope.last(stamp_class)}
            envelope = envelope.with_stamps(*(stamp for stamp in current_stamps if type(stamp) in missing_classes))
        return self.bind_stamps(envelope, call_next)

    def bind_stamps(self, envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        return _call_with_stamps(
            [stamp for stamp in envelope.all() if type(stamp) in self.stamp_classes], call_next, envelope
        )

    def bind_batch_stamps(self, batch: Envelope[Any], call_next: Next) -> Envelope[Any]:
        """Any message of a batch may cause a dispatch, so a class is bound only if all have equal stamps of it."""
        first, *others = batch.message
        stamps = [
            stamp
            for stamp_class in self.stamp_classes
            if all(other.all(stamp_class) == first.all(stamp_class) for other in others)
            for stamp in first.all(stamp_class)
        ]
        return _call_with_stamps(stamps, call_next, batch)


def _call_with_stamps(stamps: Sequence[Stamp], call_next: Next, envelope: Envelope[Any]) -> Envelope[Any]:
    token = _current_stamps.set(stamps)
    try:
        return call_next(envelope)
    finally:
        _current_stamps.reset(token)
