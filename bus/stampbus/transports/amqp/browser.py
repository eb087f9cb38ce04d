"""Browses queues, and leaves the messages that were not removed as they were."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from enum import Enum, auto

from stampbus.errors import TransportError
from stampbus.transports.amqp.browse_lock import BrowseLock
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.message_format import MessageFormat, get_delivery_count
from stampbus.transports.amqp.pool import Broker, LazyConnection
from stampbus.transports.amqp.publisher import publish_copies, verify_publishing
from stampbus.transports.amqp.reader import MAX_MESSAGES_PER_CHANNEL, Message, QueueReader
from stampbus.transports.amqp.topology import find_queue
from stampbus.transports.base import BATCH_BYTES, Stored, split_into_batches

_MAX_CHUNK_SIZE = 100
_WORK_QUEUE_IDLE_TIMEOUT_SECONDS = 0.5
_STALE_CONSUMER_TIMEOUT_SECONDS = 0.5


class QueueKind(Enum):
    """Decides whether a browsed message is requeued, or replaced by a copy at the back of its queue."""

    WORK = auto()
    """Copied, because a worker counts a requeued message as a crash."""
    CLASSIC = auto()
    """Requeued."""
    QUORUM = auto()
    """Declared by stampbus without a delivery limit. Requeued, unless a policy sets one."""
    SHARED_CLASSIC = auto()
    """Copied, because PHP counts a requeued message as a failed attempt and finally discards it."""
    UNKNOWN = auto()
    """Copied, and never requeued on purpose, because it may have a delivery limit."""


class _QueueCursor:
    """The position of a browser in one queue."""

    def __init__(
        self,
        broker: Broker,
        connection: Connection,
        lock: BrowseLock,
        queue_name: str,
        kind: QueueKind,
        message_format: MessageFormat,
    ) -> None:
        self._broker = broker
        self._queue_name = queue_name
        self._kind = kind
        self._format = message_format
        self._reader = QueueReader(broker, connection, queue_name)
        self._lock = lock
        self._copies_messages = kind not in (QueueKind.CLASSIC, QueueKind.QUORUM)
        self._unread_count = 0
        self._chunk_size = 1
        self._is_last_read_redelivered = False
        self._buffer: deque[Stored] = deque()
        self._page: dict[Stored, None] = {}

    def open(self) -> None:
        if self._kind in (QueueKind.UNKNOWN, QueueKind.SHARED_CLASSIC):
            self._try_copying(verify_publishing, self._broker)
        first_message = self._reader.get_message()
        if self._kind is not QueueKind.WORK and self._wait_for_stale_consumers(1 if first_message else 0):
            self._buffer_messages([first_message] if first_message else [])
            first_message = self._reader.get_message()
        if first_message:
            self._unread_count = first_message.method.message_count
            self._buffer_messages([first_message])
        if self._buffer and self._kind is QueueKind.QUORUM:
            # After an interrupted browse, later messages can have one more delivery than the first.
            delivery_count = get_delivery_count(self._buffer[0].receipt.properties) + 2
            if not self._lock.allows_delivery_count(delivery_count):
                self._try_copying(verify_publishing, self._broker)

    def read_page(self) -> list[Stored]:
        self._restore_page()
        return next(split_into_batches(self._pop_messages()), [])

    def _pop_messages(self) -> Iterator[Stored]:
        """Each message joins the page at once, so that it is restored if a later read fails."""
        while self._buffer or self._read_chunk():
            message = self._buffer.popleft()
            self._page[message] = None
            yield message

    def remove(self, messages: Sequence[Stored]) -> None:
        removed = [message for message in dict.fromkeys(messages) if message in self._page]
        for message in removed:
            del self._page[message]
        # Surplus messages would be missing from the next page, and are requeued instead of copied.
        allow_surplus = self._kind is QueueKind.QUORUM and not self._copies_messages and not self._unread_count
        self._reader.acknowledge([message.receipt for message in removed], allow_surplus=allow_surplus)

    def close(self) -> None:
        """Messages go back behind the unread ones, so a failure queue is read to its end to keep its order."""
        if self._kind is QueueKind.WORK:
            self._unread_count = 0
        while self._copies_messages and self.read_page():
            pass
        requeues_in_order = self._kind is QueueKind.QUORUM
        # A quorum queue delivers requeued messages first, so those that were never delivered can stay unread.
        while requeues_in_order and self._is_last_read_redelivered and self._unread_count:
            self._read_messages(MAX_MESSAGES_PER_CHANNEL, keep_bodies=False)
        self._reader.requeue_all(in_order=requeues_in_order)

    def _try_copying(self, publish: Callable[..., None], *arguments: object) -> None:
        try:
            publish(*arguments)
        except TransportError as error:
            if self._kind is QueueKind.UNKNOWN:
                raise TransportError(
                    f"cannot browse {self._queue_name!r}, which may have a delivery limit, without publishing copies "
                    f"of its messages: {error.reason}"
                ) from None
            # Requeueing loses nothing either, and a broker in a resource alarm must let its queues be emptied.
            self._copies_messages = False
        else:
            self._copies_messages = True

    def _wait_for_stale_consumers(self, own_consumer_count: int) -> bool:
        """Return whether there were any. The broker can release a dead client's lock just before its messages."""
        deadline, has_waited = time.monotonic() + _STALE_CONSUMER_TIMEOUT_SECONDS, False
        while time.monotonic() < deadline:
            counts = find_queue(self._broker, self._queue_name, self._broker.get_deadline())
            if not counts or (counts.consumer_count or 0) <= own_consumer_count:
                break
            has_waited = True
            time.sleep(0.02)
        return has_waited

    def _read_chunk(self) -> bool:
        messages = self._read_messages(self._chunk_size)
        self._buffer_messages(messages)
        return bool(messages)

    def _read_messages(self, max_count: int, *, keep_bodies: bool = True) -> list[Message]:
        if not (count := min(max_count, self._unread_count)):
            return []
        is_work_queue = self._kind is QueueKind.WORK
        idle_timeout = _WORK_QUEUE_IDLE_TIMEOUT_SECONDS if is_work_queue else self._broker.address.timeout
        # Subtracted first, so that `close` does not wait for the messages that an interrupted read received.
        self._unread_count -= count
        messages = self._reader.consume_messages(count, idle_timeout, keep_bodies=keep_bodies)
        # Either another client has taken the rest, or the broker is slow.
        if not messages and (message := self._reader.get_message()):
            messages = [message]
        self._unread_count = self._unread_count + count - len(messages) if messages else 0
        self._is_last_read_redelivered = bool(messages and messages[-1].method.redelivered)
        return messages

    def _buffer_messages(self, messages: Sequence[Message]) -> None:
        for message in messages:
            self._buffer.append(Stored(self._format.decode_message(message.properties, message.body), receipt=message))
            self._is_last_read_redelivered = message.method.redelivered
        largest_size = max((len(message.body) for message in messages), default=0)
        self._chunk_size = min(10 * self._chunk_size, _MAX_CHUNK_SIZE, BATCH_BYTES // (largest_size + 1) + 1)

    def _restore_page(self) -> None:
        if self._copies_messages and self._page:
            payloads = [stored.payload for stored in self._page]
            self._try_copying(publish_copies, self._broker, self._format, self._queue_name, payloads)
            if self._copies_messages:
                self.remove(list(self._page))
        self._page = {}


class AmqpBrowser:
    def __init__(self, cursors: Sequence[_QueueCursor]) -> None:
        self._cursors = cursors

    def pages(self) -> Iterator[list[Stored]]:
        for cursor in self._cursors:
            while page := cursor.read_page():
                yield page

    def remove(self, messages: Sequence[Stored]) -> None:
        for cursor in self._cursors:
            cursor.remove(messages)


@contextmanager
def browse_queues(
    broker: Broker, lock_name: str, queue_kinds: Mapping[str, QueueKind], message_format: MessageFormat
) -> Iterator[AmqpBrowser]:
    """Browse the existing queues `queue_kinds` in order, while holding the lock of the queue `lock_name`."""
    if not queue_kinds:
        yield AmqpBrowser([])
        return
    with closing(LazyConnection(broker.address)) as lazy_connection:
        deadline = broker.get_deadline()
        connection = lazy_connection.get_connection(deadline)
        lock = BrowseLock(broker, connection, lock_name)
        lock.acquire(deadline)
        cursors = []
        try:
            for queue_name, kind in queue_kinds.items():
                cursors.append(_QueueCursor(broker, connection, lock, queue_name, kind, message_format))
                cursors[-1].open()
            yield AmqpBrowser(cursors)
        finally:
            for cursor in cursors:
                # If this fails, closing the connection requeues the messages.
                with suppress(TransportError):
                    cursor.close()
