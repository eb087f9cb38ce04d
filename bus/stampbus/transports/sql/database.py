"""A database's connections, shared by all its queues in this process."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Protocol, TypeVar
from weakref import WeakSet, WeakValueDictionary

from stampbus._internal.fork import register_fork_reset
from stampbus.errors import TransportError
from stampbus.transports.base import Outgoing, TransportOptions, TransportSpec
from stampbus.transports.capabilities import OutboxConnection
from stampbus.transports.jobs.statements import JobStatements
from stampbus.transports.keyed.base import KeyedOutgoing
from stampbus.transports.keyed.statements import KeyedStatements
from stampbus.transports.keyed.table import insert_messages
from stampbus.transports.sql.cursor import Snapshot
from stampbus.transports.sql.deadline import Deadline
from stampbus.transports.sql.options import SqlOptions
from stampbus.transports.sql.pool import Connection, Pool, PoolTimeoutError
from stampbus.transports.sql.schema import SCHEMA_VERSION, Schema, SchemaState
from stampbus.transports.sql.statements import Execute, Statements, escape_colons, quote_name
from stampbus.transports.sql.store_statements import StoreStatements
from stampbus.transports.sql.tables import KEYED_TABLE

T = TypeVar("T")

_QUEUE_OPTIONS = set(TransportOptions.model_fields) - {"timeout"}

logger = logging.getLogger("stampbus")


class MissingTableError(TransportError):
    pass


class Listener(Protocol):
    def clear(self) -> None:
        """Discard the notifications received so far."""

    def wait(self, timeout: float) -> bool:
        """Return whether a notification may have been sent since `clear`. May return False early."""

    def close(self) -> None: ...


@dataclass
class TableAccess:
    """How one of the application's connections reaches the message table."""

    namespace: str
    creates_tables: bool
    """Whether that connection must create missing tables, because one of the transport's own could wait for it."""
    creating_transaction: object = None


class Database(ABC):
    """`owner` is the transport that makes a call. The connections are closed when no owner remains."""

    statements: Statements
    store_statements: StoreStatements
    keyed_statements: KeyedStatements
    job_statements: JobStatements
    label: str
    """Identifies the database in errors."""

    _pool: Pool
    _driver_error: type[Exception]
    _schema_class: type[Schema]
    _table_check_interval: float
    """Seconds for which the application's connections assume that the tables still exist."""
    _instances: ClassVar[WeakValueDictionary[Hashable, Database]] = WeakValueDictionary()

    def __init__(self, spec: TransportSpec[SqlOptions], label: str) -> None:
        self.label = label
        self._options = spec.options
        self._schema = self._schema_class(label, spec.options.table_name)
        self._schema_state: SchemaState | None = None
        self._access_key = object()
        self._next_table_check_times: dict[bool, float] = {}
        """By whether the check includes the table of keyed messages."""
        self._reset_process_state()
        register_fork_reset(self, type(self)._reset_process_state)

    @classmethod
    def get_shared(cls, spec: TransportSpec[SqlOptions]) -> Database:
        key = (cls._get_address(spec), *spec.options.model_dump(exclude=_QUEUE_OPTIONS).items())
        return cls._instances.get(key) or cls._instances.setdefault(key, cls(spec, cls._get_label(spec)))

    def run(
        self, owner: object, operation: Callable[[Execute], T], *, auto_setup: bool = False, is_send: bool = False
    ) -> T:
        """Run `operation` on a pooled connection. With `auto_setup`, create or migrate the tables if necessary."""
        self._owners.add(owner)
        try:
            self._check_schema(auto_setup)
            return self._run_pooled(operation, is_send=is_send)
        except MissingTableError:
            self._schema_state = None
            if not auto_setup:
                raise
        self.setup(owner)
        return self._run_pooled(operation, is_send=is_send)

    def setup(self, owner: object) -> None:
        self._owners.add(owner)
        state = self._run_pooled(self._schema.read_state)
        if state.needs_setup or (state.can_migrate and self._run_pooled(self._schema.find_missing_tables)):
            state = self._run_pooled(self._apply_schema)
        self._schema_state = state
        if state.version < SCHEMA_VERSION:
            self.report_outdated_schema()

    def release(self, owner: object) -> None:
        self._owners.discard(owner)
        if not self._owners:
            self._close()

    def find_table(self, owner: object, connection: OutboxConnection) -> TableAccess | None:
        """Return None if the application's `connection` is to another database. Raise if that is undecidable."""
        self._owners.add(owner)
        try:
            # `info` lives as long as the driver's connection.
            access: TableAccess | None = connection.info.get(self._access_key)
            if not access:
                access = connection.info[self._access_key] = self._locate_table(connection)
            return access
        except connection.error_classes as error:
            raise self._translate_error(error) from None

    def send_within(
        self, owner: object, connection: OutboxConnection, queue: str, messages: Sequence[Outgoing], *, auto_setup: bool
    ) -> list[Any]:
        """Insert on the application's `connection`, in its current transaction. All `messages` are keyed, or none."""
        keyed_messages = [message for message in messages if isinstance(message, KeyedOutgoing)]

        def insert(execute: Execute, namespace: str) -> list[Any]:
            if keyed_messages:
                table = escape_colons(quote_name(f"{self._options.table_name}_keyed", namespace))
                return insert_messages(execute, self.keyed_statements, queue, keyed_messages, table)
            return self.statements.insert_messages(execute, queue, messages, namespace)

        return self.run_within(owner, connection, insert, auto_setup=auto_setup, is_keyed=bool(keyed_messages))

    def run_within(
        self,
        owner: object,
        connection: OutboxConnection,
        operation: Callable[[Execute, str], T],
        *,
        auto_setup: bool,
        is_keyed: bool = False,
    ) -> T:
        """Call `operation(execute, namespace)` on the application's `connection`, in its current transaction."""
        if not (access := self.find_table(owner, connection)):
            raise TransportError(f"{self.label}: the session is connected to another database")
        connection_info = connection.info
        try:
            if time.monotonic() >= self._next_table_check_times.get(is_keyed, 0):
                self._check_session_tables(owner, connection, access, auto_setup, is_keyed=is_keyed)
            return operation(self.wrap_connection(connection), access.namespace)
        except TransportError:
            connection_info.pop(self._access_key, None)
            self._next_table_check_times.clear()
            raise

    def has_keyed_table(self, execute: Execute) -> bool:
        return self._schema.has_table(execute, KEYED_TABLE)

    def wrap_connection(self, connection: OutboxConnection) -> Execute:
        def execute(statement: str, /, **parameters: object) -> list[Any]:
            try:
                return connection.execute(statement, **parameters)
            except connection.error_classes as error:
                raise self._translate_error(error) from None

        return execute

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._driver_error, OSError) as error:
            raise self._translate_error(error) from None

    def create_listener(self, queue: str) -> Listener | None:
        return None

    @abstractmethod
    def read_snapshot(self, execute: Execute) -> Snapshot: ...

    @abstractmethod
    def report_outdated_schema(self) -> None:
        """Log which features need a later schema version."""

    @classmethod
    @abstractmethod
    def _get_address(cls, spec: TransportSpec[SqlOptions]) -> Hashable: ...

    @classmethod
    @abstractmethod
    def _get_label(cls, spec: TransportSpec[SqlOptions]) -> str: ...

    @abstractmethod
    def _locate_table(self, connection: OutboxConnection) -> TableAccess | None: ...

    @abstractmethod
    def _begin_migration(self, execute: Execute) -> None: ...

    @abstractmethod
    def _open_connection(self) -> Connection: ...

    @abstractmethod
    def _run_with_permit(self, operation: Callable[[], T]) -> T:
        """Admit as many threads as there may be connections. Raise PoolTimeoutError at the deadline."""

    @abstractmethod
    def _is_missing_table(self, error: BaseException) -> bool: ...

    @abstractmethod
    def _is_rejection(self, error: BaseException) -> bool:
        """Return whether the statement certainly had no effect."""

    def _format_error(self, error: BaseException) -> str:
        return str(error)

    def _check_schema(self, auto_setup: bool) -> None:
        state = self._schema_state or self._run_pooled(self._schema.read_state)
        if not state.version:
            raise self._build_missing_table_error()
        if auto_setup and state.needs_migration:
            try:
                state = self._run_pooled(self._apply_schema)
            except TransportError as error:
                logger.warning("Migration failed, and schema version %d stays in use: %s", state.version, error)
                state = state._replace(can_migrate=False)
        self._schema_state = state

    def _apply_schema(self, execute: Execute) -> SchemaState:
        self._begin_migration(execute)
        state = self._schema.apply(execute)
        execute("COMMIT")
        return state

    def _check_session_tables(
        self, owner: object, connection: OutboxConnection, access: TableAccess, auto_setup: bool, *, is_keyed: bool
    ) -> None:
        """Runs before the insert, because a failed statement aborts the application's transaction."""
        schema = self._schema_class(self.label, self._options.table_name, access.namespace)
        execute = self.wrap_connection(connection)
        if schema.read_state(execute).version and (not is_keyed or schema.has_table(execute, KEYED_TABLE)):
            if access.creating_transaction is not connection.get_transaction():  # Which may yet roll back.
                self._next_table_check_times[is_keyed] = time.monotonic() + self._table_check_interval
        elif not auto_setup:
            raise self._build_missing_table_error("_keyed" if is_keyed else "")
        elif access.creates_tables:
            access.creating_transaction = connection.get_transaction()
            schema.apply(execute)
        else:
            self.setup(owner)

    def _run_pooled(self, operation: Callable[[Execute], T], *, is_send: bool = False, timeout: float = 0) -> T:
        timeout = timeout or self._options.timeout
        try:
            with Deadline(timeout):
                return self._run_with_permit(partial(self._run_on_connection, operation, is_send))
        except PoolTimeoutError:
            raise self._build_pool_timeout_error() from None

    def _run_on_connection(self, operation: Callable[[Execute], T], is_send: bool) -> T:
        pool = self._pool
        with self.translate_errors():
            connection = pool.acquire() or self._open_connection()
        try:
            try:
                result = operation(connection.execute)
            except (self._driver_error, OSError) as error:
                raise self._translate_error(error, is_send=is_send) from None
        except MissingTableError:
            pool.release(connection)
            raise
        except BaseException as error:
            connection.close()  # It may be inside a transaction.
            if isinstance(error, Exception):
                self._disconnect()  # The others may be to a primary that has become a standby.
            raise
        pool.release(connection)
        return result

    def _translate_error(self, error: Exception, *, is_send: bool = False) -> TransportError:
        """Raise the result with no cause: SQLAlchemy's errors quote the payloads, and the driver's can quote a row."""
        cause = getattr(error, "orig", None) or error
        reason = " ".join(self._format_error(cause).split())
        if self._is_missing_table(cause):
            return MissingTableError(
                f"{self.label}: {reason}. Run `stampbus setup` as the owner of {self._options.table_name}, to create "
                f"the tables of schema version {SCHEMA_VERSION}"
            )
        return TransportError(f"{self.label}: {reason}", outcome_unknown=is_send and not self._is_rejection(cause))

    def _close(self) -> None:
        self._next_table_check_times.clear()
        self._disconnect()

    def _disconnect(self) -> None:
        pool, self._pool = self._pool, Pool()
        self._schema_state = None
        pool.close()

    def _build_pool_timeout_error(self) -> TransportError:
        return TransportError(f"{self.label}: no pooled connection was free within timeout={self._options.timeout:g} s")

    def _build_missing_table_error(self, suffix: str = "") -> MissingTableError:
        return MissingTableError(f"{self.label} has no table {self._options.table_name}{suffix}. Run `stampbus setup`")

    def _reset_process_state(self) -> None:
        """In a forked child, this drops the parent's connections without closing them."""
        self._pool = Pool()
        self._owners: WeakSet[object] = WeakSet()
