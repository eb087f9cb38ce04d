"""Runs a keyed queue's statements on the database's connections."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.transports.sql.database import Database, MissingTableError
from stampbus.transports.sql.statements import Execute

T = TypeVar("T")


class PooledTableRunner:
    def __init__(self, database: Database, owner: object, *, auto_setup: bool) -> None:
        self._database = database
        self._owner = owner
        self._auto_setup = auto_setup
        self._has_table = False

    def read(self, operation: Callable[[Execute], T], default: T) -> T:
        """Workers poll the table even in schema version 1, and the server would log each failed statement."""
        with suppress(MissingTableError):
            if self._has_table or self._database.run(self._owner, self._database.has_keyed_table):
                self._has_table = True
                return self._database.run(self._owner, operation)
        self._has_table = False
        return default

    def write(self, operation: Callable[[Execute], T], *, is_send: bool = False) -> T:
        def run_or_roll_back(execute: Execute) -> T:
            """After a missing table, the connection returns to the pool, so its transaction must have ended."""
            try:
                return operation(execute)
            except Exception:
                if not is_send:
                    with suppress(Exception):
                        execute("ROLLBACK")
                raise

        return run_blocking(
            lambda: self._database.run(self._owner, run_or_roll_back, auto_setup=self._auto_setup, is_send=is_send)
        )
