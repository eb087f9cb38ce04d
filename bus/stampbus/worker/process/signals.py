"""The first stop request starts a clean shutdown. A second one ends the process, and its messages are redelivered."""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stampbus.concurrency.threads import MonitoredThread

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_DUPLICATE_SECONDS = 0.5
"""Signals within this interval are one request. A launcher such as `uv run` forwards its process group's signals."""

_is_handling_signals = False


class StopRequest:
    """Calls `stop` at the first signal, and `force_exit` at a later one that is not a duplicate."""

    def __init__(
        self, stop: Callable[[], None], force_exit: Callable[[int], None], received_at: float | None = None
    ) -> None:
        self._received_at = received_at
        self._stop, self._force_exit = stop, force_exit

    def receive_signal(self, number: int) -> None:
        if self._received_at is None:
            self._received_at = time.monotonic()
            self._stop()
        elif time.monotonic() - self._received_at > _DUPLICATE_SECONDS:
            self._force_exit(number)

    def wait_for_duplicates(self) -> None:
        if self._received_at is not None:
            time.sleep(max(0, self._received_at + _DUPLICATE_SECONDS - time.monotonic()))


@contextmanager
def handle_stop_signals(stop: Callable[[], None], force_exit: Callable[[int], None] | None = None) -> Iterator[None]:
    """`stop` may be called more than once, from a signal handler or from another thread.

    A second request calls `force_exit` with the signal number. Without that, the signal has its default action.
    """
    global _is_handling_signals
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_thread_id, is_repeated = threading.get_ident(), threading.Event()

    def forward_to_main_thread(number: int) -> None:
        if not is_repeated.is_set():
            is_repeated.set()
            signal.pthread_kill(main_thread_id, number)

    def handle_signal(number: int, _: object) -> None:
        stop()
        if is_repeated.is_set():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    # Python runs a handler only when the main thread next runs bytecode, which it may not do for hours.
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    request = StopRequest(stop, force_exit or forward_to_main_thread)
    MonitoredThread(target=lambda: _read_signals(reader, request), name="stampbus-signals").start()
    previous_descriptor = signal.set_wakeup_fd(writer.fileno())
    previous_handlers = {number: signal.signal(number, handle_signal) for number in STOP_SIGNALS}
    _is_handling_signals = True
    try:
        yield
    finally:
        request.wait_for_duplicates()  # They must not reach the previous handlers, which may end the process.
        _is_handling_signals = False
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_descriptor)
        writer.shutdown(socket.SHUT_WR)
        writer.close()


def _read_signals(reader: socket.socket, request: StopRequest) -> None:
    with reader:
        while received := reader.recv(1):
            if received[0] in STOP_SIGNALS:
                request.receive_signal(received[0])


def _reset_after_fork() -> None:
    """A process that a handler forks must end on its own signals, and not pass them to the worker."""
    global _is_handling_signals
    if _is_handling_signals:
        _is_handling_signals = False
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_reset_after_fork)
