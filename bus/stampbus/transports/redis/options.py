"""The options of the Redis transport, and the validation of its DSN."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from stampbus.errors import ConfigError
from stampbus.transports.base import TransportOptions
from stampbus.transports.dsn import Dsn

HASH_TAG = re.compile(r"[^{]*\{[^}]+\}")
"""Matches a key whose cluster slot is decided by the part between its first braces."""

# For each of these Symfony options: the allowed values, and the error message for any other.
_PHP_RESTRICTED = {
    "auth": ((), "is not supported: put the password before the @ of the DSN"),
    "delete_after_ack": (("1", "true"), "must be true: a handled message is always deleted, for every group"),
    "serializer": (("0", "1"), "must be 0 or 1 here: it is phpredis's setting, not the transport's serializer"),
    "stream_max_entries": (("0",), "must be 0: trimming a stream drops messages that nobody has handled"),
}


class _PhpOptions(TransportOptions):
    """The options of Symfony's transport, accepted so that one DSN serves both sides."""

    # Aliases of `queue_name` and `sentinel_master`.
    stream: str | None = None
    redis_sentinel: str | None = None

    # These tune PHP's client, and are ignored.
    claim_interval: float | None = None
    cluster: bool | None = None
    consumer: str | None = None
    delete_after_reject: bool | None = None
    lazy: bool | None = None
    persistent_id: str | None = None
    read_timeout: float | None = None
    retry_interval: float | None = None

    # These are checked, and not kept.
    auth: None = None
    delete_after_ack: None = None
    serializer: None = None
    stream_max_entries: None = None

    @model_validator(mode="before")
    @classmethod
    def _resolve_aliases(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        aliases = {"stream": "queue_name", "redis_sentinel": "sentinel_master"}
        renamed = {aliases[name]: value for name, value in values.items() if name in aliases and value is not None}
        return {name: value for name, value in values.items() if name not in aliases} | renamed

    @field_validator(*_PHP_RESTRICTED, mode="before")
    @classmethod
    def _validate_restricted(cls, value: object, field: ValidationInfo) -> None:
        allowed_values, error_message = _PHP_RESTRICTED[str(field.field_name)]
        if value is not None and str(value).lower() not in allowed_values:
            raise ValueError(error_message)


class RedisOptions(_PhpOptions):
    group: str | None = Field(default=None, min_length=1)
    dbindex: int = Field(default=0, ge=0)
    max_connections: int = Field(default=16, ge=2)
    php_redeliver_timeout: float = Field(default=3600, ge=1)
    wait_for_replica: bool = True
    allow_eviction: bool = False
    sentinel_master: str | None = Field(default=None, min_length=1)
    sentinel_username: str | None = None
    sentinel_password: SecretStr | None = None
    ssl_verify: bool = True
    ssl_ca_file: Path | None = None
    ssl_cert_file: Path | None = None
    ssl_key_file: Path | None = None
    ssl_key_password: SecretStr | None = None

    @field_validator("queue_name")
    @classmethod
    def _validate_hash_tag(cls, name: str) -> str:
        if "}" in name and not HASH_TAG.match(name):
            raise ValueError("a } may only close a hash tag, as in {shop}orders")
        return name


def read_dsn(dsn: Dsn) -> Mapping[str, object]:
    if not dsn.hosts and dsn.path.strip("/"):
        raise ConfigError("Unix sockets are not supported: a Redis DSN needs a host, as in redis://localhost")
    if not dsn.hosts:
        raise ConfigError("a Redis DSN needs a host, as in redis://localhost")
    for host in dsn.hosts:
        try:
            host.name.encode("idna")
        except UnicodeError:
            raise ConfigError(f"{host.name!r} is not a valid host name") from None
    if dsn.path.startswith("//"):
        raise ConfigError("write the scheme once, before all the hosts: redis://one:6379,two:6379")
    if len(dsn.segments) > 3:
        raise ConfigError("the path of a Redis DSN is /DATABASE or /STREAM/GROUP/CONSUMER")
    is_database = len(dsn.segments) == 1 and dsn.segments[0].isdecimal()
    implied = dict(zip(("dbindex",) if is_database else ("queue_name", "group"), dsn.segments, strict=False))
    if "redeliver_timeout" in dsn.query:
        # PHP reads the same DSN, but not the options beside it.
        implied["php_redeliver_timeout"] = dsn.query["redeliver_timeout"]
    return implied


def validate_symfony_dsn(dsn: Dsn, options: Mapping[str, object]) -> None:
    """Reject a DSN that Symfony reads differently, since each side would then use a queue of its own."""
    segments = dsn.segments
    if len(segments) == 1 and segments[0].isdecimal():
        raise ConfigError(
            f"Symfony reads the path /{segments[0]} as a stream name, and other Redis clients as a database. "
            f"Replace it with ?stream={segments[0]} or ?dbindex={segments[0]}"
        )
    if segments != [segment for segment in dsn.path.rstrip("/").split("/")[1:] if "#" not in segment]:
        raise ConfigError(
            "Symfony does not percent-decode the path, ends it at #, and rejects an empty segment. "
            "Give the names as ?stream=NAME&group=NAME"
        )
    values = {**options, **dsn.query}
    for name, segment in zip(("stream", "group"), segments, strict=False):
        if values.get(name) is not None and str(values[name]) != segment:
            raise ConfigError(
                f"the {name} is {segment!r} in the path, which Symfony uses, and {values[name]!r} as an option. "
                "Remove one of them"
            )
    for name in ("stream", "group"):
        if "+" in dsn.query.get(name, ""):
            raise ConfigError(f"Symfony reads a + in the query as a space. Give the {name} in the path")
    if (values.get("sentinel_master") or values.get("redis_sentinel")) and not all(host.port for host in dsn.hosts):
        raise ConfigError("a sentinel's default port is 6379 in Symfony and 26379 here. Give each sentinel's port")
