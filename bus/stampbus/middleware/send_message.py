"""Sends a routed message to its transports, instead of handling it."""

from collections.abc import Sequence
from typing import Any

from stampbus._internal.identifiers import generate_id
from stampbus.claim_check.uploads import get_step_uploads
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError, NoSenderError
from stampbus.middleware import Middleware, Next
from stampbus.middleware.outbox import find_outbox
from stampbus.middleware.transaction import TRANSACTION_NAMES, InTransactionStamp
from stampbus.middleware.validation import validate_envelope
from stampbus.sending.bus_names import record_bus_name
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.sender import KeyReservation, PendingSend, current_send_batch, prepare_send, send_pending
from stampbus.serialization.frame import Frame
from stampbus.serialization.serializer import get_delay_seconds, to_frame
from stampbus.stamps import (
    BusNameStamp,
    DeduplicateStamp,
    DispatchAfterCurrentBusStamp,
    ReceivedStamp,
    SentStamp,
    ValidationStamp,
)


def create_send_middleware(bus: str, middleware_names: Sequence[str], resolver: DestinationResolver) -> Middleware:
    is_route_required = resolver.config.buses[bus].is_route_required
    has_transaction = any(name in TRANSACTION_NAMES for name in middleware_names)
    has_deduplicate, has_validation = "deduplicate" in middleware_names, "validation" in middleware_names

    def send_message(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        if not has_validation and envelope.last(ValidationStamp):
            validate_envelope(envelope)
        if envelope.last(ReceivedStamp):
            return call_next(envelope)
        if not has_deduplicate and envelope.last(DeduplicateStamp):
            raise ConfigError(f"A DeduplicateStamp needs the middleware 'deduplicate', which the bus {bus!r} lacks")
        if envelope.last(DispatchAfterCurrentBusStamp):
            raise ConfigError(
                "A DispatchAfterCurrentBusStamp needs the middleware 'dispatch_after_current_bus', "
                f"which the bus {bus!r} lacks, or lists before the middleware that added the stamp"
            )
        endpoints, sync_transports = resolver.resolve(envelope)
        if envelope.last(InTransactionStamp):
            outboxes = [find_outbox(endpoint, resolver, has_own_transaction=has_transaction) for endpoint in endpoints]
            if sync_transports or not outboxes or not all(outboxes):
                raise ConfigError("A middleware changed its route to one that cannot join the transaction")

        if endpoints:
            if len(endpoints) > 1 and envelope.last(DeduplicateStamp):
                _reject_shared_keys(endpoints, resolver)
            frame = to_frame(envelope, resolver.types, resolver.max_body_size)
            if "keys" in frame.header:
                frame.header.setdefault("id", generate_id())
                for endpoint in endpoints:
                    resolver.validate_keyed_destination(endpoint.name)
            bus_stamp = envelope.last(BusNameStamp)
            record_bus_name(frame.header, bus_stamp.bus_name if bus_stamp else bus, resolver.config)
            pending_sends = [
                _create_pending_send(envelope, frame, endpoint, resolver, has_transaction) for endpoint in endpoints
            ]
            if "workflow" in frame.header:
                pending_sends[0].uploads = [*pending_sends[0].uploads, *get_step_uploads(envelope)]
            if (batch := current_send_batch.get()) and batch.is_open:
                batch.pending_sends.extend(pending_sends)
            else:
                send_pending(pending_sends)
                for pending_send in pending_sends:
                    envelope = envelope.with_stamps(*pending_send.result_stamps)
        elif not sync_transports:
            if is_route_required:
                name = resolver.types.get_wire_name(type(envelope.message))
                raise NoSenderError(f"{name} has no route, and the bus {bus!r} has allow_no_senders: false")
            return call_next(envelope)

        for name in sync_transports:
            envelope = call_next(envelope.with_stamps(SentStamp(name), ReceivedStamp(name)))
        return envelope

    return send_message


def _reject_shared_keys(endpoints: Sequence[Endpoint], resolver: DestinationResolver) -> None:
    """Keys are stored by `queue_name`, so the second transport's copy would be dropped as a duplicate of the first."""
    owners: dict[tuple[str, str], str] = {}
    for endpoint in endpoints:
        store, queue_name = resolver.get_store_name(endpoint.name), endpoint.spec.options.queue_name
        if (owner := owners.setdefault((store, queue_name), endpoint.name)) != endpoint.name:
            raise ConfigError(
                f"A unique message cannot go to both {owner!r} and {endpoint.name!r}, which share the store {store!r} "
                f"and the queue_name {queue_name!r}. Give one of them another `store` or `queue_name`."
            )


def _create_pending_send(
    envelope: Envelope[Any], frame: Frame, endpoint: Endpoint, resolver: DestinationResolver, has_transaction: bool
) -> PendingSend:
    delay, deduplicate_stamp = get_delay_seconds(envelope), envelope.last(DeduplicateStamp)
    if outbox := find_outbox(endpoint, resolver, has_own_transaction=has_transaction):
        if deduplicate_stamp:
            raise ConfigError(
                "A unique message cannot be sent inside a transaction, since a rollback would leave its key reserved. "
                "Dispatch it after the commit, which in a handler a DispatchAfterCurrentBusStamp does."
            )
        return outbox.prepare_send(frame, delay, endpoint)
    if not deduplicate_stamp:
        return prepare_send(frame, delay, endpoint)
    key = resolver.get_unique_key(endpoint.name, deduplicate_stamp.key, frame.header.setdefault("id", generate_id()))
    pending_send = prepare_send(frame, delay, endpoint)
    pending_send.reservation = KeyReservation(key, delay + deduplicate_stamp.ttl)
    return pending_send
