"""Decides whether two transports address one queue, however their DSNs are spelled. Host names are not resolved."""

import os
from ipaddress import ip_address

from stampbus.config.resolved import TransportSettings
from stampbus.transports import TransportOptions, TransportSpec
from stampbus.transports.registry import SCHEMES

# A broker's default ports, with and without TLS, lead to the same queues.
_DEFAULT_PORTS = {"amqp": (5671, 5672), "redis": (6379,), "sql": (5432,)}
_SENTINEL_PORTS = (26379,)


def is_same_queue(first: TransportSettings, second: TransportSettings) -> bool:
    return first.spec.options.queue_name == second.spec.options.queue_name and is_same_broker(first, second)


def is_same_broker(first: TransportSettings, second: TransportSettings) -> bool:
    """The hosts of a DSN are nodes of one broker, so one common host is enough."""
    has_common_host = not _get_addresses(first.spec).isdisjoint(_get_addresses(second.spec))
    return has_common_host and _get_namespace(first.spec) == _get_namespace(second.spec)


def _get_namespace(spec: TransportSpec[TransportOptions]) -> tuple[object, ...]:
    """Return the database, table or vhost within which a queue name is unique."""
    dsn, options = spec.dsn, dict(spec.options)
    family = SCHEMES.get(dsn.scheme)
    if dsn.scheme == "sqlite":
        from stampbus.transports.sql import get_sqlite_path

        return "sqlite", os.path.realpath(get_sqlite_path(dsn)), options.get("table_name", "").lower()
    if family == "sql":
        return family, "".join(dsn.segments) or dsn.username, options.get("table_name")
    if family == "redis":
        return family, options.get("dbindex"), options.get("sentinel_master")
    if family == "amqp":
        return family, dsn.segments[0] if dsn.segments else "/"
    return dsn.scheme, *dsn.segments, *map(options.get, ("table_name", "dbindex", "sentinel_master"))


def _get_addresses(spec: TransportSpec[TransportOptions]) -> set[tuple[str, int | None]]:
    dsn, options = spec.dsn, dict(spec.options)
    family = SCHEMES.get(dsn.scheme, "")
    default_ports = _SENTINEL_PORTS if options.get("sentinel_master") else _DEFAULT_PORTS.get(family, ())
    # PostgreSQL's `host` option overrides the DSN's hosts.
    hosts = dsn.hosts or [("localhost", None)]
    override = options.get("host") if family == "sql" and dsn.scheme != "sqlite" else None
    return {(_normalize_host(str(override or name)), None if port in default_ports else port) for name, port in hosts}


def _normalize_host(name: str) -> str:
    if name.startswith("/"):
        return os.path.realpath(name)
    try:
        address = str(ip_address(name))
    except ValueError:
        return name.lower().removesuffix(".")
    return "localhost" if address in ("127.0.0.1", "::1") else address


def get_queue_identity(settings: TransportSettings) -> tuple[object, ...]:
    """Return the queue's address as written. Stored names derive from it. To compare queues, use `is_same_queue`."""
    dsn, options = settings.spec.dsn, settings.spec.options
    address_options = (dict(options).get(name) for name in ("queue_name", "table_name", "dbindex", "sentinel_master"))
    return dsn.scheme, dsn.hosts, dsn.path, *address_options
