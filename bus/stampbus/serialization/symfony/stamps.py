"""Converts between frame header keys and PHP stamps. Each stamp class is one header, which holds a JSON list."""

import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from typing import Any, NotRequired

from pydantic import AwareDatetime, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from stampbus._internal.formatting import format_violations, get_violations
from stampbus.errors import DecodeError
from stampbus.serialization.error_records import truncate
from stampbus.serialization.frame import Count, ErrorRecord, Header, get_timestamp

_PREFIX = "X-Message-Stamp-Symfony\\Component\\Messenger\\Stamp\\"
BUS_NAME = f"{_PREFIX}BusNameStamp"
DELAY = f"{_PREFIX}DelayStamp"
ERROR_DETAILS = f"{_PREFIX}ErrorDetailsStamp"
HANDLED = f"{_PREFIX}HandledStamp"
REDELIVERY = f"{_PREFIX}RedeliveryStamp"
SENT_TO_FAILURE = f"{_PREFIX}SentToFailureTransportStamp"

_MAX_HISTORY_LENGTH = 10
"""PHP keeps this many stamps of one class."""

Headers = dict[str, str]


class _BusName(TypedDict):
    busName: str


class _Exception(TypedDict, total=False):
    file: str | None
    line: int | None
    trace_as_string: str | None


class _ErrorDetails(TypedDict):
    exceptionClass: str
    exceptionMessage: str
    flattenException: NotRequired[_Exception | None]


class _Handled(TypedDict):
    handlerName: str


class _Redelivery(TypedDict):
    retryCount: Count
    redeliveredAt: NotRequired[AwareDatetime]


class _SentToFailure(TypedDict):
    originalReceiverName: str


_STAMP_TYPES: Mapping[str, Any] = {
    BUS_NAME: list[_BusName],
    ERROR_DETAILS: list[_ErrorDetails],
    HANDLED: list[_Handled],
    REDELIVERY: list[_Redelivery],
    SENT_TO_FAILURE: list[_SentToFailure],
}


def read_stamps(headers: Headers, body: str) -> dict[str, Any]:
    """Return the frame header keys that correspond to the PHP stamps in `headers`. Raises DecodeError."""
    buses, errors, handled, redeliveries, failures = (_validate_stamps(headers, name) for name in _STAMP_TYPES)
    header: dict[str, Any] = {}
    if buses:
        header["bus"] = buses[-1]["busName"]
    if errors:
        header["error"] = _to_error_record(errors[-1])
    if handled:
        header["handled"] = [stamp["handlerName"] for stamp in handled]
    counts = [stamp["retryCount"] for stamp in redeliveries]
    if counts and counts[-1]:
        header["attempts"] = counts[-1]
    if failures:
        # retryCount restarts at 0 in the failure transport, so the count before that 0 gives the earlier attempts.
        earlier_count = next((count for count, next_count in reversed([*pairwise(counts)]) if not next_count), 0)
        header["attempts"] = header.get("attempts", 0) + earlier_count + 1
        failed_at = redeliveries[-1].get("redeliveredAt") if redeliveries else None
        header["failure"] = {
            # A broker may reorder the headers.
            "id": hashlib.sha256(json.dumps([body, headers], sort_keys=True).encode()).hexdigest()[:12],
            "transport": failures[-1]["originalReceiverName"],
            "failed_at": max(0, int(failed_at.timestamp() * 1000)) if failed_at else 0,
            "traceback": _format_php_traceback(errors[-1]) if errors else "",
        }
    return header


def write_stamps(header: Header, headers: Headers) -> None:
    """Update the stamps in `headers` from `header`. Stamp fields that `header` lacks are preserved."""
    if "bus" in header:
        headers.setdefault(BUS_NAME, _dump_stamps([{"busName": header["bus"]}]))
    if "handled" in header:
        results = {stamp["handlerName"]: stamp for stamp in _load_stamps(headers, HANDLED)}
        headers[HANDLED] = _dump_stamps(
            [results.get(name, {"result": None, "handlerName": name}) for name in header["handled"]]
        )
    if "error" in header and [header["error"]] != [*map(_to_error_record, _load_stamps(headers, ERROR_DETAILS)[-1:])]:
        _append_stamp(headers, ERROR_DETAILS, _create_error_details(header["error"]))

    if failure := header.get("failure"):
        headers[SENT_TO_FAILURE] = _dump_stamps([{"originalReceiverName": failure["transport"]}])
        headers[DELAY] = _dump_stamps([{"delay": 0}])
        _append_stamp(headers, REDELIVERY, _create_redelivery(0, failure["failed_at"]))
        return
    # PHP discards a message with this stamp when it fails again.
    headers.pop(SENT_TO_FAILURE, None)
    # PHP applies its max_retries to this count, so it excludes the retries that a RecoverableError forced.
    attempts = max(0, header.get("attempts", 0) - header.get("recoverable_attempts", 0))
    history = _load_stamps(headers, REDELIVERY)
    if not attempts:
        headers.pop(REDELIVERY, None)
    elif not history or history[-1]["retryCount"] != attempts:
        _append_stamp(headers, REDELIVERY, _create_redelivery(attempts, get_timestamp()))


def drop_earlier_errors(header: Header, headers: Headers) -> None:
    """Keep only the last error. PHP stores every error with its whole stack trace, without a size limit."""
    if "error" in header:
        headers[ERROR_DETAILS] = _dump_stamps([_create_error_details(header["error"])])


@cache
def _get_adapter(name: str) -> TypeAdapter[list[Any]]:
    return TypeAdapter(_STAMP_TYPES[name])


def _validate_stamps(headers: Headers, name: str) -> list[Any]:
    try:
        return _get_adapter(name).validate_json(headers[name].encode(errors="surrogatepass")) if name in headers else []
    except ValidationError as error:
        violations = format_violations(get_violations(error))
        raise DecodeError(f"The message's {name.removeprefix(_PREFIX)} is not valid: {violations}") from None


def _load_stamps(headers: Headers, name: str) -> list[Any]:
    """Return the stamps with all their fields. `_validate_stamps` must have accepted them."""
    return json.loads(headers[name]) if name in headers else []


def _dump_stamps(stamps: list[Any]) -> str:
    return json.dumps(stamps, separators=(",", ":"))


def _append_stamp(headers: Headers, name: str, stamp: object) -> None:
    first, *rest = *_load_stamps(headers, name), stamp
    headers[name] = _dump_stamps([first, *rest[1 - _MAX_HISTORY_LENGTH :]])


def _create_redelivery(count: int, timestamp: int) -> object:
    return {"retryCount": count, "redeliveredAt": datetime.fromtimestamp(timestamp // 1000, UTC).isoformat()}


def _create_error_details(error: ErrorRecord) -> object:
    details = {"exceptionClass": error["type"], "exceptionMessage": error["message"]}
    return details | {"exceptionCode": 0, "flattenException": None}


def _to_error_record(stamp: _ErrorDetails) -> ErrorRecord:
    # The limits exceed a worker's, so text that it has truncated is not truncated again.
    return {"type": truncate(stamp["exceptionClass"], 300), "message": truncate(stamp["exceptionMessage"], 2000)}


def _format_php_traceback(stamp: _ErrorDetails) -> str:
    if not (exception := stamp.get("flattenException")):
        return ""
    location = f"{stamp['exceptionClass']} in {exception.get('file')}:{exception.get('line')}"
    return truncate(f"{location}\n{exception.get('trace_as_string') or ''}", 12_000)
