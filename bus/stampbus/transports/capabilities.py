"""The optional transport protocols. A transport has a capability if it defines the protocol's members."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from stampbus.transports.base import CoreTransport, Delivery, Depth, Outgoing, Stored
from stampbus.transports.store import Store


@runtime_checkable
class SupportsSetup(Protocol):
    def setup(self) -> None:
        """Create the queue. Idempotent, and safe to call concurrently."""


@runtime_checkable
class SupportsLeaseRenewal(Protocol):
    def renew(self, deliveries: Sequence[Delivery]) -> None:
        """Extend the leases to `redeliver_timeout` from now. Lost and settled leases are ignored."""


@runtime_checkable
class SupportsPause(Protocol):
    def pause(self) -> None:
        """Release prefetched messages, and stop prefetching until the next `fetch`. Idempotent."""


@runtime_checkable
class SupportsBlockingFetch(Protocol):
    @property
    def has_blocking_fetch(self) -> bool:
        """Whether `fetch` blocks for `wait` seconds on an empty queue. Otherwise the worker sleeps between calls."""


@runtime_checkable
class SupportsDepth(Protocol):
    def depth(self) -> Depth:
        """Count the messages, without creating broker resources. A missing queue is empty."""


class Browser(Protocol):
    def pages(self) -> Iterator[list[Stored]]:
        """Yield the messages that were ready (oldest first) or delayed when browsing began, without leasing them."""

    def remove(self, messages: Sequence[Stored]) -> None:
        """Delete `messages`, which are from the latest page."""


@runtime_checkable
class SupportsBrowse(Protocol):
    def browse(self) -> AbstractContextManager[Browser]:
        """Open a browser over the messages that are not leased. A missing queue is empty."""


@runtime_checkable
class SupportsStore(Protocol):
    """Also set `Driver.has_store`."""

    @property
    def store(self) -> Store:
        """The key-value store for unique keys, rate limits, schedules and crash markers."""


@runtime_checkable
class SupportsCrashMarkers(Protocol):
    """For a transport without a store. With neither, a crash counts against every message that the worker held."""

    @property
    def crash_markers(self) -> Store:
        """A store that holds only the values "" and "1", and need not be atomic."""


class OutboxConnection(Protocol):
    """The application's database connection, from SQLAlchemy or Django."""

    @property
    def dialect(self) -> str:
        """For example "postgresql" or "sqlite"."""

    @property
    def database_name(self) -> str:
        """As the application configured it. For SQLite it is a path."""

    @property
    def driver_connection(self) -> Any: ...

    @property
    def info(self) -> dict[Any, Any]:
        """A cache that lives as long as `driver_connection`."""

    @property
    def error_classes(self) -> tuple[type[Exception], ...]:
        """The errors that the other members raise."""

    def execute(self, statement: str, /, **parameters: object) -> list[Any]:
        r"""Execute `statement` in the transaction, and return its rows. `:name` is a parameter, and `\:` a colon."""

    def get_transaction(self) -> object:
        """Return an object whose identity does not change during the current transaction."""


@runtime_checkable
class SupportsOutbox(Protocol):
    """Also set `Driver.has_outbox`."""

    def is_reached_by(self, connection: OutboxConnection) -> bool:
        """Return whether the application's `connection` is to this transport's database."""

    def send_within(self, connection: OutboxConnection, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        """Insert `messages` in the transaction of `connection`."""


class Transport(
    CoreTransport, SupportsSetup, SupportsLeaseRenewal, SupportsPause, SupportsDepth, SupportsBrowse, Protocol
):
    """The core protocol plus the capabilities that all built-in transports have."""


def has_blocking_fetch(transport: object) -> bool:
    return isinstance(transport, SupportsBlockingFetch) and transport.has_blocking_fetch


@runtime_checkable
class SupportsTransactionalWrite(Protocol):
    def write_value_within(self, connection: OutboxConnection, key: str, value: str, ttl: float) -> None:
        """Add the new `key` to the store, in the transaction of `connection`. An empty `value` deletes it."""
