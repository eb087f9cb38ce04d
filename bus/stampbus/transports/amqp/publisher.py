"""Publishes a batch with publisher confirms, and reports what the broker did with it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from pika import spec

from stampbus.errors import TransportError
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.message_format import MessageFormat, Publication, Route
from stampbus.transports.amqp.pool import Broker, ChannelPool
from stampbus.transports.amqp.publisher_channel import PublisherChannel
from stampbus.transports.amqp.reply import ChannelError

_MAX_ATTEMPTS = 3


class UnroutableError(TransportError):
    """No queue received a message."""


def publish_batch(
    broker: Broker,
    publications: Sequence[Publication],
    deadline: float,
    *,
    repair: Callable[[Sequence[Publication]], Sequence[Publication]] | None = None,
    wait_for_unblock: bool = True,
) -> None:
    """Return once a queue has each message.

    `repair` receives the unroutable publications, and returns those to publish in their place.
    With `wait_for_unblock`, a resource alarm is an error only if it lasts until `deadline`.
    """
    batch = _Batch(publications, deadline, wait_for_unblock)
    try:
        batch.publish(broker.publishing)
        for _ in range(_MAX_ATTEMPTS - 1):
            if not batch.unrouted or repair is None:
                break
            batch.unrouted = repair(batch.unrouted)
            batch.publish(broker.publishing)
    except TransportError as error:
        raise TransportError(error.reason, outcome_unknown=batch.may_be_stored) from None
    if batch.unrouted:
        exchange, routing_key = batch.unrouted[0].route
        missing = f"route from the exchange {exchange!r} to a queue" if exchange else f"queue {routing_key!r}"
        raise UnroutableError(f"RabbitMQ has no {missing}. Run `stampbus setup`", outcome_unknown=batch.may_be_stored)


def publish_copies(broker: Broker, message_format: MessageFormat, queue_name: str, payloads: list[bytes]) -> None:
    """Append `payloads` to the queue. Fails at once during a resource alarm, since the caller holds the originals."""
    copies = [message_format.encode_message(payload, queue_name, Route("", queue_name)) for payload in payloads]
    publish_batch(broker, copies, broker.get_deadline(), wait_for_unblock=False)


def verify_publishing(broker: Broker) -> None:
    """Raise TransportError if permissions or a resource alarm prevent publishing. Stores nothing."""
    with suppress(UnroutableError):
        publish_copies(broker, MessageFormat(), "", [b""])
    broker.publishing.get_connection(broker.get_deadline()).wait_for_unblock(0)


class _Batch:
    def __init__(self, publications: Sequence[Publication], deadline: float, wait_for_unblock: bool) -> None:
        self.unrouted = publications
        self.may_be_stored = False
        self._deadline = deadline
        self._wait_for_unblock = wait_for_unblock

    def publish(self, pool: ChannelPool[PublisherChannel]) -> None:
        publications, reply = self.unrouted, None
        connection = pool.get_connection(self._deadline)
        connection.wait_for_unblock(self._deadline - time.monotonic() if self._wait_for_unblock else 0)
        _validate_properties_size(publications, connection)
        try:
            with pool.acquire_channel(self._deadline) as channel:
                reply = channel.start_publish(publications, self._wait_for_unblock)
                self.unrouted = channel.wait_for_reply(reply, self._deadline)
        except ChannelError as error:
            # The broker stops at the first message that it rejects, so it stored none if all had the same defect.
            is_exchange_error = error.code in (spec.NOT_FOUND, spec.ACCESS_REFUSED)
            exchange_count = len({publication.route.exchange for publication in publications})
            self.may_be_stored |= len(publications) > 1 and not (is_exchange_error and exchange_count == 1)
            if error.code != spec.NOT_FOUND:
                raise
        except TransportError:
            self.may_be_stored |= reply is not None and reply.is_request_sent
            raise
        else:
            self.may_be_stored |= len(self.unrouted) < len(publications)


def _validate_properties_size(publications: Sequence[Publication], connection: Connection) -> None:
    # An oversized frame closes the connection, and the broker adds headers to a delayed message.
    max_size = connection.pika_connection.params.frame_max * 7 // 8
    for publication in publications:
        if publication.properties_size > max_size:
            size = publication.properties_size
            raise TransportError(f"a message's headers take {size} bytes, and RabbitMQ allows {max_size}")
