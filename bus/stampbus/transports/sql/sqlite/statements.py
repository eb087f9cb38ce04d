"""SQLite's dialect: JSON for lists, and a table for the schema version."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from stampbus.transports.base import Outgoing
from stampbus.transports.fan_out import Copy, Precondition
from stampbus.transports.sql.schema import Schema
from stampbus.transports.sql.statements import Execute, Statements, escape_colons, quote_name

# SQLite's clock is truncated to milliseconds, which would let a delay end that much early.
CLOCK_MARGIN = 0.002


class SqliteStatements(Statements):
    now = "((julianday('now') - 2440587.5) * 86400)"
    _skip_locked = ""
    _row_address = "id"

    def insert_messages(
        self, execute: Execute, queue: str, messages: Sequence[Outgoing], namespace: str | None = None
    ) -> list[Any]:
        # There are no arrays of bytes, so the payloads are concatenated. A substring of an empty blob is NULL.
        statement = f"""
            INSERT INTO {escape_colons(quote_name(self.table_name, namespace))} (queue_name, payload, due_at)
            SELECT
                :queue,
                ifnull(substr(:payloads, json_extract(value, '$[0]'), json_extract(value, '$[1]')), x''),
                {self.now} + json_extract(value, '$[2]')
            FROM json_each(:slices)
            RETURNING id"""
        return execute(statement, queue=queue, **_pack_messages(messages))

    def insert_copies(self, execute: Execute, copies: Sequence[Copy], precondition: Precondition) -> list[Any]:
        statement = f"""
            INSERT INTO {self.table} (queue_name, payload, due_at)
            SELECT
                json_extract(:queues, '$[' || slice.key || ']'),
                substr(:payloads, json_extract(slice.value, '$[0]'), json_extract(slice.value, '$[1]')),
                {self.now} + json_extract(slice.value, '$[2]')
            FROM json_each(:slices) AS slice
            WHERE {self._build_revision_filter()}
            RETURNING id"""
        queues = json.dumps([copy.spec.options.queue_name for copy in copies])
        return execute(
            statement, queues=queues, **precondition._asdict(), **_pack_messages([copy.message for copy in copies])
        )

    def pack_numbers(self, numbers: Iterable[int]) -> str:
        return str(list(numbers))

    def _build_unpack_query(self, parameter: str) -> str:
        return f"SELECT value FROM json_each({parameter})"

    def _build_id_filter(self, parameter: str) -> str:
        return self._build_address_filter(self._build_unpack_query(parameter))

    def _build_address_filter(self, address_query: str) -> str:
        return f"id IN ({address_query})"


def _pack_messages(messages: Sequence[Outgoing]) -> dict[str, object]:
    slices, start = [], 1
    for message in messages:
        slices.append((start, len(message.payload), message.delay + CLOCK_MARGIN if message.delay > 0 else 0))
        start += len(message.payload)
    return {"payloads": b"".join(message.payload for message in messages), "slices": json.dumps(slices)}


class SqliteSchema(Schema):
    """The version has a table of its own, because `PRAGMA user_version` belongs to the file's application."""

    _id_type = "INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT"
    _bytes_type = "BLOB"

    @property
    def _version_table_name(self) -> str:
        return f"{self._table_name}_schema"

    def _create_index(self, execute: Execute, index_name: str, table_name: str, columns: str) -> None:
        index = self._qualify_name(index_name)
        execute(f"CREATE INDEX IF NOT EXISTS {index} ON {quote_name(table_name)} ({columns})")

    def _acquire_lock(self, execute: Execute) -> None:
        """A write transaction locks the whole file."""

    def _get_migrations(self) -> dict[int, Callable[[Execute], object]]:
        columns = {"version": "INTEGER NOT NULL PRIMARY KEY"}
        return {2: lambda execute: self._create_table(execute, self._version_table_name, columns)}

    def _read_columns(self, execute: Execute, table_name: str) -> list[str]:
        statement = "SELECT name FROM pragma_table_info(:table_name, :namespace)"
        return [name for (name,) in execute(statement, table_name=table_name, namespace=self._namespace or "main")]

    def _read_version(self, execute: Execute) -> tuple[int, bool]:
        if not (columns := self._read_columns(execute, self._version_table_name)):
            return 1, True
        self._validate_columns(self._version_table_name, columns, ["version"])
        [(version,)] = execute(f"SELECT max(version) FROM {self._qualify_name(self._version_table_name)}")
        return version or 1, True

    def _write_version(self, execute: Execute, version: int) -> None:
        execute(f"INSERT OR IGNORE INTO {self._qualify_name(self._version_table_name)} VALUES ({version})")
