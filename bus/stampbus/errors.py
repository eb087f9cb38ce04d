"""Every error that stampbus raises, and the two that handlers raise to control retries.

StampbusError
├── ConfigError             invalid configuration or registration
├── TransportError          a broker was unreachable, or rejected a request
├── EncodeError             no worker could decode this message
├── DecodeError             the payload is not a valid message
│   ├── ClaimCheckError
│   └── UnknownTypeError
├── NoHandlerError
├── NoSenderError
├── ValidationFailedError
├── HandlerFailedError      one or more handlers raised
├── DeferredDispatchError   the handlers succeeded, but a message that they deferred did not
├── HandlerTimeoutError
├── WorkerCrashedError
├── JobFailedError
├── JobCancelledError
├── UnknownJobError         the job or group was never submitted, or has expired
├── UnrecoverableError      from a handler: do not retry
└── RecoverableError        from a handler: retry, even past the limit
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from stampbus._internal.formatting import format_error, format_violations
from stampbus._internal.redaction import redact
from stampbus.envelope import Envelope


class StampbusError(Exception):
    pass


class ConfigError(StampbusError):
    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


class TransportError(StampbusError):
    """`outcome_unknown` is true when the broker may have stored the messages despite the error."""

    def __init__(self, reason: str, *, outcome_unknown: bool = False) -> None:
        self.reason = redact(reason)
        self.outcome_unknown = outcome_unknown
        super().__init__(self.reason)


class EncodeError(StampbusError):
    pass


class DecodeError(StampbusError):
    pass


class UnknownTypeError(DecodeError):
    pass


class ClaimCheckError(DecodeError):
    """The stored body of a message is missing or corrupt, or its reference is not valid."""


class NoHandlerError(StampbusError):
    pass


class NoSenderError(StampbusError):
    pass


class ValidationFailedError(StampbusError):
    """`violations` maps the path of each field to its validation error."""

    def __init__(self, type_name: str, violations: Mapping[str, str]) -> None:
        super().__init__(type_name, violations)
        self.violations = dict(violations)

    def __str__(self) -> str:
        return f"{self.args[0]} is not valid: {format_violations(self.violations)}"


class Undelivered(NamedTuple):
    """A deferred message whose dispatch failed."""

    envelope: Envelope[Any]
    error: Exception


class HandlerFailedError(StampbusError):
    """`envelope` has a HandledStamp for each handler that succeeded and was not rolled back."""

    def __init__(self, envelope: Envelope[Any], by_handler: Mapping[str, Exception]) -> None:
        super().__init__(envelope, by_handler)
        self.envelope = envelope
        self.by_handler = dict(by_handler)
        self.exceptions = list(by_handler.values())
        self.undelivered: Sequence[Undelivered] = ()

    def __str__(self) -> str:
        causes = "; ".join(f"{name} raised {format_error(error)}" for name, error in self.by_handler.items())
        return f"Handling {type(self.envelope.message).__qualname__} failed: {causes}"


class DeferredDispatchError(StampbusError):
    """`envelope` was handled and is not rolled back. `undelivered` lists the deferred messages that failed."""

    def __init__(self, envelope: Envelope[Any], undelivered: Sequence[Undelivered]) -> None:
        super().__init__(envelope, undelivered)
        self.envelope = envelope
        self.undelivered = undelivered

    def __str__(self) -> str:
        first = self.undelivered[0]
        return (
            f"{type(self.envelope.message).__qualname__} was handled, but {len(self.undelivered)} deferred "
            f"message(s) failed, first {type(first.envelope.message).__qualname__}: {format_error(first.error)}"
        )


class HandlerTimeoutError(StampbusError):
    pass


class WorkerCrashedError(StampbusError):
    pass


class JobFailedError(StampbusError):
    """`error_class` and `error_message` describe the error of the job's last attempt."""

    def __init__(self, job_id: str, error_class: str, error_message: str) -> None:
        super().__init__(job_id, error_class, error_message)
        self.job_id = job_id
        self.error_class = error_class
        self.error_message = error_message

    def __str__(self) -> str:
        return f"The job {self.job_id} failed: {self.error_class}: {self.error_message}"


class JobCancelledError(StampbusError):
    pass


class UnknownJobError(StampbusError):
    pass


class UnrecoverableError(StampbusError):
    """Sends the message to the failure transport without a retry."""


class RecoverableError(StampbusError):
    """Retries the message regardless of `max_retries`. `delay` is in milliseconds, or a timedelta."""

    delay: float | timedelta | None = None

    def __init__(self, *args: object, delay: float | timedelta | None = None) -> None:
        super().__init__(*args)
        if delay is not None:
            self.delay = delay
