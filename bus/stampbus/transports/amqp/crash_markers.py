"""Markers that show that a worker died while it was running an isolated message.

A marker is an exchange, because every node of a cluster stores every exchange.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from pika import spec
from pika.channel import Channel as PikaChannel

from stampbus.errors import TransportError
from stampbus.transports.amqp.channel import Channel
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.reply import ChannelError
from stampbus.transports.amqp.topology import (
    Exchange,
    QueueUnavailableError,
    declare_exchange,
    find_optional_queue,
    has_exchange,
)
from stampbus.transports.store import CompareAndSetResult

_PREFIX = "stampbus.flag."
_SET_VALUE = "1"
_POLL_SECONDS = 0.1

# The broker also redelivers the message of a live worker that lost its connection. That worker has this long to
# delete its marker.
GRACE_SECONDS = 2


class CrashMarkers:
    """A store for the values "" and "1". A swap always ends at `new`, and reading a marker deletes it."""

    def __init__(self, broker: Broker, get_consumer: Callable[[], Channel | None]) -> None:
        self._broker = broker
        self._get_consumer = get_consumer
        self._undeleted_names: set[str] = set()
        self._running_names: set[str] = set()

    def compare_and_set(self, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        name = _PREFIX + key
        if new == expected:
            value = _SET_VALUE if self._consume_marker(name) else ""
            return CompareAndSetResult(value == expected, value, time.time())
        if new:
            self._create_marker(name)
        else:
            self._running_names.discard(name)
            self._delete_marker(name)
        return CompareAndSetResult(True, new, time.time())

    def close(self) -> None:
        self._undeleted_names.clear()

    def _create_marker(self, name: str) -> None:
        self._running_names.add(name)
        self._undeleted_names.add(name)
        arguments = (name, self._get_consumer())
        try:
            declare_exchange(self._broker, Exchange(name, "fanout"), self._broker.get_deadline())
        finally:
            threading.Thread(
                target=self._watch_marker, args=arguments, name="stampbus-amqp-marker", daemon=True
            ).start()

    def _watch_marker(self, name: str, consumer: Channel | None) -> None:
        """Delete the marker if this process outlives the lease, or if the first attempt to delete it failed."""
        time.sleep(_POLL_SECONDS)
        while name in self._undeleted_names:
            if name not in self._running_names or (consumer and not consumer.is_open):
                with suppress(TransportError):
                    self._delete_marker(name)
            time.sleep(_POLL_SECONDS)

    def _delete_marker(self, name: str) -> None:
        try:
            self._broker.call(PikaChannel.exchange_delete, self._broker.get_deadline(), exchange=name)
        except ChannelError:
            self._undeleted_names.discard(name)
            raise
        self._undeleted_names.discard(name)

    def _consume_marker(self, name: str) -> bool:
        """Raise only if this user may not configure markers, so that their absence proves nothing."""
        try:
            grace_end = time.monotonic() + GRACE_SECONDS
            while (is_set := self._has_marker(name)) and time.monotonic() < grace_end:
                time.sleep(_POLL_SECONDS)
            self._delete_marker(name)
        except TransportError as error:
            if isinstance(error, ChannelError) and error.code == spec.ACCESS_REFUSED:
                raise
            # If the message does crash its worker, the next crash counts as a failed attempt.
            return False
        return is_set

    def _has_marker(self, name: str) -> bool:
        deadline = self._broker.get_deadline()
        with suppress(QueueUnavailableError):
            # In version 1 of the topology, a marker is a classic queue that expires.
            return has_exchange(self._broker, name, deadline) or bool(find_optional_queue(self._broker, name, deadline))
        return False
