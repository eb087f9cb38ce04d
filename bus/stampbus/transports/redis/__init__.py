"""`redis://` and `rediss://`: a queue is a stream with one consumer group, and a sorted set for delays."""

from stampbus.transports.base import SYMFONY_LAYOUT, TransportSpec
from stampbus.transports.capabilities import Transport
from stampbus.transports.driver import Driver, NetworkAccess
from stampbus.transports.redis.options import RedisOptions, read_dsn, validate_symfony_dsn

__all__ = ["DRIVER", "RedisOptions"]


def _create(spec: TransportSpec[RedisOptions]) -> Transport:
    from stampbus.transports.redis.transport import RedisTransport

    return RedisTransport(spec)


DRIVER = Driver(
    _create,
    RedisOptions,
    read_dsn,
    has_store=True,
    has_nonblocking_send=True,
    layouts={SYMFONY_LAYOUT: validate_symfony_dsn},
    network_access=NetworkAccess({"group", "max_connections"}, {"rediss": "ssl_ca_file"}),
)
