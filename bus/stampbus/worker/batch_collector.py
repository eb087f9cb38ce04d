"""Collects messages that have passed through their bus, and calls their batch handlers."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stampbus.dependencies.message_scope import MessageScope
from stampbus.envelope import Envelope
from stampbus.errors import DeferredDispatchError, HandlerFailedError, StampbusError
from stampbus.events import EventDispatcher
from stampbus.handlers.batch import build_batch_argument, convert_to_exception, get_batch_outcomes
from stampbus.handlers.registry import Handler
from stampbus.middleware import Next
from stampbus.middleware.handle_message import call_handler
from stampbus.transports.base import is_batch_full
from stampbus.worker.attempt import Attempt
from stampbus.worker.error_policy import record_handled, requeue_deferred
from stampbus.worker.outcome import emit_failures
from stampbus.worker.receiver import Receiver
from stampbus.worker.republisher import send_now


@dataclass(eq=False)
class PendingBatch:
    receiver: Receiver
    due_at: float
    attempts: list[Attempt] = field(default_factory=list)
    size_in_bytes: int = 0


class BatchCollector:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open_batches: dict[object, PendingBatch] = {}
        self.pending: tuple[PendingBatch, ...] = ()
        """A snapshot of the batches that have not started. It is replaced under the lock."""

    def add(self, receiver: Receiver, attempt: Attempt) -> None:
        assert attempt.batch_slot
        assert attempt.batch_slot.envelope
        record_handled(attempt, attempt.batch_slot.envelope)  # In case the batch exceeds `handler_timeout`.
        config = attempt.runtime.config.transports[attempt.endpoint.name].batch
        key = receiver, attempt.bus_name, *attempt.batch_slot.handlers
        with self._lock:
            if key not in self._open_batches:
                self._open_batches[key] = PendingBatch(receiver, time.monotonic() + config.wait / 1000)
                self.pending += (self._open_batches[key],)
            batch = self._open_batches[key]
            batch.attempts.append(attempt)
            batch.size_in_bytes += max(len(attempt.delivery.payload), attempt.frame.body_size)
            if is_batch_full(len(batch.attempts), batch.size_in_bytes, config.size):
                self._open_batches.pop(key).due_at = 0

    def get_seconds_until_due(self) -> float | None:
        return min(batch.due_at for batch in pending) - time.monotonic() if (pending := self.pending) else None

    def pop_due(self, *, force: bool) -> PendingBatch | None:
        now = time.monotonic()
        for batch in self.pending:
            if (force or batch.due_at <= now or batch.receiver.is_retired) and self._claim_batch(batch):
                return batch
        return None

    def _claim_batch(self, batch: PendingBatch) -> bool:
        """Return False if another executor has claimed it."""
        with self._lock:
            if batch not in self.pending:
                return False
            self.pending = tuple(other for other in self.pending if other is not batch)
            self._open_batches = {key: other for key, other in self._open_batches.items() if other is not batch}
            return True


@dataclass(eq=False, slots=True)
class _BatchItem:
    """One message of a running batch, with its handlers' errors by handler name."""

    envelope: Envelope[Any]
    errors: dict[str, Exception] = field(default_factory=dict)


def handle_batch(
    attempts: Sequence[Attempt], before_call: Callable[[], None], events: EventDispatcher
) -> list[BaseException | None]:
    """Return the error of each attempt."""
    first_attempt = attempts[0]
    assert first_attempt.batch_slot
    handlers, items = first_attempt.batch_slot.handlers, [_BatchItem(_pop_envelope(attempt)) for attempt in attempts]
    for handler in handlers:
        outcomes = _call_batch_handler(first_attempt, handler, items, before_call, events)
        for item, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, Exception):
                item.errors[handler.name] = outcome
            else:
                item.envelope = item.envelope.with_stamps(handler.create_stamp(outcome))
    for attempt, item in zip(attempts, items, strict=True):
        attempt.batch_slot, attempt.handled_envelope = None, item.envelope
    return [HandlerFailedError(item.envelope, item.errors) if item.errors else None for item in items]


def _pop_envelope(attempt: Attempt) -> Envelope[Any]:
    """The envelope refers to the stamp. Clearing the stamp's reference to it breaks the cycle."""
    assert attempt.batch_slot
    envelope, attempt.batch_slot.envelope = attempt.batch_slot.envelope, None
    assert envelope
    return envelope


def _call_batch_handler(
    attempt: Attempt,
    handler: Handler,
    items: list[_BatchItem],
    before_call: Callable[[], None],
    events: EventDispatcher,
) -> Sequence[Any]:
    """Return the result or the exception for each item."""
    envelopes = [item.envelope for item in items]
    outcomes: Sequence[Any] = ()

    injection = attempt.runtime.injections.get(handler)

    def call_with_arguments(scope: MessageScope | None) -> Sequence[Any]:
        function = partial(handler.function, **injection.resolve_arguments(scope) if injection and scope else {})
        returned = call_handler(handler, function, build_batch_argument(handler, envelopes))
        return get_batch_outcomes(handler, returned, len(envelopes))

    def handle_envelopes(batch: Envelope[Any], call_next: Next) -> Envelope[Any]:
        nonlocal outcomes
        outcomes = injection.call_in_new_scope(call_with_arguments, None) if injection else call_with_arguments(None)
        return batch

    before_call()
    try:
        attempt.runtime.build_batch_pipeline(attempt.bus_name, handle_envelopes)(Envelope(envelopes))
    except BaseException as error:
        if outcomes and isinstance(error, DeferredDispatchError):
            return outcomes if _try_requeue_deferred(attempt, error, events) else [error] * len(items)
        if len(items) > 1:
            # The error does not identify a message, so each gets its own call before an attempt is counted.
            return [_call_batch_handler(attempt, handler, [item], before_call, events)[0] for item in items]
        return [convert_to_exception(error)]
    return outcomes


def _try_requeue_deferred(attempt: Attempt, error: DeferredDispatchError, events: EventDispatcher) -> bool:
    """Any message of the batch may have caused a deferred one, so that must be sent before any is settled."""
    try:
        republishes = [requeue_deferred(attempt, undelivered) for undelivered in error.undelivered]
        send_now(republishes)
    except StampbusError:
        return False
    emit_failures(events, attempt, republishes)
    return True
