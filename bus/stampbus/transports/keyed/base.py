"""The protocol of a keyed queue, which holds a transport's keyed messages beside its plain queue.

A message is stored once, and changes state in place, so that no copy of it can overtake or overlap another:

1. It is parked until it is the first of its ordering key. It stays the first until it is settled.
2. It waits for its delay, or for that of its retry.
3. It is parked until its concurrency key has fewer admitted messages than its limit.
4. It is admitted, and can be leased. Messages are leased by turn, and then by age. A message's turn is the current
   turn plus one, plus the number of admitted messages with its concurrency key. That serves keys in rotation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self, runtime_checkable

from stampbus.transports.base import Delivery, Depth, Outgoing, Stored

DIGEST_LENGTH = 24
MAX_ADMITTED_COUNT = 10_000
"""A higher limit is lowered to this, which bounds the cost of counting a key's admitted messages."""


class KeyDigests(NamedTuple):
    """Each key as `DIGEST_LENGTH` hex digits, or "" if the message does not have it."""

    ordering: str = ""
    concurrency: str = ""
    limit: int = 0


class KeyedOutgoing(Outgoing):
    keys: KeyDigests

    @classmethod
    def create(cls, payload: bytes, delay: float, keys: KeyDigests) -> Self:
        message = cls(payload, delay)
        message.keys = keys
        return message


@dataclass(slots=True, eq=False)
class KeyedDelivery(Delivery):
    """Its receipt is a string that identifies the lease to any client of the queue."""

    replacement: Outgoing | None = None
    """If set, completing the delivery requeues it with this payload and delay."""
    blocks_key: bool = False
    """If set, completing the delivery blocks its ordering key."""


@dataclass(slots=True, eq=False)
class KeyedStored(Stored):
    ordering_digest: str = ""
    is_leased: bool = False
    """Whether a worker or a failure holds it."""


class BlockedMessage(NamedTuple):
    lease: str
    payload: bytes


class KeyedQueue(Protocol):
    """Methods are atomic, ignore a lease that has been lost, and otherwise behave as those of `CoreTransport`."""

    def send(self, messages: Sequence[KeyedOutgoing]) -> Sequence[str | None]: ...

    def fetch(self, limit: int) -> list[KeyedDelivery]:
        """Lease up to `limit` admitted messages, without blocking. A missing queue is empty."""

    def renew(self, leases: Sequence[str]) -> None: ...

    def release(self, leases: Sequence[str]) -> None: ...

    def settle(self, leases: Sequence[str]) -> None:
        """Delete the messages, and admit their successors."""

    def requeue(self, replacements: Sequence[tuple[str, Outgoing]]) -> list[bool]:
        """End each lease, and return its message to step 2 with a new payload and delay. Return which were held."""

    def block(self, leases: Sequence[str]) -> None:
        """Keep the leases until `settle` or `requeue`. The messages stop counting toward a concurrency limit."""

    def depth(self) -> Depth: ...

    def count_blocked(self) -> int: ...

    def list_blocked(self, offset: int, limit: int) -> list[BlockedMessage]: ...

    def pages(self) -> Iterator[list[KeyedStored]]:
        """Yield every message, those of one ordering key in their order."""

    def remove(self, messages: Sequence[Stored]) -> None: ...


@runtime_checkable
class SupportsKeys(Protocol):
    def open_keyed_queue(self, name: str, lease_seconds: float) -> KeyedQueue:
        """Return the transport's own keyed queue if `name` is empty, or else one that it stores for another."""
