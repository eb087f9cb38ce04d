"""The connections and channels that all transports of a process share for one broker."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

from stampbus._internal.fork import register_fork_reset
from stampbus.errors import TransportError
from stampbus.transports.amqp.address import Address
from stampbus.transports.amqp.channel import Channel
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.publisher_channel import PublisherChannel

_DEFAULT_HEARTBEAT = 10
_MAX_IDLE_CHANNELS = 256

ChannelT = TypeVar("ChannelT", bound=Channel)


class LazyConnection:
    """Connects on first use, and again after the connection is lost."""

    def __init__(self, address: Address, heartbeat: int = _DEFAULT_HEARTBEAT) -> None:
        self._address = address
        self._heartbeat = heartbeat
        self._lock = threading.RLock()
        self._connection: Connection | None = None
        self._is_closed = False

    def get_connection(self, deadline: float) -> Connection:
        with self._lock:
            if self._is_closed:
                raise TransportError("the transport was closed")
            if self._connection is None or self._connection.close_reason:
                self._connection = Connection(self._address, self._heartbeat)
            connection = self._connection
        if not connection.opened.wait_until_done(deadline - time.monotonic()):
            raise TransportError(f"cannot connect to {self._address.dsn}: no answer in time")
        connection.opened.get_result()
        return connection

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._connection:
            self._connection.close()


class ChannelPool(LazyConnection, Generic[ChannelT]):
    def __init__(self, address: Address, channel_class: type[ChannelT]) -> None:
        super().__init__(address)
        self._channel_class = channel_class
        self._idle_channels: list[ChannelT] = []

    @contextmanager
    def acquire_channel(self, deadline: float) -> Iterator[ChannelT]:
        """One caller uses a channel at a time, so an error that closes the channel affects no other caller."""
        channel = self._pop_idle_channel()
        try:
            if channel is None:
                channel = self._channel_class(self.get_connection(deadline))
                channel.open(deadline)
            yield channel
        except BaseException:
            if channel:
                channel.close()
            raise
        if len(self._idle_channels) < _MAX_IDLE_CHANNELS:
            self._idle_channels.append(channel)
        else:
            channel.close()

    def _pop_idle_channel(self) -> ChannelT | None:
        with suppress(IndexError):
            while not (channel := self._idle_channels.pop()).is_open or channel.connection.close_reason:
                pass
            return channel
        return None


class Broker:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.reference_count = 0
        # During a resource alarm the broker stops reading from any connection that publishes.
        self.publishing = ChannelPool(address, PublisherChannel)
        self.control = ChannelPool(address, Channel)

    def get_deadline(self) -> float:
        return time.monotonic() + self.address.timeout

    def call(self, method: Callable[..., object], deadline: float, **arguments: object) -> Any:
        """Run `Channel.call` on the connection that never publishes. One call takes at most `timeout`."""
        deadline = min(deadline, self.get_deadline())
        with self.control.acquire_channel(deadline) as channel:
            return channel.call(method, deadline, **arguments)

    def close(self) -> None:
        self.publishing.close()
        self.control.close()


class _BrokerRegistry:
    def __init__(self) -> None:
        self._reset()
        # A child process inherits the sockets but not the I/O threads, and must not write to those sockets.
        register_fork_reset(self, _BrokerRegistry._reset)

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self._brokers: dict[Address, Broker] = {}

    def acquire(self, address: Address) -> Broker:
        with self.lock:
            if address not in self._brokers:
                self._brokers[address] = Broker(address)
            broker = self._brokers[address]
            broker.reference_count += 1
            return broker

    def release(self, broker: Broker) -> None:
        with self.lock:
            broker.reference_count -= 1
            if broker.reference_count:
                return
            del self._brokers[broker.address]
        broker.close()


BROKERS = _BrokerRegistry()
