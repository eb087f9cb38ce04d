"""The adapter for Django's connections. Each thread has its own, so a transaction is bound to one thread."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from asgiref.sync import sync_to_async
from django.db import Error, connections, transaction

from stampbus.concurrency.django_connections import route_sync_to_async
from stampbus.concurrency.greenlet_bridge import is_in_greenlet, run_blocking, wait_for
from stampbus.concurrency.thread_affinity import pin_current_thread
from stampbus.errors import ConfigError, TransportError
from stampbus.middleware.sessions.base import COMMIT_STATEMENT, SessionConnection, bind_parameters
from stampbus.middleware.sessions.commit_marker import CommitMarker

T = TypeVar("T")

_POSTGRES_TRANSACTION_ABORTED = 3
"""libpq's PQTRANS_INERROR."""

_infos: WeakKeyDictionary[Any, tuple[object, dict[Any, Any]]] = WeakKeyDictionary()
"""For each Django connection, its latest driver connection and the `info` of that."""


class DjangoConnection:
    """Implements `SessionConnection`."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        self.dialect: str = connection.vendor
        self.database_name = str(connection.settings_dict["NAME"])
        self.error_classes: tuple[type[Exception], ...] = Error, connection.Database.Error, OSError

    @property
    def driver_connection(self) -> Any:
        self._connection.ensure_connection()
        return self._connection.connection

    @property
    def info(self) -> dict[Any, Any]:
        driver_connection, entry = self.driver_connection, _infos.get(self._connection)
        if not entry or entry[0] is not driver_connection:
            entry = _infos[self._connection] = driver_connection, {}
        return entry[1]

    def get_transaction(self) -> object:
        """Django has no object for a transaction, so all those of one connection count as the same."""
        return self.driver_connection

    def execute(self, statement: str, /, **parameters: object) -> list[Any]:
        try:
            with self._connection.cursor() as cursor:
                cursor.execute(*bind_parameters(statement, parameters, "format"))
                return list(cursor.fetchall()) if cursor.description else []
        except Error as error:
            raise error.__cause__ or error from None  # The driver's error has the SQLSTATE.

    def is_autocommit(self) -> bool:
        return not self._connection.in_atomic_block and self._connection.get_autocommit()

    def call_on_commit(self, callback: Callable[[], object]) -> None:
        self._connection.on_commit(callback)


class DjangoAdapter:
    """Implements `SessionAdapter`."""

    is_thread_bound = True

    def __init__(self, session: Any) -> None:
        self.session = session
        self._alias: str = session.alias
        self._has_begun = self._is_nested = False
        self._rollback_callbacks: list[Callable[[], object]] = []

    def run_on_session_thread(self, function: Callable[[], T]) -> T:
        return run_blocking(function)  # Inside `open_transaction`, that returns to the pinned thread.

    @contextmanager
    def open_transaction(self) -> Iterator[Callable[[], None]]:
        def commit() -> None:
            self._raise_if_aborted()
            self._rollback_callbacks.clear()  # The outcome of a commit that raises is unknown.
            atomic_block.close()

        self.session, self._has_begun = connections[self._alias], True
        self._is_nested = self.session.in_atomic_block
        with self._detect_rollback(), pin_current_thread(route_sync_to_async), ExitStack() as atomic_block:
            atomic_block.enter_context(transaction.atomic(self._alias))
            atomic_block.enter_context(self.session.execute_wrapper(self._detect_commit_in_statement))
            yield commit

    @contextmanager
    def open_savepoint(self, *, is_internal: bool = False) -> Iterator[None]:
        with self._detect_rollback(), transaction.atomic(self._get_connection().alias):
            yield

    def call_on_rollback(self, callback: Callable[[], object], marker: CommitMarker | None) -> None:
        """Django has no rollback hook, so without `marker` this covers only `open_transaction` and `open_savepoint`."""
        if marker and (self._is_nested or not self._has_begun):
            self.run_with_connection(partial(self._write_marker, marker))
        else:
            self._rollback_callbacks.append(callback)

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        if self._is_nested:
            self.session.on_commit(callback)
        else:
            callback()

    def flush(self) -> bool:
        self._raise_if_aborted()
        return True

    def run_with_connection(self, function: Callable[[SessionConnection], T]) -> T:
        def call_function() -> T:
            return function(DjangoConnection(self._get_connection()))

        if not self._has_begun and is_in_greenlet():
            return wait_for(sync_to_async(call_function)())  # The thread of the application's `atomic` block.
        return run_blocking(call_function)

    def _write_marker(self, marker: CommitMarker, connection: SessionConnection) -> None:
        """In a savepoint, so that a role without the privilege for the marker's table can still dispatch."""
        if self._get_connection().in_atomic_block and not transaction.get_rollback(self._alias):
            with suppress(TransportError):
                with transaction.atomic(self._alias):
                    marker.write_value(connection)
                connection.call_on_commit(marker.create_commit_hook(connection))

    @contextmanager
    def _detect_rollback(self) -> Iterator[None]:
        start_index = len(self._rollback_callbacks)
        try:
            yield
        except BaseException:
            while len(self._rollback_callbacks) > start_index:
                self._rollback_callbacks.pop()()
            raise

    def _detect_commit_in_statement(self, execute: Callable[..., T], statement: object, *arguments: object) -> T:
        if self._rollback_callbacks and isinstance(statement, str) and COMMIT_STATEMENT.search(statement):
            self._rollback_callbacks.clear()
        return execute(statement, *arguments)

    def _get_connection(self) -> Any:
        connection = connections[self._alias]
        if self._has_begun and connection is not self.session:
            raise ConfigError(
                f"The transaction on the Django database {self._alias!r} belongs to another thread. Dispatch on the "
                "handler's thread, with `await adispatch()`, or through sync_to_async()."
            )
        return connection

    def _raise_if_aborted(self) -> None:
        """Leaving the `atomic` block would roll back without an error, and the message would count as handled."""
        connection = self.session
        if (
            transaction.get_rollback(self._alias)
            or connection.closed_in_transaction
            or (
                connection.vendor == "postgresql"
                and connection.connection.info.transaction_status == _POSTGRES_TRANSACTION_ABORTED
            )
        ):
            raise transaction.TransactionManagementError(
                f"The transaction on the database {self._alias!r} cannot commit: a handler caught a database error "
                "outside a nested atomic() block, closed the connection, or called set_rollback(True)."
            )
