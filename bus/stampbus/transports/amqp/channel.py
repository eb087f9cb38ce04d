"""A pika channel, for callers outside its I/O thread."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pika.channel import Channel as PikaChannel
from pika.exceptions import ChannelClosedByBroker

from stampbus._internal.formatting import format_error
from stampbus.errors import TransportError
from stampbus.transports.amqp.connection import Connection
from stampbus.transports.amqp.reply import Reply

_POLL_SECONDS = 0.02

# While a quorum queue has 32 uncommitted commands from a channel, the channel buffers further acknowledgements, and
# discards them if it closes. AMQP does not report when that buffer is empty.
MAX_UNBUFFERED_COMMANDS = 16
_ACK_COMMIT_SECONDS = 0.3


class Channel:
    """Its methods are thread-safe. A request that times out closes it, since the response could still arrive."""

    pika_channel: PikaChannel
    """Use on the I/O thread only."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._close_error: tuple[str, int] | None = None
        self._pending_replies: set[Reply] = set()

    @property
    def is_open(self) -> bool:
        return self._close_error is None

    def open(self, deadline: float) -> None:
        self.connection.listeners.add(self)
        if reason := self.connection.close_reason:
            self.handle_close(reason)
        self.wait_for_reply(self.send_request(self._create_pika_channel), deadline)

    def close(self, reason: str = "the channel was closed") -> None:
        """The broker requeues the channel's unacknowledged messages. Does not wait for that."""
        if self.is_open:
            self.handle_close(reason)
            self.connection.submit(self._close_pika_channel)

    def call(self, method: Callable[..., object], deadline: float, **arguments: object) -> Any:
        """Call a synchronous `method` of pika's Channel class, and return the broker's response."""
        return self.wait_for_reply(self.start_call(method, **arguments), deadline)

    def start_call(self, method: Callable[..., object], **arguments: object) -> Reply:
        return self.send_request(
            lambda reply: method(self.pika_channel, callback=lambda frame: reply.set_result(frame.method), **arguments)
        )

    def send_request(self, request: Callable[[Reply], object]) -> Reply:
        """Run `request` on the I/O thread. The reply that it receives fails if the channel closes first."""
        reply = Reply()

        def run_request() -> None:
            # Set before the check, so that a caller who closes the channel and then reads False can rely on it.
            reply.is_request_sent = True
            if not self.is_open:
                reply.is_request_sent = False
                return
            try:
                request(reply)
            except Exception as error:
                self.close(f"a request to {self.connection.name} failed: {format_error(error)}")

        self._pending_replies.difference_update([pending for pending in list(self._pending_replies) if pending.is_done])
        self._pending_replies.add(reply)
        if self._close_error:
            reply.set_error(*self._close_error)
        else:
            self.connection.submit(run_request)
        return reply

    def wait_for_reply(self, reply: Reply, deadline: float, stop_when: Callable[[], bool] | None = None) -> Any:
        """Return the result of `reply`, or None as soon as `stop_when` returns True."""
        connection = self.connection
        received_bytes, start_time = connection.pika_connection.bytes_received, time.monotonic()
        try:
            while stop_when and time.monotonic() < deadline and not reply.wait_until_done(_POLL_SECONDS):
                if stop_when():
                    return None
            is_done = reply.wait_until_done(deadline - time.monotonic())
        except BaseException:
            self.close("the caller was interrupted")
            raise
        if not is_done:
            reason = connection.alarm or f"{connection.name} did not answer in time"
            self.close(reason)
            reply.set_error(reason)
            is_silent = connection.pika_connection.bytes_received == received_bytes
            if is_silent and not connection.alarm and deadline - start_time > connection.timeout / 2:
                connection.abort(reason)
        return reply.get_result()

    def start_round_trip(self) -> Reply:
        """The reply shows that the broker has read all earlier commands. Resets the prefetch count of new consumers."""
        return self.start_call(PikaChannel.basic_qos, prefetch_count=1)

    def send_acks(self, tags: Sequence[int], lowest_unsettled_tag: int | None) -> None:
        """Acknowledge the sorted `tags`. Those below `lowest_unsettled_tag` take a single command."""
        single_tags = [tag for tag in tags if lowest_unsettled_tag is not None and tag > lowest_unsettled_tag]
        commands = [(tag, False) for tag in single_tags]
        if prefix_length := len(tags) - len(single_tags):
            commands.insert(0, (tags[prefix_length - 1], True))
        self._send_commands(PikaChannel.basic_ack, commands)

    def send_requeues(self, tags: Sequence[int], *, multiple: bool = False) -> None:
        self._send_commands(PikaChannel.basic_nack, [(tag, multiple) for tag in tags])

    def raise_if_closed(self) -> None:
        if self._close_error:
            raise TransportError(self._close_error[0])

    def handle_close(self, reason: str, code: int = 0) -> None:
        self._close_error = self._close_error or (reason, code)
        self.connection.listeners.discard(self)
        for reply in list(self._pending_replies):
            reply.set_error(*self._close_error)

    def handle_alarm(self, reason: str) -> None:
        """Called on the I/O thread when the broker blocks the connection."""

    def _send_commands(
        self, method: Callable[[PikaChannel, int, bool], None], commands: list[tuple[int, bool]]
    ) -> None:
        def send(reply: Reply) -> None:
            for tag, multiple in commands:
                method(self.pika_channel, tag, multiple)
            reply.set_result()

        self.send_request(send)
        if len(commands) > MAX_UNBUFFERED_COMMANDS:
            self.connection.acks_committed_at = time.monotonic() + _ACK_COMMIT_SECONDS

    def _create_pika_channel(self, reply: Reply) -> None:
        self.pika_channel = self.connection.pika_connection.channel(on_open_callback=reply.set_result)
        self.pika_channel.add_on_close_callback(self._handle_pika_close)

    def _close_pika_channel(self) -> None:
        channel = getattr(self, "pika_channel", None)
        if channel is not None and not (channel.is_closing or channel.is_closed):
            channel.close()

    def _handle_pika_close(self, _: PikaChannel, error: Exception) -> None:
        if isinstance(error, ChannelClosedByBroker):
            self.handle_close(f"{self.connection.name} refused: {error.reply_text}", error.reply_code)
            return
        reason = f"the connection to {self.connection.name} was lost: {error!r}"
        if self.connection.pika_connection.is_closed:
            # pika reports the channels first, and their callers must not send again on this connection.
            self.connection.abort(reason)
        self.handle_close(reason)
