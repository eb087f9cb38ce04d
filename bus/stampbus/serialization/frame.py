"""The frame: a serialized message, made of a header that stampbus reads and an opaque body."""

import time
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, Required

from pydantic import ConfigDict, Field, with_config
from typing_extensions import TypedDict

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus.stamps import MAX_KEY_LENGTH

FORMAT_VERSION: Literal[1] = 1

clock_offset = ContextVar("stampbus.clock_offset", default=0.0)
"""Seconds that are added to a header's timestamps. A Harness sets it during an attempt, to its simulated time."""

Count = Annotated[int, Field(ge=0, le=2**53)]
Timestamp = Annotated[int, Field(ge=0, lt=253402300800000)]
"""Milliseconds since 1970, before the year 10000."""


Correction = tuple[tuple[str | int | None, ...], str, Any]
"""A path, an operation and its argument."""


class WireStamp(TypedDict):
    type: str
    fields: dict[str, Any]
    corrections: NotRequired[list[Correction]]


class Claim(TypedDict):
    """A reference to a body that the claim check has stored."""

    key: str
    size: Count
    sha256: str


class ErrorRecord(TypedDict):
    type: str
    message: str


class FailureRecord(TypedDict):
    id: str
    transport: str
    failed_at: Timestamp
    key_lease: NotRequired[str]
    traceback: NotRequired[str]


Key = Annotated[str, Field(min_length=1, max_length=MAX_KEY_LENGTH)]


class Keys(TypedDict, total=False):
    ordering: Key
    concurrency: Key
    limit: Annotated[int, Field(ge=1)]


class Step(TypedDict):
    """A message that is sent later. `payload` is its frame in the native format."""

    payload: str
    transports: list[str]
    delay: Annotated[float, Field(ge=0, le=MAX_DELAY_SECONDS)]


class Workflow(TypedDict, total=False):
    job: str
    """The id of a job, or with `member` of a group."""
    member: Count
    results: dict[str, str]
    """By the name of a handler that succeeded in an earlier attempt."""
    steps: list[Step]
    on_failure: Step
    has_failed: bool
    """Whether `on_failure` has been sent."""


@with_config(ConfigDict(extra="allow"))
class Header(TypedDict, total=False):
    """docs/wire-format.md describes each key. Unknown keys are kept."""

    v: Required[Literal[1]]
    type: Required[str]
    id: str
    correlation_id: str
    bus: str
    preferred_bus: str
    due_at: Timestamp
    trace: dict[str, str]
    stamps: list[WireStamp]
    corrections: list[Correction]
    type_arguments: list[str]
    unique: str
    unique_ttl: Annotated[float, Field(gt=0, le=MAX_DELAY_SECONDS)]
    keys: Keys
    relay_to: str
    claim: Claim
    workflow: Workflow

    attempts: Count
    recoverable_attempts: Count
    handled: list[str]
    error: ErrorRecord
    crashes: Count
    suspect: bool
    unknown_since: Timestamp
    deferred: bool
    send_to: list[str]

    failure: FailureRecord
    raw: bool
    failed_on: str
    trace_link: str

    php: str


_CRASH_KEYS = ("crashes", "suspect")
ATTEMPT_KEYS = ("attempts", "recoverable_attempts", "unknown_since", *_CRASH_KEYS)
"""The header keys that describe a message's attempts on one transport."""


@dataclass(slots=True)
class Frame:
    header: Header
    body: bytes

    @property
    def trace_id(self) -> str | None:
        return get_trace_id(self.header)

    @property
    def body_size(self) -> int:
        """The bytes of the message's body, also if the claim check has stored it."""
        return self.header["claim"]["size"] if "claim" in self.header else len(self.body)

    def replace_headers(self, *removed_keys: str, **changes: Any) -> "Frame":
        header: Any = {key: value for key, value in self.header.items() if key not in removed_keys} | changes
        return Frame(header, self.body)

    def with_due_time(self, seconds: float) -> "Frame":
        # A deferred message is not sent yet, and `due_at` is the only record of its own delay.
        return self if self.header.get("deferred") else self.replace_headers(due_at=get_timestamp(seconds))

    def without_crashes(self) -> "Frame":
        return self.replace_headers(*_CRASH_KEYS)

    def for_retry(self, error: ErrorRecord, delay: float) -> "Frame":
        attempt_count = self.header.get("attempts", 0) + 1
        return self.replace_headers("unknown_since", attempts=attempt_count, error=error).with_due_time(delay)

    def for_failure(self, error: ErrorRecord, failure: FailureRecord) -> "Frame":
        attempt_count = self.header.get("attempts", 0) + 1
        return self.replace_headers("recoverable_attempts", attempts=attempt_count, error=error, failure=failure)

    def for_resend(self) -> "Frame":
        """Return a copy that leaves the failure transport, and starts again at its first attempt."""
        return self.replace_headers("failure", *ATTEMPT_KEYS).with_due_time(0)

    def for_relay(self) -> "Frame":
        """Return a copy that leaves the outbox."""
        return self.replace_headers("relay_to", "error", *ATTEMPT_KEYS)


def get_trace_id(header: Mapping[str, Any]) -> str | None:
    parts: list[str] = header.get("trace", {}).get("traceparent", "").split("-")
    return parts[1] if len(parts) > 1 else None


def get_timestamp(seconds_from_now: float = 0) -> int:
    return int((time.time() + clock_offset.get() + seconds_from_now) * 1000)


def create_header(wire_name: str, delay_seconds: float = 0) -> Header:
    """Return the header of a new message."""
    return {"v": FORMAT_VERSION, "type": wire_name, "due_at": get_timestamp(delay_seconds)}


def wrap_raw_payload(payload: bytes) -> Frame:
    """Return a frame that holds an undecodable `payload`, so that a failure transport can store it."""
    return Frame({"v": FORMAT_VERSION, "type": "(undecodable)", "raw": True}, payload)
