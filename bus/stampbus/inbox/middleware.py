"""The inbox's two steps in a bus: one around the `transaction` middleware, and one inside it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from stampbus._internal.identifiers import compute_digest
from stampbus.envelope import Envelope
from stampbus.errors import TransportError
from stampbus.handlers.batch import BatchSlotStamp
from stampbus.inbox.relay import InboxRelay, compute_address, run_on_tables
from stampbus.inbox.tables import InboxTables
from stampbus.jobs.results import select_result
from stampbus.middleware import Middleware, Next
from stampbus.middleware.follow_ups import RequeuedStamp, current_follow_up_store
from stampbus.middleware.session_scope import current_transaction, get_if_open
from stampbus.middleware.sessions.base import SessionAdapter, SessionConnection, SessionFactory
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.stamps import AlreadyHandledStamp, JobStamp, MessageIdStamp, ReceivedStamp, StoredResultStamp
from stampbus.transports import Outgoing
from stampbus.transports.base import DEFAULT_INBOX_TTL


class _ClaimError(TransportError):
    """No handler has run."""


@dataclass(eq=False)
class _InboxEntry:
    """One message on its way through the inbox. Implements `FollowUpStore`."""

    resolver: DestinationResolver
    adapter: SessionAdapter | None = None
    source: Endpoint | None = None
    digest: str = ""
    destinations: dict[str, None] = field(default_factory=dict)
    """The transports for which follow-ups may be stored, as an ordered set."""

    def insert_messages(self, connection: SessionConnection, endpoint: Endpoint, messages: Sequence[Outgoing]) -> None:
        self.destinations[endpoint.name] = None
        InboxTables(connection).insert_follow_ups(self.digest, endpoint.name, compute_address(endpoint), messages)


class Inbox:
    def __init__(self, bus: str, session_factory: SessionFactory, resolver: DestinationResolver) -> None:
        self._bus = bus
        self._session_factory = session_factory
        self._resolver = resolver
        self._relay = InboxRelay(session_factory, resolver.endpoints)

    def wrap_transaction(self, transaction: Middleware) -> Middleware:
        return lambda envelope, call_next: self._send_after_commit(
            envelope, lambda inner: transaction(inner, call_next)
        )

    def _send_after_commit(self, envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        """The message is settled after this returns, so a crash before the sends leads to a repeat that makes them."""
        if (outer := get_if_open(current_transaction.get())) and outer.factory is self._session_factory:
            return call_next(envelope)
        entry = _InboxEntry(self._resolver)
        token = current_follow_up_store.set(entry)
        try:
            result = self._run_transaction(envelope, call_next)
        finally:
            current_follow_up_store.reset(token)
        if entry.adapter and not entry.source:
            # The dispatch may be inside a Django view's `atomic` block.
            entry.adapter.call_after_commit(partial(self._finish_entry, entry))
        elif entry.digest:
            self._finish_entry(entry)
        return result

    def skip_repeat(self, envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        transaction, entry = current_transaction.get(), current_follow_up_store.get()
        assert transaction
        assert transaction.adapter
        # A nested dispatch commits with the message that made it.
        if (transaction.outer and transaction.outer.factory is transaction.factory) or not self._is_handled(envelope):
            return call_next(envelope)
        assert isinstance(entry, _InboxEntry)
        adapter = transaction.adapter

        stamp = envelope.last(ReceivedStamp) or envelope.last(RequeuedStamp)
        source = entry.source = self._resolver.endpoints.get(stamp.transport_name) if stamp else None
        digest = entry.digest = self._compute_digest(envelope, source)
        try:
            is_claimed = run_on_tables(adapter, lambda tables: tables.claim_message(digest))
        except TransportError as error:
            raise _ClaimError(error.reason) from None
        if not is_claimed:
            entry.destinations = dict.fromkeys(run_on_tables(adapter, lambda tables: tables.list_destinations(digest)))
            if envelope.last(JobStamp):
                outcome = run_on_tables(adapter, lambda tables: tables.read_result(digest))
                envelope = envelope.with_stamps(StoredResultStamp(outcome))
            return envelope.with_stamps(AlreadyHandledStamp())

        entry.adapter = adapter
        # Without its slot in a batch, a batch handler is called in this transaction.
        result = call_next(envelope.without_all(BatchSlotStamp))
        ttl = source.spec.options.inbox_ttl if source else DEFAULT_INBOX_TTL
        transaction.run_exclusively(
            lambda _: run_on_tables(adapter, lambda tables: tables.complete_message(digest, ttl))
        )
        # A repeat skips the handlers, and the worker may have died before it stored the job's result.
        if envelope.last(JobStamp) and (outcome := select_result(result)):
            transaction.run_exclusively(
                lambda _: run_on_tables(adapter, lambda tables: tables.write_result(digest, outcome))
            )
        return result

    def _run_transaction(self, envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        # A claim fails once if the tables are missing, and once if it waits for a copy at a strict isolation level.
        for _ in range(2):
            with suppress(_ClaimError):
                return call_next(envelope)
            self._relay.create_tables()
        return call_next(envelope)

    def _finish_entry(self, entry: _InboxEntry) -> None:
        self._relay.send_follow_ups(entry.digest, entry.destinations)
        self._relay.run_maintenance_if_due()

    def _is_handled(self, envelope: Envelope[Any]) -> bool:
        """Return False for a message that this dispatch only sends, or that has no id."""
        if not envelope.last(MessageIdStamp):
            return False
        if envelope.last(ReceivedStamp):
            return True
        destinations = self._resolver.resolve(envelope)
        return bool(destinations.sync_transports) or not destinations.endpoints

    def _compute_digest(self, envelope: Envelope[Any], source: Endpoint | None) -> str:
        """Each queue that receives a copy handles it. An application may use one id for messages of several types."""
        wire_name = self._resolver.types.get_wire_name(type(envelope.message))
        queue_name = source.spec.options.queue_name if source else ""
        return compute_digest(queue_name, self._bus, wire_name, str(envelope.all(MessageIdStamp)[-1].id))
