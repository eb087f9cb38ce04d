"""The completion of a group. Whoever sees all outcomes sends `on_complete`, and only then marks the group."""

from typing import NamedTuple

from pydantic_core import from_json, to_json

from stampbus._internal.identifiers import compute_digest
from stampbus.jobs.handles import compute_progress
from stampbus.jobs.steps import build_step_frame
from stampbus.jobs.stores import JobUpdate
from stampbus.serialization.frame import Frame, Header, Step
from stampbus.serialization.stamp_types import StampTypes
from stampbus.stamps import GroupCompletedStamp
from stampbus.transports.jobs.base import JobRecord, JobStatus, JobStore, Transition

_CALLBACK_INDEX = -1
"""`on_complete` is stored as a member that never has an outcome."""

_encode_stamp = StampTypes().encode


class GroupCallback(NamedTuple):
    step: Step
    frame: Frame


def store_callback(store: JobStore, group_id: str, step: Step) -> None:
    transition = Transition((JobStatus.UNKNOWN,), JobStatus.QUEUED)
    store.update_members(group_id, transition, {_CALLBACK_INDEX: to_json(step).decode()})


def is_completion_due(record: JobRecord) -> bool:
    """A cancelled group has a `value` if its submission has failed, or if it has completed."""
    is_open = record.status is JobStatus.QUEUED or (record.status is JobStatus.CANCELLED and not record.value)
    return is_open and compute_progress(record).is_complete


def read_callback(store: JobStore, group_id: str, record: JobRecord, cause: Header) -> GroupCallback | None:
    """Return the group's `on_complete`, if it has one, with the counts of `record`."""
    for member in store.read_members(group_id, _CALLBACK_INDEX, _CALLBACK_INDEX + 1):
        step = from_json(member.value)
        frame = build_step_frame(step, compute_digest(group_id, "on_complete"), cause)
        stamp = GroupCompletedStamp(group_id, record.total or 0, record.succeeded, record.failed, record.cancelled)
        frame.header.setdefault("stamps", []).append(_encode_stamp(stamp))
        return GroupCallback(step, frame)
    return None


def build_completion_update(store: JobStore, group_id: str, record: JobRecord, result_ttl: float) -> JobUpdate:
    """A cancelled group keeps that status, so that a member that is redelivered afterwards does not start."""
    status = JobStatus.CANCELLED if record.status is JobStatus.CANCELLED else JobStatus.SUCCEEDED
    transition = Transition((JobStatus.QUEUED, JobStatus.CANCELLED), status, result_ttl)
    return JobUpdate(store, group_id, None, transition, "it has completed")
