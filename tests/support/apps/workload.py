"""The app that workers run in fault tests. Its handlers record `started` and `done` in the event log."""

import asyncio
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from stampbus import App, ConcurrencyKeyStamp, Envelope, OrderingKeyStamp, RecoverableError, UnrecoverableError
from stampbus.retry import get_retry_count
from tests.support.event_log import record_event
from tests.support.key_history import record_handler_event

UNBLOCK_FILE = "unblock"

app = App()


@dataclass(frozen=True)
class Quick:
    number: int
    content: object = None


@dataclass(frozen=True)
class Slow:
    number: int
    seconds: float


@dataclass(frozen=True)
class AsyncSlow:
    number: int
    seconds: float
    blocks_the_loop: bool = False


@dataclass(frozen=True)
class Blocked:
    """Its handler blocks until UNBLOCK_FILE exists."""

    number: int


@dataclass(frozen=True)
class Rejected:
    """Its handler raises UnrecoverableError unless UNBLOCK_FILE exists."""

    number: int


@dataclass(frozen=True)
class Flaky:
    """Its handler raises RecoverableError `retries` times, which bypasses `max_retries`."""

    number: int
    retries: int = 1
    error_text: str = "transient error"


@dataclass(frozen=True)
class Poison:
    """Its handler kills the worker with SIGKILL."""

    number: int
    after_seconds: float = 0


@app.handler
def handle_quick(message: Quick, envelope: Envelope):
    record_event("done", envelope)


@app.handler
def handle_slow(message: Slow, envelope: Envelope):
    record_event("started", envelope)
    time.sleep(message.seconds)
    record_event("done", envelope)


@app.handler
async def handle_async_slow(message: AsyncSlow, envelope: Envelope):
    record_event("started", envelope)
    if message.blocks_the_loop:
        time.sleep(message.seconds)
    else:
        await asyncio.sleep(message.seconds)
    record_event("done", envelope)


@app.handler
def handle_blocked(message: Blocked, envelope: Envelope):
    record_event("started", envelope)
    while not Path(UNBLOCK_FILE).exists():
        time.sleep(0.02)
    record_event("done", envelope)


@app.handler
def handle_rejected(message: Rejected, envelope: Envelope):
    record_event("started", envelope)
    if not Path(UNBLOCK_FILE).exists():
        raise UnrecoverableError("the unblock file does not exist")
    record_event("done", envelope)


@app.handler
def handle_flaky(message: Flaky, envelope: Envelope):
    record_event("started", envelope)
    if get_retry_count(envelope) < message.retries:
        raise RecoverableError(message.error_text)
    record_event("done", envelope)


@app.handler
def handle_poison(message: Poison, envelope: Envelope):
    record_event("started", envelope)
    time.sleep(message.after_seconds)
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass(frozen=True)
class Keyed:
    """Its handler raises RecoverableError `retries` times, and records each attempt in the key history."""

    number: int
    ordering_key: str
    concurrency_key: str
    retries: int = 0
    seconds: float = 0

    def wrap(self, limit):
        stamps = OrderingKeyStamp(self.ordering_key), ConcurrencyKeyStamp(self.concurrency_key, limit)
        return Envelope.wrap(self, *stamps)


@app.handler
def handle_keyed(message: Keyed, envelope: Envelope):
    record_handler_event("started", message)
    time.sleep(message.seconds)
    if get_retry_count(envelope) < message.retries:
        record_handler_event("raised", message)
        raise RecoverableError("transient error")
    record_handler_event("done", message)
    record_event("done", envelope)
