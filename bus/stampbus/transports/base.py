"""The core transport protocol and its data types. A transport is a queue of byte strings, moved in batches.

Retries, crash counting, failures and tracing are implemented above this protocol.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from stampbus.transports.dsn import Dsn

BATCH_COUNT = 1000
"""The maximum number of messages in a call to `send` or `fetch`, or in a browser page."""

BATCH_BYTES = 8 * 1024 * 1024
"""A batch ends with the message that makes its total payload size exceed this."""

DEFAULT_INBOX_TTL = 7 * 86_400
DEFAULT_RESULT_TTL = 86_400

SYMFONY_LAYOUT = "symfony"
"""The `TransportSpec.layout` of a queue that is shared with Symfony Messenger."""


class _HasPayload(Protocol):
    @property
    def payload(self) -> bytes: ...


MessageT = TypeVar("MessageT", bound=_HasPayload)


def is_batch_full(message_count: int, byte_count: int, max_count: int) -> bool:
    return message_count >= max_count or byte_count > BATCH_BYTES


def split_into_batches(messages: Iterable[MessageT], max_count: int = BATCH_COUNT) -> Iterator[list[MessageT]]:
    """Split by `max_count` and BATCH_BYTES. `messages` is consumed only to the end of the batch that is yielded."""
    batch: list[MessageT] = []
    byte_count = 0
    for message in messages:
        batch.append(message)
        byte_count += len(message.payload)
        if is_batch_full(len(batch), byte_count, max_count):
            yield batch
            batch, byte_count = [], 0
    if batch:
        yield batch


class TransportOptions(BaseModel):
    """The options that every transport accepts. Durations are in seconds."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)

    queue_name: str = Field(min_length=1, max_length=200)
    auto_setup: bool = True
    inbox_ttl: float = Field(default=DEFAULT_INBOX_TTL, gt=0)
    result_ttl: float = Field(default=DEFAULT_RESULT_TTL, gt=0, le=3650 * 86_400)
    timeout: float = Field(default=10, gt=0, le=86_400)
    redeliver_timeout: float = Field(default=30, ge=1)
    handler_timeout: float | None = Field(default=None, gt=0)
    unknown_type_grace: float = Field(default=300, ge=0)
    on_ordered_failure: Literal["block", "continue"] = "block"


OptionsT = TypeVar("OptionsT", bound=TransportOptions, covariant=True)


@dataclass(frozen=True)
class TransportSpec(Generic[OptionsT]):
    """The address and settings of one queue. `options` includes the DSN's query parameters."""

    dsn: Dsn
    options: OptionsT
    serializer: str = "native"
    holds_failures: bool = False
    layout: str | None = None
    """The serializer's `layout`: the framework whose key names and message format the queue must use, if any."""


class Outgoing(NamedTuple):
    payload: bytes
    delay: float = 0.0
    """Seconds until the message can be fetched."""


@dataclass(slots=True, eq=False)
class Delivery:
    """A fetched message, leased to this transport instance until it is settled or released."""

    id: str
    payload: bytes
    redelivered: bool = False
    """Whether an earlier lease ended without `settle` or `release`."""
    receipt: Any = None
    """Transport-specific data that identifies the lease."""


@dataclass(slots=True, eq=False)
class Stored:
    """A message in a browser page."""

    payload: bytes
    delay: float = 0.0
    """Seconds until the message is due."""
    receipt: Any = None
    """Transport-specific data for `Browser.remove`."""


class Depth(NamedTuple):
    """Message counts. A value is None if the broker cannot report it. Due delays and expired leases count as ready."""

    ready: int
    in_flight: int | None = None
    delayed: int | None = None
    next_due: float | None = None
    """Seconds until the first delayed message is due."""
    oldest_age: float | None = None
    """Seconds since the oldest ready message became ready."""
    parked: int = 0
    """Messages that wait for others with their key. They count as neither ready nor delayed."""
    blocked_keys: int = 0
    """Ordering keys that wait for a failure to be retried or removed."""


class CoreTransport(Protocol):
    """The methods that every transport implements. The optional ones are in `capabilities`.

    The constructor does no I/O. Methods block, are thread-safe and fork-safe, connect on demand, and raise only
    TransportError, within about `options.timeout` (plus `wait`). With `auto_setup`, they create missing broker
    resources.
    """

    def send(self, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        """Return when the broker has confirmed all `messages`, with the broker's id (or None) for each."""

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        """Lease up to `limit` messages for `redeliver_timeout`, blocking up to `wait` seconds for the first.

        Calls are never concurrent. The result may be empty before `wait` has elapsed.
        """

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        """Delete the messages. Idempotent; a lost lease is not an error."""

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """End the leases, without marking the messages as redelivered. Lost leases are ignored."""

    def close(self) -> None:
        """Close connections and stop threads, without raising. A later call reconnects."""
