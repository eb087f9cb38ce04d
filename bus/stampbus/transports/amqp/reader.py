"""Takes messages from a queue without acknowledging them, which is the only way that AMQP offers to read one."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pika import BasicProperties, spec
from pika.channel import Channel as PikaChannel

from stampbus.transports.amqp.channel import MAX_UNBUFFERED_COMMANDS, Channel
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.reply import Reply
from stampbus.transports.amqp.topology import count_ready_messages

# To acknowledge a message, the broker searches all that its channel holds.
MAX_MESSAGES_PER_CHANNEL = 2000

# On 3.x, a quorum queue keeps the order of at most this many messages that one command requeues.
_MAX_MESSAGES_PER_REQUEUE = 32
_REQUEUE_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.002


class Message(NamedTuple):
    channel: "_ReaderChannel"
    method: Any
    properties: BasicProperties
    body: bytes


class _ReaderChannel(Channel):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self.held_tags: dict[int, int] = {}
        """Maps each unsettled delivery tag, in ascending order, to the number of the request that received it."""
        self._request_numbers = itertools.count()
        self._subscriptions: set[int] = set()
        self._surplus_tags: dict[int, int] = {}
        """Like `held_tags`, for the messages that a subscription received after an acknowledgement."""
        self._lowest_unsettled_tag = 1
        self._acknowledged_tags: set[int] = set()
        """Those above `_lowest_unsettled_tag`."""
        self._get_reply = Reply()

    def get_message(self, queue_name: str, deadline: float) -> Message | None:
        def send_get(reply: Reply) -> None:
            self._get_reply = reply
            self.pika_channel.basic_get(queue_name, lambda _, *content: reply.set_result(Message(self, *content)))

        message: Message | None = self.wait_for_reply(self.send_request(send_get), deadline)
        if message:
            self.held_tags[message.method.delivery_tag] = next(self._request_numbers)
        return message

    def consume_messages(self, queue_name: str, count: int, idle_timeout: float, keep_bodies: bool) -> list[Message]:
        """Return `count` messages, or fewer if none arrives for `idle_timeout` seconds."""
        messages: list[Message] = []
        request_number = next(self._request_numbers)

        def subscribe(reply: Reply) -> None:
            def handle_message(_: PikaChannel, method: Any, properties: BasicProperties, body: bytes) -> None:
                if len(messages) == count:
                    self._surplus_tags[method.delivery_tag] = request_number
                    return
                messages.append(Message(self, method, properties, body if keep_bodies else b""))
                if len(messages) == count:
                    reply.set_result()

            self.pika_channel.basic_qos(prefetch_count=count, callback=lambda _: None)
            self.pika_channel.basic_consume(queue_name, handle_message, consumer_tag=f"reader-{request_number}")

        self._subscriptions.add(request_number)
        reply, received_count = self.send_request(subscribe), 0
        while not reply.wait_until_done(idle_timeout) and len(messages) > received_count:
            received_count = len(messages)
        if len(messages) < count:
            self.cancel_subscriptions([request_number])
            reply.set_result()
        # The subscription can outlive this call, and must not keep the bodies in memory.
        received, count = messages.copy(), 0
        messages.clear()
        self.held_tags.update({message.method.delivery_tag: request_number for message in received})
        return received

    def acknowledge_tags(self, tags: list[int]) -> None:
        """Tags are consecutive. `held_tags` lacks those of an interrupted read, which no cumulative ack may cover."""
        self._acknowledged_tags.update(tags)
        while (tag := self._lowest_unsettled_tag) in self._acknowledged_tags:
            self._lowest_unsettled_tag += 1
            self._acknowledged_tags.remove(tag)
        self.send_acks(sorted(tags), self._lowest_unsettled_tag)

    def cancel_subscriptions(self, request_numbers: Iterable[int]) -> None:
        for number in self._subscriptions.intersection(request_numbers):
            deadline = time.monotonic() + self.connection.timeout
            self.call(PikaChannel.basic_cancel, deadline, consumer_tag=f"reader-{number}")
            self._subscriptions.remove(number)

    def stop_reading(self) -> None:
        self.cancel_subscriptions(self._subscriptions)
        self.held_tags.update(self._surplus_tags)

    def split_held_tags(self) -> Iterator[list[int]]:
        """Yield runs of tags that a quorum queue keeps in order when one command requeues them."""
        for _, group in itertools.groupby(self.held_tags, self.held_tags.get):
            while run := list(itertools.islice(group, _MAX_MESSAGES_PER_REQUEUE)):
                yield run

    def _create_pika_channel(self, reply: Reply) -> None:
        super()._create_pika_channel(reply)
        self.pika_channel.add_callback(lambda _: self._get_reply.set_result(), [spec.Basic.GetEmpty], one_shot=False)


class QueueReader:
    """Holds each message that it has read until `acknowledge` or `requeue_all`.

    Subscriptions are cancelled as late as possible: when a node dies, a quorum queue requeues the messages of its
    active subscriptions, but keeps those of cancelled ones until the node restarts or is removed from the cluster.
    """

    def __init__(self, broker: Broker, connection: Connection, queue_name: str) -> None:
        self._broker = broker
        self._connection = connection
        self._queue_name = queue_name
        self._channels: list[_ReaderChannel] = []

    def get_message(self) -> Message | None:
        """Unlike a passive declare, this never reports a quorum queue as empty because it has no leader."""
        return self._get_channel().get_message(self._queue_name, self._broker.get_deadline())

    def consume_messages(self, count: int, idle_timeout: float, *, keep_bodies: bool = True) -> list[Message]:
        return self._get_channel().consume_messages(self._queue_name, count, idle_timeout, keep_bodies)

    def acknowledge(self, messages: Iterable[Message], *, allow_surplus: bool) -> None:
        """With `allow_surplus`, the broker may send other messages in their place, which are held unread."""
        tags_by_channel: dict[_ReaderChannel, list[int]] = {}
        for channel, method, _, _ in messages:
            tags_by_channel.setdefault(channel, []).append(method.delivery_tag)
        for channel, tags in tags_by_channel.items():
            request_numbers = [channel.held_tags.pop(tag) for tag in tags]
            if not allow_surplus:
                channel.cancel_subscriptions(request_numbers)
            channel.acknowledge_tags(tags)
            channel.wait_for_reply(channel.start_round_trip(), self._broker.get_deadline())

    def requeue_all(self, *, in_order: bool) -> None:
        """Return once the messages are ready again, so that the next reader finds all of them.

        A classic queue restores their order by itself. A quorum queue appends them to its earlier requeued messages.
        """
        self._connection.wait_for_ack_commit()
        for channel in self._channels:
            channel.stop_reading()
        if not any(channel.held_tags for channel in self._channels):
            return
        expected_count = self._count_ready_messages()
        for channel in self._channels:
            runs = channel.split_held_tags()
            # The channel would reorder the commands that it buffers.
            while in_order and (next_runs := list(itertools.islice(runs, MAX_UNBUFFERED_COMMANDS))):
                channel.send_requeues([run[-1] for run in next_runs], multiple=True)
                expected_count += sum(map(len, next_runs))
                in_order = self._wait_for_count(expected_count)
            channel.close()
            expected_count += sum(map(len, runs))
        self._wait_for_count(expected_count)

    def _get_channel(self) -> _ReaderChannel:
        for channel in self._channels:
            channel.raise_if_closed()
        if not self._channels or len(self._channels[-1].held_tags) >= MAX_MESSAGES_PER_CHANNEL:
            self._channels.append(_ReaderChannel(self._connection))
            self._channels[-1].open(self._broker.get_deadline())
        return self._channels[-1]

    def _count_ready_messages(self) -> int:
        return count_ready_messages(self._broker, self._queue_name, self._broker.get_deadline())

    def _wait_for_count(self, expected_count: int) -> bool:
        """Return False if the count stops growing, as it does when workers take messages."""
        highest_count, deadline = -1, 0.0
        while (count := self._count_ready_messages()) < expected_count:
            if count > highest_count:
                highest_count, deadline = count, time.monotonic() + _REQUEUE_TIMEOUT_SECONDS
            elif time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
