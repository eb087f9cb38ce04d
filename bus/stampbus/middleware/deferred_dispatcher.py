"""Resumes a deferred message on its bus: inside the transaction that deferred it if it can, and otherwise after."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from stampbus._internal.constants import MAX_MESSAGE_BYTES
from stampbus._internal.identifiers import generate_id
from stampbus.claim_check.uploads import get_step_uploads, replace_large_body
from stampbus.config import Config
from stampbus.envelope import Envelope
from stampbus.middleware import Next
from stampbus.middleware.follow_ups import FollowUpStore, current_follow_up_store, find_follow_up_store
from stampbus.middleware.outbox import find_outbox
from stampbus.middleware.transaction import InTransactionStamp
from stampbus.sending.bus_names import record_bus_name
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.sender import encode_frame, run_pipeline, send_pending
from stampbus.serialization.frame import Frame
from stampbus.serialization.message_types import MessageTypes
from stampbus.serialization.serializer import to_frame
from stampbus.stamps import BusNameStamp, DeduplicateStamp, TransportNamesStamp


@dataclass(frozen=True)
class DeferredDispatcher:
    """Implements `dispatch_after_current_bus.Dispatcher`."""

    resolver: DestinationResolver
    get_pipeline: Callable[[], Next]
    """A callable, because the pipeline contains this object."""

    def dispatch(self, envelope: Envelope[Any]) -> Envelope[Any]:
        return run_pipeline(self.get_pipeline(), envelope)

    def validate_sendable(self, envelope: Envelope[Any]) -> None:
        for endpoint in self.resolver.resolve(envelope).endpoints:
            frame = to_frame(envelope, self.resolver.types, self.resolver.max_body_size)
            encode_frame(replace_large_body(frame, endpoint.body_storage)[0], endpoint)
            if envelope.last(DeduplicateStamp):
                self.resolver.get_store_name(endpoint.name)

    def is_routed(self, envelope: Envelope[Any]) -> bool:
        destinations = self.resolver.resolve(envelope)
        return bool(destinations.endpoints) and not destinations.sync_transports

    def has_sql_route(self, envelope: Envelope[Any]) -> bool:
        endpoints = self.resolver.resolve(envelope).endpoints
        transports = [self.resolver.config.transports[endpoint.name] for endpoint in endpoints]
        is_joinable = any(transport.outbox or transport.driver.has_outbox for transport in transports)
        return (is_joinable or self._find_store() is not None) and not envelope.last(DeduplicateStamp)

    def send_in_transaction(self, envelope: Envelope[Any]) -> Envelope[Any] | None:
        destinations, joining_names, other_names = self.resolver.resolve(envelope), list[str](), list[str]()
        for endpoint in destinations.endpoints:
            # The session of an enclosing `app.outbox()` has no factory, and would keep the message after a rollback.
            outbox = find_outbox(endpoint, self.resolver, has_own_transaction=False)
            (joining_names if outbox and outbox.transaction.factory else other_names).append(endpoint.name)
        other_names += destinations.sync_transports
        if not joining_names:
            return envelope
        if not other_names:
            self.dispatch(envelope.with_stamps(InTransactionStamp()))
            return None
        self.dispatch(envelope.with_stamps(InTransactionStamp(), TransportNamesStamp(joining_names)))
        return envelope.with_stamps(TransportNamesStamp(other_names))

    def queue_in_transaction(self, envelope: Envelope[Any]) -> bool:
        resolver, store = self.resolver, self._find_store()
        # A worker cannot decode a type that has no handler and no route.
        if (
            not store
            or not store.source
            or not resolver.types.find(resolver.types.get_wire_name(type(envelope.message)))
        ):
            return False
        outbox = find_outbox(store.source, store.resolver, has_own_transaction=False)
        assert outbox
        frame = create_deferred_frame(envelope, resolver.types, resolver.config, resolver.max_body_size)
        pending_send = outbox.prepare_send(frame, 0, store.source)
        pending_send.uploads = [*pending_send.uploads, *get_step_uploads(envelope)]
        send_pending([pending_send])
        return True

    def _find_store(self) -> FollowUpStore | None:
        store = current_follow_up_store.get()
        return store and find_follow_up_store(self.resolver, store.adapter)


def create_deferred_frame(
    envelope: Envelope[Any], types: MessageTypes, config: Config, max_body_size: int = MAX_MESSAGE_BYTES
) -> Frame:
    """Return a frame that a worker dispatches from the start of its bus, instead of handling it as received."""
    frame = to_frame(envelope, types, max_body_size).replace_headers(deferred=True)
    frame.header.setdefault("id", generate_id())
    if bus_stamp := envelope.last(BusNameStamp):
        record_bus_name(frame.header, bus_stamp.bus_name, config)
    if stamp := envelope.last(TransportNamesStamp):
        frame.header["send_to"] = list(stamp.transport_names)
    return frame
