"""Waits for a queue's notifications."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psycopg

from stampbus.transports.sql.deadline import Deadline, get_remaining_seconds
from stampbus.transports.sql.postgres.connection import PostgresConnection
from stampbus.transports.sql.statements import quote_name

_POOLER_POLL_INTERVAL = 0.05


class NotifyListener:
    """A pooler cannot deliver notifications. Behind one, `wait` returns after a short sleep, and its caller polls."""

    def __init__(
        self,
        connect: Callable[[], PostgresConnection],
        translate_errors: Callable[[], AbstractContextManager[None]],
        channel: str,
        timeout: float,
    ) -> None:
        self._connect = connect
        self._translate_errors = translate_errors
        self._channel = channel
        self._timeout = timeout
        # By process id, for forks. The thread that pops a connection owns it, so `close` cannot close one in use.
        self._idle_connections: dict[int, PostgresConnection] = {}
        self._close_count = 0
        self._has_pooler = False

    def clear(self) -> None:
        if connection := self._idle_connections.pop(os.getpid(), None):
            with suppress(psycopg.Error), self._use_connection(connection), Deadline(self._timeout):
                while connection.wait_for_input(0) and get_remaining_seconds():
                    connection.discard_notifications()

    def wait(self, timeout: float) -> bool:
        if self._has_pooler:
            time.sleep(min(timeout, _POOLER_POLL_INTERVAL))
            return False
        if connection := self._idle_connections.pop(os.getpid(), None):
            with suppress(psycopg.Error), self._use_connection(connection):
                return connection.wait_for_input(timeout)
        else:
            self._listen()
        return True  # Notifications were missed while no connection was listening.

    def close(self) -> None:
        self._close_count += 1
        self._has_pooler = False
        if connection := self._idle_connections.pop(os.getpid(), None):
            connection.close()

    def _listen(self) -> None:
        with self._translate_errors(), Deadline(self._timeout):
            connection = self._connect()
            if connection.has_pooler:
                self._has_pooler = True
                connection.close()
            else:
                with self._use_connection(connection):
                    connection.execute(f"LISTEN {quote_name(self._channel)}")

    @contextmanager
    def _use_connection(self, connection: PostgresConnection) -> Iterator[None]:
        close_count = self._close_count
        try:
            yield
        except BaseException:
            connection.close()
            raise
        self._idle_connections[os.getpid()] = connection
        if self._close_count != close_count:
            self.close()
