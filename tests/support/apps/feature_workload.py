"""The common workload, with handlers for ticks and batches."""

import os
import signal
from dataclasses import dataclass

from stampbus import Envelope, ScheduledStamp
from tests.support.apps.workload import Quick, app
from tests.support.event_log import record_event


@dataclass(frozen=True)
class Tick:
    pass


@dataclass(frozen=True)
class Row:
    number: int
    kills_worker: bool = False


@app.handler
def handle_tick(message: Tick, envelope: Envelope):
    """Record the tick's due time, in epoch seconds, as the message number."""
    record_event("tick", Envelope(Quick(int(envelope.last(ScheduledStamp).tick.timestamp()))))


@app.middleware
def record_middleware_exit(envelope, call_next):
    envelope = call_next(envelope)
    record_event("passed", envelope)
    return envelope


@app.handler
def handle_rows(envelopes: list[Envelope[Row]]):
    for envelope in envelopes:
        record_event("started", envelope)
        if envelope.message.kills_worker:
            os.kill(os.getpid(), signal.SIGKILL)
    record_event("batch", Envelope(Quick(len(envelopes))))
    for envelope in envelopes:
        record_event("done", envelope)
