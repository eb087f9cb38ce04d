"""PostgreSQL: a bounded pool, notifications, and the classification of errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import psycopg

from stampbus.errors import ConfigError, TransportError
from stampbus.transports.base import Outgoing, TransportSpec
from stampbus.transports.capabilities import OutboxConnection
from stampbus.transports.sql.cursor import Snapshot
from stampbus.transports.sql.database import Database, Listener, TableAccess, logger
from stampbus.transports.sql.deadline import get_remaining_seconds
from stampbus.transports.sql.options import SqlOptions
from stampbus.transports.sql.pool import FifoSemaphore
from stampbus.transports.sql.postgres.connection import Connector, PostgresConnection
from stampbus.transports.sql.postgres.identity import (
    Identity,
    has_default_search_path,
    read_identity,
    read_system_identifier,
)
from stampbus.transports.sql.postgres.job_statements import PostgresJobStatements
from stampbus.transports.sql.postgres.keyed_statements import PostgresKeyedStatements
from stampbus.transports.sql.postgres.listener import NotifyListener
from stampbus.transports.sql.postgres.notifier import CommitNotifier
from stampbus.transports.sql.postgres.statements import PostgresSchema, PostgresStatements, PostgresStoreStatements
from stampbus.transports.sql.statements import Execute

T = TypeVar("T")

_NOTIFY_TIMEOUT = 2.0
_PREPARED_STATEMENT_ERRORS = ("42P05", "26000")  # It already exists; it does not exist.


class PostgresDatabase(Database):
    statements: PostgresStatements

    _notifier: CommitNotifier | None
    _driver_error = psycopg.Error
    _schema_class = PostgresSchema
    _table_check_interval = 1.0

    def __init__(self, spec: TransportSpec[SqlOptions], label: str) -> None:
        super().__init__(spec, label)
        self.statements = PostgresStatements(spec.options.table_name, spec.options.use_notify)
        self.store_statements = PostgresStoreStatements(spec.options.table_name)
        self.keyed_statements = PostgresKeyedStatements(self.statements, spec.options.timeout)
        self.job_statements = PostgresJobStatements(self.statements, spec.options.timeout)
        self._connector = Connector(spec.dsn, spec.options)
        self._identity: Identity | None = None
        self._has_reported_schema = self._has_reported_privileges = False

    def send_within(
        self, owner: object, connection: OutboxConnection, queue: str, messages: Sequence[Outgoing], *, auto_setup: bool
    ) -> list[Any]:
        rows = super().send_within(owner, connection, queue, messages, auto_setup=auto_setup)
        if self._options.use_notify:
            self._notifier = self._notifier or CommitNotifier(self._notify_ended)
            self._notifier.track_transaction(queue, xid=rows[0][-1])
        return rows

    def create_listener(self, queue: str) -> Listener | None:
        if not self._options.use_notify:
            return None
        channel = self.statements.get_channel(queue)
        return NotifyListener(self._connector.connect, self.translate_errors, channel, self._options.timeout)

    def read_snapshot(self, execute: Execute) -> Snapshot:
        [(now, last_id, snapshot, unlisted_count, generation)] = execute(self.statements.snapshot)
        _, xmax, listed_xids = snapshot.split(":")
        active_xids = [*map(int, filter(None, listed_xids.split(","))), *range(int(xmax), int(xmax) + unlisted_count)]
        return Snapshot(now, last_id, active_xids, generation)

    def has_keyed_table(self, execute: Execute) -> bool:
        """A role that has no privileges on the table can still use the plain queues."""
        table_name = f"{self._options.table_name}_keyed"
        [(is_readable, has_been_used)] = execute(
            "SELECT has_table_privilege(oid, 'SELECT'), pg_relation_size(oid) > 0 FROM to_regclass(:table) AS oid",
            table=f'"{table_name}"',
        )
        if has_been_used and not is_readable and not self._has_reported_privileges:
            self._has_reported_privileges = True
            logger.warning("%s: messages with keys are not read, since the role cannot read %s", self.label, table_name)
        return bool(is_readable)

    def report_outdated_schema(self) -> None:
        if not self._has_reported_schema:
            self._has_reported_schema = True
            logger.warning(
                "%s: fetches from %s slow down while another session holds an old snapshot. Preventing that needs "
                "schema version 2: run `stampbus setup` as the table's owner, or grant SELECT on its id sequence. "
                "That sequence must have CACHE 1",
                self.label,
                self._options.table_name,
            )

    def _locate_table(self, connection: OutboxConnection) -> TableAccess | None:
        if connection.dialect != "postgresql":
            return None
        execute = self.wrap_connection(connection)
        session = read_identity(execute, self._options.table_name)
        driver_connection = connection.driver_connection
        if (
            self._connector.has_same_login(driver_connection)
            and driver_connection.info.backend_pid != session.backend_pid
            and has_default_search_path(execute)
        ):
            # The session shares the transport's pool in a pooler. Transactions like it may hold every server
            # connection of that pool, and a statement on a connection of the transport's would wait for them.
            return TableAccess(self._require_namespace(session), creates_tables=True)

        own = self._identity
        may_have_restarted = own and own.database_name == session.database_name and not own.is_same_database(session)
        if not own or not own.namespace or may_have_restarted:
            own = self._identity = self._run_pooled(partial(read_identity, table_name=self._options.table_name))
        if own.is_same_database(session):
            return TableAccess(self._require_namespace(own), creates_tables=False)
        if own.database_name == session.database_name:
            identifiers = {read_system_identifier(execute), self._run_pooled(read_system_identifier)}
            if len(identifiers) == 1 or None in identifiers:
                raise ConfigError(
                    f"Cannot determine whether the session is in the database of {self.label}: both databases are "
                    f"named {own.database_name!r}, on two servers that may be replicas of each other. Connect both to "
                    "the primary, or rename one database if they are independent."
                )
        return None

    def _require_namespace(self, identity: Identity) -> str:
        if not identity.namespace:
            raise TransportError(f"{self.label}: search_path names no schema that exists and that the role may use")
        return identity.namespace

    def _notify_ended(self, queue: str, xids: Sequence[str]) -> list[str]:
        parameters = {"queue": queue, "xids": self.statements.pack_numbers(xids)}
        timeout = min(self._options.timeout, _NOTIFY_TIMEOUT)
        rows = self._run_pooled(lambda execute: execute(self.statements.notify_ended, **parameters), timeout=timeout)
        return [xid for xid, _ in rows]

    def _begin_migration(self, execute: Execute) -> None:
        execute("BEGIN ISOLATION LEVEL READ COMMITTED")
        # Behind a pooler the session has no timeouts, and a stalled client would keep the setup lock.
        for name in ("lock_timeout", "idle_in_transaction_session_timeout"):
            execute(f"SET LOCAL {name} = {math.ceil(self._options.timeout * 500)}")

    @classmethod
    def _get_address(cls, spec: TransportSpec[SqlOptions]) -> Hashable:
        return replace(spec.dsn, query={})

    @classmethod
    def _get_label(cls, spec: TransportSpec[SqlOptions]) -> str:
        return str(spec.dsn)

    def _reset_process_state(self) -> None:
        super()._reset_process_state()
        self._semaphore = FifoSemaphore(self._options.pool_size)
        self._notifier = None

    def _run_with_permit(self, operation: Callable[[], T]) -> T:
        return self._semaphore.run_with_permit(operation, get_remaining_seconds())

    def _open_connection(self) -> PostgresConnection:
        return self._connector.connect()

    def _close(self) -> None:
        if self._notifier:
            self._notifier.close()
        self._identity = None
        super()._close()

    def _is_missing_table(self, error: BaseException) -> bool:
        return _get_diagnostics(error).sqlstate == psycopg.errors.UndefinedTable.sqlstate

    def _is_rejection(self, error: BaseException) -> bool:
        # FATAL, as at a shutdown, can follow the commit. So can a pooler's report of a lost connection, in class 08.
        if not isinstance(error, psycopg.Error) or (error.sqlstate or "").startswith("08"):
            return False
        return error.diag.severity_nonlocalized == "ERROR"

    def _format_error(self, error: BaseException) -> str:
        sqlstate, message = _get_diagnostics(error)
        if "unsupported startup parameter" in message:
            return f"{message.rstrip()}. PgBouncer rejects the option `options` and PGOPTIONS: use ALTER ROLE ... SET"
        if sqlstate in _PREPARED_STATEMENT_ERRORS:
            return f"{message}. Behind a pooler, set pgbouncer=true, and turn off your engine's prepared statements"
        return message


class _Diagnostics(NamedTuple):
    sqlstate: str | None
    message: str


def _get_diagnostics(error: Any) -> _Diagnostics:
    """Omits the details, which can quote a row. In the outbox, `error` is that of the application's driver."""
    if hasattr(error, "diag"):  # psycopg and psycopg2
        return _Diagnostics(error.diag.sqlstate, error.diag.message_primary or str(error))
    if error.args and isinstance(fields := error.args[0], dict):  # pg8000
        return _Diagnostics(fields.get("C"), fields.get("M", ""))
    return _Diagnostics(getattr(error, "sqlstate", None), str(error).partition("\nDETAIL:")[0])  # asyncpg
