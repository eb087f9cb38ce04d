"""`amqp://` and `amqps://`: RabbitMQ."""

from stampbus.transports.amqp.options import AmqpOptions, read_dsn
from stampbus.transports.base import SYMFONY_LAYOUT, TransportSpec
from stampbus.transports.capabilities import Transport
from stampbus.transports.driver import Driver, NetworkAccess

__all__ = ["DRIVER", "AmqpOptions"]


def _create(spec: TransportSpec[AmqpOptions]) -> Transport:
    from stampbus.transports.amqp.transport import AmqpTransport

    return AmqpTransport(spec)


DRIVER = Driver(
    _create,
    AmqpOptions,
    read_dsn,
    has_nonblocking_send=True,
    layouts={SYMFONY_LAYOUT: None},
    network_access=NetworkAccess({"queue_type"}, {"amqps": "cacert"}),
)
