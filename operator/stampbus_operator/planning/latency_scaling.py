"""Computes the replicas that hold a target latency, from the backlog and from measured rates. Pure."""

from math import ceil, exp, floor
from typing import NamedTuple

_DEADLINE_FRACTION = 0.7
"""The fraction of the target within which a message is planned to start. The rest absorbs pod start-up and errors."""
_MIN_HORIZON_FRACTION = 0.25
"""Messages that are nearly or already late are planned within this fraction of the target."""
_COST_WINDOW_SECONDS = 60
_MAX_ARRIVAL_GROUPS = 100


class ArrivalGroup(NamedTuple):
    arrived_at: float
    size: int


class Estimate(NamedTuple):
    time: float
    outstanding_count: int = 0
    """Ready and in-flight messages."""
    arrival_rate: float = 0
    busy_seconds: float = 0
    finished_count: float = 0
    """Like `busy_seconds`, an exponentially decaying sum."""
    backlog: tuple[ArrivalGroup, ...] = ()
    """The ready messages, oldest first."""

    @property
    def seconds_per_message(self) -> float:
        """The pod-seconds that a message needs. Until one has finished, it grows with the time spent."""
        return self.busy_seconds / max(self.finished_count, 1)


def update_estimate(
    previous: Estimate, target: float, now: float, *, ready: int, in_flight: int, occupancy: float, finished: int
) -> Estimate:
    elapsed = now - previous.time
    arrived_count = ready + in_flight - previous.outstanding_count + finished
    rate_decay = exp(-elapsed / target)
    # The cost decays only while pods work, so it is still known after an idle period.
    cost_decay = (
        exp(-elapsed / max(_COST_WINDOW_SECONDS, 5 * previous.seconds_per_message)) if occupancy or finished else 1
    )
    return Estimate(
        time=now,
        outstanding_count=ready + in_flight,
        arrival_rate=previous.arrival_rate * rate_decay + arrived_count * (1 - rate_decay) / max(elapsed, 1e-9),
        busy_seconds=previous.busy_seconds * cost_decay + occupancy * elapsed,
        finished_count=previous.finished_count * cost_decay + finished,
        backlog=_update_backlog(previous.backlog, ready, max(0, arrived_count), now, target / _MAX_ARRIVAL_GROUPS),
    )


def compute_latency_replicas(estimate: Estimate, target: float) -> int:
    """Return enough replicas for the arrival rate, and to start each ready message before its deadline."""
    required_rate, position = 0.0, 0
    for group in estimate.backlog:
        position += group.size
        horizon = group.arrived_at + target * _DEADLINE_FRACTION - estimate.time
        required_rate = max(required_rate, position / max(horizon, target * _MIN_HORIZON_FRACTION))
    # The arrival rate is rounded down, because the queue buffers the remainder until a deadline needs another pod.
    stream_replicas = floor(estimate.arrival_rate * estimate.seconds_per_message)
    return max(stream_replicas, ceil(required_rate * estimate.seconds_per_message), min(1, estimate.outstanding_count))


def _update_backlog(
    backlog: tuple[ArrivalGroup, ...], ready: int, arrived_count: int, now: float, resolution: float
) -> tuple[ArrivalGroup, ...]:
    """A queue is FIFO, so the ready messages are the latest `ready` arrivals."""
    groups = list(backlog)
    arrived_count = max(arrived_count, ready - sum(group.size for group in groups))
    if groups and now - groups[-1].arrived_at < resolution:
        groups[-1] = groups[-1]._replace(size=groups[-1].size + arrived_count)
    elif arrived_count:
        groups.append(ArrivalGroup(now, arrived_count))
    remaining: list[ArrivalGroup] = []
    for group in reversed(groups):
        size = ready if len(remaining) == _MAX_ARRIVAL_GROUPS else min(ready, group.size)
        if size:
            remaining.append(group._replace(size=size))
        ready -= size
    return tuple(reversed(remaining))
