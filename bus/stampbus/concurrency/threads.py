"""Threads that a worker cannot run without, and the check that they are operating system threads."""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger("stampbus")

_failure_listeners: list[Callable[[BaseException], None]] = []


class MonitoredThread(threading.Thread):
    """A daemon thread. If its target raises, even SystemExit, every running worker of the process fails."""

    def __init__(self, *, target: Callable[[], object], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)

    def run(self) -> None:
        try:
            super().run()
        except BaseException as error:
            report_thread_failure(error)


def report_thread_failure(error: BaseException) -> None:
    """Call on the thread that `error` terminates."""
    for listener in _failure_listeners.copy():
        listener(error)
    logger.critical("The thread %r terminated with an exception", threading.current_thread().name, exc_info=error)


@contextmanager
def listen_for_thread_failures(listener: Callable[[BaseException], None]) -> Iterator[None]:
    _failure_listeners.append(listener)
    try:
        yield
    finally:
        _failure_listeners.remove(listener)


def find_monkey_patcher(*module_names: str) -> str | None:
    """Return "gevent" or "eventlet" if that library has patched one of the standard modules in `module_names`."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    for name in module_names:
        if gevent and gevent.is_module_patched(name):
            return "gevent"
        if eventlet and eventlet.is_monkey_patched("thread" if name == "threading" else name):
            return "eventlet"
    return None
