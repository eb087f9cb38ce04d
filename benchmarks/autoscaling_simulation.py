"""Compares targetLatencySeconds with the best fixed messagesPerReplica, in a seeded simulation of the real autoscaler.

python -m benchmarks.autoscaling_simulation
"""

import heapq
import math
import random
from bisect import bisect_right
from typing import NamedTuple

from stampbus_operator.api.v1alpha1.transport import ConsumerSpec
from stampbus_operator.planning.autoscaling import Load, compute_replicas

STARTUP_SECONDS = 4
MAX_REPLICAS = 100
TARGET_SECONDS = {0.01: 30, 10: 60}
"""By handler duration."""

# The offered load, in busy pods, at each second.
SHAPES = {
    "step": [1 if second < 200 else 8 for second in range(600)],
    "spike": [60 if 200 <= second < 210 else 1 for second in range(600)],
    "daily": [4.2 - 4 * math.cos(2 * math.pi * second / 1200) for second in range(1200)],
}


class Outcome(NamedTuple):
    pod_seconds: int
    p99_wait: float


def generate_arrivals(shape, handler_seconds, seed=1):
    generator, arrivals = random.Random(seed), []
    for second, load in enumerate(SHAPES[shape]):
        clock = second
        while (clock := clock + generator.expovariate(load / handler_seconds)) < second + 1:
            arrivals.append(clock)
    return arrivals


def simulate(arrivals, handler_seconds, **settings):
    """Run until every message has started and the replicas are at zero. Idle pods are stopped first."""
    policy = ConsumerSpec(max_replicas=MAX_REPLICAS, **settings)
    pods, history, waits, finish_times = [], (), [], []  # A pod is (time at which it is free, whether it has started).
    now = pod_seconds = finished_count = 0
    while len(waits) < len(arrivals) or pods:
        now += 1
        arrived_count = bisect_right(arrivals, now)
        heapq.heapify(pods)
        while pods and len(waits) < arrived_count and pods[0][0] < now:
            started_at = max(pods[0][0], arrivals[len(waits)])
            waits.append(started_at - arrivals[len(waits)])
            finish_times.append(started_at + handler_seconds)
            heapq.heapreplace(pods, (finish_times[-1], True))
        previous_count, finished_count = finished_count, bisect_right(finish_times, now)
        busy_count = len(waits) - finished_count
        load = Load(
            arrived_count - len(waits), busy_count, None, busy_count, busy_count, finished_count - previous_count
        )
        replicas, history = compute_replicas(policy, len(pods), load, history, now)
        pods.sort(key=lambda pod: (pod[1] and pod[0] > now, pod[1]), reverse=True)
        pods = pods[:replicas] + [(now + STARTUP_SECONDS, False)] * (replicas - len(pods))
        pod_seconds += replicas
    return Outcome(pod_seconds, sorted(waits)[int(len(waits) * 0.99)])


def find_best_fixed_setting(arrivals, handler_seconds, candidate_count=60):
    """Return the messagesPerReplica that holds the target with the fewest pod-seconds, and its outcome.

    The candidates are evenly spaced, up to twice the number of messages that one pod handles within the target.
    """
    target = TARGET_SECONDS[handler_seconds]
    spacing = 2 * target / handler_seconds / candidate_count
    candidates = {max(1, round(spacing * index)) for index in range(1, candidate_count + 1)}
    outcomes = {count: simulate(arrivals, handler_seconds, messages_per_replica=count) for count in candidates}
    return min((item for item in outcomes.items() if item[1].p99_wait <= target), key=lambda item: item[1])


def main():
    print("| Load | Handler | Target | p99 wait | Pod-seconds | Best `messagesPerReplica` | p99 wait | Pod-seconds |")
    for shape in SHAPES:
        for handler_seconds, target in TARGET_SECONDS.items():
            arrivals = generate_arrivals(shape, handler_seconds)
            outcome = simulate(arrivals, handler_seconds, target_latency_seconds=target)
            count, fixed = find_best_fixed_setting(arrivals, handler_seconds)
            print(
                f"| {shape} | {handler_seconds} s | {target} s | {outcome.p99_wait:.0f} s | {outcome.pod_seconds:,} "
                f"| {count:,} | {fixed.p99_wait:.0f} s | {fixed.pod_seconds:,} |"
            )


if __name__ == "__main__":
    main()
