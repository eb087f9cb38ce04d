"""Sends an app's scheduled messages, also when it has no consumer.

Running consumers do the same. The schedule's store ensures that each tick is sent once.
"""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from stampbus.config import Config
from stampbus.scheduler import start_scheduler
from stampbus.sending.endpoint import Endpoint
from stampbus_operator.monitors.thread_starter import start_in_background


class _Snapshot(NamedTuple):
    config: Config
    endpoints: Mapping[str, Endpoint]


def start_schedules(config: Config, endpoints: Mapping[str, Endpoint]) -> Callable[[], None]:
    """Return a stop function. Each transport has a thread, so an unresponsive broker delays no other's ticks."""
    stop_requested = threading.Event()
    # A transport without schedules may have had some, and their removal must be recorded.
    for transport in config.work_transports:
        start = partial(start_scheduler, lambda: _Snapshot(config, endpoints), [transport], stop_requested)
        start_in_background(start, stop_requested)
    return stop_requested.set
