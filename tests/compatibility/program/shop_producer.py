"""Dispatches a message for each JSON line of stdin, and prints the stamps of the result as a JSON line."""

import json
import sys
from contextlib import ExitStack

from shop import app, build_message, build_stamps, serialize_stamps
from stampbus import DeduplicateStamp, DelayStamp, TransportNamesStamp


def dispatch_message(label, bus="commands", transport=None, delay_seconds=None, unique_key=None, outbox_url=None):
    stamps = build_stamps(label)
    if transport:
        stamps.append(TransportNamesStamp(transport))
    if delay_seconds:
        stamps.append(DelayStamp(delay_seconds * 1000))
    if unique_key:
        stamps.append(DeduplicateStamp(unique_key, ttl=86400))
    with ExitStack() as stack:
        if outbox_url:
            from sqlalchemy import create_engine

            stack.enter_context(app.outbox(stack.enter_context(create_engine(outbox_url).begin())))
        return app.bus(bus).dispatch(build_message(label), *stamps)


for line in sys.stdin:
    print(json.dumps(serialize_stamps(dispatch_message(**json.loads(line)))), flush=True)
