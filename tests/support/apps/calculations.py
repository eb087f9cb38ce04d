"""Messages and handlers for jobs, chains and groups."""

import asyncio
import threading
from collections import defaultdict
from dataclasses import dataclass

from stampbus import Envelope, GroupCompletedStamp, UnrecoverableError
from stampbus.retry import get_retry_count


@dataclass(frozen=True)
class Square:
    number: int
    retry_count: int = 0
    padding: str = ""


@dataclass(frozen=True)
class Area:
    value: int
    digest: bytes = b"\xff"


@dataclass(frozen=True)
class Block:
    pass


@dataclass(frozen=True)
class BlockAsync:
    pass


@dataclass(frozen=True)
class Finished:
    padding: str = ""


class Calculator:
    """Registers the handlers on `app`, and records their calls."""

    def __init__(self, app):
        self.numbers = []
        self.rejected_numbers = set()
        self.finished = []
        self.results = []
        self.events = defaultdict(threading.Event)
        started, released, cancelled = (self.events[name] for name in ("started", "released", "cancelled"))

        @app.handler
        def square(message: Square, envelope: Envelope) -> Area:
            self.numbers.append(message.number)
            if message.number in self.rejected_numbers:
                raise UnrecoverableError(f"rejected {message.number}")
            if get_retry_count(envelope) < message.retry_count:
                raise ValueError("transient error")
            return Area(message.number**2)

        @app.handler
        def block(message: Block) -> None:
            started.set()
            assert released.wait(30)

        @app.handler
        async def block_async(message: BlockAsync) -> None:
            started.set()
            try:
                await asyncio.sleep(30)
            except asyncio.CancelledError:
                cancelled.set()
                raise

        @app.handler
        def finish(message: Finished, envelope: Envelope) -> None:
            if stamp := envelope.last(GroupCompletedStamp):
                results = app.get_group(stamp.group_id, result_type=Area).iterate_results()
                self.results.append([area.value for area in results])
            self.finished.append(envelope)
