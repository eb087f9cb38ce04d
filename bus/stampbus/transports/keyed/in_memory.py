"""The keyed queues of `in-memory://`, in a private SQLite database."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from stampbus.transports.keyed.statements import COLUMNS, INDEXES, Execute, KeyedStatements
from stampbus.transports.keyed.table import TableKeyedQueue

if TYPE_CHECKING:
    import sqlite3

T = TypeVar("T")

MEMORY_STATEMENTS = KeyedStatements("keyed", "get_time()")


def build_schema(
    table: str, columns: Mapping[str, str], indexes: Mapping[str, str], primary_key: str = ""
) -> list[str]:
    definitions = ", ".join(f"{name} {definition}" for name, definition in columns.items())
    definitions = definitions.format(id="INTEGER PRIMARY KEY AUTOINCREMENT", bytes="BLOB")
    return [
        f"CREATE TABLE {table} ({definitions}{primary_key and f', PRIMARY KEY ({primary_key})'})",
        *(f"CREATE INDEX {name} ON {table} ({indexed_columns})" for name, indexed_columns in indexes.items()),
    ]


class MemoryTable:
    """The database is created by the first send."""

    def __init__(self, get_time: Callable[[], float], schema: Sequence[str] = ()) -> None:
        self._schema = schema or build_schema("keyed", COLUMNS, INDEXES)
        self._get_time = get_time
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def open_queue(self, name: str, lease_seconds: float) -> TableKeyedQueue:
        return TableKeyedQueue(self, MEMORY_STATEMENTS, name, lease_seconds)

    def read(self, operation: Callable[[Execute], T], default: T) -> T:
        return self.write(operation) if self._connection else default

    def write(self, operation: Callable[[Execute], T], *, is_send: bool = False) -> T:
        with self._lock:
            connection = self._connection = self._connection or self._create_database()

            def execute(statement: str, /, **parameters: object) -> list[Any]:
                return connection.execute(statement, parameters).fetchall()

            with connection:
                return operation(execute)

    def _create_database(self) -> "sqlite3.Connection":
        import sqlite3

        connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, connection.close)
        connection.create_function("get_time", 0, self._get_time, deterministic=True)
        for statement in self._schema:
            connection.execute(statement)
        return connection
