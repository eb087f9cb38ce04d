"""PostgreSQL's dialect: arrays for batches, SKIP LOCKED for claims, and NOTIFY to wake a waiting worker."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import Any

from stampbus.errors import TransportError
from stampbus.transports.base import Outgoing
from stampbus.transports.fan_out import Copy, Precondition
from stampbus.transports.sql.schema import Schema
from stampbus.transports.sql.statements import Execute, Statements, escape_colons, quote_name
from stampbus.transports.sql.store_statements import StoreStatements

_NOW = "date_part('epoch', statement_timestamp())"
_SETUP_LOCK = int.from_bytes(b"stampbus")
_VERSION_COMMENT = "stampbus schema version "
_PAGES_SEARCHED_FOR_KEY = 8


class PostgresStatements(Statements):
    now = _NOW
    _skip_locked = "FOR UPDATE SKIP LOCKED"
    _row_address = "ctid"

    def __init__(self, table_name: str, use_notify: bool) -> None:
        table = quote_name(table_name)
        sequence = f"pg_get_serial_sequence('{table}', 'id')"
        # With CACHE above 1, a session can insert an id far below the sequence's last value.
        last_id = f"""
            CASE WHEN has_sequence_privilege({sequence}, 'SELECT, USAGE')
                AND (SELECT seqcache = 1 FROM pg_catalog.pg_sequence WHERE seqrelid = CAST({sequence} AS regclass))
            THEN coalesce(pg_sequence_last_value(CAST({sequence} AS regclass)), 0) END"""
        super().__init__(table_name, last_id)
        # The snapshot omits transactions in progress from its xmax on, and age() counts those.
        self.snapshot = f"""
            SELECT
                {_NOW}, {last_id},
                CAST(pg_current_snapshot() AS TEXT), age(CAST(pg_snapshot_xmax(pg_current_snapshot()) AS xid)),
                concat(date_part('epoch', pg_postmaster_start_time()), ' ', pg_relation_filenode('{table}'))"""

        # Leaves room for the queue's hash in 63 bytes. Tables that share a prefix only wake each other's workers.
        self._channel_prefix = f"{table_name[:30]}_"
        # A subquery runs once, however many rows there are.
        notify = f"(SELECT pg_notify('{self._channel_prefix}' || md5(CAST(:queue AS TEXT)), '') IS NULL)"
        self.notify = notify if use_notify else "NULL"
        self.notify_ended = f"""
            SELECT CAST(xid AS TEXT), {notify} FROM unnest({cast_array(":xids", "xid8")}) AS xid
            WHERE pg_visible_in_snapshot(xid, pg_current_snapshot())"""
        self._insert = _build_insert(table_name, None)
        self._insert_copies = f"""
            INSERT INTO {table} (queue_name, payload, due_at)
            SELECT queue, substr(CAST(:payloads AS BYTEA), start, size), {_NOW} + delay
            FROM ROWS FROM (
                json_array_elements_text(CAST(CAST(:queues AS TEXT) AS JSON)),
                unnest({cast_array(":starts", "INT")}, {cast_array(":sizes", "INT")}, {cast_array(":delays", "FLOAT")})
            ) AS batch (queue, start, size, delay)
            WHERE pg_current_xact_id() IS NOT NULL AND {self._build_revision_filter()}
            RETURNING id"""
        if use_notify:
            # PostgreSQL merges the identical notifications of a transaction.
            self._insert_copies += f", pg_notify('{self._channel_prefix}' || md5(queue_name), '') IS NULL"
            self._insert += f", {notify}"
            self.release += f", {notify}"

    def get_channel(self, queue: str) -> str:
        return self._channel_prefix + hashlib.md5(queue.encode(), usedforsecurity=False).hexdigest()

    def insert_messages(
        self, execute: Execute, queue: str, messages: Sequence[Outgoing], namespace: str | None = None
    ) -> list[Any]:
        """With `namespace`, nothing is notified, and each row ends with the transaction's id."""
        statement = _build_insert(self.table_name, namespace) if namespace else self._insert
        return execute(statement, queue=queue, **self._pack_messages(messages))

    def insert_copies(self, execute: Execute, copies: Sequence[Copy], precondition: Precondition) -> list[Any]:
        queues = json.dumps([copy.spec.options.queue_name for copy in copies])
        messages = self._pack_messages([copy.message for copy in copies])
        return execute(self._insert_copies, queues=queues, **precondition._asdict(), **messages)

    def _pack_messages(self, messages: Sequence[Outgoing]) -> dict[str, object]:
        # Concatenated, and with the arrays as text, because drivers are slow to adapt a list.
        payloads = [message.payload for message in messages]
        sizes = list(map(len, payloads))
        return {
            "payloads": b"".join(payloads),
            "starts": self.pack_numbers(accumulate(sizes[:-1], initial=1)),
            "sizes": self.pack_numbers(sizes),
            "delays": self.pack_numbers([max(0.0, float(message.delay)) for message in messages]),
        }

    def pack_numbers(self, numbers: Iterable[float | str]) -> str:
        return f"{{{','.join(map(str, numbers))}}}"

    def pack_ids(self, ids: Iterable[int]) -> str:
        """As ranges of consecutive ids, each of which costs one index search."""
        id_set = set(ids)
        first_ids = sorted(id_ for id_ in id_set if id_ - 1 not in id_set)
        last_ids = sorted(id_ for id_ in id_set if id_ + 1 not in id_set)
        return self.pack_numbers(f'"[{first},{last}]"' for first, last in zip(first_ids, last_ids, strict=True))

    def _build_unpack_query(self, parameter: str) -> str:
        return f"SELECT unnest({cast_array(parameter, 'BIGINT')})"

    def _build_id_filter(self, parameter: str) -> str:
        # With statistics of an empty queue, `id = ANY (...)` is planned as a read of the whole (queue_name, due_at, id)
        # index. Only the primary key can serve this lookup without a sort.
        return self._build_address_filter(f"""
            SELECT address FROM unnest((SELECT {cast_array(parameter, "int8range")})) AS id_range, LATERAL (
                SELECT ctid AS address FROM {self.table} WHERE id >= lower(id_range) AND id < upper(id_range)
                ORDER BY id LIMIT upper(id_range) - lower(id_range)
            ) AS found""")

    def _build_address_filter(self, address_query: str) -> str:
        # ARRAY() runs its query exactly once. Under IN, a locking query may run again and claim too many rows.
        return f"ctid = ANY (ARRAY({address_query}))"


class PostgresStoreStatements(StoreStatements):
    """Under an old snapshot, a lookup by primary key reads every version of the row since that snapshot.

    The current version is usually on the page where the row was last seen, or just after it, so look there first.
    """

    def __init__(self, table_name: str) -> None:
        super().__init__(table_name, _NOW)

    def _build_row_filter(self) -> str:
        start, end = (
            f"(SELECT CAST('(' || CAST(:page AS BIGINT) + {offset} || ',0)' AS tid))"
            for offset in (0, _PAGES_SEARCHED_FOR_KEY)
        )
        near_page = f"CAST(:page AS BIGINT) IS NOT NULL AND ctid > {start} AND ctid < {end} AND (name = :key) IS TRUE"
        return f"""ctid = coalesce(
            (SELECT ctid FROM {self._table} WHERE {near_page} LIMIT 1),
            (SELECT ctid FROM {self._table} WHERE name = :key))"""

    def _build_page_expression(self) -> str:
        return "CAST((CAST(CAST(ctid AS TEXT) AS point))[0] AS BIGINT)"


class PostgresSchema(Schema):
    """The version is a comment on the column `id`, which every role can read and which blocks no reader or writer."""

    _id_type = "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY"
    _bytes_type = "BYTEA"

    def _create_table(
        self, execute: Execute, table_name: str, columns: Mapping[str, str], primary_key: str = ""
    ) -> None:
        super()._create_table(execute, table_name, columns, primary_key)
        # Room in each page for its rows' leased versions, and a vacuum that does not wait for a fifth of a backlog.
        settings = "fillfactor = 50, autovacuum_vacuum_scale_factor = 0.02"
        execute(f"ALTER TABLE {self._qualify_name(table_name)} SET ({settings})")

    def _create_index(self, execute: Execute, index_name: str, table_name: str, columns: str) -> None:
        table = self._qualify_name(table_name)
        execute(f"CREATE INDEX IF NOT EXISTS {quote_name(index_name)} ON {table} ({columns})")

    def _acquire_lock(self, execute: Execute) -> None:
        execute(f"SELECT pg_advisory_xact_lock({_SETUP_LOCK})")

    def _get_migrations(self) -> dict[int, Callable[[Execute], object]]:
        return {2: self._grant_sequence_read}

    def _grant_sequence_read(self, execute: Execute) -> None:
        """A cursor needs the last id. It discloses no more than pg_stat_user_tables, which is public too."""
        statement = "SELECT CAST(CAST(pg_get_serial_sequence(:table, 'id') AS regclass) AS TEXT)"
        [(sequence,)] = execute(statement, table=quote_name(self._table_name, self._namespace))
        if sequence:
            execute(f"GRANT SELECT ON SEQUENCE {sequence} TO PUBLIC")

    def _read_columns(self, execute: Execute, table_name: str) -> list[str]:
        statement = """
            SELECT CAST(attname AS TEXT) FROM pg_catalog.pg_attribute
            WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped"""
        return [name for (name,) in execute(statement, table=quote_name(table_name, self._namespace))]

    def _read_version(self, execute: Execute) -> tuple[int, bool]:
        statement = """
            SELECT
                col_description(attrelid, attnum), pg_has_role(relowner, 'USAGE'), relkind = 'r' AND NOT relhassubclass
            FROM pg_catalog.pg_class JOIN pg_catalog.pg_attribute ON attrelid = pg_class.oid
            WHERE pg_class.oid = to_regclass(:table) AND attname = 'id'"""
        for comment, is_owner, is_plain in execute(statement, table=quote_name(self._table_name, self._namespace)):
            if not is_plain:  # The statements address rows by ctid, which is unique only within one plain table.
                raise TransportError(f"{self._label}: {self._table_name} must be a plain table, with no partitions")
            match = re.match(rf"{_VERSION_COMMENT}(\d+)", comment or "")
            return int(match[1]) if match else 1, is_owner
        return 1, False

    def _write_version(self, execute: Execute, version: int) -> None:
        execute(f"COMMENT ON COLUMN {self._qualify_name(self._table_name)}.id IS '{_VERSION_COMMENT}{version}'")


@cache
def _build_insert(table_name: str, namespace: str | None) -> str:
    # The casts are for the application's driver, which may leave it to the server to infer the types.
    # The WHERE assigns the transaction's id before any row's id, which a cursor relies on.
    return f"""
        INSERT INTO {escape_colons(quote_name(table_name, namespace))} (queue_name, payload, due_at)
        SELECT CAST(:queue AS TEXT), substr(CAST(:payloads AS BYTEA), start, size), {_NOW} + delay
        FROM unnest({cast_array(":starts", "INT")}, {cast_array(":sizes", "INT")}, {cast_array(":delays", "FLOAT")})
            AS batch (start, size, delay)
        WHERE pg_current_xact_id() IS NOT NULL
        RETURNING id{", CAST(pg_current_xact_id() AS TEXT)" if namespace else ""}"""


def cast_array(parameter: str, element_type: str) -> str:
    return f"CAST(CAST({parameter} AS TEXT) AS {element_type}[])"
