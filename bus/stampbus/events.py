"""The events that a worker emits, and their delivery to listeners."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from stampbus.envelope import Envelope
from stampbus.stamps import HandledStamp

EventT = TypeVar("EventT")


class StopReason(enum.StrEnum):
    REQUESTED = "a stop was requested"
    MESSAGE_LIMIT = "it reached its message limit"
    FAILURE_LIMIT = "it reached its failure limit"
    MEMORY_LIMIT = "it reached its memory limit"
    TIME_LIMIT = "it reached its time limit"
    RECONFIGURED = "handler_timeout was enabled, which requires a restart"
    STUCK_HANDLER = "a handler exceeded handler_timeout and cannot be cancelled"
    THREAD_FAILURE = "one of its threads failed"


@dataclass(frozen=True, slots=True)
class WorkerStartedEvent:
    """The worker is about to fetch its first message."""

    transport_names: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class WorkerStoppedEvent:
    """The worker has finished its handlers and has settled or released its messages."""

    reason: StopReason


@dataclass(frozen=True, slots=True)
class MessageEvent:
    transport_name: str
    header: Mapping[str, Any]
    """A read-only view of the wire header, which docs/wire-format.md describes."""


@dataclass(frozen=True, slots=True)
class MessageReceivedEvent(MessageEvent):
    """A message was decoded, and is about to be dispatched on its bus."""

    envelope: Envelope[Any]


@dataclass(frozen=True, slots=True)
class MessageHandledEvent(MessageEvent):
    """All handlers of a message have succeeded. `duration` is the attempt's, in seconds."""

    envelope: Envelope[Any]
    duration: float

    @property
    def results(self) -> dict[str, Any]:
        """The return values, by handler name."""
        return {stamp.handler_name: stamp.result for stamp in self.envelope.all(HandledStamp)}


@dataclass(frozen=True, slots=True)
class MessageFailedEvent(MessageEvent):
    """An attempt has failed."""

    envelope: Envelope[Any] | None
    """None if the message was not decoded."""
    error: BaseException
    retry_delay: float | None
    """The seconds until the retry, or None if the message goes to the failure transport."""
    duration: float | None
    """None after a crash, and for a message that a handler deferred."""
    next_header: Mapping[str, Any]
    """The header of the copy for the retry or for the failure transport."""

    @property
    def will_retry(self) -> bool:
        return self.retry_delay is not None


@dataclass(frozen=True, slots=True)
class MessageRequeuedEvent(MessageEvent):
    """Internal. A message was requeued without an attempt."""


@dataclass(frozen=True, slots=True)
class MessageRelayedEvent(MessageEvent):
    """Internal. A message in an outbox is being sent to its destination, without being decoded."""

    duration: float


@dataclass(frozen=True, slots=True)
class MessageSkippedEvent(MessageEvent):
    """Internal. A message was settled without being dispatched on its bus."""


PUBLIC_EVENTS = (WorkerStartedEvent, WorkerStoppedEvent, MessageReceivedEvent, MessageHandledEvent, MessageFailedEvent)


class EventDispatcher:
    def __init__(self) -> None:
        self.listeners: dict[type, list[Callable[[Any], object]]] = {}
        """By event class. An emitter creates an event only if its class is a key."""

    def add_listener(self, event_class: type[EventT], listener: Callable[[EventT], object]) -> None:
        self.listeners.setdefault(event_class, []).append(listener)

    def include_listeners(self, other: "EventDispatcher") -> None:
        for event_class, listeners in other.listeners.items():
            self.listeners.setdefault(event_class, []).extend(listeners)

    def emit(self, event: object) -> None:
        for listener in self.listeners.get(type(event), ()):
            listener(event)
