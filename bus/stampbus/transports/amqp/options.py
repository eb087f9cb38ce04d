"""The DSN and options of a RabbitMQ transport."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import field_validator, model_validator

from stampbus.errors import ConfigError
from stampbus.transports.base import TransportOptions
from stampbus.transports.dsn import Dsn

# AMQP allows 255 bytes, and some names are derived from the queue's.
_MAX_NAME_BYTES = 240


class _PhpClientOptions(TransportOptions):
    """Accepted and unused: they tune PHP's client and its own delay queues, which the two sides do not share."""

    channel_max: object = None
    confirm_timeout: object = None
    connect_timeout: object = None
    connection_name: object = None
    delay: object = None
    frame_max: object = None
    heartbeat: object = None
    persistent: object = None
    prefetch_count: object = None
    read_timeout: object = None
    rpc_timeout: object = None
    write_timeout: object = None


class AmqpOptions(_PhpClientOptions):
    queue_type: Literal["quorum", "classic"] | None = None
    cacert: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    verify: bool = True

    @field_validator("queue_name")
    @classmethod
    def _validate_queue_name(cls, name: str) -> str:
        if name.startswith(("amq.", "stampbus.delay.")):
            raise ValueError("names that start with 'amq.' or 'stampbus.delay.' are reserved")
        if not name.isprintable() or len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"RabbitMQ needs a printable name of at most {_MAX_NAME_BYTES} bytes")
        return name

    @model_validator(mode="after")
    def _validate_key(self) -> Self:
        if self.key and not self.cert:
            raise ValueError("`key` needs `cert`")
        return self


def read_dsn(dsn: Dsn) -> Mapping[str, object]:
    if len(dsn.segments) > 2 or (dsn.path.startswith("//") and dsn.segments):
        raise ConfigError("the path of a RabbitMQ DSN is /vhost or /vhost/queue. Write a / in a name as %2f")
    if len(get_vhost(dsn).encode()) > 255:
        raise ConfigError("the name of a RabbitMQ vhost has at most 255 bytes")
    return {"queue_name": dsn.segments[1]} if len(dsn.segments) == 2 else {}


def get_vhost(dsn: Dsn) -> str:
    return dsn.segments[0] if dsn.segments else "/"
