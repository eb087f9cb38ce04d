"""How a transaction stores the messages that it cannot send itself. The inbox provides the store."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from stampbus.concurrency.context import create_stack_variable
from stampbus.middleware.sessions.base import SessionAdapter, SessionConnection
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.stamps import NonSendableStamp
from stampbus.transports import Outgoing


@dataclass(frozen=True, slots=True)
class RequeuedStamp(NonSendableStamp):
    """Marks a deferred message that a worker has fetched from `transport_name`, and dispatches from the start."""

    transport_name: str


class FollowUpStore(Protocol):
    resolver: DestinationResolver
    adapter: SessionAdapter | None
    """The session in which it stores. None until it does."""
    source: Endpoint | None
    """The transport that delivered the message being handled."""

    def insert_messages(self, connection: SessionConnection, endpoint: Endpoint, messages: Sequence[Outgoing]) -> None:
        """Store `messages`, to be sent to `endpoint` after the commit."""


current_follow_up_store: ContextVar[FollowUpStore | None] = create_stack_variable("stampbus.follow_up_store")


def find_follow_up_store(resolver: DestinationResolver, adapter: SessionAdapter | None) -> FollowUpStore | None:
    """Return the store that uses `adapter`, unless it belongs to another app, whose transports are not `resolver`'s."""
    store = current_follow_up_store.get()
    is_usable = store and adapter and store.adapter is adapter and store.resolver.types.is_same_app(resolver.types)
    return store if is_usable else None
