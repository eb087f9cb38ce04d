"""Converts the outcome of a job to the text that is stored, and back."""

import operator
from dataclasses import make_dataclass
from functools import lru_cache, reduce
from typing import Any

from pydantic_core import from_json, to_json

from stampbus._internal.formatting import format_error
from stampbus.envelope import Envelope
from stampbus.errors import EncodeError, JobCancelledError, JobFailedError, UnknownJobError
from stampbus.serialization.error_records import create_error_record
from stampbus.serialization.frame import ErrorRecord
from stampbus.serialization.schema import Schema, has_fields
from stampbus.stamps import HandledStamp, StoredResultStamp
from stampbus.transports.jobs.base import JobStatus

MAX_RESULT_BYTES = 1 << 20
_ERROR_PREFIX = "!"


def select_result(envelope: Envelope[Any]) -> str:
    """Return `encode_outcome` of the first value that a handler has returned, other than None."""
    if stored := envelope.last(StoredResultStamp):
        return stored.outcome
    for stamp in envelope.all(HandledStamp):
        if stamp.result is not None:
            return encode_outcome(stamp.result)
    return ""


def encode_outcome(result: object) -> str:
    """Like `encode_result`, but an EncodeError is returned as text that `get_result_error` recognizes."""
    try:
        return encode_result(result)
    except EncodeError as error:
        return _ERROR_PREFIX + create_error_record(error)["message"]


def get_result_error(outcome: str) -> ErrorRecord | None:
    return {"type": EncodeError.__name__, "message": outcome[1:]} if outcome.startswith(_ERROR_PREFIX) else None


def split_outcome(outcome: str) -> tuple[JobStatus, str]:
    """Return the status and the value to store."""
    error = get_result_error(outcome)
    return (JobStatus.FAILED, encode_error(error)) if error else (JobStatus.SUCCEEDED, outcome)


def encode_result(result: object) -> str:
    """Return "" for None. Raise EncodeError if `result` has no JSON form, or exceeds MAX_RESULT_BYTES."""
    if result is None:
        return ""
    try:
        wrapper_class, schema = get_result_schema(_infer_hint(result))
        encoded = schema.dump(wrapper_class(result))
    except Exception as error:
        reason = str(error).rpartition("value: ")[2] if isinstance(error, EncodeError) else format_error(error)
        raise EncodeError(f"The result, of type {type(result).__qualname__}, cannot be encoded: {reason}") from None
    if len(encoded) > MAX_RESULT_BYTES:
        raise EncodeError(f"The result takes {len(encoded):,} bytes, over the limit of {MAX_RESULT_BYTES >> 20} MiB")
    return encoded.decode()


def encode_error(error: ErrorRecord) -> str:
    return to_json(error).decode()


def decode_outcome(job_id: str, status: JobStatus, value: str, result_type: Any) -> Any:
    """Return the result of a job that has succeeded. Otherwise raise the error for `status`."""
    if status is JobStatus.SUCCEEDED:
        return get_result_schema(result_type)[1].load(value.encode() or b'{"value":null}').value
    if status is JobStatus.FAILED:
        error = from_json(value)
        raise JobFailedError(job_id, error["type"], error["message"])
    if status is JobStatus.CANCELLED:
        raise JobCancelledError(f"The job {job_id} was cancelled{value and ': '}{value}")
    raise UnknownJobError(f"The job {job_id!r:.100} was never submitted, or has expired")


@lru_cache(maxsize=512)
def get_result_schema(hint: Any) -> tuple[type, Schema]:
    """A result is the field of a dataclass, so that it is encoded by the rules for a message's fields."""
    wrapper_class = make_dataclass("JobResult", [("value", hint)])
    return wrapper_class, Schema(wrapper_class)


def _infer_hint(value: Any) -> Any:
    """Name the dataclasses and models in `value`. Under `Any`, a model would be encoded with its own settings."""
    if type(value) not in (list, tuple, dict):
        return type(value) if has_fields(type(value)) else Any
    hints = set(map(_infer_hint, value.values() if type(value) is dict else value))
    if not hints or Any in hints:
        return Any
    item_hint: Any = reduce(operator.or_, hints)
    if type(value) is dict:
        return dict[Any, item_hint]
    return list[item_hint] if type(value) is list else tuple[item_hint, ...]
