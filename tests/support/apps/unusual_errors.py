"""An app whose handler raises errors that are difficult to serialize or to display."""

import asyncio
from dataclasses import dataclass

from stampbus import App, Envelope, RecoverableError
from stampbus.retry import get_retry_count
from tests.support.event_log import record_event

app = App()


class UnprintableError(Exception):
    def __str__(self):
        raise RuntimeError("__str__ failed")


def create_circular_chain():
    first, second = ValueError("first in cycle"), ValueError("second in cycle")
    first.__cause__, second.__cause__ = second, first
    return first


def create_long_chain():
    error = ValueError("root")
    for _ in range(3000):
        cause, error = error, ValueError("link")
        error.__cause__ = cause
    return error


def recurse_forever():
    return recurse_forever()


def get_configured_password():
    return app.reloader.config.transports["work"].spec.dsn.password


ERRORS = {
    "oversized": (lambda: ValueError("start " + "x" * 1_000_000 + " end"), "ValueError: start xxx"),
    "surrogates": (lambda: ValueError("caf\udce9 \ud800"), "caf\\udce9"),
    "controls": (lambda: ValueError("a\x00b\x1b[2J\r\nERROR forged"), "ValueError: a"),
    "unprintable": (UnprintableError, "UnprintableError"),
    "circular": (create_circular_chain, "first in cycle"),
    "long chain": (create_long_chain, "link"),
    "recursion": (recurse_forever, "RecursionError"),
    "group": (lambda: ExceptionGroup("many", [KeyError(number) for number in range(5000)]), "KeyError: 0"),
    "password": (lambda: ValueError(f"cannot log in with {get_configured_password()}."), "cannot log in"),
    "exit": (lambda: SystemExit(3), "SystemExit: 3"),
    "cancelled": (asyncio.CancelledError, "CancelledError"),
    "stop": (StopIteration, "StopIteration"),
}
"""Maps a name to an error factory and to the text that the stored failure must contain."""


@dataclass(frozen=True)
class Raise:
    number: int
    error: str | None
    forced_retries: int = 0


@app.handler
def raise_error(message: Raise, envelope: Envelope):
    if message.error:
        error = ERRORS[message.error][0]()
        raise RecoverableError(error) if get_retry_count(envelope) < message.forced_retries else error
    record_event("done", envelope)
