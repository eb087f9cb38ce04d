"""Lists, retries and removes failed messages. Needs the configuration, but none of the application's classes."""

import hashlib
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase

from stampbus.admin.jobs import FailedJobs
from stampbus.admin.keys import get_key_lease, release_blocked_keys, resend_failures
from stampbus.admin.queue_lock import lock_queue
from stampbus.config import Config
from stampbus.errors import ConfigError, DecodeError, EncodeError
from stampbus.jobs.steps import iterate_header_claim_keys
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.error_records import truncate
from stampbus.serialization.frame import Frame, wrap_raw_payload
from stampbus.transports import Browser, Outgoing, Stored
from stampbus.transports.keyed.base import KeyedOutgoing

_UNKNOWN_TIME = datetime.fromtimestamp(0, UTC)
_NAMESPACE = re.compile(r"[^\[]*[.\\]")
"""A module path or a PHP namespace. It ends before any type arguments."""


@dataclass(frozen=True)
class Failure:
    id: str
    """Identifies this failure. A retried message that fails again gets a new id."""
    message_id: str | None
    type: str
    transport: str | None
    """The transport on which it failed. None if the entry has no failure record."""
    error_class: str
    error_message: str
    traceback: str
    attempts: int
    failed_at: datetime
    correlation_id: str | None
    trace_id: str | None
    frame: Frame = field(repr=False)

    @property
    def error(self) -> str:
        return f"{self.error_class}: {self.error_message}" if self.error_message else self.error_class

    @property
    def payload(self) -> bytes:
        return self.frame.body

    @property
    def blocked_key(self) -> str | None:
        """The ordering key that waits until this failure is retried or removed."""
        return self.frame.header.get("keys", {}).get("ordering") if get_key_lease(self.frame) else None


@dataclass(frozen=True)
class FailureFilter:
    """Matches the failures that meet every condition given."""

    ids: Collection[str] | None = None
    """Ids of failures, or of messages."""
    type: str | None = None
    """A wire name, its last part, or a pattern with `*`."""
    error: str | None = None
    """A case-insensitive substring of the error's class or message."""
    since: datetime | None = None
    until: datetime | None = None
    transport: str | None = None
    is_type_exact: bool = field(default=False, kw_only=True)
    """`type` is a whole wire name, even if it is also the last part of another."""

    def __post_init__(self) -> None:
        for name in ("type", "error", "transport"):
            if (value := getattr(self, name)) is not None and not value.strip():
                raise ConfigError(f"The filter `{name}` is empty. Give it a value, or omit it to match every failure.")
        if isinstance(self.ids, str):
            object.__setattr__(self, "ids", {self.ids})

    @property
    def has_short_type(self) -> bool:
        """Whether `type` may be the last part of several wire names."""
        return self.type is not None and not (self.is_type_exact or "*" in self.type or _NAMESPACE.match(self.type))

    def collect_type_names(self, failures: Iterable[Failure]) -> set[str]:
        """Return the wire names among `failures` that `type` may refer to."""
        return {failure.type for failure in failures if failure.type == self.type or self.matches(failure)}

    def resolve_type(self, type_names: Collection[str]) -> "FailureFilter":
        """Return a filter for the one of `type_names` that `type` refers to. Raises ConfigError if it is ambiguous."""
        if self.type in type_names or not type_names:
            return replace(self, is_type_exact=True)
        if len(type_names) > 1:
            candidates = truncate(", ".join(sorted(type_names)), 1000)
            raise ConfigError(
                f"The type {self.type!r} is ambiguous: {candidates}. Give one wire name, or a pattern with `*`."
            )
        return replace(self, type=next(iter(type_names)), is_type_exact=True)

    def _matches_type(self, wire_name: str) -> bool:
        if self.type is None or wire_name == self.type:
            return True
        if self.is_type_exact:
            return False
        if "*" in self.type:
            return fnmatchcase(wire_name, re.sub(r"[\[?]", r"[\g<0>]", self.type))
        namespace = _NAMESPACE.match(wire_name)
        return namespace is not None and wire_name[namespace.end() :] == self.type

    def matches(self, failure: Failure) -> bool:
        return (
            (self.ids is None or failure.id in self.ids or failure.message_id in self.ids)
            and self._matches_type(failure.type)
            and (self.error is None or self.error.casefold() in failure.error.casefold())
            and (self.since is None or failure.failed_at >= self.since)
            and (self.until is None or failure.failed_at <= self.until)
            and (self.transport is None or failure.transport == self.transport)
        )


MATCH_ALL = FailureFilter()


@dataclass
class Progress:
    done: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of failures that could not be retried, by reason."""


ProgressCallback = Callable[[Progress], object]
"""Called after each batch. An exception from it stops the operation without losing a message."""


class _NotRetryableError(Exception):
    """Its message is the reason, as reported in `Progress.skipped`."""


class Failures:
    def __init__(self, endpoints: Mapping[str, Endpoint], config: Config) -> None:
        self._endpoints = endpoints
        self._config = config
        self._jobs = FailedJobs(endpoints, config)

    def find(self, failure_filter: FailureFilter = MATCH_ALL) -> Iterator[Failure]:
        """Yield the matching failures, oldest first within each failure transport."""
        for name in self._config.failure_transports:
            endpoint = self._endpoints[name]
            with endpoint.browse() as browser:
                for page in _read_pages(browser, endpoint, failure_filter):
                    yield from page.values()

    def resolve_filter(self, failure_filter: FailureFilter) -> FailureFilter:
        """Replace a short type name with the one wire name that it refers to. Raises ConfigError for several."""
        if not failure_filter.has_short_type:
            return failure_filter
        return failure_filter.resolve_type(failure_filter.collect_type_names(self.find()))

    def retry(
        self,
        failure_filter: FailureFilter = MATCH_ALL,
        *,
        to: str | None = None,
        rate: float | None = None,
        limit: int | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> Progress:
        """Resend failures with their attempt count reset, at most `rate` per second and `limit` in total.

        A failure is removed only after the broker has confirmed its copy.
        """
        self.validate_retry_destination(to)
        progress, selected_count, next_send_at = Progress(), 0, 0.0
        with closing(self._lock_and_read_pages(failure_filter)) as pages:
            for failure_endpoint, browser, renew_lock, page in pages:
                copies: dict[Endpoint, dict[Stored, Outgoing]] = defaultdict(dict)
                for stored, failure in page.items():
                    try:
                        endpoint, copy = self._build_retry_copy(failure, failure_endpoint, to)
                    except _NotRetryableError as reason:
                        progress.skipped[str(reason)] += 1
                        continue
                    if selected_count != limit:
                        copies[endpoint][stored] = copy
                        selected_count += 1
                for endpoint, outgoing in copies.items():
                    messages, chunk_size = list(outgoing), max(1, int(rate / 10)) if rate else len(outgoing)
                    for start in range(0, len(messages), chunk_size):
                        chunk = messages[start : start + chunk_size]
                        time.sleep(max(0, next_send_at - time.monotonic()))
                        next_send_at = time.monotonic() + (len(chunk) / rate if rate else 0)
                        renew_lock()
                        self._jobs.reopen_jobs(page[stored].frame for stored in chunk)
                        resend_failures(
                            endpoint, [(page[stored].frame, outgoing[stored]) for stored in chunk], self._endpoints
                        )
                        _remove_and_report(browser, chunk, progress, on_progress)
                if selected_count == limit:
                    break
        return progress

    def validate_retry_destination(self, to: str | None) -> None:
        if to is not None:
            self._config.validate_work_queue(to, "Invalid retry destination")

    def remove(self, failure_filter: FailureFilter, *, on_progress: ProgressCallback | None = None) -> Progress:
        """Discard failures, and then the bodies that the claim check has stored for them."""
        progress, claim_keys = Progress(), set[str]()
        try:
            with closing(self._lock_and_read_pages(failure_filter)) as pages:
                for _, browser, renew_lock, page in pages:
                    renew_lock()
                    claim_keys |= _collect_claim_keys(page.values())
                    self._jobs.fail_jobs(failure.frame for failure in page.values())
                    release_blocked_keys((failure.frame for failure in page.values()), self._endpoints)
                    _remove_and_report(browser, list(page), progress, on_progress)
        finally:
            if claim_keys:
                # A crash can duplicate a failure, and the copy that remains needs the body.
                claim_keys -= _collect_claim_keys(self.find())
                for endpoint in self._endpoints.values():
                    if storage := endpoint.body_storage:
                        storage.delete_bodies(claim_keys)
        return progress

    def _build_retry_copy(
        self, failure: Failure, failure_endpoint: Endpoint, to: str | None
    ) -> tuple[Endpoint, Outgoing]:
        if (name := to or failure.transport or "unknown") not in self._config.work_transports:
            raise _NotRetryableError(f"their transport ({name}) is not in the configuration")
        endpoint = self._endpoints[name]
        if failure_endpoint.driver.durable and not endpoint.driver.durable:
            raise _NotRetryableError(f"{name!r} is in memory, so they would be lost when this process exits")
        try:
            payload = _build_retry_payload(failure, endpoint)
            if endpoint.spec.layout and not to:
                endpoint.codec.decode(payload)
        except (EncodeError, DecodeError) as error:
            if not endpoint.spec.layout:
                raise _NotRetryableError(f"they cannot be encoded for {name!r}: {error}") from None
            raise _NotRetryableError(f"PHP would delete them from {name!r}, as it cannot decode them") from None
        outgoing = endpoint.create_outgoing(failure.frame.header, payload)
        if isinstance(outgoing, KeyedOutgoing) and not endpoint.keyed_queue:
            raise _NotRetryableError(f"they have an ordering key or a concurrency key, which {name!r} cannot take")
        return endpoint, outgoing

    def _lock_and_read_pages(
        self, failure_filter: FailureFilter
    ) -> Generator[tuple[Endpoint, Browser, Callable[[], None], dict[Stored, Failure]], None, None]:
        """Yield each page with its endpoint, its browser and the function that renews the lock on its queue."""
        failure_filter = self.resolve_filter(failure_filter)
        for name in self._config.failure_transports:
            endpoint = self._endpoints[name]
            with lock_queue(endpoint) as renew_lock, endpoint.browse() as browser:
                for page in _read_pages(browser, endpoint, failure_filter):
                    yield endpoint, browser, renew_lock, page


def _collect_claim_keys(failures: Iterable[Failure]) -> set[str]:
    return {key for failure in failures for key in iterate_header_claim_keys(failure.frame.header)}


def _read_pages(browser: Browser, endpoint: Endpoint, failure_filter: FailureFilter) -> Iterator[dict[Stored, Failure]]:
    for page in browser.pages():
        failures = ((stored, read_failure(stored.payload, endpoint)) for stored in page)
        if matches := {stored: failure for stored, failure in failures if failure_filter.matches(failure)}:
            yield matches


def read_failure(payload: bytes, endpoint: Endpoint) -> Failure:
    try:
        frame = endpoint.codec.decode(payload)
    except DecodeError as decode_error:
        frame = wrap_raw_payload(payload).replace_headers(error={"type": "DecodeError", "message": str(decode_error)})
    header = frame.header
    record, error = header.get("failure"), header.get("error")
    return Failure(
        id=record["id"] if record else hashlib.sha256(payload).hexdigest()[:12],
        message_id=header.get("id"),
        type=header["type"],
        transport=record["transport"] if record else None,
        error_class=error["type"] if error else "(unknown)",
        error_message=error["message"] if error else "",
        traceback=record.get("traceback", "") if record else "",
        attempts=header.get("attempts", 0),
        failed_at=datetime.fromtimestamp(record["failed_at"] / 1000, UTC) if record else _UNKNOWN_TIME,
        correlation_id=header.get("correlation_id"),
        trace_id=frame.trace_id,
        frame=frame,
    )


def _build_retry_payload(failure: Failure, destination: Endpoint) -> bytes:
    if failure.frame.header.get("raw"):
        return failure.payload
    frame = failure.frame.for_resend()
    if failure.transport:
        frame.header["failed_on"] = failure.transport
    # The original trace may be days old, so the worker starts a new one that links to it.
    trace = frame.header.get("trace", {})
    if "traceparent" in trace:
        frame.header["trace_link"] = trace["traceparent"]
        frame.header["trace"] = {key: value for key, value in trace.items() if key == "baggage"}
    return destination.codec.encode(frame)


def _remove_and_report(
    browser: Browser, messages: list[Stored], progress: Progress, on_progress: ProgressCallback | None
) -> None:
    browser.remove(messages)
    progress.done += len(messages)
    if on_progress:
        on_progress(progress)
