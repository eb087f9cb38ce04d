"""The optional protocol for jobs. A group is a job record with counters and numbered members, which expire with it."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol, runtime_checkable


class JobStatus(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"
    """The job was never submitted, or has expired."""


PENDING_STATUSES = (JobStatus.QUEUED, JobStatus.RUNNING)
OUTCOMES = (JobStatus.SUCCEEDED, JobStatus.FAILED, JobStatus.CANCELLED)


class Transition(NamedTuple):
    """A change to `status` from any of `expected`. If that includes UNKNOWN, a missing record is created."""

    expected: tuple[JobStatus, ...]
    status: JobStatus
    ttl: float | None = None
    """Seconds until the record expires. None keeps the expiry time of an existing record. Members ignore it."""
    is_durable: bool = True
    """If False, the call may return before the change would survive a crash of the server."""


class JobRecord(NamedTuple):
    status: JobStatus = JobStatus.UNKNOWN
    value: str = ""
    total: int | None = None
    """The number of members, once a group is sealed."""
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0


class MemberRecord(NamedTuple):
    member_index: int
    status: JobStatus
    value: str


class JobListener(Protocol):
    def clear(self) -> None:
        """Discard the notifications received so far."""

    def wait(self, timeout: float) -> bool:
        """Block until a job may have reached an outcome since `clear`, for at most `timeout` seconds."""

    def close(self) -> None: ...


class JobStore(Protocol):
    """Each method is atomic, and takes at most BATCH_COUNT ids or members."""

    def update_jobs(self, transition: Transition, values: Mapping[str, str]) -> Collection[str]:
        """Apply `transition` to each id of `values`, store its value, and return the ids to which it applied."""

    def read_jobs(self, ids: Sequence[str]) -> list[JobRecord]:
        """Return a record for each of `ids`."""

    def seal_group(self, group_id: str, total: int) -> None:
        """Set the `total` of an existing record."""

    def update_members(self, group_id: str, transition: Transition, values: Mapping[int, str]) -> JobRecord:
        """Like `update_jobs`, by member index. Adjust the group's counters, and return its record.

        Nothing is stored for a group that does not exist.
        """

    def read_members(self, group_id: str, start: int, stop: int) -> list[MemberRecord]:
        """Return the stored members whose index is in `range(start, stop)`, in order."""

    def create_listener(self) -> JobListener: ...


@runtime_checkable
class SupportsJobs(Protocol):
    """Also set `Driver.has_store`."""

    @property
    def job_store(self) -> JobStore: ...


@dataclass(frozen=True)
class PollingListener:
    """For a store without notifications."""

    interval: float = 0.01

    def clear(self) -> None:
        pass

    def wait(self, timeout: float) -> bool:
        time.sleep(min(timeout, self.interval))
        return True

    def close(self) -> None:
        pass
