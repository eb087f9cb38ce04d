"""PostgreSQL's dialect for the tables of jobs: a row lock for each group, and NOTIFY for each outcome."""

import math

from stampbus.transports.jobs.base import OUTCOMES, Transition
from stampbus.transports.jobs.statements import JobStatements
from stampbus.transports.sql.postgres.statements import PostgresStatements
from stampbus.transports.sql.statements import quote_name


class PostgresJobStatements(JobStatements):
    _batch = "json_each_text(CAST(CAST(:batch AS TEXT) AS JSON))"
    _row_lock = "FOR UPDATE"

    def __init__(self, message_statements: PostgresStatements, timeout: float) -> None:
        table_name = message_statements.table_name
        super().__init__(quote_name(f"{table_name}_jobs"), quote_name(f"{table_name}_members"), message_statements.now)
        self._notify = message_statements.notify
        # Behind a pooler the session has no timeouts, and a stalled client would keep the group's lock.
        self.begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            f"SET LOCAL idle_in_transaction_session_timeout = {math.ceil(timeout * 500)}",
        )

    def _build_key_filter(self, column: str) -> str:
        # A join could be planned as a read of the whole index.
        return f"{column} = ANY (ARRAY(SELECT key FROM {self._batch}))"

    def _build_side_effect(self, transition: Transition) -> str:
        if not transition.is_durable:
            return "(SELECT set_config('synchronous_commit', 'off', true))"
        return self._notify if transition.status in OUTCOMES else "NULL"
