"""Sends stored follow-ups, and prunes the inbox, in short transactions after that of the message."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import TypeVar

from stampbus._internal.formatting import format_error
from stampbus._internal.identifiers import compute_digest
from stampbus.concurrency.attempt_state import suspend_timeout
from stampbus.errors import ConfigError, RecoverableError
from stampbus.inbox.tables import InboxTables
from stampbus.middleware.sessions import adapt_session
from stampbus.middleware.sessions.base import SessionAdapter, SessionFactory
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Outgoing

logger = logging.getLogger("stampbus")

T = TypeVar("T")

_MESSAGES_PER_PRUNING = 100
_PRUNING_BATCH_SIZE = 500
"""More than _MESSAGES_PER_PRUNING, so that the table also shrinks."""
_MAINTENANCE_INTERVAL = 60
_ABANDONED_AFTER_SECONDS = 60
_ABANDONED_BATCH_SIZE = 100


def compute_address(endpoint: Endpoint) -> str:
    """Return a digest that tells `endpoint` from another application's transport of the same name."""
    dsn = endpoint.spec.dsn
    return compute_digest(endpoint.name, dsn.scheme, dsn.hosts, dsn.path, endpoint.spec.options.queue_name)


def run_on_tables(adapter: SessionAdapter, function: Callable[[InboxTables], T]) -> T:
    return adapter.run_with_connection(lambda connection: function(InboxTables(connection)))


def _restore_keys(message: Outgoing, endpoint: Endpoint) -> Outgoing:
    return endpoint.create_outgoing(endpoint.codec.decode(message.payload).header, message.payload, message.delay)


class InboxRelay:
    def __init__(self, session_factory: SessionFactory, endpoints: Mapping[str, Endpoint]) -> None:
        self._session_factory = session_factory
        self._endpoints = endpoints
        self._message_counter = count(1)
        self._next_maintenance_time = 0.0

    def create_tables(self) -> None:
        self._run_statements(InboxTables.create_if_missing)

    def send_follow_ups(self, digest: str, destinations: Iterable[str]) -> None:
        """A destination that fails keeps its follow-ups, and does not delay those of the others."""
        errors = {}
        for destination in destinations:
            try:
                self._send_to_destination(digest, destination)
            except Exception as error:
                errors[destination] = error
        for destination, first_error in errors.items():
            error_class = ConfigError if isinstance(first_error, ConfigError) else RecoverableError
            raise error_class(
                f"The transaction has committed, and its messages for {destination!r} are stored but not sent: "
                f"{format_error(first_error)}"
            ) from first_error

    def run_maintenance_if_due(self) -> None:
        """Call after each message. An error is logged, because that message has succeeded."""
        is_interval_over = time.monotonic() >= self._next_maintenance_time
        if next(self._message_counter) % _MESSAGES_PER_PRUNING and not is_interval_over:
            return
        if is_interval_over:
            self._next_maintenance_time = time.monotonic() + _MAINTENANCE_INTERVAL
        try:
            with suspend_timeout():
                self._run_statements(lambda tables: tables.delete_expired(_PRUNING_BATCH_SIZE))
                if is_interval_over and self._endpoints:
                    self._send_abandoned()
        except Exception as error:
            logger.warning("The inbox's maintenance failed, and will be repeated: %s", format_error(error))

    def _send_abandoned(self) -> None:
        """No repeat sends the follow-ups of a message that was not queued, or that has been purged."""
        addresses = [*map(compute_address, self._endpoints.values())]
        abandoned = self._run_statements(
            lambda tables: tables.list_abandoned(addresses, _ABANDONED_AFTER_SECONDS, _ABANDONED_BATCH_SIZE)
        )
        for digest, destination in abandoned:
            self._send_to_destination(digest, destination)
        if len(abandoned) == _ABANDONED_BATCH_SIZE:
            self._next_maintenance_time = 0.0

    def _send_to_destination(self, digest: str, destination: str) -> None:
        if not (endpoint := self._endpoints.get(destination)):
            raise ConfigError(f"The configuration has no transport {destination!r}")
        messages: dict[int, Outgoing] = {}

        def read_rows(tables: InboxTables) -> bool:
            messages.update(tables.read_follow_ups(digest, destination))
            return tables.has_row_locks

        def delete_rows(tables: InboxTables) -> None:
            tables.delete_follow_ups(digest, destination, max(messages))

        def send_rows(adapter: SessionAdapter) -> None:
            are_locked = run_on_tables(adapter, read_rows)
            if messages:
                endpoint.send([_restore_keys(message, endpoint) for message in messages.values()])
                if are_locked:
                    run_on_tables(adapter, delete_rows)
                    messages.clear()

        self._run_in_transaction(send_rows)
        if messages:  # SQLite fails a write in a transaction that has read, if another has written since.
            self._run_statements(delete_rows)

    def _run_statements(self, function: Callable[[InboxTables], T]) -> T:
        return self._run_in_transaction(lambda adapter: run_on_tables(adapter, function))

    def _run_in_transaction(self, function: Callable[[SessionAdapter], T]) -> T:
        adapter = adapt_session(self._session_factory())

        def run_and_commit() -> T:
            with adapter.open_transaction() as commit:
                result = function(adapter)
                commit()
                return result

        return adapter.run_on_session_thread(run_and_commit)
