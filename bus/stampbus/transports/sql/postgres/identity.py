"""Identifies the database behind a connection. A URL cannot: it may name an alias, a socket or a pooler."""

from typing import NamedTuple

from stampbus.transports.sql.statements import Execute, quote_name

# The start time is text of a fixed format, because the session may have any driver, time zone and date style.
_READ_IDENTITY = """
    SELECT
        CAST(current_database() AS TEXT),
        to_char(pg_postmaster_start_time() AT TIME ZONE 'UTC', 'YYYYMMDDHH24MISSUS'),
        CAST(coalesce(
            (SELECT nspname FROM pg_catalog.pg_namespace WHERE oid =
                (SELECT relnamespace FROM pg_catalog.pg_class WHERE oid = to_regclass(:table))),
            current_schema()
        ) AS TEXT),
        pg_backend_pid()"""

_HAS_DEFAULT_SEARCH_PATH = """
    SELECT source NOT IN ('client', 'session') AND current_user = session_user
    FROM pg_catalog.pg_settings WHERE name = 'search_path'"""


class Identity(NamedTuple):
    database_name: str
    server_start_time: str
    """To the microsecond, so it identifies a running server."""
    namespace: str | None
    """The schema in which this session finds the table, or would create it."""
    backend_pid: int

    def is_same_database(self, other: "Identity") -> bool:
        return (self.database_name, self.server_start_time) == (other.database_name, other.server_start_time)


def read_identity(execute: Execute, table_name: str) -> Identity:
    return Identity(*execute(_READ_IDENTITY, table=quote_name(table_name))[0])


def has_default_search_path(execute: Execute) -> bool:
    return bool(execute(_HAS_DEFAULT_SEARCH_PATH)[0][0])


def read_system_identifier(execute: Execute) -> int | None:
    """A primary and its replicas share this identifier. Return None if the role may not read it."""
    [(is_allowed,)] = execute("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')")
    return execute("SELECT system_identifier FROM pg_control_system()")[0][0] if is_allowed else None
