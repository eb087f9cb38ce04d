"""The adapter for SQLAlchemy's sessions and connections, sync and async."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import isawaitable
from typing import Any, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError, UnboundExecutionError

from stampbus.concurrency.greenlet_bridge import run_blocking, run_shielded, wait_for
from stampbus.errors import ConfigError
from stampbus.middleware.sessions.base import SessionConnection, bind_parameters
from stampbus.middleware.sessions.commit_hook import call_on_commit
from stampbus.middleware.sessions.commit_marker import CommitMarker
from stampbus.middleware.sessions.rollback_hook import call_on_rollback

T = TypeVar("T")


class SqlAlchemyConnection:
    """Implements `SessionConnection`. Statements run on a DBAPI cursor, at half the CPU time of `execute`."""

    __slots__ = ("_connection",)

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @property
    def dialect(self) -> str:
        return self._connection.dialect.name

    @property
    def database_name(self) -> str:
        return self._connection.engine.url.database or ""

    @property
    def driver_connection(self) -> Any:
        return self._connection.connection.driver_connection

    @property
    def info(self) -> dict[Any, Any]:
        return self._connection.info

    @property
    def error_classes(self) -> tuple[type[Exception], ...]:
        return SQLAlchemyError, self._connection.dialect.loaded_dbapi.Error, OSError

    def get_transaction(self) -> object:
        # On SQLite, applications often have the `begin` event issue BEGIN for the driver.
        return self._connection.get_transaction() or self._connection.begin()

    def execute(self, statement: str, /, **parameters: object) -> list[Any]:
        connection, dialect = self._connection, self._connection.dialect
        arguments = bind_parameters(statement, parameters, dialect.paramstyle)
        self.get_transaction()
        pooled_connection = connection.connection
        try:
            cursor = pooled_connection.cursor()
            cursor.execute(*arguments)
            rows = list(cursor.fetchall()) if cursor.description else []
            cursor.close()
            return rows
        except BaseException as error:
            # After a cancellation or KeyboardInterrupt, the driver may be in the middle of the statement.
            if not isinstance(error, Exception) or (
                isinstance(error, dialect.loaded_dbapi.Error) and dialect.is_disconnect(error, pooled_connection, None)
            ):
                connection.invalidate(error)
            raise

    def is_autocommit(self) -> bool:
        self.get_transaction()
        if self.dialect != "sqlite":
            return getattr(self._connection.connection.dbapi_connection, "autocommit", False) is True
        driver = self.driver_connection
        return not driver.in_transaction and (
            driver.isolation_level is None or getattr(driver, "autocommit", 0) is True
        )

    def call_on_commit(self, callback: Callable[[], object]) -> None:
        self.get_transaction()
        call_on_commit(self._connection, callback)


class SqlAlchemyAdapter:
    """Implements `SessionAdapter`."""

    __slots__ = ("_is_async", "session")

    is_thread_bound = False

    def __init__(self, session: Any) -> None:
        self.session = session
        self._is_async = hasattr(session, "run_sync")

    def run_on_session_thread(self, function: Callable[[], T]) -> T:
        # A sync session blocks, and its transaction must stay on one thread.
        return function() if self._is_async else run_blocking(function)

    @contextmanager
    def open_transaction(self) -> Iterator[Callable[[], None]]:
        try:
            yield lambda: _await_if_needed(self.session.commit())
        finally:
            run_shielded(lambda: _await_if_needed(self.session.close()))

    @contextmanager
    def open_savepoint(self, *, is_internal: bool = False) -> Iterator[None]:
        # A savepoint of the session fires the application's `after_commit` listeners.
        owner = _await_if_needed(self.session.connection()) if is_internal else self.session
        self._run_with_sync_session(_begin_on_sqlite)
        savepoint = _await_if_needed(owner.begin_nested())
        try:
            yield
            _await_if_needed(savepoint.commit())  # This flushes, so it too can fail.
        except BaseException:
            # Cancelling a rollback invalidates the connection, and with it the enclosing transaction.
            run_shielded(lambda: _await_if_needed(savepoint.rollback()))
            raise

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        callback()

    def flush(self) -> bool:
        try:
            _await_if_needed(self.session.connection())
        except UnboundExecutionError:
            return False
        _await_if_needed(self.session.flush())
        return True

    def call_on_rollback(self, callback: Callable[[], object], marker: CommitMarker | None) -> None:
        def add_callback(connection: Connection) -> None:
            if not SqlAlchemyConnection(connection).is_autocommit():
                call_on_rollback(connection, callback)

        self._run_with_sync_session(lambda session: add_callback(_get_connection(session)))

    def run_with_connection(self, function: Callable[[SessionConnection], T]) -> T:
        return self._run_with_sync_session(lambda session: function(SqlAlchemyConnection(_get_connection(session))))

    def _run_with_sync_session(self, function: Callable[[Any], T]) -> T:
        """Call `function` with the session, or with the sync session that an async one wraps."""
        session = self.session
        result: T = wait_for(session.run_sync(function)) if self._is_async else run_blocking(function, session)
        return result


def _get_connection(session: Any) -> Connection:
    try:
        connection: Connection = session if isinstance(session, Connection) else session.connection()
    except UnboundExecutionError:
        raise ConfigError(
            "Cannot determine the session's database, because the session has no default engine. "
            "Pass bind= to its sessionmaker."
        ) from None
    return connection


def _begin_on_sqlite(session: Any) -> None:
    # sqlite3 delays BEGIN until the first write, and releasing a savepoint made before then would commit.
    if session.bind is not None and session.bind.dialect.name == "sqlite":
        connection = session.connection()
        if not connection.connection.driver_connection.in_transaction:
            connection.exec_driver_sql("BEGIN")


def _await_if_needed(result: Any) -> Any:
    return wait_for(result) if isawaitable(result) else result
