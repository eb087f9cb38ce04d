"""The table of keyed messages and the statements on it, with SQLite's dialect as the default.

A queue's statistics are always stale, so each query has an ORDER BY that only its intended index provides. A range
replaces an equality where PostgreSQL's planner would drop the column from that order.
"""

import enum
import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

from stampbus.transports.base import BATCH_COUNT

COLUMNS = {
    "id": "{id}",
    "due_at": "DOUBLE PRECISION NOT NULL",
    "turn": "DOUBLE PRECISION NOT NULL DEFAULT 0",
    "leased_until": "DOUBLE PRECISION NOT NULL DEFAULT 0",
    "token": "BIGINT",
    "state": "INTEGER NOT NULL",
    "concurrency_limit": "INTEGER NOT NULL",
    "ordering_key": "TEXT NOT NULL",
    "concurrency_key": "TEXT NOT NULL",
    "queue_name": "TEXT NOT NULL",
    "payload": "{bytes} NOT NULL",
}


class State(enum.IntEnum):
    NEW = 0
    PARKED = 1
    """Behind another message of its ordering key. In the later states it is the first."""
    DELAYED = 2
    """Its `turn` is its due time."""
    THROTTLED = 3
    """Its concurrency key is at its limit."""
    ADMITTED = 4
    BLOCKED = 5


_IS_WAITING = f"(state <= {State.PARKED})"
INDEXES = {
    "k_order": f"ordering_key, queue_name, {_IS_WAITING}, id",
    "k_limit": "concurrency_key, queue_name, state, id",
    "k_turn": "queue_name, state, turn, id",
}
INSERTED_COLUMNS = "queue_name, payload, due_at, state, ordering_key, concurrency_key, concurrency_limit"


class Execute(Protocol):
    def __call__(self, statement: str, /, **parameters: object) -> list[Any]: ...


class NewRow(NamedTuple):
    payload: bytes
    delay: float
    state: int
    ordering_key: str
    concurrency_key: str
    concurrency_limit: int


class KeyedStatements:
    """`table` is a quoted name. `now` is an expression for the database's time, up to `clock_margin` seconds behind."""

    def __init__(self, table: str, now: str, clock_margin: float = 0) -> None:
        self._table, self._now, self._clock_margin = table, now, clock_margin
        listed, row_limit = self._build_id_filter(), "LIMIT (SELECT CAST(:row_count AS INTEGER))"

        def select_by_turn(columns: str, state: State, condition: str = "TRUE", limit: str = "") -> str:
            where = f"queue_name = :queue AND state = {state} AND {condition}"
            return f"SELECT {columns} FROM {table} WHERE {where} ORDER BY turn, id {limit}"

        def select_by_concurrency_key(columns: str, state: State, limit: str = "") -> str:
            where = f"concurrency_key = :key AND queue_name = :queue AND state >= {state} AND state <= {state}"
            return f"SELECT {columns} FROM {table} WHERE {where} ORDER BY state, id {limit}"

        row_columns = "id, ordering_key, concurrency_key, state, due_at"
        self.select_arrivals = f"""
            SELECT * FROM ({select_by_turn(row_columns, State.NEW, limit=f"LIMIT {5 * BATCH_COUNT}")}) AS new_rows
            UNION ALL
            SELECT * FROM ({select_by_turn(row_columns, State.DELAYED, "turn <= :now", f"LIMIT {BATCH_COUNT}")}) AS due
            """
        self.select_head = f"""
            SELECT {row_columns} FROM {table} WHERE ordering_key = :key AND queue_name = :queue
            ORDER BY {_IS_WAITING}, id LIMIT 1"""
        admitted_count = f"SELECT count(*) FROM ({select_by_concurrency_key('1', State.ADMITTED)}) AS admitted"
        self.select_usage = f"""
            SELECT concurrency_key, concurrency_limit, ({admitted_count})
            FROM ({select_by_concurrency_key("concurrency_key, concurrency_limit", State.THROTTLED, "LIMIT 1")}) AS head
            """
        self.select_throttled = select_by_concurrency_key(
            "id, concurrency_key, concurrency_limit", State.THROTTLED, "LIMIT :row_count"
        )
        self.current_turn = f"SELECT ({select_by_turn('turn', State.ADMITTED, 'token IS NULL', 'LIMIT 1')})"
        self.select_ready = select_by_turn(
            "id, length(payload), token IS NOT NULL", State.ADMITTED, "leased_until <= :now", row_limit
        )
        self.next_due_time = select_by_turn("turn", State.DELAYED, limit="LIMIT 1")
        self.has_work = f"""SELECT coalesce(
            ({select_by_turn("1", State.ADMITTED, f"leased_until <= {now}", "LIMIT 1")}),
            ({select_by_turn("1", State.NEW, limit="LIMIT 1")}),
            ({select_by_turn("1", State.DELAYED, f"turn <= {now}", "LIMIT 1")}))"""

        # IS TRUE keeps the planner from preferring an index on the queue's name.
        in_queue, returning = "(queue_name = :queue) IS TRUE", "RETURNING id, ordering_key, concurrency_key"
        listed_admitted = f"{listed} AND (state = {State.ADMITTED}) IS TRUE"
        self.select_payloads = f"SELECT id, payload FROM {table} WHERE {listed}"
        self.select_leases = f"""
            SELECT id, ordering_key, concurrency_key, token FROM {table}
            WHERE {listed} AND {in_queue} AND token IS NOT NULL"""
        self.lease = f"UPDATE {table} SET leased_until = :deadline, token = :token WHERE {listed}"
        self.renew = f"UPDATE {table} SET leased_until = :deadline WHERE {listed_admitted}"
        self.release = f"UPDATE {table} SET leased_until = 0, token = NULL, turn = :turn WHERE {listed_admitted}"
        self.delete = f"DELETE FROM {table} WHERE {listed} AND {in_queue} {returning}"
        self.block = f"UPDATE {table} SET state = {State.BLOCKED}, turn = 0 WHERE {listed} {returning}"
        self.requeue = f"""
            UPDATE {table} SET payload = :payload, state = {State.DELAYED}, due_at = :due_at, turn = :due_at,
                leased_until = 0, token = NULL
            WHERE {listed}"""

        self.count_blocked = f"SELECT count(*) FROM ({select_by_turn('1', State.BLOCKED)}) AS blocked"
        self.select_blocked = select_by_turn(
            "id, length(payload), token", State.BLOCKED, limit=f"{row_limit} OFFSET :offset"
        )
        self.newest_id = f"SELECT coalesce(max(id), 0) FROM {table}"
        self.select_page = f"""
            SELECT id, length(payload), ordering_key, due_at - {now}, state = {State.BLOCKED} OR leased_until > {now}
            FROM {table} WHERE id > :after_id AND id <= :newest_id AND {in_queue} ORDER BY id LIMIT {BATCH_COUNT}"""

        # A row that no fetch has advanced yet counts as it will afterwards.
        new_row = f"""
            queue_name = :queue AND state = {State.NEW} AND (ordering_key = '' OR id = (
                {self.select_head.replace(row_columns, "id").replace(":key", "new_row.ordering_key")}))"""
        first_columns = "state, concurrency_key, concurrency_limit, due_at, leased_until"
        self.depth = f"""
            WITH first_rows AS (
                SELECT {first_columns} FROM {table} AS new_row WHERE {new_row}
                UNION ALL
                SELECT {first_columns} FROM {table}
                WHERE queue_name = :queue AND state > {State.PARKED} AND state < {State.BLOCKED}
            ), groups AS (
                SELECT
                    concurrency_key,
                    max(concurrency_limit) AS max_count,
                    count(*) FILTER (WHERE due_at <= {now}) AS due_count,
                    count(*) FILTER (WHERE leased_until > {now}) AS leased_count,
                    count(*) FILTER (WHERE due_at > {now}) AS delayed_count,
                    min(due_at) FILTER (WHERE due_at > {now}) AS next_due_at
                FROM first_rows GROUP BY concurrency_key
            )
            SELECT
                (SELECT count(*) FROM {table} WHERE queue_name = :queue),
                coalesce(sum(CASE
                    WHEN concurrency_key = '' OR due_count < max_count THEN due_count - leased_count
                    WHEN leased_count < max_count THEN max_count - leased_count
                END), 0),
                CAST(coalesce(sum(leased_count), 0) AS BIGINT),
                CAST(coalesce(sum(delayed_count), 0) AS BIGINT),
                ({self.count_blocked}),
                min(next_due_at) - {now}
            FROM groups"""

    def begin(self, execute: Execute) -> float:
        """Begin a transaction that holds the queue's lock, and return the time."""
        execute("BEGIN IMMEDIATE")
        return float(execute(f"SELECT {self._now}")[0][0])

    def pad_delay(self, delay: float) -> float:
        return delay + self._clock_margin if delay > 0 else 0.0

    def pack_list(self, values: Iterable[object]) -> str:
        return json.dumps(list(values))

    def insert_rows(self, execute: Execute, rows: Sequence[NewRow], table: str | None = None) -> list[Any]:
        """Each returned row starts with an id. `table` is the name by which an application's connection reaches it."""
        payload, *fields = (f"json_extract(value, '$[{index}]')" for index in range(7))
        statement = f"""
            INSERT INTO {table or self._table} ({INSERTED_COLUMNS})
            SELECT :queue, ifnull(substr(:payloads, {payload}, {fields[0]}), x''), {self._now} + {", ".join(fields[1:])}
            FROM json_each(:rows) RETURNING id"""
        starts = accumulate((len(row.payload) for row in rows), initial=1)
        packed_rows = self.pack_list((start, len(row[0]), *row[1:]) for start, row in zip(starts, rows, strict=False))
        return execute(statement, payloads=b"".join(row.payload for row in rows), rows=packed_rows)

    def select_each(self, execute: Execute, query: str, row_counts: Mapping[str, int]) -> list[Any]:
        """Run `query` for each `:key`, with its `:row_count`."""
        return [row for key, row_count in row_counts.items() for row in execute(query, key=key, row_count=row_count)]

    def set_states(self, execute: Execute, changes: Mapping[int, tuple[State, float]]) -> None:
        """Set the state and the turn of each row, by id."""
        statement = f"UPDATE {self._table} SET state = :state, turn = :turn WHERE id = :id"
        for id_, (state, turn) in changes.items():
            execute(statement, id=id_, state=int(state), turn=turn)

    def _build_id_filter(self) -> str:
        return "id IN (SELECT value FROM json_each(:ids))"
