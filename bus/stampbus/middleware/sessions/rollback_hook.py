"""Runs callbacks when SQLAlchemy rolls back. If a commit may have happened, they are discarded."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from stampbus.middleware.sessions.base import COMMIT_STATEMENT

_LIBPQ_IDLE = 0


class _RollbackCallbacks:
    def __init__(self, connection: sa.Connection) -> None:
        self.callbacks: list[Callable[[], object]] = []
        # The callback count when each savepoint began. It is 0 for one that began before this object existed.
        self._savepoint_counts: list[int] = []
        for event in ("rollback", "savepoint", "release_savepoint", "rollback_savepoint"):
            sa.event.listen(connection, event, getattr(self, f"_on_{event}"))
        # These precede the statement, so a rollback after a commit with an unknown outcome finds no callback.
        for event in ("commit", "prepare_twophase", "commit_twophase"):
            sa.event.listen(connection, event, self._clear_callbacks)
        for event in ("before_cursor_execute", "after_cursor_execute"):
            sa.event.listen(connection, event, self._detect_commit_in_statement)

    def detect_driver_commit(self, connection: sa.Connection) -> None:
        """SQLAlchemy sees neither the driver's `commit()` nor SQLite's commit when it releases the first savepoint."""
        if self.callbacks and not connection.invalidated and not _is_in_transaction(connection):
            self._clear_callbacks()

    def _clear_callbacks(self, *_: object) -> None:
        self.callbacks, self._savepoint_counts = [], []

    def _on_rollback(self, connection: sa.Connection) -> None:
        self.detect_driver_commit(connection)
        self._run_callbacks(0)
        self._clear_callbacks()

    def _on_savepoint(self, *_: object) -> None:
        self._savepoint_counts.append(len(self.callbacks))

    def _on_release_savepoint(self, *_: object) -> None:
        self._pop_savepoint_count()

    def _detect_commit_in_statement(self, connection: sa.Connection, _: object, statement: str, *__: object) -> None:
        """After `COMMIT AND CHAIN` or `COMMIT; BEGIN`, the driver is in a transaction again."""
        if self.callbacks and COMMIT_STATEMENT.search(statement):
            self._clear_callbacks()
        self.detect_driver_commit(connection)

    def _on_rollback_savepoint(self, connection: sa.Connection, *_: object) -> None:
        self.detect_driver_commit(connection)
        self._run_callbacks(self._pop_savepoint_count())

    def _pop_savepoint_count(self) -> int:
        return self._savepoint_counts.pop() if self._savepoint_counts else 0

    def _run_callbacks(self, start_index: int) -> None:
        while len(self.callbacks) > start_index:
            self.callbacks.pop()()


def _is_in_transaction(connection: sa.Connection) -> bool:
    """Return False for an unknown driver."""
    driver_connection: Any = connection.connection.driver_connection
    if connection.dialect.name == "sqlite":
        return bool(driver_connection.in_transaction)
    if connection.dialect.driver == "asyncpg":
        return bool(driver_connection.is_in_transaction())
    return connection.dialect.driver.startswith("psycopg") and driver_connection.info.transaction_status != _LIBPQ_IDLE


_pending: WeakKeyDictionary[sa.Connection, _RollbackCallbacks] = WeakKeyDictionary()


def call_on_rollback(connection: sa.Connection, callback: Callable[[], object]) -> None:
    if connection not in _pending:
        _pending[connection] = _RollbackCallbacks(connection)
    _pending[connection].detect_driver_commit(connection)
    _pending[connection].callbacks.append(callback)
