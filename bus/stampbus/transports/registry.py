"""Drivers by DSN scheme: the built-in ones, and those of the `stampbus.transports` entry-point group."""

from stampbus.plugins import PluginRegistry
from stampbus.transports.driver import Driver

SCHEMES = {
    "amqp": "amqp",
    "amqps": "amqp",
    "in-memory": "memory",
    "postgres": "sql",
    "postgresql": "sql",
    "redis": "redis",
    "rediss": "redis",
    "sqlite": "sql",
}
"""The module of each built-in scheme. It imports its client library only when a transport is created."""

DRIVERS = PluginRegistry(
    "stampbus.transports",
    Driver,
    {scheme: f"stampbus.transports.{module}:DRIVER" for scheme, module in SCHEMES.items()}
    | {"sqlite": "stampbus.transports.sql:SQLITE_DRIVER"},
)


def get_driver(scheme: str) -> Driver:
    return DRIVERS.load(scheme)
