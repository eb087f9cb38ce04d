"""The job store on two SQL tables."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic_core import to_json

from stampbus.transports.base import BATCH_COUNT
from stampbus.transports.jobs.base import OUTCOMES, JobListener, JobRecord, JobStatus, MemberRecord, Transition
from stampbus.transports.jobs.statements import JobStatements
from stampbus.transports.keyed.statements import Execute
from stampbus.transports.keyed.table import TableRunner

_CLEANUP_INTERVAL_SECONDS = 1
_CLEANUP_ROW_COUNT = 4 * BATCH_COUNT
"""A cleanup also follows every BATCH_COUNT outcomes, so rows can be deleted faster than they are added."""


class TableJobStore:
    def __init__(
        self, runner: TableRunner, statements: JobStatements, channel: str, create_listener: Callable[[], JobListener]
    ) -> None:
        self.create_listener = create_listener
        self._runner = runner
        self._statements = statements
        self._channel = channel
        self._next_cleanup_time = 0.0
        self._outcomes_since_cleanup = 0

    def update_jobs(self, transition: Transition, values: Mapping[str, str]) -> set[str]:
        self._clean_up_if_due(transition, len(values))
        may_create = JobStatus.UNKNOWN in transition.expected
        statement = (self._statements.build_upsert if may_create else self._statements.build_update)(transition)
        rows = self._execute(statement, batch=_pack_batch(values), ttl=float(transition.ttl or 0), queue=self._channel)
        return {row[0] for row in rows}

    def read_jobs(self, ids: Sequence[str]) -> list[JobRecord]:
        rows = self._execute(self._statements.read_jobs, batch=_pack_batch(dict.fromkeys(ids, "")))
        records = {job_id: _create_record(*fields) for job_id, *fields in rows}
        return [records.get(job_id) or JobRecord() for job_id in ids]

    def seal_group(self, group_id: str, total: int) -> None:
        self._execute(self._statements.seal_group, id=group_id, total=total)

    def update_members(self, group_id: str, transition: Transition, values: Mapping[int, str]) -> JobRecord:
        statements = self._statements

        def update_in_transaction(execute: Execute) -> JobRecord:
            for statement in statements.begin:
                execute(statement)
            record = JobRecord()
            if execute(statements.lock_group, id=group_id):
                record = self._write_members(partial(execute, id=group_id), transition, values)
            execute("COMMIT")
            return record

        self._clean_up_if_due(transition, len(values))
        return self._runner.write(update_in_transaction)

    def read_members(self, group_id: str, start: int, stop: int) -> list[MemberRecord]:
        rows = self._execute(self._statements.read_members, id=group_id, start=start, stop=stop)
        return [MemberRecord(index, JobStatus(status), value) for index, status, value in rows]

    def _write_members(self, execute: Execute, transition: Transition, values: Mapping[int, str]) -> JobRecord:
        statements, changed_values, counts = self._statements, {}, Counter[str]()
        for index, status in execute(statements.read_member_statuses, batch=_pack_batch(dict.fromkeys(values, ""))):
            if (status or JobStatus.UNKNOWN) in transition.expected:
                changed_values[index] = values[int(index)]
                counts[status] -= 1
        counts[transition.status] += len(changed_values)
        execute(statements.write_members, batch=_pack_batch(changed_values), status=transition.status.value)
        [row] = execute(statements.add_counts, **{status.value: counts[status] for status in OUTCOMES})
        return _create_record(*row)

    def _execute(self, statement: str, **parameters: object) -> list[Any]:
        return self._runner.write(lambda execute: execute(statement, **parameters))

    def _clean_up_if_due(self, transition: Transition, row_count: int) -> None:
        if transition.status not in OUTCOMES:
            return
        self._outcomes_since_cleanup += row_count
        if self._outcomes_since_cleanup >= BATCH_COUNT or time.monotonic() >= self._next_cleanup_time:
            # Set first, so that a cleanup that times out fails one call and not every call.
            self._outcomes_since_cleanup, self._next_cleanup_time = 0, time.monotonic() + _CLEANUP_INTERVAL_SECONDS
            self._delete_expired()

    def _delete_expired(self) -> None:
        """A group's record is deleted after its members, which may take several cleanups."""
        statements, remaining_count, deletable_ids = self._statements, _CLEANUP_ROW_COUNT, {}
        for job_id, first_index in self._execute(statements.list_expired, row_count=_CLEANUP_ROW_COUNT):
            if first_index is None:
                deletable_ids[job_id] = ""
            elif remaining_count > 0:
                stop = first_index + remaining_count
                remaining_count -= len(self._execute(statements.delete_members, id=job_id, stop=stop))
        if deletable_ids:
            self._execute(statements.delete_jobs, batch=_pack_batch(deletable_ids))


def _pack_batch(values: Mapping[Any, str]) -> str:
    return to_json(values).decode()


def _create_record(status: str, *fields: Any) -> JobRecord:
    return JobRecord(JobStatus(status), *fields)
