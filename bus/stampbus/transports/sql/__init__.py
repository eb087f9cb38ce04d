"""`sqlite:///` and `postgresql://`: queues as rows of one table."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import unquote

from stampbus.errors import ConfigError
from stampbus.transports.base import TransportSpec
from stampbus.transports.capabilities import Transport
from stampbus.transports.driver import Driver, NetworkAccess
from stampbus.transports.dsn import Dsn
from stampbus.transports.sql.options import SqlOptions, get_sqlite_path

__all__ = ["DRIVER", "SQLITE_DRIVER", "SqlOptions", "get_sqlite_path"]


def _create_transport(spec: TransportSpec[SqlOptions]) -> Transport:
    from stampbus.transports.sql.transport import SqlTransport

    if spec.dsn.scheme == "sqlite":
        from stampbus.transports.sql.sqlite.database import SqliteDatabase

        return SqlTransport(SqliteDatabase.get_shared(spec), spec.options)
    try:
        import psycopg  # noqa: F401
    except ImportError as error:
        raise ConfigError(f"PostgreSQL needs the postgres extra: pip install 'stampbus[postgres]' ({error})") from None
    from stampbus.transports.sql.postgres.database import PostgresDatabase

    return SqlTransport(PostgresDatabase.get_shared(spec), spec.options)


def _read_dsn(dsn: Dsn) -> Mapping[str, object]:
    if dsn.scheme != "sqlite":
        if len(dsn.segments) > 1:
            raise ConfigError("the path of a PostgreSQL DSN is the name of one database: postgresql://host/name")
        for host in dsn.hosts:
            _validate_host(host.name)
    elif ":memory:" in dsn.segments:
        raise ConfigError("no other connection can see SQLite's :memory:. Name a file, or use in-memory://")
    elif dsn.hosts or not dsn.segments:
        raise ConfigError("an SQLite DSN names a file and no host: sqlite:///relative.db or sqlite:////absolute.db")
    if "\0" in f"{dsn.username}{dsn.password}{unquote(dsn.path)}":
        raise ConfigError("a database's DSN cannot hold a NUL character")
    return {}


def _validate_host(name: str) -> None:
    try:
        if not name.startswith("/"):  # The directory of a Unix socket.
            name.encode("idna")
    except UnicodeError:
        raise ConfigError(f"{name!r} is not a valid host name") from None


DRIVER = Driver(
    _create_transport,
    SqlOptions,
    _read_dsn,
    has_store=True,
    has_outbox=True,
    has_nonblocking_send=True,
    layouts={},
    network_access=NetworkAccess(
        {"pgbouncer", "pool_size", "table_name", "use_notify"}, dict.fromkeys(("postgres", "postgresql"), "sslrootcert")
    ),
)
SQLITE_DRIVER = replace(DRIVER, network_access=None)
