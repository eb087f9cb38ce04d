"""The optional protocols with which a broker takes a topic's copies for several queues in one request."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from stampbus.transports.base import Outgoing, TransportSpec
from stampbus.transports.capabilities import OutboxConnection

REVISION_LENGTH = 32


class Copy(NamedTuple):
    """A message for the queue `spec`, which is on the sending transport's broker."""

    spec: TransportSpec[Any]
    message: Outgoing

    @property
    def payload(self) -> bytes:
        return self.message.payload


class Precondition(NamedTuple):
    """The first REVISION_LENGTH characters of the store's value for `key` are `revision`, or "" if it is absent."""

    key: str
    revision: str


class FanOutResult(enum.Enum):
    SENT = enum.auto()
    PRECONDITION_FAILED = enum.auto()
    UNSUPPORTED = enum.auto()
    """Nothing was sent. The caller sends to each queue separately."""


@runtime_checkable
class SupportsFanOut(Protocol):
    def send_copies(self, copies: Sequence[Copy], precondition: Precondition) -> FanOutResult:
        """Send a non-empty batch if `precondition` holds. Without SupportsStore, the caller has verified that."""


@runtime_checkable
class SupportsTransactionalRead(Protocol):
    def read_value_within(self, connection: OutboxConnection, key: str) -> str:
        """Return the store's value for `key`, or "", in the transaction of `connection`."""
