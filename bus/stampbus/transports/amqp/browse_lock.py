"""A lock that lets one client at a time browse a queue, since each hides the messages that it holds from the others.

The holder is the single active consumer of the quorum queue `<queue_name>.browsers`. The broker activates the next
consumer when the holder's connection or node is lost. AMQP does not tell a consumer that it is active, so the queue
holds a token message, which only the active consumer receives.
"""

import queue
import time
from contextlib import suppress
from typing import Any

from pika import BasicProperties, spec
from pika.channel import Channel as PikaChannel

from stampbus.errors import TransportError
from stampbus.transports.amqp.channel import Channel
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.message_format import MessageFormat, get_delivery_count
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.publisher import publish_copies
from stampbus.transports.amqp.reply import ChannelError, Reply
from stampbus.transports.amqp.topology import QUORUM_ARGUMENTS, Queue, declare_resources, find_queue

_POLL_SECONDS = 0.5
_TOKEN_TIMEOUT_SECONDS = 1
_MAX_TOKEN_REQUEUES = 50


def get_lock_queue(queue_name: str) -> Queue:
    # The holder keeps the token unacknowledged for as long as it browses.
    arguments = {"x-single-active-consumer": True, "x-consumer-timeout": 2**31 - 1}
    return Queue(f"{queue_name}.browsers", QUORUM_ARGUMENTS | arguments)


class BrowseLock:
    """Closing `connection` releases it."""

    def __init__(self, broker: Broker, connection: Connection, queue_name: str) -> None:
        self._broker = broker
        self._connection = connection
        self._queue_name = queue_name
        self._lock_queue = get_lock_queue(queue_name)
        self._channel = Channel(connection)
        self._is_token_missing = False
        self._token_tag: int | None = None
        self._first_token = Reply()
        self._token_delivery_counts: queue.SimpleQueue[int] = queue.SimpleQueue()

    def acquire(self, deadline: float) -> None:
        try:
            self._subscribe(deadline)
            try_acquire = self._wait_for_token
        except ChannelError as error:
            if error.code != spec.ACCESS_REFUSED:
                raise
            self._channel.close()
            try_acquire = self._try_declare_exclusive_queue
        while not try_acquire():
            if time.monotonic() > deadline:
                raise TransportError(f"another client is browsing {self._queue_name!r}. Try again when it has finished")

    def allows_delivery_count(self, delivery_count: int) -> bool:
        """Return whether the token survives `delivery_count` requeues.

        A policy's delivery limit overrides a queue's arguments, and AMQP cannot query it. A policy that matches a
        failure queue is expected to match its lock queue, where it deletes only the token.
        """
        if not self._first_token.is_done:
            return False
        with suppress(queue.Empty):
            for requeue_count in range(_MAX_TOKEN_REQUEUES):
                token_delivery_count = self._token_delivery_counts.get(timeout=_TOKEN_TIMEOUT_SECONDS)
                # A limit that was set since the last requeue takes effect at the next one.
                if requeue_count and token_delivery_count >= delivery_count:
                    return True
                self._channel.send_request(self._requeue_token)
        return False

    def _subscribe(self, deadline: float) -> None:
        name = self._lock_queue.name
        counts = find_queue(self._broker, name, deadline)
        if counts is None:
            declare_resources(self._broker, [self._lock_queue], deadline)
        self._is_token_missing = not (counts and (counts.message_count or counts.consumer_count))
        self._channel.open(deadline)
        self._channel.call(PikaChannel.basic_qos, deadline, prefetch_count=2)
        self._channel.call(PikaChannel.basic_consume, deadline, queue=name, on_message_callback=self._handle_token)

    def _wait_for_token(self) -> bool:
        """A token that does not arrive is held by another client or does not exist. The holder deletes duplicates."""
        if not self._is_token_missing and self._first_token.wait_until_done(_POLL_SECONDS):
            return True
        self._channel.raise_if_closed()
        try:
            publish_copies(self._broker, MessageFormat(), self._lock_queue.name, [b"stampbus browsing token"])
        except TransportError:
            # A broker in a resource alarm must let its queues be emptied, and no other client was active.
            if self._is_token_missing:
                return True
        self._is_token_missing = False
        return self._first_token.is_done

    def _handle_token(self, channel: PikaChannel, method: Any, properties: BasicProperties, body: bytes) -> None:
        if self._token_tag is not None:
            channel.basic_ack(method.delivery_tag)
            return
        self._token_tag = method.delivery_tag
        self._token_delivery_counts.put(get_delivery_count(properties))
        self._first_token.set_result()

    def _requeue_token(self, reply: Reply) -> None:
        # From RabbitMQ 4.3, basic.nack does not count towards a delivery limit.
        self._channel.pika_channel.basic_reject(self._token_tag or 0, requeue=True)
        self._token_tag = None
        reply.set_result()

    def _try_declare_exclusive_queue(self) -> bool:
        """Take the lock of version 1 of the topology, for a user whose permissions cover only that one."""
        channel, deadline = Channel(self._connection), self._broker.get_deadline()
        channel.open(deadline)
        try:
            channel.call(
                PikaChannel.queue_declare,
                deadline,
                queue=f"{self._queue_name}.browsing",
                exclusive=True,
                arguments={"x-queue-type": "classic"},
            )
        except ChannelError as error:
            if error.code == spec.RESOURCE_LOCKED:
                time.sleep(_POLL_SECONDS)
                return False
            raise TransportError(
                f"{error.reason}. Browsing needs permission to configure and read {self._lock_queue.name!r}"
            ) from None
        return True
