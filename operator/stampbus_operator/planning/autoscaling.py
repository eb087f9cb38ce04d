"""Computes the replica count of a transport. Pure: time and history are arguments.

Scaling up follows the backlog immediately. Scaling down uses the maximum over the last `idleSeconds`, and also the
consumers' utilization, because a stream that is drained as fast as it arrives has no backlog.
"""

from math import ceil
from statistics import fmean
from typing import NamedTuple

from stampbus_operator.api.v1alpha1.transport import ConsumerSpec
from stampbus_operator.planning.latency_scaling import Estimate, compute_latency_replicas, update_estimate

WAKE_AHEAD_SECONDS = 5
"""How long before a delayed message is due its consumer is started."""

TARGET_UTILIZATION = 0.75
_SAMPLE_SECONDS = 0.5
_RECENT_SECONDS = 15
_LATENCY_WINDOW_FRACTION = 0.25
_MIN_LATENCY_WINDOW_SECONDS = 5


class Load(NamedTuple):
    ready: int = 0
    in_flight: int = 0
    next_due: float | None = None
    busy_pods: int = 0
    """Pods that run a handler, or may."""
    occupancy: float = 0
    """The fraction of its concurrency that each pod uses, summed."""
    finished: int = 0
    """Messages finished since the last poll."""
    rate_limited: bool = False
    is_circuit_open: bool = False


class Sample(NamedTuple):
    time: float
    desired_replicas: int
    occupancy: float = 0
    has_throughput: bool = False
    estimate: Estimate | None = None
    """Only with `targetLatencySeconds`."""


History = tuple[Sample, ...]


def compute_replicas(
    policy: ConsumerSpec, replicas: int, load: Load | None, history: History, now: float
) -> tuple[int, History]:
    """Return the replicas to have, and the history for the next call. `load` is None if the broker cannot be read."""
    if load is None:
        return max(replicas, policy.min_replicas), ()

    # With no history, after a restart or an outage, the current replicas are assumed to be needed.
    history = history or (Sample(now, replicas),)
    estimate, target_latency = None, policy.target_latency_seconds
    if target_latency:
        estimate = update_estimate(
            history[-1].estimate or Estimate(now, load.ready + load.in_flight),
            target_latency,
            now,
            ready=load.ready,
            in_flight=load.in_flight,
            occupancy=load.occupancy,
            finished=load.finished,
        )
        # A pod without a message would not help, except one that is kept for a stream.
        useful_replicas = max(replicas, load.ready + load.in_flight)
        desired_replicas = min(compute_latency_replicas(estimate, target_latency), useful_replicas)
    else:
        desired_replicas = ceil(
            (load.ready + load.in_flight) / max(policy.messages_per_replica, policy.pod_concurrency)
        )
    is_due_soon = load.next_due is not None and load.next_due <= WAKE_AHEAD_SECONDS
    desired_replicas = max(desired_replicas, int(is_due_soon or load.finished > 0))
    if load.is_circuit_open:
        # A new pod's breaker is closed, so it would use up more attempts. The last pod stays, to probe.
        desired_replicas = max(1, min(desired_replicas, replicas))
    if load.rate_limited:
        desired_replicas = min(desired_replicas, _compute_rate_limited_replicas(history, now))
    sample = Sample(now, desired_replicas, load.occupancy, load.finished > 0, estimate)
    if now - history[-1].time < _SAMPLE_SECONDS:
        last = history[-1]
        sample = Sample(
            last.time,
            max(last.desired_replicas, sample.desired_replicas),
            sample.occupancy,
            last.has_throughput or sample.has_throughput,
            estimate,
        )
        history = history[:-1]
    history = (*(earlier for earlier in history if now - earlier.time < policy.idle_seconds), sample)

    peak_replicas = max(earlier.desired_replicas for earlier in history)
    if target_latency:
        # The arrival rate already keeps the pods of a stream, so only the last pod waits for all of `idleSeconds`.
        window = max(_MIN_LATENCY_WINDOW_SECONDS, target_latency * _LATENCY_WINDOW_FRACTION)
        recent = (earlier for earlier in history if now - earlier.time < window)
        stabilized_replicas = max(
            min(1, peak_replicas), desired_replicas, *(earlier.desired_replicas for earlier in recent)
        )
    else:
        stabilized_replicas = max(peak_replicas, _compute_utilized_replicas(history))
    target = max(desired_replicas, min(replicas, stabilized_replicas))
    target = min(max(target, policy.min_replicas), policy.max_replicas)
    return max(target, min(replicas, load.busy_pods)), history


def _compute_rate_limited_replicas(history: History, now: float) -> int:
    """Under a rate limit, the backlog is no measure of load. More pods help only if the current ones are busy."""
    recent = [sample.occupancy for sample in history if now - sample.time < _RECENT_SECONDS]
    return max(1, ceil(fmean(recent or [0]) / TARGET_UTILIZATION))


def _compute_utilized_replicas(history: History) -> int:
    # A stream needs headroom for its variance. A long-running handler needs only its own pod.
    utilization = TARGET_UTILIZATION if any(sample.has_throughput for sample in history) else 1
    return ceil(fmean([sample.occupancy for sample in history]) / utilization)
