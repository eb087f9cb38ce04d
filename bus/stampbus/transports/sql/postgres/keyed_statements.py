"""PostgreSQL's dialect for the table of keyed messages: a statement for each batch, and an advisory lock."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from stampbus.transports.keyed.statements import INSERTED_COLUMNS, Execute, KeyedStatements, NewRow, State
from stampbus.transports.sql.postgres.statements import PostgresStatements, cast_array
from stampbus.transports.sql.statements import quote_name

_INSERTED_TYPES = {
    "start": "INT",
    "size": "INT",
    "delay": "FLOAT",
    "state": "INT",
    "ordering_key": "TEXT",
    "concurrency_key": "TEXT",
    "concurrency_limit": "INT",
}


class PostgresKeyedStatements(KeyedStatements):
    def __init__(self, message_statements: PostgresStatements, timeout: float) -> None:
        super().__init__(quote_name(f"{message_statements.table_name}_keyed"), message_statements.now)
        self._notify = message_statements.notify
        # Behind a pooler the session has no settings, and a stalled client would keep the lock.
        settings = {
            "idle_in_transaction_session_timeout": math.ceil(timeout * 500),
            "lock_timeout": math.ceil(timeout * 900),
            **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "enable_incremental_sort"), "off"),
            "jit": "off",
        }
        self._lock = f"""
            SELECT
                {", ".join(f"set_config('{name}', '{value}', true)" for name, value in settings.items())},
                pg_advisory_xact_lock(CAST(CAST(CAST('{self._table}' AS regclass) AS oid) AS INT), hashtext(:queue))
                    IS NULL,
                date_part('epoch', clock_timestamp())"""

    def begin(self, execute: Execute) -> float:
        execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        return float(execute(self._lock)[0][-1])

    def pack_list(self, values: Iterable[object]) -> str:
        return "{" + json.dumps(list(values))[1:-1] + "}"

    def insert_rows(self, execute: Execute, rows: Sequence[NewRow], table: str | None = None) -> list[Any]:
        """With `table`, nothing is notified, and each row ends with the transaction's id."""
        payloads, *fields = zip(*rows, strict=True)
        sizes = list(map(len, payloads))
        arrays = map(self.pack_list, (accumulate(sizes[:-1], initial=1), sizes, *fields))
        statement = f"""
            INSERT INTO {table or self._table} ({INSERTED_COLUMNS})
            SELECT
                CAST(:queue AS TEXT), substr(CAST(:payloads AS BYTEA), start, size), {self._now} + delay,
                state, ordering_key, concurrency_key, concurrency_limit
            FROM unnest({", ".join(cast_array(f":{name}", type_name) for name, type_name in _INSERTED_TYPES.items())})
                AS batch ({", ".join(_INSERTED_TYPES)})
            RETURNING id, {"CAST(pg_current_xact_id() AS TEXT)" if table else self._notify}"""
        return execute(statement, payloads=b"".join(payloads), **dict(zip(_INSERTED_TYPES, arrays, strict=True)))

    def select_each(self, execute: Execute, query: str, row_counts: Mapping[str, int]) -> list[Any]:
        if not row_counts:
            return []
        statement = f"""
            SELECT found.*
            FROM unnest({cast_array(":keys", "TEXT")}, {cast_array(":counts", "INT")}) AS batch (key, row_count),
                LATERAL ({query.replace(":key", "batch.key").replace(":row_count", "batch.row_count")}) AS found"""
        return execute(statement, keys=self.pack_list(row_counts), counts=self.pack_list(row_counts.values()))

    def set_states(self, execute: Execute, changes: Mapping[int, tuple[State, float]]) -> None:
        # A lookup in a JSON object, since a join with an array could be planned as a read of the whole table.
        change = "((SELECT CAST(CAST(:changes AS TEXT) AS JSONB)) -> CAST(id AS TEXT))"
        statement = f"""
            UPDATE {self._table} SET state = CAST({change} -> 0 AS INT), turn = CAST({change} -> 1 AS FLOAT)
            WHERE {self._build_id_filter()}"""
        if changes:
            execute(statement, ids=self.pack_list(changes), changes=json.dumps(changes))

    def _build_id_filter(self) -> str:
        return f"""ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM {self._table} WHERE id >= listed_id AND id <= listed_id ORDER BY id LIMIT 1)
            FROM unnest({cast_array(":ids", "BIGINT")}) AS listed_id))"""
