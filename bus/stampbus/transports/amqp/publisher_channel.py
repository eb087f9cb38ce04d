"""A channel in confirm mode."""

from collections.abc import Callable, Sequence
from typing import Any

from pika import BasicProperties, spec
from pika.channel import Channel as PikaChannel

from stampbus.transports.amqp.channel import Channel
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.message_format import Publication, Route
from stampbus.transports.amqp.reply import Reply


class PublisherChannel(Channel):
    """Publishes one batch at a time. Its state belongs to the I/O thread."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._reply = Reply()
        self._waits_for_unblock = True
        self._published_count = 0
        self._unconfirmed_tags: set[int] = set()
        self._returned: list[Publication] = []

    def open(self, deadline: float) -> None:
        super().open(deadline)
        self.call(self._enable_confirms, deadline)

    def start_publish(self, publications: Sequence[Publication], wait_for_unblock: bool) -> Reply:
        """The result is the list of publications that the broker returned as unroutable."""

        def publish(reply: Reply) -> None:
            self._reply, self._waits_for_unblock, self._returned = reply, wait_for_unblock, []
            first_tag = self._published_count + 1
            self._published_count += len(publications)
            self._unconfirmed_tags = set(range(first_tag, self._published_count + 1))
            for (exchange, routing_key), properties, body, _ in publications:
                self.pika_channel.basic_publish(exchange, routing_key, body, properties, mandatory=True)

        return self.send_request(publish)

    def handle_alarm(self, reason: str) -> None:
        if not self._waits_for_unblock and not self._reply.is_done:
            self._reply.set_error(reason)

    def _enable_confirms(self, channel: PikaChannel, callback: Callable[[Any], None]) -> None:
        channel.add_on_return_callback(self._handle_return)
        channel.confirm_delivery(self._handle_confirm, callback)

    def _handle_return(self, _: PikaChannel, method: Any, properties: BasicProperties, body: bytes) -> None:
        self._returned.append(Publication(Route(method.exchange, method.routing_key), properties, body))

    def _handle_confirm(self, frame: Any) -> None:
        confirm = frame.method
        if isinstance(confirm, spec.Basic.Nack):
            self._reply.set_error(f"{self.connection.name} rejected a message: its queue is full or down")
            return
        if confirm.multiple:
            self._unconfirmed_tags = {tag for tag in self._unconfirmed_tags if tag > confirm.delivery_tag}
        self._unconfirmed_tags.discard(confirm.delivery_tag)
        if not self._unconfirmed_tags:
            self._reply.set_result(self._returned)
