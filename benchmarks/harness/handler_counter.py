"""The body of every handler. It counts calls, and writes an event file at the first and at the last call."""

import itertools
import json
import os
import time

from benchmarks.workload import Order, Scenario

SCENARIO = Scenario.from_environment()

call_counts = bytearray(SCENARIO.count)
_call_numbers = itertools.count(1)
_last_call_number = SCENARIO.count * SCENARIO.calls_per_message
_latencies: list[float] = []


def record_call(order: Order) -> None:
    if order.sent_at:
        _latencies.append(time.monotonic() - order.sent_at)
    call_counts[order.id] += 1
    call_number = next(_call_numbers)
    if call_number == 1:
        write_event("first", timestamp=time.monotonic(), pid=os.getpid())
    if call_number == _last_call_number:
        write_event(
            "last",
            timestamp=time.monotonic(),
            handled=call_counts.count(SCENARIO.calls_per_message),
            latencies=_latencies,
        )


def write_event(event: str, **data: object) -> None:
    with open(f"{event}.part", "w") as file:
        json.dump(data, file)
    os.replace(f"{event}.part", f"{event}.json")
