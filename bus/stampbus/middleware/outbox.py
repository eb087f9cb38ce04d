"""Sends inside the application's own database transaction, so that messages and data commit together."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from stampbus.concurrency.context import create_stack_variable
from stampbus.errors import ConfigError, TransportError
from stampbus.middleware.follow_ups import FollowUpStore, find_follow_up_store
from stampbus.middleware.session_scope import Transaction, current_transaction, get_if_open
from stampbus.middleware.sessions import adapt_session
from stampbus.middleware.sessions.base import SessionAdapter, SessionConnection
from stampbus.middleware.sessions.commit_marker import CommitMarker
from stampbus.sending.coalescer import BrokerIds
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.keys import restore_order, split_by_queue
from stampbus.sending.sender import PendingSend, prepare_send
from stampbus.serialization.frame import Frame
from stampbus.topics.endpoint import TopicEndpoint
from stampbus.transports import Outgoing
from stampbus.transports.capabilities import SupportsTransactionalWrite
from stampbus.transports.keyed.base import KeyedOutgoing

T = TypeVar("T")

_explicit_transaction: ContextVar[Transaction | None] = create_stack_variable("stampbus.outbox")


def enter_outbox(session: Any) -> AbstractContextManager[None]:
    return Transaction(_explicit_transaction, adapt_session(session))


@dataclass(slots=True, unsafe_hash=True)
class Outbox:
    """An SQL transport, or its in-memory substitute, reached through the application's session or connection."""

    endpoint: Endpoint
    transaction: Transaction
    follow_up_store: FollowUpStore | None = None
    """Holds the messages until the commit, if `endpoint` is any other transport."""

    @property
    def name(self) -> str:
        return self.endpoint.name

    @property
    def _is_explicit(self) -> bool:
        return self.transaction.factory is None

    def prepare_send(self, frame: Frame, delay: float, destination: Endpoint) -> PendingSend:
        pending_send = prepare_send(frame, delay, destination, None if self.endpoint is destination else self.endpoint)
        pending_send.sender = self
        return pending_send

    def send(self, messages: Sequence[Outgoing]) -> BrokerIds:
        def insert_messages(adapter: SessionAdapter) -> BrokerIds | None:
            ids = adapter.run_with_connection(lambda connection: self._insert(connection, messages))
            # Under the session lock, because the owner may end the transaction as soon as that is released.
            return ids if self.transaction.adapter else None

        try:
            ids = self._run_exclusively(insert_messages)
        except TransportError as error:
            raise TransportError(self._format_failure(error.reason)) from None
        if ids is None:
            raise TransportError(
                self._format_failure("it ended meanwhile, so the outcome is unknown."), outcome_unknown=True
            )
        return ids

    def call_on_rollback(self, callback: Callable[[], None]) -> None:
        has_table = not self.follow_up_store and isinstance(self.endpoint.transport, SupportsTransactionalWrite)
        marker = CommitMarker(self.endpoint, callback) if has_table else None
        self._run_exclusively(lambda adapter: adapter.call_on_rollback(callback, marker))

    def is_reachable(self) -> bool:
        """A row in another database's table would never be read."""
        return self.endpoint.driver.has_outbox and self._run_exclusively(
            lambda adapter: adapter.run_with_connection(self.endpoint.outbox.is_reached_by)
        )

    def _format_failure(self, reason: str) -> str:
        return f"Writing to {self.name!r} in the transaction failed: {reason}"

    def _insert(self, connection: SessionConnection, messages: Sequence[Outgoing]) -> BrokerIds:
        if self._is_explicit and connection.is_autocommit():
            raise ConfigError(
                "app.outbox() needs a transaction to join, and this connection is in AUTOCOMMIT mode. "
                "With Django, dispatch inside transaction.atomic()."
            )
        endpoint = self.endpoint
        batches = list(split_by_queue(messages, endpoint.driver.max_batch_size))
        if batches and isinstance(batches[-1][0], KeyedOutgoing):
            endpoint.require_keyed_queue()
        if self.follow_up_store:
            self.follow_up_store.insert_messages(connection, endpoint, messages)
            return [None] * len(messages)
        if endpoint.driver.has_outbox:
            if isinstance(endpoint, TopicEndpoint):
                endpoint.publish_within(connection, messages)
                return [None] * len(messages)
            ids = [id_ for batch in batches for id_ in endpoint.outbox.send_within(connection, batch)]
            return restore_order(messages, ids)
        connection.call_on_commit(lambda: list(map(endpoint.send_batch, batches)))
        return [None] * len(messages)

    def _run_exclusively(self, function: Callable[[SessionAdapter], T]) -> T:
        """Otherwise a row could be inserted in another task's savepoint, and be rolled back with it."""
        owner, innermost = self.transaction, current_transaction.get()
        if innermost and innermost.adapter is owner.adapter:
            owner = innermost  # A savepoint holds the lock of the enclosing transaction, and has its own.
        return owner.run_exclusively(function)


def get_open_transaction() -> Transaction | None:
    transaction = get_if_open(_explicit_transaction.get()) or get_if_open(current_transaction.get())
    return transaction if transaction and transaction.adapter else None


def find_outbox(endpoint: Endpoint, resolver: DestinationResolver, *, has_own_transaction: bool) -> Outbox | None:
    """Return the sender that writes to `endpoint` in the caller's transaction, or None to send immediately."""
    explicit, implicit = get_if_open(_explicit_transaction.get()), get_if_open(current_transaction.get())
    if implicit and has_own_transaction:
        # The innermost was begun for this dispatch, and ends before `dispatch_many` sends.
        implicit = implicit.outer
    if not (transaction := explicit or implicit) or not transaction.adapter:
        return None
    settings = resolver.config.transports[endpoint.name]
    if not endpoint.driver.durable:
        # In memory there is nothing to relay, but a test must see what the configured transport would do.
        if settings.outbox or settings.driver.has_outbox or (explicit and not settings.driver.durable):
            return Outbox(endpoint, transaction)
    elif (outbox := Outbox(resolver.endpoints[settings.outbox or endpoint.name], transaction)).is_reachable():
        return outbox
    if settings.outbox:
        raise ConfigError(f"The outbox {settings.outbox!r} is not in the database that this session uses")
    if explicit:
        section = "topics" if settings.is_topic else "transports"
        raise ConfigError(
            f"{endpoint.name!r} is not in this session's database, so it cannot join the transaction. "
            f"Add an SQL transport on that database, and name it in {section}.{endpoint.name}.outbox."
        )
    store = find_follow_up_store(resolver, transaction.adapter)
    return Outbox(endpoint, transaction, store) if store else None
