"""Encodes frames and sends them, in one batch for each transport."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

from stampbus.claim_check.uploads import (
    Upload,
    create_deletion_callback,
    delete_uploads,
    replace_large_body,
    write_uploads,
)
from stampbus.concurrency.context import create_stack_variable
from stampbus.concurrency.greenlet_bridge import raise_if_cancelled, run_blocking, run_shielded
from stampbus.envelope import Envelope
from stampbus.errors import TransportError
from stampbus.sending.bus_names import remove_bus_name
from stampbus.sending.coalescer import BrokerIds
from stampbus.sending.deduplication import UniqueKey
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Frame
from stampbus.serialization.serializer import validate_size
from stampbus.stamps import DuplicateStamp, Stamp, TransportMessageIdStamp
from stampbus.telemetry import get_tracing
from stampbus.transports import Outgoing

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class Sender(Protocol):
    @property
    def name(self) -> str: ...

    def send(self, messages: Sequence[Outgoing]) -> BrokerIds: ...


@runtime_checkable
class TransactionalSender(Protocol):
    def call_on_rollback(self, callback: Callable[[], None]) -> None:
        """Call `callback` if it becomes certain that what is sent next has been rolled back."""


class KeyReservation(NamedTuple):
    key: UniqueKey
    ttl: float


@dataclass(slots=True, eq=False)
class PendingSend:
    """One message for one transport."""

    destination: Endpoint
    sender: Sender
    outgoing: Outgoing
    span: Span | None
    uploads: Sequence[Upload] = ()
    reservation: KeyReservation | None = None
    result_stamps: Sequence[Stamp] = ()
    """Set by `send_pending`: a SentStamp with any broker id, or a DuplicateStamp."""

    @property
    def is_duplicate(self) -> bool:
        return any(isinstance(stamp, DuplicateStamp) for stamp in self.result_stamps)


@dataclass(slots=True)
class SendBatch:
    """The messages that `dispatch_many` collects, and sends when it ends."""

    pending_sends: list[PendingSend]
    is_open: bool = True
    """A task that a middleware has started can outlive the call."""


current_send_batch: ContextVar[SendBatch | None] = create_stack_variable("stampbus.send_batch")


def run_pipeline(pipeline: Callable[[Envelope[Any]], Envelope[Any]], envelope: Envelope[Any]) -> Envelope[Any]:
    """A dispatch that is nested in `dispatch_many` is not part of its batch, and sends immediately."""
    if current_send_batch.get() is None:
        return pipeline(envelope)
    token = current_send_batch.set(None)
    try:
        return pipeline(envelope)
    finally:
        current_send_batch.reset(token)


def encode_frame(frame: Frame, endpoint: Endpoint) -> bytes:
    """Raise EncodeError if the codec of `endpoint` cannot encode `frame`, or the payload is too large."""
    payload = endpoint.codec.encode(frame)
    # The body counts too: a compressed message may be copied to a transport that does not compress.
    validate_size(frame.header["type"], payload if len(payload) > len(frame.body) else frame.body)
    return payload


def prepare_send(frame: Frame, delay: float, destination: Endpoint, via: Endpoint | None = None) -> PendingSend:
    """With `via`, the message is sent to that outbox transport, and a worker relays it to `destination`."""
    if destination.is_external:
        frame = remove_bus_name(frame)
    tracing = get_tracing()
    span = tracing.start_send(destination, frame.header) if tracing else None
    try:
        if delay:
            (via or destination).validate_delay(delay)
        uploads: Sequence[Upload] = ()
        if destination.body_storage:
            frame, upload = replace_large_body(frame, destination.body_storage)
            uploads = [upload._replace(list_copy_keys=destination.list_body_copy_keys)] if upload else ()
        payload = encode_frame(frame, destination)
        if via:
            frame = frame.replace_headers(relay_to=destination.name)
            payload = encode_frame(frame, via)
    except Exception as error:
        if tracing and span:
            tracing.end_with_error(span, error)
        raise
    header = frame.header
    outgoing = destination.create_outgoing(header, payload, delay) if "keys" in header else Outgoing(payload, delay)
    return PendingSend(destination, via or destination, outgoing, span, uploads)


def send_pending(pending_sends: Sequence[PendingSend]) -> None:
    sends_by_sender = defaultdict(list)
    has_uploads = False
    for pending_send in pending_sends:
        sends_by_sender[pending_send.sender].append(pending_send)
        if pending_send.uploads:
            has_uploads = True
    sent_names: list[str] = []
    try:
        if has_uploads:
            _send_with_uploads(sends_by_sender, sent_names)
            return
        for sender, batch in sends_by_sender.items():
            _send_batch(sender, batch)
            sent_names.append(sender.name)
    except BaseException as error:
        end_spans_with_error(pending_sends, error)
        if sent_names and isinstance(error, TransportError):
            reason = f"{error.reason} The send to {', '.join(map(repr, sent_names))} had already succeeded."
            raise TransportError(reason, outcome_unknown=True) from None
        raise


def _send_with_uploads(sends_by_sender: Mapping[Sender, list[PendingSend]], sent_names: list[str]) -> None:
    """Store every body before the first send. Afterwards, delete those of messages that no broker can have."""
    sends = [send for batch in sends_by_sender.values() for send in batch]
    run_blocking(write_uploads, _list_uploads(sends))
    possibly_sent: set[PendingSend] = set()
    try:
        for sender, batch in sends_by_sender.items():
            try:
                if isinstance(sender, TransactionalSender) and (uploads := _list_uploads(batch)):
                    sender.call_on_rollback(create_deletion_callback(uploads))
                possibly_sent.update(batch)
                _send_batch(sender, batch)
            except TransportError as error:
                # A transaction may still commit the rows that preceded the error.
                if not error.outcome_unknown and not isinstance(sender, TransactionalSender):
                    possibly_sent.difference_update(batch)
                raise
            sent_names.append(sender.name)
    finally:
        if unused := _list_uploads(send for send in sends if send not in possibly_sent or send.is_duplicate):
            run_shielded(lambda: run_blocking(delete_uploads, unused))


def _list_uploads(pending_sends: Iterable[PendingSend]) -> list[Upload]:
    return [upload for pending_send in pending_sends for upload in pending_send.uploads]


def end_spans_with_error(pending_sends: Sequence[PendingSend], error: BaseException) -> None:
    for pending_send in pending_sends:
        if pending_send.span and (tracing := get_tracing()):
            tracing.end_with_error(pending_send.span, error)
            pending_send.span = None


def _send_batch(sender: Sender, pending_sends: list[PendingSend]) -> None:
    reserved: list[KeyReservation] = []
    try:
        if unique_sends := [pending_send for pending_send in pending_sends if pending_send.reservation]:
            run_blocking(_reserve_keys, unique_sends, reserved)
        accepted_sends = (
            [pending_send for pending_send in pending_sends if not pending_send.result_stamps]
            if unique_sends
            else pending_sends
        )
        broker_ids = sender.send([pending_send.outgoing for pending_send in accepted_sends])
    except BaseException:
        if reserved:
            run_shielded(lambda: run_blocking(_finalize_reservations, list(reserved), is_sent=False))
        raise
    if reserved:
        run_shielded(lambda: run_blocking(_finalize_reservations, reserved, is_sent=True))
    for pending_send, broker_id in zip(accepted_sends, broker_ids, strict=True):
        stamp = pending_send.destination.sent_stamp
        pending_send.result_stamps = (stamp, TransportMessageIdStamp(broker_id)) if broker_id else (stamp,)
    for pending_send in pending_sends:
        if pending_send.span:
            if isinstance(result := pending_send.result_stamps[0], DuplicateStamp):
                pending_send.span.set_attribute("stampbus.duplicate_of", result.original_id)
            pending_send.span.end()
            pending_send.span = None


def _reserve_keys(pending_sends: list[PendingSend], reserved: list[KeyReservation]) -> None:
    """Append to `reserved`, which the caller releases on an error. If the caller was cancelled, release them here."""
    owners: dict[str, str] = {}
    requests = [(pending_send.reservation, pending_send) for pending_send in pending_sends if pending_send.reservation]
    attempted: list[KeyReservation] = []
    try:
        # Sorted by key, so that two batches cannot deadlock.
        for reservation, pending_send in sorted(requests, key=lambda request: request[0].key.key):
            key = reservation.key
            attempted.append(reservation)
            owner = owners.get(key.key) or key.reserve()
            owners[key.key] = owner or key.message_id
            if owner:
                attempted.pop()
                pending_send.result_stamps = (DuplicateStamp(pending_send.destination.name, owner),)
            else:
                reserved.append(reservation)
        raise_if_cancelled()
    except BaseException as error:
        if not isinstance(error, TransportError):
            _finalize_reservations(attempted, is_sent=False)
        raise


def _finalize_reservations(reservations: list[KeyReservation], *, is_sent: bool) -> None:
    # If the store is unreachable, the reservations expire. That can let a duplicate through, but loses no message.
    with suppress(TransportError):
        for key, ttl in reservations:
            if is_sent:
                key.confirm(ttl)
            else:
                key.release()
