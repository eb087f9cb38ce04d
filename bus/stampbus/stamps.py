"""Stamps: the metadata that an envelope attaches to a message."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from stampbus._internal.constants import MAX_DELAY_SECONDS

DEFAULT_UNIQUE_TTL = 3600
MAX_KEY_LENGTH = 255


class Stamp:
    """Subclass this with a frozen dataclass. The stamp is serialized and sent with its message."""

    __slots__ = ()


class NonSendableStamp(Stamp):
    """A stamp that is not serialized."""

    __slots__ = ()


def to_milliseconds(duration: float | timedelta) -> float:
    return duration / timedelta(milliseconds=1) if isinstance(duration, timedelta) else duration


def to_name_tuple(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True, slots=True)
class MessageIdStamp(Stamp):
    """The id of a message. It is assigned at dispatch and is the same in every retry."""

    id: str


@dataclass(frozen=True, slots=True)
class CorrelationStamp(Stamp):
    """The id that a message shares with every message dispatched as a result of it."""

    id: str


@dataclass(frozen=True, slots=True)
class BusNameStamp(Stamp):
    bus_name: str


@dataclass(frozen=True, slots=True)
class HandledStamp(Stamp):
    """One for each handler that succeeded. After a retry, the results of earlier attempts are None."""

    result: Any
    handler_name: str


@dataclass(frozen=True, slots=True, init=False)
class ValidationStamp(Stamp):
    """Selects the groups of constraints that the `validation` middleware checks."""

    groups: tuple[str, ...]

    def __init__(self, groups: str | Iterable[str]) -> None:
        object.__setattr__(self, "groups", to_name_tuple(groups))


@dataclass(frozen=True, slots=True, init=False)
class DelayStamp(NonSendableStamp):
    """Delays the delivery of a routed message by `delay` milliseconds."""

    delay: float

    def __init__(self, delay: float | timedelta) -> None:
        if not to_milliseconds(delay) <= MAX_DELAY_SECONDS * 1000:
            raise ValueError(f"A delay is at most {timedelta(seconds=MAX_DELAY_SECONDS).days} days, not {delay!r}")
        object.__setattr__(self, "delay", to_milliseconds(delay))


@dataclass(frozen=True, slots=True, init=False)
class TransportNamesStamp(NonSendableStamp):
    """Replaces the routing for one dispatch."""

    transport_names: Sequence[str]

    def __init__(self, transport_names: str | Iterable[str]) -> None:
        object.__setattr__(self, "transport_names", to_name_tuple(transport_names))


@dataclass(frozen=True, slots=True)
class DeduplicateStamp(Stamp):
    """While a message with this key is queued or waiting for a retry, another is not sent.

    A duplicate that is dispatched while the message is being handled is sent, and starts after it. The key expires
    `ttl` seconds after the message was due, in case the queue is purged.
    """

    key: str
    ttl: float = DEFAULT_UNIQUE_TTL

    def __post_init__(self) -> None:
        if not isinstance(self.key, str) or not 0 < len(self.key) <= 4096:
            raise ValueError(f"DeduplicateStamp key must be a str of 1 to 4096 characters, got {self.key!r:.80}")
        if not 0 < self.ttl <= MAX_DELAY_SECONDS:
            raise ValueError(f"DeduplicateStamp ttl must be > 0 and <= {MAX_DELAY_SECONDS} seconds, got {self.ttl!r}")


@dataclass(frozen=True, slots=True)
class DuplicateStamp(NonSendableStamp):
    """This message was not sent, because the message `original_id` has reserved its key."""

    transport_name: str
    original_id: str


def _validate_key(stamp_name: str, key: object) -> None:
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH:
        raise ValueError(f"{stamp_name} key must be a str of 1 to {MAX_KEY_LENGTH} characters, got {key!r:.80}")


@dataclass(frozen=True, slots=True)
class OrderingKeyStamp(Stamp):
    """Messages with this key on one transport start in the order in which they were sent, one at a time."""

    key: str

    def __post_init__(self) -> None:
        _validate_key("OrderingKeyStamp", self.key)


@dataclass(frozen=True, slots=True)
class ConcurrencyKeyStamp(Stamp):
    """At most `limit` messages with this key on one transport run at a time, over all workers."""

    key: str
    limit: int = 1

    def __post_init__(self) -> None:
        _validate_key("ConcurrencyKeyStamp", self.key)
        if type(self.limit) is not int or self.limit < 1:
            raise ValueError(f"ConcurrencyKeyStamp limit must be an int >= 1, got {self.limit!r:.80}")


@dataclass(frozen=True, slots=True)
class AlreadyHandledStamp(NonSendableStamp):
    """The `inbox` middleware skipped the handlers, because their effects for this message have committed before."""


@dataclass(frozen=True, slots=True)
class ScheduledStamp(Stamp):
    schedule: str
    tick: datetime


@dataclass(frozen=True, slots=True)
class DispatchAfterCurrentBusStamp(NonSendableStamp):
    """Defers a message until the outermost dispatch has succeeded."""


@dataclass(frozen=True, slots=True)
class SentStamp(NonSendableStamp):
    transport_name: str


@dataclass(frozen=True, slots=True)
class ReceivedStamp(NonSendableStamp):
    transport_name: str


@dataclass(frozen=True, slots=True)
class TransportMessageIdStamp(NonSendableStamp):
    """The broker's id for this copy of the message."""

    id: str


@dataclass(frozen=True, slots=True)
class RedeliveryStamp(NonSendableStamp):
    """The number of failed attempts before the current one."""

    retry_count: int


@dataclass(frozen=True, slots=True)
class ErrorDetailsStamp(NonSendableStamp):
    """The error of the last failed attempt."""

    exception_class: str
    exception_message: str


@dataclass(frozen=True, slots=True)
class SentToFailureTransportStamp(NonSendableStamp):
    """Marks a message that has been in the failure transport."""

    original_receiver_name: str


@dataclass(frozen=True, slots=True, init=False)
class ChainStamp(Stamp):
    """Sends each of `messages`, which may be envelopes, when the one before it has succeeded."""

    messages: tuple[object, ...]

    def __init__(self, *messages: object) -> None:
        object.__setattr__(self, "messages", messages)


@dataclass(frozen=True, slots=True)
class DispatchOnFailureStamp(Stamp):
    """Sends `message` when the stamped message, or a later step of its chain, has failed finally."""

    message: object


@dataclass(frozen=True, slots=True)
class FailedMessageStamp(Stamp):
    """On the message of a DispatchOnFailureStamp: which message has failed, and why."""

    message_id: str
    message_type: str
    error_class: str
    error_message: str
    transport_name: str | None = None
    failure_id: str | None = None
    """None if the message is not in a failure transport."""


@dataclass(frozen=True, slots=True)
class GroupCompletedStamp(Stamp):
    """On the `on_complete` message of a group."""

    group_id: str
    total: int
    succeeded: int
    failed: int
    cancelled: int


@dataclass(frozen=True, slots=True)
class JobStamp(NonSendableStamp):
    """On a job that is being handled. For a member, `id` is the id of its group."""

    id: str
    member_index: int | None = None


@dataclass(frozen=True, slots=True)
class StoredResultStamp(NonSendableStamp):
    """Internal. The encoded result of a job whose handlers the inbox has skipped."""

    outcome: str


@dataclass(frozen=True, slots=True)
class WorkflowStamp(Stamp):
    """Internal. The value of the header key `workflow`."""

    workflow: Any
