"""Delays that the broker implements by itself, in a chain of quorum queues that a whole vhost shares.

A delay is counted in ticks and written in binary into the routing key. Level n has a queue with a TTL of 2**n ticks,
so no message waits behind a longer delay. The level's exchange routes a message into that queue if bit n is set, and
otherwise to the level below, which is also the queue's dead-letter exchange.

Below level 0, the key's first word selects the destination's buffer queue. Dead-lettering from a queue stops while 32
of its messages are rejected or unroutable, so a full or missing destination stalls only its own buffer. The buffer
dead-letters through the default exchange, whose binding survives when a user recreates the destination.
"""

import hashlib
import logging
import math
import time
from collections.abc import Iterator
from contextlib import suppress

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus.errors import TransportError
from stampbus.transports.amqp.message_format import Route
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.reply import ChannelError
from stampbus.transports.amqp.topology import (
    QUORUM_ARGUMENTS,
    Binding,
    Exchange,
    Queue,
    Resource,
    declare_resources,
    find_missing_resource,
    has_exchange,
)

logger = logging.getLogger(__name__)

TICK_MS = 125

# Version 1 of the topology has no buffers: `_DUE` is bound to each destination, and unroutable messages are parked in
# a classic queue. Its routing keys start with the bare digest of the destination's name.
PARKED_QUEUE_NAME = "stampbus.delay.parked"
ORPHANED_QUEUE_NAME = "stampbus.delay.orphaned"
"""Receives the due messages whose buffer was deleted, so that they do not stall the chain."""

_DUE = Exchange("stampbus.delay.due", "topic", {"alternate-exchange": PARKED_QUEUE_NAME})
_BUFFERS = Exchange("stampbus.delay.buffers", "topic", {"alternate-exchange": ORPHANED_QUEUE_NAME})
_ORPHANED = Exchange(ORPHANED_QUEUE_NAME, "fanout")
_BUFFERED_SUFFIX = "buffered"

# A publisher confirm covers only the first queue on a message's route, so the other levels are checked periodically.
_CHECK_INTERVAL_SECONDS = 10


def _count_ticks(seconds: float) -> int:
    return math.ceil(seconds * 1000 / TICK_MS)


LEVEL_COUNT = _count_ticks(MAX_DELAY_SECONDS).bit_length()


def count_levels(seconds: float) -> int:
    if not seconds * 1000 / TICK_MS <= 2**LEVEL_COUNT - 1:
        raise TransportError(f"a delay is at most {MAX_DELAY_SECONDS} seconds")
    return _count_ticks(seconds).bit_length()


class DelayChain:
    """The route of delayed messages to the queue `queue_name`."""

    def __init__(self, broker: Broker, queue_name: str) -> None:
        self._broker = broker
        self._destination = Queue(queue_name, {})
        # A queue's name can contain dots and wildcards, and be too long for a routing key.
        self.digest = hashlib.sha256(queue_name.encode()).hexdigest()[:32]
        self._buffer = Queue(
            f"stampbus.delay.buffer.{self.digest}",
            _build_queue_arguments(0, "") | {"x-dead-letter-routing-key": queue_name},
        )
        self._has_buffer = True
        self._checked_level_count = 0
        self._checked_until = -math.inf

    def get_route(self, seconds: float) -> Route:
        bits = f"{_count_ticks(seconds):b}"
        words = [self.digest, *reversed(bits)]
        if self._has_buffer:
            words = [f"to-{self.digest}", *words[1:], _BUFFERED_SUFFIX]
        return Route(_get_level_exchange(len(bits) - 1).name, ".".join(words))

    def is_ready(self, level_count: int, deadline: float) -> bool:
        """Return whether the destination and its buffer exist, and `level_count` levels were checked recently."""
        if level_count > self._checked_level_count or time.monotonic() > self._checked_until:
            return False
        queues = [self._destination, self._buffer] if self._has_buffer else [self._destination]
        return not find_missing_resource(self._broker, queues, deadline)

    def declare(self, level_count: int, deadline: float) -> None:
        resources = [*self._list_buffer_resources(), *_list_level_resources(level_count)]
        declare_resources(self._broker, resources, deadline)
        self._record_check(level_count, has_buffer=True)

    def verify(self, level_count: int, deadline: float) -> None:
        """Raise a TransportError that names the first missing queue or exchange."""
        shared_resources = [self._destination, *_list_level_resources(level_count)]
        missing = find_missing_resource(self._broker, shared_resources, deadline)
        missing_buffer = missing or find_missing_resource(self._broker, self._list_buffer_resources(), deadline)
        if missing or (missing_buffer and not self.bind_version_1(deadline)):
            raise TransportError(
                f"RabbitMQ has no {missing_buffer}, which delayed messages for {self._destination.name!r} need. "
                "Run `stampbus setup`"
            )
        if missing_buffer and self._has_buffer:
            logger.warning(
                "RabbitMQ has no %s for delays to %r. Run `stampbus setup`", missing_buffer, self._destination.name
            )
        self._record_check(level_count, has_buffer=not missing_buffer)

    def bind_version_1(self, deadline: float) -> bool:
        """Return whether the vhost has version 1 of the topology, and if permitted, bind the destination to it."""
        if not has_exchange(self._broker, PARKED_QUEUE_NAME, deadline):
            return False
        with suppress(ChannelError):
            declare_resources(self._broker, [Binding(_DUE, self._destination, f"{self.digest}.#")], deadline)
        return True

    def _record_check(self, level_count: int, *, has_buffer: bool) -> None:
        self._has_buffer = has_buffer
        self._checked_level_count = level_count
        self._checked_until = time.monotonic() + _CHECK_INTERVAL_SECONDS

    def _list_buffer_resources(self) -> list[Resource]:
        orphaned_queue = Queue(ORPHANED_QUEUE_NAME, QUORUM_ARGUMENTS)
        return [
            self._buffer,
            orphaned_queue,
            _ORPHANED,
            _BUFFERS,
            Binding(_ORPHANED, orphaned_queue),
            Binding(_BUFFERS, self._buffer, f"to-{self.digest}.#"),
            Binding(_DUE, _BUFFERS, f"#.{_BUFFERED_SUFFIX}"),
        ]


def _list_level_resources(level_count: int) -> Iterator[Resource]:
    """Lower levels come first, so that a message can enter a level only when its whole route exists."""
    yield _DUE
    for level in range(level_count):
        exchange = _get_level_exchange(level)
        lower_exchange = _get_level_exchange(level - 1) if level else _DUE
        queue = Queue(exchange.name, _build_queue_arguments(TICK_MS << level, lower_exchange.name))
        preceding_words = "*." * (level + 1)
        yield exchange
        yield queue
        yield Binding(exchange, lower_exchange, f"{preceding_words}0.#")
        yield Binding(exchange, queue, f"{preceding_words}1.#")


def _get_level_exchange(level: int) -> Exchange:
    return Exchange(f"stampbus.delay.{level:02}", "topic")


def _build_queue_arguments(ttl_ms: int, dead_letter_exchange: str) -> dict[str, object]:
    return {
        **QUORUM_ARGUMENTS,
        "x-message-ttl": ttl_ms,
        "x-dead-letter-exchange": dead_letter_exchange,
        # The default is at-most-once, to which the broker also falls back under any other overflow behaviour.
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }
