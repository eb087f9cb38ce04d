"""The objects through which an application follows a job or a group. They hold no state besides the id."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stampbus.concurrency.greenlet_bridge import run_blocking, run_in_greenlet
from stampbus.errors import UnknownJobError
from stampbus.jobs.results import decode_outcome
from stampbus.jobs.stores import CANCEL, STATUS_MAX_AGE
from stampbus.jobs.watcher import is_pending, watch_job
from stampbus.transports.jobs.base import OUTCOMES, JobRecord, JobStatus, JobStore

R = TypeVar("R")
T = TypeVar("T")

_MEMBERS_PER_PAGE = 200


@dataclass(frozen=True)
class _Handle:
    id: str
    _find_store: Callable[[], JobStore | None] = field(repr=False, compare=False)
    _result_type: Any = field(repr=False, compare=False)

    def cancel(self) -> bool:
        """Prevent any further start. Return False if there is an outcome already, or the id is unknown."""
        if not (store := self._find_store()) or not store.update_jobs(CANCEL, {self.id: ""}):
            return False
        time.sleep(STATUS_MAX_AGE)
        return True

    async def acancel(self) -> bool:
        return await _run_on_thread(self.cancel)

    def _read_record(self) -> JobRecord:
        return store.read_jobs([self.id])[0] if (store := self._find_store()) else JobRecord()


class Job(_Handle, Generic[R]):
    def get_status(self) -> JobStatus:
        return self._read_record().status

    async def aget_status(self) -> JobStatus:
        return await _run_on_thread(self.get_status)

    def get_result(self, timeout: float | None = 30) -> R:
        """Wait up to `timeout` seconds. Raise JobFailedError, JobCancelledError, UnknownJobError or TimeoutError."""
        if not (store := self._find_store()):
            return self._decode_record(JobRecord())
        with watch_job(store, self.id) as future:
            if is_pending(record := self._read_record()):
                try:
                    record = future.result(timeout)
                except TimeoutError:
                    raise self._create_timeout_error(timeout) from None
        return self._decode_record(record)

    async def aget_result(self, timeout: float | None = 30) -> R:
        if not (store := await _run_on_thread(self._find_store)):
            return self._decode_record(JobRecord())
        with watch_job(store, self.id) as future:
            if is_pending(record := await _run_on_thread(self._read_record)):
                try:
                    record = await asyncio.wait_for(asyncio.wrap_future(future), timeout)
                except TimeoutError:
                    raise self._create_timeout_error(timeout) from None
        return self._decode_record(record)

    def _decode_record(self, record: JobRecord) -> R:
        result: R = decode_outcome(self.id, record.status, record.value, self._result_type)
        return result

    def _create_timeout_error(self, timeout: float | None) -> TimeoutError:
        return TimeoutError(f"The job {self.id} has no outcome after timeout={timeout:g} s")


@dataclass(frozen=True, slots=True)
class GroupProgress:
    total: int
    succeeded: int
    failed: int
    cancelled: int
    is_sealed: bool = True
    """False while `submit_group` is sending. Until then, `total` counts only the members that have an outcome."""

    @property
    def is_complete(self) -> bool:
        return self.is_sealed and self.succeeded + self.failed + self.cancelled >= self.total


def compute_progress(record: JobRecord) -> GroupProgress:
    counts = record.succeeded, record.failed, record.cancelled
    return GroupProgress(sum(counts) if record.total is None else record.total, *counts, record.total is not None)


@dataclass(frozen=True, slots=True)
class MemberOutcome(Generic[R]):
    member_index: int
    """The member's index in the iterable that was submitted."""
    status: JobStatus
    _group: "Group[R]" = field(repr=False)
    _value: str = field(repr=False)

    def get_result(self) -> R:
        """Raise JobFailedError or JobCancelledError unless the member has succeeded."""
        member_id = f"{self._group.id}[{self.member_index}]"
        result: R = decode_outcome(member_id, self.status, self._value, self._group._result_type)
        return result


class Group(_Handle, Generic[R]):
    def get_progress(self) -> GroupProgress:
        """Raise UnknownJobError if the group was never submitted, or has expired."""
        if (record := self._read_record()).status is JobStatus.UNKNOWN:
            raise UnknownJobError(f"The group {self.id!r:.100} was never submitted, or has expired")
        return compute_progress(record)

    async def aget_progress(self) -> GroupProgress:
        return await _run_on_thread(self.get_progress)

    def iterate_outcomes(self) -> Iterator[MemberOutcome[R]]:
        """Yield the members that have an outcome, in the order of submission. This does not wait for the others."""
        for page in self._read_pages():
            yield from page

    async def aiterate_outcomes(self) -> AsyncIterator[MemberOutcome[R]]:
        pages = self._read_pages()
        while (page := await _run_on_thread(lambda: next(pages, None))) is not None:
            for outcome in page:
                yield outcome

    def iterate_results(self) -> Iterator[R]:
        """Yield the results of the members that have succeeded, in the order of submission."""
        return (outcome.get_result() for outcome in self.iterate_outcomes() if outcome.status is JobStatus.SUCCEEDED)

    async def aiterate_results(self) -> AsyncIterator[R]:
        async for outcome in self.aiterate_outcomes():
            if outcome.status is JobStatus.SUCCEEDED:
                yield outcome.get_result()

    def _read_pages(self) -> Iterator[list[MemberOutcome[R]]]:
        total, store = self.get_progress().total, self._find_store()
        assert store
        for start in range(0, total, _MEMBERS_PER_PAGE):
            members = store.read_members(self.id, start, min(total, start + _MEMBERS_PER_PAGE))
            if not members:
                self.get_progress()  # Raises if the group has expired since the previous page.
            yield [MemberOutcome(index, status, self, value) for index, status, value in members if status in OUTCOMES]


async def _run_on_thread(function: Callable[[], T]) -> T:
    return await run_in_greenlet(run_blocking, function)
