"""SQLite: one connection for each process, since the file admits only one writer."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from stampbus.errors import ConfigError, TransportError
from stampbus.transports.base import TransportSpec
from stampbus.transports.capabilities import OutboxConnection
from stampbus.transports.jobs.statements import JobStatements
from stampbus.transports.keyed.statements import KeyedStatements
from stampbus.transports.sql.cursor import Snapshot
from stampbus.transports.sql.database import Database, TableAccess
from stampbus.transports.sql.deadline import Deadline, get_remaining_seconds
from stampbus.transports.sql.options import SqlOptions, get_sqlite_path
from stampbus.transports.sql.sqlite.statements import CLOCK_MARGIN, SqliteSchema, SqliteStatements
from stampbus.transports.sql.statements import Execute, quote_name
from stampbus.transports.sql.store_statements import StoreStatements

T = TypeVar("T")


class _FileConnection:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode = path.stat().st_ino
        uri = f"{path.as_uri()}?mode=rw"
        self._connection = sqlite3.connect(
            uri, uri=True, timeout=get_remaining_seconds(), isolation_level=None, check_same_thread=False
        )
        try:
            self.execute("PRAGMA synchronous = FULL")
        except BaseException:
            self.close()
            raise

    def execute(self, statement: str, /, **parameters: object) -> list[Any]:
        return self._connection.execute(statement, parameters).fetchall()

    def check_health(self) -> bool:
        """A connection to a deleted file would keep accepting messages that no other can read."""
        self.execute(f"PRAGMA busy_timeout = {get_remaining_seconds() * 1000:.0f}")
        with suppress(OSError):
            return self._path.stat().st_ino == self._inode
        return False

    def close(self) -> None:
        self._connection.close()


class SqliteDatabase(Database):
    _driver_error = sqlite3.Error
    _schema_class = SqliteSchema
    _table_check_interval = 0.0

    def __init__(self, spec: TransportSpec[SqlOptions], label: str) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise ConfigError(f"the SQL transport needs SQLite 3.35 or later, and Python has {sqlite3.sqlite_version}")
        super().__init__(spec, label)
        self._path = self._get_address(spec)
        self.statements = SqliteStatements(spec.options.table_name)
        self.store_statements = StoreStatements(spec.options.table_name, self.statements.now)
        keyed_table = quote_name(f"{spec.options.table_name}_keyed")
        self.keyed_statements = KeyedStatements(keyed_table, self.statements.now, CLOCK_MARGIN)
        jobs_table, members_table = (quote_name(f"{spec.options.table_name}_{name}") for name in ("jobs", "members"))
        self.job_statements = JobStatements(jobs_table, members_table, self.statements.now)

    def setup(self, owner: object) -> None:
        with Deadline(self._options.timeout), self.translate_errors():
            self._run_with_permit(self._create_file)
        super().setup(owner)

    def read_snapshot(self, execute: Execute) -> Snapshot:
        """SQLite keeps no index entry of a deleted row, so a full scan is always cheap."""
        [(now,)] = execute(f"SELECT {self.statements.now}")
        return Snapshot(now)

    def report_outdated_schema(self) -> None:
        """Every feature works with version 1."""

    def _create_file(self) -> None:
        if not self._path.parent.is_dir():
            raise TransportError(f"{self.label}: there is no directory {self._path.parent}")
        with closing(sqlite3.connect(self._path, timeout=get_remaining_seconds(), isolation_level=None)) as connection:
            _enable_wal(connection)

    def _locate_table(self, connection: OutboxConnection) -> TableAccess | None:
        if connection.dialect != "sqlite":
            return None
        files = dict(self.wrap_connection(connection)("SELECT name, file FROM pragma_database_list"))
        for namespace, file in files.items():
            if file and self._is_same_file(Path(file)):
                return TableAccess(namespace, creates_tables=True)
        # One relative path that resolves to two files is almost certainly meant as one database.
        engine_path = Path(connection.database_name.removeprefix("file:"))
        engine_parts = tuple(part for part in engine_path.parts if part != "..")
        if not engine_path.is_absolute() and engine_parts and self._path.parts[-len(engine_parts) :] == engine_parts:
            raise ConfigError(
                f"The engine resolved {engine_path} against the working directory, to {files['main']}, but the "
                f"transport's file is {self._path}. Give the engine an absolute path."
            )
        return None

    def _is_same_file(self, session_path: Path) -> bool:
        session_path, own_path = session_path.resolve(), self._path.resolve()
        if session_path == own_path:
            return True
        if not (own_path.exists() and session_path.exists() and own_path.samefile(session_path)):
            return False
        # A bind mount of the directory, or a file system that ignores case, shares the write-ahead log too.
        if own_path.parent.samefile(session_path.parent) and own_path.name.casefold() == session_path.name.casefold():
            return True
        raise ConfigError(
            f"The engine's file {session_path} and the transport's file {own_path} are hard links to one database. "
            "SQLite keeps a separate write-ahead log for each name, which loses commits. Use one path for both."
        )

    @classmethod
    def _get_address(cls, spec: TransportSpec[SqlOptions]) -> Path:
        return get_sqlite_path(spec.dsn).absolute()

    @classmethod
    def _get_label(cls, spec: TransportSpec[SqlOptions]) -> str:
        return f"SQLite file {cls._get_address(spec)}"

    def _begin_migration(self, execute: Execute) -> None:
        execute("BEGIN IMMEDIATE")

    def _open_connection(self) -> _FileConnection:
        try:
            return _FileConnection(self._path)
        except FileNotFoundError:
            raise self._build_missing_table_error() from None

    def _reset_process_state(self) -> None:
        super()._reset_process_state()
        self._lock = threading.RLock()

    def _run_with_permit(self, operation: Callable[[], T]) -> T:
        lock = self._lock
        if not lock.acquire(timeout=get_remaining_seconds()):
            raise self._build_pool_timeout_error()
        try:
            return operation()
        finally:
            lock.release()

    def _disconnect(self) -> None:
        with self._lock:
            super()._disconnect()

    def _is_missing_table(self, error: BaseException) -> bool:
        return str(error).startswith(f"no such table: {self._options.table_name}")

    def _is_rejection(self, error: BaseException) -> bool:
        return _get_primary_code(error) != sqlite3.SQLITE_IOERR


def _enable_wal(connection: sqlite3.Connection) -> None:
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            # Of two connections that switch concurrently, one fails without waiting for the busy timeout.
            if _get_primary_code(error) != sqlite3.SQLITE_BUSY or not get_remaining_seconds():
                raise
            time.sleep(0.01)


def _get_primary_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


_fork_state = threading.local()


def _close_before_fork() -> None:
    """A child inherits SQLite's record of the file locks that it holds, but not the locks, even for new connections.

    Its parent could then delete the log that the child is writing to. So no connection is open during a fork.
    """
    databases = [database for database in list(Database._instances.values()) if isinstance(database, SqliteDatabase)]
    _fork_state.databases = databases
    for database in databases:
        database._lock.acquire()
        database._disconnect()


def _resume_parent() -> None:
    for database in vars(_fork_state).pop("databases", ()):
        database._lock.release()


os.register_at_fork(before=_close_before_fork, after_in_parent=_resume_parent)
