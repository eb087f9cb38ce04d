"""A fixture is always restored at the same age, so that the date of a test run has no effect on it."""

import time

FIXTURE_AGE_SECONDS = 4096
"""A power of two, so that a message with this delay waits in exactly one of RabbitMQ's delay queues."""


def compute_time_offset(recorded_at):
    return time.time() - FIXTURE_AGE_SECONDS - recorded_at


def shift_store_value(key, value, time_offset):
    """The value of a `schedule:` key starts with the timestamp of the last tick. Other values hold no timestamp."""
    if "schedule:" not in key:
        return value
    last_tick, remainder = value.split(" ", 1)
    return f"{float(last_tick) + time_offset} {remainder}"
