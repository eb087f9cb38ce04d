"""Connections to PostgreSQL, direct or through a pooler such as PgBouncer."""

import math
import os
import re
import sys
import time
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_attempts
from psycopg.pq import TransactionStatus

from stampbus.errors import TransportError
from stampbus.transports.dsn import Dsn
from stampbus.transports.sql.deadline import Deadline, get_remaining_seconds
from stampbus.transports.sql.options import SqlOptions
from stampbus.transports.sql.postgres.private_api import DeadlineConnection, ReadTimeoutError, register_openssl_cleanup

_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_LIBPQ_OPTIONS = {"application_name", "channel_binding", "host", "sslmode", "target_session_attrs", *_TLS_FILES}
_KEEPALIVES = {"keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 3}

_HEALTH_CHECK_IDLE_SECONDS = 5
_MAX_RETAINED_BYTES = 64 * 1024
_CANCEL_TIMEOUT = 1.0

# A setting whose source is `client` was given in the option `options` or in PGOPTIONS.
_APPLY_SETTINGS = """
    SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) AS defaults (name, value)
    WHERE name NOT IN (SELECT name FROM pg_settings WHERE source = 'client')"""


class PostgresConnection:
    def __init__(self, connection: DeadlineConnection, *, has_pooler: bool) -> None:
        self.has_pooler = has_pooler
        """If so, each transaction may run in another server session, so nothing may be left in a session."""
        self._connection = connection
        self._reusable_cursor: psycopg.Cursor[Any] | None = None
        self._last_use_time = time.monotonic()

    def execute(self, statement: str, /, **parameters: object) -> list[Any]:
        # In text format, a server with `extra_float_digits = 0` would round the `due_at` of a position.
        cursor, self._reusable_cursor = self._reusable_cursor or self._connection.cursor(binary=True), None
        self._execute_with_retry(cursor, _convert_placeholders(statement), parameters)
        self._last_use_time = time.monotonic()
        rows = [] if cursor.rownumber is None else cursor.fetchall()
        # A cursor repeats its last statement faster than a new one would, but retains the parameters and rows.
        if len(rows) <= 1 and sum(map(sys.getsizeof, chain(parameters.values(), *rows))) < _MAX_RETAINED_BYTES:
            self._reusable_cursor = cursor
        return rows

    def check_health(self) -> bool:
        """A dead connection that is detected only during a send leaves the outcome of that send unknown."""
        register_openssl_cleanup()  # Over TLS, a thread also gains OpenSSL state from another thread's connection.
        try:
            # A readable idle socket means that the server sent a FATAL error or closed the connection.
            if self.wait_for_input(0) or time.monotonic() - self._last_use_time > _HEALTH_CHECK_IDLE_SECONDS:
                with Deadline(get_remaining_seconds() / 4):
                    self.execute("SELECT 1")
        except psycopg.Error:
            return False
        return True

    def wait_for_input(self, timeout: float) -> bool:
        return self._connection.wait_for_socket(timeout)

    def discard_notifications(self) -> None:
        self._connection.pgconn.consume_input()
        while self._connection.pgconn.notifies():
            pass

    def close(self) -> None:
        self._connection.close()

    def _execute_with_retry(self, cursor: psycopg.Cursor[Any], statement: bytes, parameters: dict[str, object]) -> None:
        """Behind a pooler, the session has the role's isolation level and no `statement_timeout`."""
        while True:
            try:
                cursor.execute(statement, parameters)
                return
            except psycopg.errors.SerializationFailure:
                if self._connection.info.transaction_status != TransactionStatus.IDLE or not get_remaining_seconds():
                    raise
            except ReadTimeoutError:
                # Otherwise each statement that timed out behind a lock would keep a server session.
                if self.has_pooler and psycopg.capabilities.has_cancel_safe():
                    with suppress(psycopg.Error):
                        self._connection.cancel_safe(timeout=_CANCEL_TIMEOUT)
                raise


class Connector:
    def __init__(self, dsn: Dsn, options: SqlOptions) -> None:
        self._dsn = dsn
        self._options = options
        self._hosts = list(dsn.hosts)

    def connect(self) -> PostgresConnection:
        register_openssl_cleanup()
        self._validate_tls_files()
        parameters = self._build_parameters()
        connection = DeadlineConnection.connect(
            autocommit=True,
            prepare_threshold=None,
            connect_timeout=self._options.connect_timeout or _get_timeout_per_address(parameters),
            **parameters,
        )
        try:
            # A pooler reports a process id of its own making at login.
            [(backend_pid,)] = connection.execute("SELECT pg_backend_pid()")
            has_pooler = self._options.pgbouncer or backend_pid != connection.info.backend_pid
            if not has_pooler:
                settings = self._build_session_settings()
                connection.execute(_APPLY_SETTINGS, [list(settings), list(settings.values())])
                connection.prepare_threshold = 2
        except BaseException:
            connection.close()
            raise
        # After a failover, later connections need not wait for the timeout of the failed host.
        address = connection.info.host, connection.info.port
        self._hosts = sorted(self._hosts, key=lambda host: (host.name, host.port or address[1]) != address)
        return PostgresConnection(connection, has_pooler=has_pooler)

    def has_same_login(self, driver_connection: Any) -> bool:
        """Return whether psycopg's or psycopg2's `driver_connection` logged in exactly as `connect` would."""
        info, parameters = getattr(driver_connection, "info", None), self._build_parameters()
        if not info or "options" in parameters or "PGOPTIONS" in os.environ:
            return False
        parameters.setdefault("port", os.environ.get("PGPORT", "5432"))
        return all(str(getattr(info, name)) == parameters.get(name) for name in ("host", "port", "dbname", "user"))

    def _validate_tls_files(self) -> None:
        """libpq ignores a missing file, and can then connect without the verification that it was meant for."""
        for name in _TLS_FILES:
            if isinstance(path := getattr(self._options, name), Path) and not path.exists():
                raise TransportError(f"{self._dsn}: {name}: there is no file {path}")

    def _build_parameters(self) -> dict[str, Any]:
        dsn, options, hosts = self._dsn, self._options, self._hosts
        parameters = {
            "host": ",".join(host.name for host in hosts) or None,
            "port": ",".join(str(host.port or "") for host in hosts) or None,
            "user": dsn.username,
            "password": dsn.password,
            "dbname": "".join(dsn.segments) or None,
            "client_encoding": "utf8",
            # libpq's default would continue in plain text with a server that `sslrootcert` does not verify.
            "sslmode": os.environ.get("PGSSLMODE", "verify-full") if options.sslrootcert else None,
            "options": options.options or None,
            **_KEEPALIVES,
            **options.model_dump(mode="json", include=_LIBPQ_OPTIONS, exclude_none=True),
        }
        return {name: value for name, value in parameters.items() if value is not None}

    def _build_session_settings(self) -> dict[str, str]:
        # Just before the client's deadline, so that a blocked send is known to have failed, and cannot commit later.
        timeout_ms = str(math.ceil(self._options.timeout * 900))
        return {
            "statement_timeout": timeout_ms,
            "idle_in_transaction_session_timeout": timeout_ms,
            # A stricter level fails a statement that meets a concurrent change to a row.
            "default_transaction_isolation": "read committed",
            # A queue's statistics are always stale. A plan prepared while it was empty would read every row later.
            "enable_seqscan": "off",
            "enable_bitmapscan": "off",
            "jit": "off",
            "plan_cache_mode": "force_generic_plan",
        }


@lru_cache(maxsize=1024)
def _convert_placeholders(statement: str) -> bytes:
    return re.sub(r":(\w+)", r"%(\1)b", statement).encode()


def _get_timeout_per_address(parameters: dict[str, Any]) -> int:
    """psycopg applies `connect_timeout` to each address of each host, in whole seconds and at least two."""
    return max(2, math.ceil(get_remaining_seconds() / len(conninfo_attempts(parameters))))
