"""The objects on the channel between a worker and its suspect process."""

import enum
from typing import NamedTuple

from stampbus.events import MessageEvent
from stampbus.transports.keyed.base import KeyedDelivery

SUSPECT_ROLE = "suspect"


class RunRequest(NamedTuple):
    transport_name: str
    delivery_id: str
    payload: bytes
    is_circuit_closed: bool
    key_lease: str | None
    """The receipt of a keyed delivery."""


class StopRequest:
    pass


class Progress(enum.Enum):
    READY = enum.auto()
    FETCHED = enum.auto()
    SETTLED = enum.auto()
    RELEASED = enum.auto()


class Report(NamedTuple):
    """From the child. The counts are the increase of its `AttemptCounts` since the previous report."""

    subject: Progress | MessageEvent | KeyedDelivery
    """A keyed delivery precedes its SETTLED, and says how the parent must complete it."""
    finished_count: int
    failed_count: int
    requeued_count: int
