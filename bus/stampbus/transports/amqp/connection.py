"""One pika connection, and the I/O thread that owns it."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import pika
from pika.adapters.select_connection import IOLoop

from stampbus._internal.formatting import format_error
from stampbus.concurrency.threads import MonitoredThread
from stampbus.errors import TransportError
from stampbus.transports.amqp.address import Address
from stampbus.transports.amqp.pika_workaround import LenientConnection
from stampbus.transports.amqp.reply import Reply

logger = logging.getLogger(__name__)

_NEXT_HOST_DELAY_SECONDS = 0.5
_CLOSE_TIMEOUT_SECONDS = 2


class ConnectionListener(Protocol):
    def handle_close(self, reason: str) -> None: ...

    def handle_alarm(self, reason: str) -> None: ...


class _SocketTrackingLoop(IOLoop):
    """pika can close a connection only by a handshake, which a silent broker never completes."""

    def __init__(self) -> None:
        super().__init__()
        self._descriptors: set[int] = set()

    def add_handler(self, fd: int, handler: Callable[[int, int], None], events: int) -> None:
        self._descriptors.add(fd)
        super().add_handler(fd, handler, events)

    def remove_handler(self, fd: int) -> None:
        self._descriptors.discard(fd)
        super().remove_handler(fd)

    def shut_down_sockets(self) -> None:
        """pika then reads EOF from each socket, and closes it."""
        for descriptor in self._descriptors:
            with suppress(OSError):
                sock = socket.socket(fileno=descriptor)
                try:
                    sock.shutdown(socket.SHUT_RDWR)
                finally:
                    sock.detach()


class Connection:
    """Starts connecting when it is created. Its public methods are thread-safe."""

    pika_connection: pika.SelectConnection
    """Set once `opened` succeeds. Call its methods on the I/O thread only, through `submit`."""

    def __init__(self, address: Address, heartbeat: int) -> None:
        self.name = str(address.dsn)
        self.timeout = address.timeout
        self.opened = Reply()
        self.close_reason: str | None = None
        self.alarm: str | None = None
        """Why the broker has stopped reading from this connection."""
        self.listeners: set[ConnectionListener] = set()
        self.is_read_buffer_full: Callable[[], bool] = lambda: False
        """While it returns True, the socket is read only as often as heartbeats and writes require."""
        self.acks_committed_at = 0.0
        self._address = address
        self._heartbeat = heartbeat
        self._unblocked = Reply()
        self._closed = Reply()
        self._wakeup = threading.Lock()
        self._untried_hosts: list[pika.ConnectionParameters] = []
        self._attempt_count = 0
        self._attempt_errors: list[str] = []
        self._established: list[pika.SelectConnection] = []
        try:
            self._loop = _SocketTrackingLoop()
        except OSError as error:
            raise TransportError(f"cannot connect to {self.name}: {format_error(error)}") from None
        MonitoredThread(target=self._run_loop, name="stampbus-amqp").start()

    @property
    def server_version(self) -> str:
        return str((self.pika_connection.server_properties or {}).get("version"))

    def submit(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the I/O thread."""
        self._loop.add_callback_threadsafe(callback)
        self.resume_reading()

    def resume_reading(self) -> None:
        """Make the I/O thread evaluate `is_read_buffer_full` again."""
        if self._wakeup.locked():
            with suppress(RuntimeError):
                self._wakeup.release()

    def wait_for_unblock(self, timeout: float) -> None:
        """Raise TransportError if a resource alarm lasts longer than `timeout`."""
        if (alarm := self.alarm) and not self._unblocked.wait_until_done(timeout):
            raise TransportError(alarm)

    def wait_for_ack_commit(self) -> None:
        time.sleep(max(0, self.acks_committed_at - time.monotonic()))

    def close(self) -> None:
        """Perform the close handshake, unless the broker is not reading."""
        self.wait_for_ack_commit()
        if self.opened.is_done and not self.close_reason and not self.alarm:
            self.submit(self._start_close_handshake)
            self._closed.wait_until_done(min(_CLOSE_TIMEOUT_SECONDS, self.timeout))
        self.abort("the transport was closed")

    def abort(self, reason: str) -> None:
        """Fail all pending operations with `reason`, and close the socket without a handshake."""
        self.close_reason = self.close_reason or reason
        self.alarm = None
        self.opened.set_error(f"cannot connect to {self._address.dsn}: {reason}")
        for listener in list(self.listeners):
            listener.handle_close(self.close_reason)
        self._unblocked.set_result()
        self._closed.set_result()
        self.submit(self._loop.shut_down_sockets)

    def _run_loop(self) -> None:
        try:
            self._loop.activate_poller()
            self._untried_hosts = self._address.build_parameters(self._heartbeat)
            self._connect_to_next_host()
            while self._attempt_count or not all(connection.is_closed for connection in self._established):
                self._loop.poll()
                if self.is_read_buffer_full():
                    # One iteration reads about 100 KiB, so TCP flow control keeps the rest in the broker.
                    self._wakeup.acquire(timeout=self._heartbeat / 4)
                self._loop.process_timeouts()
        except TransportError as error:
            self.abort(error.reason)
        except Exception as error:
            # pika raises here when it cannot create a socket, for example.
            logger.debug("The I/O thread for %s failed", self.name, exc_info=True)
            self.abort(format_error(error))
            self._loop.shut_down_sockets()
        finally:
            self._loop.close()

    def _connect_to_next_host(self) -> None:
        """Attempts overlap, so that a silent host delays the next one only briefly and a slow host can still win."""
        if self.opened.is_done or not self._untried_hosts:
            return
        self._attempt_count += 1
        LenientConnection.create_connection([self._untried_hosts.pop(0)], self._handle_attempt_result, self._loop)
        delay = min(_NEXT_HOST_DELAY_SECONDS, self.timeout / (4 * len(self._address.dsn.hosts)))
        self._loop.call_later(delay, self._connect_to_next_host)

    def _handle_attempt_result(self, result: object) -> None:
        self._attempt_count -= 1
        if not isinstance(result, pika.SelectConnection):
            self._attempt_errors.append(_format_connect_error(result))
            self._connect_to_next_host()
            if not self._attempt_count and not self.opened.is_done:
                self.abort("; ".join(dict.fromkeys(self._attempt_errors)))
            return
        self._established.append(result)
        if self.opened.is_done:
            result.close()
            return
        self.pika_connection = result
        self.name = f"RabbitMQ at {result.params.host}:{result.params.port}"
        result.add_on_close_callback(lambda _, error: self.abort(f"the connection to {self.name} was lost: {error!r}"))
        result.add_on_connection_blocked_callback(self._handle_blocked)
        result.add_on_connection_unblocked_callback(self._handle_unblocked)
        self.opened.set_result()

    def _handle_blocked(self, _: object, frame: Any) -> None:
        if not self.alarm:
            self._unblocked = Reply()
        self.alarm = alarm = f"{self.name} is blocking publishers: {frame.method.reason!s}"
        for listener in list(self.listeners):
            listener.handle_alarm(alarm)

    def _handle_unblocked(self, *_: object) -> None:
        self.alarm = None
        self._unblocked.set_result()

    def _start_close_handshake(self) -> None:
        if self.pika_connection.is_open:
            self.pika_connection.close()


def _format_connect_error(error: object) -> str:
    """pika wraps the cause in an error for each address, and those in one error for the host."""
    if address_errors := getattr(error, "exceptions", None):
        return "; ".join(dict.fromkeys(map(_format_connect_error, address_errors)))
    cause = getattr(error, "exception", error)
    return format_error(cause) if isinstance(cause, BaseException) else repr(cause)
