"""The job store of `in-memory://`, in a private SQLite database."""

from collections.abc import Callable

from stampbus.transports.jobs.base import PollingListener
from stampbus.transports.jobs.statements import JOB_COLUMNS, JOB_INDEXES, MEMBER_COLUMNS, MEMBER_KEY, JobStatements
from stampbus.transports.jobs.table import TableJobStore
from stampbus.transports.keyed.in_memory import MemoryTable, build_schema


def create_memory_job_store(get_time: Callable[[], float]) -> TableJobStore:
    schema = [*build_schema("jobs", JOB_COLUMNS, JOB_INDEXES), *build_schema("members", MEMBER_COLUMNS, {}, MEMBER_KEY)]
    statements = JobStatements("jobs", "members", "get_time()")
    return TableJobStore(MemoryTable(get_time, schema), statements, "", PollingListener)
