"""The tables, their schema version, and the migrations between versions.

Version 1 records no version. A migration must be idempotent, and must let the previous release keep running.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from stampbus.errors import TransportError
from stampbus.transports.sql.statements import Execute, escape_colons, quote_name
from stampbus.transports.sql.tables import FEATURE_TABLES, FeatureTable

SCHEMA_VERSION = 2

_MESSAGE_COLUMNS = {
    "id": "{id}",
    "due_at": "DOUBLE PRECISION NOT NULL",
    "leased_until": "DOUBLE PRECISION NOT NULL DEFAULT 0",
    "token": "BIGINT",
    "redelivered": "BOOLEAN NOT NULL DEFAULT FALSE",
    "queue_name": "TEXT NOT NULL",
    "payload": "{bytes} NOT NULL",
}
_STATE_COLUMNS = {
    "name": "TEXT NOT NULL PRIMARY KEY",
    "value": "TEXT NOT NULL",
    "expires_at": "DOUBLE PRECISION NOT NULL",
}


class SchemaState(NamedTuple):
    version: int
    """0 if the message table does not exist."""
    has_state_table: bool
    can_migrate: bool
    """Whether the role has the privileges for a migration."""

    @property
    def needs_migration(self) -> bool:
        return 0 < self.version < SCHEMA_VERSION and self.can_migrate

    @property
    def needs_setup(self) -> bool:
        return not self.version or not self.has_state_table or self.needs_migration


class Schema(ABC):
    _id_type: str
    _bytes_type: str

    def __init__(self, label: str, table_name: str, namespace: str | None = None) -> None:
        """`namespace` is given if the statements run on the application's connection."""
        self._label = label
        self._table_name = table_name
        self._state_table_name = f"{table_name}_state"
        self._namespace = namespace

    def read_state(self, execute: Execute) -> SchemaState:
        """Raise TransportError for another program's table, or a newer schema. Takes no lock on the tables."""
        message_columns = self._read_columns(execute, self._table_name)
        state_columns = self._read_columns(execute, self._state_table_name)
        version, can_migrate = self._read_version(execute) if message_columns else (0, True)
        if version > SCHEMA_VERSION:
            raise TransportError(
                f"{self._label}: table {self._table_name} has schema version {version}, and this release of stampbus "
                f"supports versions up to {SCHEMA_VERSION}. Upgrade stampbus"
            )
        self._validate_columns(self._table_name, message_columns, _MESSAGE_COLUMNS)
        self._validate_columns(self._state_table_name, state_columns, _STATE_COLUMNS)
        return SchemaState(version, bool(state_columns), can_migrate)

    def find_missing_tables(self, execute: Execute) -> list[FeatureTable]:
        """Raise TransportError if another program's table has the name of a feature's table."""
        missing_tables = []
        for table in FEATURE_TABLES:
            table_name = f"{self._table_name}_{table.suffix}"
            if not (columns := self._read_columns(execute, table_name)):
                missing_tables.append(table)
            self._validate_columns(table_name, columns, table.columns)
        return missing_tables

    def has_table(self, execute: Execute, table: FeatureTable) -> bool:
        return bool(self._read_columns(execute, f"{self._table_name}_{table.suffix}"))

    def apply(self, execute: Execute) -> SchemaState:
        """Create missing tables and migrate, within the connection's transaction."""
        self._acquire_lock(execute)
        state = self.read_state(execute)
        if not state.version:
            self._create_table(execute, self._table_name, _MESSAGE_COLUMNS)
            self._create_index(execute, f"{self._table_name}_due", self._table_name, "queue_name, due_at, id")
            state = state._replace(version=1)
        if not state.has_state_table:
            self._create_table(execute, self._state_table_name, _STATE_COLUMNS)
        if state.can_migrate:
            for table in self.find_missing_tables(execute):
                self._create_feature_table(execute, table)
        if state.needs_migration:
            for version, migrate in self._get_migrations().items():
                if version > state.version:
                    migrate(execute)
            self._write_version(execute, SCHEMA_VERSION)
            state = state._replace(version=SCHEMA_VERSION)
        return state._replace(has_state_table=True)

    def _validate_columns(self, table_name: str, columns: Collection[str], expected: Collection[str]) -> None:
        if columns and (missing := [name for name in expected if name not in columns]):
            raise TransportError(
                f"{self._label}: table {table_name} is not a stampbus table: it lacks the columns "
                f"{', '.join(missing)}. Set the option table_name to a name that no other program uses"
            )

    def _qualify_name(self, name: str) -> str:
        return escape_colons(quote_name(name, self._namespace))

    def _create_table(
        self, execute: Execute, table_name: str, columns: Mapping[str, str], primary_key: str = ""
    ) -> None:
        definitions = ", ".join(f"{name} {definition}" for name, definition in columns.items())
        definitions = definitions.format(id=self._id_type, bytes=self._bytes_type)
        constraint = f", PRIMARY KEY ({primary_key})" if primary_key else ""
        execute(f"CREATE TABLE IF NOT EXISTS {self._qualify_name(table_name)} ({definitions}{constraint})")

    def _create_feature_table(self, execute: Execute, table: FeatureTable) -> None:
        table_name = f"{self._table_name}_{table.suffix}"
        self._create_table(execute, table_name, table.columns, table.primary_key)
        for suffix, columns in table.indexes.items():
            self._create_index(execute, f"{self._table_name}_{suffix}", table_name, columns)

    @abstractmethod
    def _create_index(self, execute: Execute, index_name: str, table_name: str, columns: str) -> None: ...

    @abstractmethod
    def _acquire_lock(self, execute: Execute) -> None:
        """Exclude other migrations until the transaction ends."""

    @abstractmethod
    def _get_migrations(self) -> dict[int, Callable[[Execute], object]]:
        """Return the function that leads to each version, in ascending order."""

    @abstractmethod
    def _read_columns(self, execute: Execute, table_name: str) -> list[str]:
        """Return no columns for a table that does not exist."""

    @abstractmethod
    def _read_version(self, execute: Execute) -> tuple[int, bool]:
        """Return the version, and whether the role can migrate the tables."""

    @abstractmethod
    def _write_version(self, execute: Execute, version: int) -> None: ...
