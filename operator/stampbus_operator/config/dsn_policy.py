"""Restricts what a resource can make the operator connect to.

The operator serves many namespaces with one identity, so a transport may refer to no file and no socket. Options
that decide where credentials are sent, and how they are protected in transit, must be in the DSN with the
credentials.
"""

import ipaddress
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from stampbus._internal.formatting import format_suggestion
from stampbus.config.files import read_text
from stampbus.config.placeholders import PlaceholderExpander
from stampbus.errors import ConfigError
from stampbus.transports import Driver, Dsn, NetworkAccess, TransportOptions, TransportSpec, get_driver
from stampbus.transports.registry import DRIVERS
from stampbus_operator.api.v1alpha1 import Json


def list_network_drivers() -> dict[str, Driver]:
    """Return, by scheme, the installed drivers that declare `network_access`. A resource may use no other."""
    drivers = {}
    for scheme in DRIVERS.list_names():
        with suppress(ConfigError):  # `parse_dsn` reports a broken entry point to the resources that use it.
            if (driver := get_driver(scheme)).network_access:
                drivers[scheme] = driver
    return drivers


def get_ca_option(scheme: str) -> str:
    """Return the option that takes the path of a CA certificate file. Raise ConfigError if `scheme` has none."""
    if not (option := _get_network_access(scheme).ca_options.get(scheme)):
        raise ConfigError("caFrom needs a DSN with TLS, such as rediss://, amqps:// or postgresql://")
    return option


def _get_network_access(scheme: str) -> NetworkAccess:
    if scheme == "sync":
        return NetworkAccess()
    if scheme not in DRIVERS or not (network_access := get_driver(scheme).network_access):
        prefixes = ", ".join(f"{name}://" for name in list_network_drivers())
        raise ConfigError(
            f"the DSN must start with {prefixes} or sync://. "
            "The driver of another scheme must be installed with the operator, and declare network_access"
        )
    return network_access


def parse_dsn(text: str) -> Dsn:
    # The text may be any key of any Secret in the namespace, so it is not quoted until it is known to be a DSN.
    scheme = text.partition("://")[0].lower()
    if scheme.startswith("sqlite"):
        raise ConfigError("SQLite is a file, which pods cannot share. Use Redis, RabbitMQ or PostgreSQL")
    scheme = re.sub(r"^(postgres|postgresql)\+\w+\Z", r"\1", scheme)
    _get_network_access(scheme)
    dsn = Dsn.parse(text)
    if scheme != "sync" and not (dsn.hosts and all(_is_remote(host.name) for host in dsn.hosts)):
        raise ConfigError("the DSN must name a host that the operator can reach too: not localhost, and not a socket")
    # To the app's pods this is a StatefulSet's pod. To the operator it is a Service in someone else's namespace.
    if any(re.fullmatch(r"[^.]+-\d+\.[^.]+", host.name) for host in dsn.hosts):
        raise ConfigError("a host such as redis-0.redis is ambiguous. Write it in full: POD.SERVICE.NAMESPACE.svc")
    return replace(dsn, scheme=scheme)


def validate_options(options: Json, scheme: str) -> None:
    if scheme == "sync":  # It connects to nothing, and ignores its options.
        return
    queue_options = {*TransportOptions.model_fields, *_get_network_access(scheme).queue_options}
    for name in options:
        if name not in queue_options:
            suggestion = format_suggestion(name, queue_options)
            raise ConfigError(
                f"options: {name!r} is no option of a queue. Those of a connection go in the DSN.{suggestion}"
            )


def reject_file_options(spec: TransportSpec[TransportOptions]) -> None:
    for name, value in spec.options:
        if isinstance(value, Path):
            raise ConfigError(f"the option {name} names a file, and the operator reads none. For a CA, use caFrom")


def reject_placeholders(settings: object) -> None:
    if re.search(r"%(env|file)\(", json.dumps(settings)):
        raise ConfigError("%env()% and %file()% cannot be used in a resource")


def reject_parameters(sections: Json) -> None:
    """Workers would expand `%name%` and `%%` in these `sections` of stampbus.yaml, and the operator would not."""
    reject_placeholders(sections)
    with suppress(ConfigError):
        if PlaceholderExpander({}, Path(), read_text).expand_value(sections) == sections:
            return
    raise ConfigError("a %parameter% or the escape sequence %% cannot be used in a resource")


def qualify_hostnames(namespace: str, dsn: Dsn) -> Dsn:
    """A bare name means a Service of the app's namespace. In the operator's own, it could be another's."""
    hosts = (
        host if re.search("[.:]", host.name) else host._replace(name=f"{host.name}.{namespace}.svc")
        for host in dsn.hosts
    )
    return replace(dsn, hosts=tuple(hosts))


def _is_remote(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return not (address.is_loopback or address.is_unspecified)
    # A name does not end in a number. Resolvers read such text, 127.1 for one, as an address.
    is_name = re.fullmatch(r"([\w-]+\.)*[a-z][\w-]*\.?", host, re.ASCII | re.IGNORECASE)
    return bool(is_name) and host.rstrip(".").rpartition(".")[2] != "localhost"
