"""The statements on the message table, written once for both databases.

A row's entry in the index (queue_name, due_at, id) never changes. A lease is a deadline and a token in unindexed
columns, so acquiring, renewing and releasing one writes to no index.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from stampbus.transports.base import BATCH_BYTES, Outgoing
from stampbus.transports.fan_out import REVISION_LENGTH, Copy, Precondition

MAX_SCAN_ROWS = 10_000

# Claims start at the head of the queue, so the leases are there. Beyond these rows, a count reads only the index.
_MAX_ROWS_SEARCHED_FOR_LEASES = 100_000


class Execute(Protocol):
    def __call__(self, statement: str, /, **parameters: object) -> list[Any]:
        """Execute `statement` on some connection, and return its rows. Parameters are written `:name`."""


def quote_name(name: str, namespace: str | None = None) -> str:
    """`namespace` is a PostgreSQL schema or an attached SQLite database."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in (namespace, name) if part)


def escape_colons(sql: str) -> str:
    """For an identifier in a statement on the application's connection, where `:name` would be a parameter."""
    return sql.replace(":", "\\:")


class Statements(ABC):
    """Times are seconds since 1970 by the database's clock. `SqlOptions` allows no quote in `table_name`."""

    now: str
    """Constant throughout a statement."""

    _skip_locked: str
    _row_address: str
    """The column by which a statement finds again a row that it has read."""

    def __init__(self, table_name: str, last_id: str = "NULL") -> None:
        """`last_id` is an expression for the highest id that was allocated, or NULL where that is unknown."""
        self.table_name = table_name
        self.table = table = quote_name(table_name)
        now = self.now
        after_position = "(due_at, id) > (:after_due_at, :after_id)"
        due = f"queue_name = :queue AND {after_position} AND due_at <= {now}"
        delayed = f"queue_name = :queue AND due_at > {now}"
        unleased = f"leased_until <= {now}"
        listed = self._build_id_filter(":ids")
        # IS TRUE keeps the planner from making a join of a condition, or from preferring an index to the primary key.
        leased_by_caller = f"{listed} AND (token IN ({self._build_unpack_query(':tokens')})) IS TRUE"

        claimable_listed = f"{listed} AND (queue_name = :queue AND due_at <= {now} AND {unleased}) IS TRUE"
        candidates = f"""
            SELECT * FROM ({self._build_candidate_query(claimable_listed)} {self._skip_locked}) AS listed
            UNION ALL
            SELECT * FROM ({self._build_candidate_query(f"{due} AND {unleased}")} {self._skip_locked}) AS following
            LIMIT (SELECT CAST(:max_count AS INTEGER))"""
        # The token includes the id, so that lists of ids and of tokens match only in pairs.
        self.claim = f"""
            UPDATE {table} SET leased_until = {now} + :lease, token = id + :nonce, redelivered = token IS NOT NULL
            WHERE {self._build_batch_filter(candidates)}
            RETURNING id"""
        self.read = f"SELECT due_at, id, payload, redelivered FROM {table} WHERE {listed}"
        self.settle = f"DELETE FROM {table} WHERE {leased_by_caller} RETURNING id"
        self.renew = f"UPDATE {table} SET leased_until = {now} + :lease WHERE {leased_by_caller} RETURNING id"
        self.release = f"UPDATE {table} SET leased_until = 0, token = NULL WHERE {leased_by_caller} RETURNING id"

        select_state = f"SELECT due_at, id, {unleased} AS is_unleased FROM {table}"
        until_end = "due_at <= :end_due_at AND (due_at, id) <= (:end_due_at, :end_id)"
        in_range = f"queue_name = :queue AND {after_position} AND {until_end}"
        before_range = f"(queue_name = :queue AND NOT {after_position}) IS TRUE"
        in_id_range = "id > (SELECT CAST(:min_id AS BIGINT)) AND id <= (SELECT CAST(:max_id AS BIGINT))"
        by_primary_key = "ORDER BY id LIMIT (SELECT CAST(:max_id AS BIGINT))"  # A limit that excludes no row.
        self.scan = f"""
            SELECT * FROM ({select_state} WHERE {in_range} {_build_limit(MAX_SCAN_ROWS)}) AS in_range
            UNION {select_state} WHERE {listed} AND {before_range}
            UNION SELECT * FROM ({select_state} WHERE {in_id_range} AND {before_range} {by_primary_key}) AS inserted
            {_build_limit(MAX_SCAN_ROWS)}"""

        self.next_due = f"""
            SELECT due_at - {now} FROM {table}
            WHERE queue_name = :queue AND {after_position} AND token IS NULL {_build_limit(1)}"""
        head = f"SELECT leased_until FROM {table} WHERE {due} {_build_limit(_MAX_ROWS_SEARCHED_FOR_LEASES)}"
        self.depth = f"""
            SELECT
                (SELECT count(*) FROM {table} WHERE {due}),
                (SELECT count(*) FROM ({head}) AS head WHERE NOT {unleased}),
                (SELECT count(*) FROM {table} WHERE {delayed}),
                (SELECT due_at - {now} FROM {table} WHERE {delayed} ORDER BY due_at LIMIT 1),
                (SELECT due_at FROM {table} WHERE {due} AND {unleased} ORDER BY due_at LIMIT 1),
                {now}"""

        self.newest_id = f"SELECT coalesce({last_id}, (SELECT max(id) FROM {table}))"
        visible = f"queue_name = :queue AND {after_position} AND {unleased} AND (id <= :newest_id) IS TRUE"
        in_page = self._build_batch_filter(self._build_candidate_query(visible))
        self.page = f"SELECT due_at, id, payload, due_at - {now} FROM {table} WHERE {in_page}"
        # Ids restart if the table is dropped and created, and must not then match newer messages.
        self.remove = f"DELETE FROM {table} WHERE {listed} AND (queue_name = :queue AND due_at <= :max_due_at) IS TRUE"

    @abstractmethod
    def insert_messages(
        self, execute: Execute, queue: str, messages: Sequence[Outgoing], namespace: str | None = None
    ) -> list[Any]:
        """Insert atomically. Each returned row starts with an id, and ids increase in the order of `messages`.

        `namespace` is given if `execute` is the application's connection, whose search path may be any.
        """

    @abstractmethod
    def insert_copies(self, execute: Execute, copies: Sequence[Copy], precondition: Precondition) -> list[Any]:
        """Insert atomically, and return a row for each copy, or none if `precondition` does not hold."""

    @abstractmethod
    def pack_numbers(self, numbers: Iterable[int]) -> str:
        """Make one parameter of a list, so that a statement's text is the same for any batch size."""

    def pack_ids(self, ids: Iterable[int]) -> str:
        """Make the parameter `:ids`."""
        return self.pack_numbers(ids)

    @abstractmethod
    def _build_unpack_query(self, parameter: str) -> str:
        """Return a query with one row for each number of a packed list."""

    @abstractmethod
    def _build_id_filter(self, parameter: str) -> str:
        """Match the rows of a parameter from `pack_ids`. May skip a row that is being updated concurrently."""

    @abstractmethod
    def _build_address_filter(self, address_query: str) -> str: ...

    def _build_revision_filter(self) -> str:
        """Match if the state table's value for `:key` starts with `:revision`."""
        state_table = quote_name(f"{self.table_name}_state")
        revision = f"SELECT substr(value, 1, {REVISION_LENGTH}) FROM {state_table} WHERE name = :key"
        return f"coalesce(({revision}), '') = :revision"

    def _build_candidate_query(self, condition: str) -> str:
        columns = f"{self._row_address} AS address, id, due_at, length(payload) AS size"
        return f"SELECT {columns} FROM {self.table} WHERE {condition} {_build_limit()}"

    def _build_batch_filter(self, candidate_query: str) -> str:
        """Match the first candidates, up to and including the one that takes their size past BATCH_BYTES."""
        sized = f"""
            SELECT address, sum(size) OVER (ORDER BY due_at, id ROWS UNBOUNDED PRECEDING) - size AS bytes_before
            FROM ({candidate_query}) AS candidates"""
        return self._build_address_filter(f"SELECT address FROM ({sized}) AS sized WHERE bytes_before <= {BATCH_BYTES}")


def _build_limit(row_count: int | str = ":max_count") -> str:
    """A limit that the planner cannot evaluate makes it prefer the index's order to a sort of the whole queue."""
    return f"ORDER BY due_at, id LIMIT (SELECT CAST({row_count} AS INTEGER))"
