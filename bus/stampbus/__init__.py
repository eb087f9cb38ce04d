"""A typed message bus. Messages are plain data, handlers are functions, and routes are configuration."""

from stampbus.app.app import App
from stampbus.app.bus import Bus
from stampbus.app.handler_set import HandlerSet
from stampbus.concurrency.greenlet_bridge import wait_for
from stampbus.envelope import Envelope
from stampbus.errors import (
    ClaimCheckError,
    ConfigError,
    DecodeError,
    DeferredDispatchError,
    EncodeError,
    HandlerFailedError,
    NoHandlerError,
    NoSenderError,
    RecoverableError,
    StampbusError,
    TransportError,
    UnrecoverableError,
    ValidationFailedError,
)
from stampbus.events import (
    MessageFailedEvent,
    MessageHandledEvent,
    MessageReceivedEvent,
    WorkerStartedEvent,
    WorkerStoppedEvent,
)
from stampbus.middleware import Next
from stampbus.middleware.validation import InGroup
from stampbus.retry import RetryStrategy
from stampbus.stamps import (
    AlreadyHandledStamp,
    BusNameStamp,
    ConcurrencyKeyStamp,
    CorrelationStamp,
    DeduplicateStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    DuplicateStamp,
    ErrorDetailsStamp,
    HandledStamp,
    MessageIdStamp,
    NonSendableStamp,
    OrderingKeyStamp,
    ReceivedStamp,
    RedeliveryStamp,
    ScheduledStamp,
    SentStamp,
    SentToFailureTransportStamp,
    Stamp,
    TransportMessageIdStamp,
    TransportNamesStamp,
    ValidationStamp,
)
from stampbus.telemetry.logs import LogContextFilter
from stampbus.transports import Transport
from stampbus.worker import Worker

__all__ = [
    "AlreadyHandledStamp",
    "App",
    "Bus",
    "BusNameStamp",
    "ClaimCheckError",
    "ConcurrencyKeyStamp",
    "ConfigError",
    "CorrelationStamp",
    "DecodeError",
    "DeduplicateStamp",
    "DeferredDispatchError",
    "DelayStamp",
    "DispatchAfterCurrentBusStamp",
    "DuplicateStamp",
    "EncodeError",
    "Envelope",
    "ErrorDetailsStamp",
    "HandledStamp",
    "HandlerFailedError",
    "HandlerSet",
    "InGroup",
    "LogContextFilter",
    "MessageFailedEvent",
    "MessageHandledEvent",
    "MessageIdStamp",
    "MessageReceivedEvent",
    "Next",
    "NoHandlerError",
    "NoSenderError",
    "NonSendableStamp",
    "OrderingKeyStamp",
    "ReceivedStamp",
    "RecoverableError",
    "RedeliveryStamp",
    "RetryStrategy",
    "ScheduledStamp",
    "SentStamp",
    "SentToFailureTransportStamp",
    "Stamp",
    "StampbusError",
    "Transport",
    "TransportError",
    "TransportMessageIdStamp",
    "TransportNamesStamp",
    "UnrecoverableError",
    "ValidationFailedError",
    "ValidationStamp",
    "Worker",
    "WorkerStartedEvent",
    "WorkerStoppedEvent",
    "wait_for",
]
