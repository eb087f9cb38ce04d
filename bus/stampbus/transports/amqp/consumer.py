"""Receives messages: prefetching, acknowledging and releasing."""

import itertools
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pika import BasicProperties
from pika.channel import Channel as PikaChannel

from stampbus.errors import TransportError
from stampbus.transports.amqp.channel import Channel
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.message_format import MessageFormat
from stampbus.transports.amqp.reply import Reply
from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT, Delivery, split_into_batches

MAX_BUFFERED_BYTES = 2 * BATCH_BYTES

_PREFETCH_TIMEOUT_SECONDS = 0.75
_QUIET_PERIOD_SECONDS = 0.05
_PENDING_DELIVERIES_TIMEOUT_SECONDS = 1
_STALE_AFTER_SECONDS = 5


class Consumer(Channel):
    """A channel that consumes one queue. When it closes, the broker requeues all its unsettled messages.

    A subscription's prefetch count is fixed, so the window grows by adding subscriptions. They are cancelled only to
    release messages. AMQP cannot limit the window in bytes, so the connection stops reading at MAX_BUFFERED_BYTES.
    """

    def __init__(
        self,
        connection: Connection,
        queue_name: str,
        message_format: MessageFormat,
        timeout: float,
        republish: Callable[[list[bytes]], None],
    ) -> None:
        super().__init__(connection)
        self.is_stale = False
        self._queue_name = queue_name
        self._format = message_format
        self._timeout = timeout
        self._republish = republish
        self._id_prefix = f"{secrets.token_hex(4)}-"
        self._tag_numbers = itertools.count()

        # Written by the I/O thread only.
        self._incoming: deque[tuple[Any, BasicProperties, bytes]] = deque()
        self._received_bytes = 0
        self._received_count = 0
        self._last_received_at = 0.0
        self._is_notify_scheduled = False

        # Held while commands are sent, and acquired before `_state`.
        self._command_lock = threading.RLock()
        self._consumer_tags: list[str] = []
        self._window_size = 0
        self._is_cancel_deferred = False

        self._state = threading.Condition()
        self._prefetched: deque[Delivery] = deque()
        self._delivery_tags: dict[Delivery, int] = {}
        """Every unsettled delivery, in the order of its tag."""
        self._outside_window: set[Delivery] = set()
        self._consumed_bytes = 0

        self._typical_size = 1
        self._last_batch_at = time.monotonic()
        self._last_below_limit_at = time.monotonic()
        connection.is_read_buffer_full = self._is_buffer_full

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        self._is_cancel_deferred = False
        self._grow_window(min(limit, BATCH_BYTES // self._typical_size + 1))
        with self._state:
            self._state.wait_for(lambda: self._prefetched or self._incoming or not self.is_open, wait)
            if not self.is_open:
                return []
            now = time.monotonic()
            if not self._is_buffer_full():
                self._last_below_limit_at = now
            batch = self._pop_prefetched(limit)
            # While the buffer is full, more messages wait in the socket and in the broker.
            oldest_time = min(self._prefetched[0].receipt[0], self._last_below_limit_at) if self._prefetched else now
        if batch:
            self._last_batch_at = now
            average_size = sum(len(delivery.payload) for delivery in batch) // len(batch)
            self._typical_size = max(average_size, self._typical_size // 2, 1)
        if now - oldest_time > _PREFETCH_TIMEOUT_SECONDS:
            self.pause()
        elif not batch and self._may_be_stale():
            self.pause()
            self.is_stale = True
            self.close()
        return batch

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        with self._command_lock:
            if self._is_cancel_deferred:
                self._cancel_subscriptions()
            with self._state:
                tags = self._pop_tags(deliveries)
                lowest_unsettled_tag = next(iter(self._delivery_tags.values()), None)
            if tags:
                self.send_acks(tags, lowest_unsettled_tag)
                self._wait_until_read()

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._cancel_subscriptions()
        with self._state:
            unsettled = [delivery for delivery in deliveries if delivery in self._delivery_tags]
        for batch in split_into_batches(unsettled):
            self.settle(self._publish_copies(batch))
        self._requeue(unsettled)

    def pause(self) -> None:
        with self._command_lock:
            # When a node dies, a quorum queue keeps the messages of its cancelled subscriptions until it is back.
            # A full window receives nothing until the next acknowledgement, so the cancellation can wait for that.
            with self._state:
                self._is_cancel_deferred = not (self._count_credit() or self._prefetched or self._incoming)
            if not self._is_cancel_deferred:
                self._cancel_subscriptions()
        while batch := self._pop_prefetched(2 * BATCH_COUNT):
            self.release(batch)

    def handle_close(self, reason: str, code: int = 0) -> None:
        super().handle_close(reason, code)
        self._notify_fetch()

    def _create_pika_channel(self, reply: Reply) -> None:
        super()._create_pika_channel(reply)
        # For example, the queue was deleted.
        self.pika_channel.add_on_cancel_callback(lambda _: self.close("the broker cancelled the consumer"))

    def _handle_message(self, _: PikaChannel, method: Any, properties: BasicProperties, body: bytes) -> None:
        self._incoming.append((method, properties, body))
        self._received_bytes += len(body)
        self._received_count += 1
        if not self._is_notify_scheduled:
            # The callback runs after all the messages of this socket read, so `fetch` receives them as one batch.
            self._is_notify_scheduled = True
            self.connection.pika_connection.ioloop.call_later(0, self._handle_end_of_read)

    def _handle_end_of_read(self) -> None:
        self._is_notify_scheduled = False
        self._last_received_at = time.monotonic()
        self._notify_fetch()

    def _notify_fetch(self) -> None:
        with self._state:
            self._state.notify_all()

    def _is_buffer_full(self) -> bool:
        return self._received_bytes - self._consumed_bytes > MAX_BUFFERED_BYTES and self.is_open

    def _may_be_stale(self) -> bool:
        """If a quorum queue is deleted and at once declared again, 3.x keeps its consumers but delivers nothing.

        The broker does not report that, and only a new channel ends it.
        """
        is_idle = time.monotonic() - self._last_batch_at > _STALE_AFTER_SECONDS
        return is_idle and not self._delivery_tags and self.connection.server_version.startswith("3.")

    def _decode_incoming(self) -> None:
        decode_message, now = self._format.decode_message, time.monotonic()
        for _ in range(len(self._incoming)):
            method, properties, body = self._incoming.popleft()
            tag, payload = method.delivery_tag, decode_message(properties, body)
            delivery = Delivery(f"{self._id_prefix}{tag}", payload, method.redelivered, (now, len(body)))
            self._delivery_tags[delivery] = tag
            self._prefetched.append(delivery)

    def _pop_prefetched(self, limit: int) -> list[Delivery]:
        with self._state:
            self._decode_incoming()
            deliveries = (self._prefetched.popleft() for _ in range(len(self._prefetched)))
            batch = next(split_into_batches(deliveries, limit), [])
            self._consumed_bytes += sum(delivery.receipt[1] for delivery in batch)
        self.connection.resume_reading()
        return batch

    def _pop_tags(self, deliveries: Sequence[Delivery]) -> list[int]:
        with self._state:
            self._outside_window.difference_update(deliveries)
            return sorted(tag for delivery in deliveries if (tag := self._delivery_tags.pop(delivery, 0)))

    def _count_credit(self) -> int:
        """Return how many more messages can arrive before the next acknowledgement."""
        with self._state:
            return self._window_size - (len(self._delivery_tags) + len(self._incoming) - len(self._outside_window))

    def _grow_window(self, limit: int) -> None:
        with self._state:
            self._decode_incoming()
            shortfall = limit - len(self._prefetched) - (self._window_size - len(self._delivery_tags))
            shortfall -= len(self._outside_window)
        if shortfall <= 0 or self._is_buffer_full():
            return
        with self._command_lock:
            # The first window is exactly `limit`, so that a slow handler leaves nothing to release.
            prefetch_count = max(shortfall + limit - 1, self._window_size // 4) if self._window_size else shortfall
            prefetch_count = min(prefetch_count, 2 * BATCH_COUNT)
            consumer_tag = f"{self._id_prefix}{next(self._tag_numbers)}"
            self.start_call(PikaChannel.basic_qos, prefetch_count=prefetch_count)
            reply = self.start_call(
                PikaChannel.basic_consume,
                queue=self._queue_name,
                on_message_callback=self._handle_message,
                consumer_tag=consumer_tag,
            )
            self._consumer_tags.append(consumer_tag)
            self._window_size += prefetch_count
            self._wait_unless_buffer_full(reply)

    def _wait_unless_buffer_full(self, reply: Reply) -> Any:
        """While the buffer is full, the broker's response is behind messages that are not being read."""
        return self.wait_for_reply(reply, time.monotonic() + self._timeout, self._is_buffer_full)

    def _wait_until_read(self) -> None:
        """Acknowledgements have no response. After a round trip, they survive a crash of this process."""
        if not self._is_buffer_full():
            with suppress(TransportError):
                self._wait_unless_buffer_full(self.start_round_trip())

    def _publish_copies(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Return the deliveries that were copied.

        The broker marks a requeued message as redelivered, which a worker counts as a crash. A copy has no such mark.
        """
        unmarked = [delivery for delivery in deliveries if not delivery.redelivered]
        if unmarked and self.is_open:
            with suppress(TransportError):
                self._republish([delivery.payload for delivery in unmarked])
                return unmarked
        return []

    def _requeue(self, deliveries: Sequence[Delivery]) -> None:
        with self._command_lock:
            if tags := self._pop_tags(deliveries):
                self.send_requeues(tags)
                self._wait_until_read()

    def _cancel_subscriptions(self) -> None:
        # Messages that overflow the buffer are copied at once, but settled only after the cancellation, because an
        # acknowledgement would make the broker send another.
        overflowed: list[Delivery] = []
        copied: list[Delivery] = []

        def wait_for_response(reply: Reply) -> Any:
            while (response := self._wait_unless_buffer_full(reply)) is None:
                batch = self._pop_prefetched(BATCH_COUNT)
                overflowed.extend(batch)
                copied.extend(self._publish_copies(batch))
                for delivery in batch:
                    delivery.payload = b""
            return response

        with self._command_lock, suppress(TransportError):
            self._is_cancel_deferred = False
            if not self._consumer_tags:
                return
            self._wait_for_pending_deliveries(wait_for_response)
            while self._consumer_tags:
                wait_for_response(self.start_call(PikaChannel.basic_cancel, consumer_tag=self._consumer_tags.pop()))
            with self._state:
                self._decode_incoming()
                self._window_size = 0
                self._outside_window = set(self._delivery_tags)
            self._last_below_limit_at = time.monotonic()
            self.settle(copied)
            self._requeue(overflowed)

    def _wait_for_pending_deliveries(self, wait_for_response: Callable[[Reply], Any]) -> None:
        """A quorum queue requeues what is in transit to a cancelled consumer, and marks it as redelivered.

        Nothing is in transit once the window is full, or once the queue is empty and deliveries have stopped.
        """
        deadline = time.monotonic() + _PENDING_DELIVERIES_TIMEOUT_SECONDS
        while self._count_credit() > 0:
            received_count = self._received_count
            counts = wait_for_response(self.start_call(PikaChannel.queue_declare, queue=self._queue_name, passive=True))
            # The messages that the queue had dispatched before it was counted arrive before this response.
            wait_for_response(self.start_round_trip())
            now = time.monotonic()
            is_quiet = received_count == self._received_count and now - self._last_received_at > _QUIET_PERIOD_SECONDS
            if (is_quiet and not counts.message_count) or now > deadline:
                return
            if self._count_credit() > 0:
                time.sleep(_QUIET_PERIOD_SECONDS / 10)
