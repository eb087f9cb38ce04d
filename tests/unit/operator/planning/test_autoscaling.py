import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import autoscaling_simulation as simulation
from stampbus_operator.api.v1alpha1.transport import ConsumerSpec
from stampbus_operator.planning.autoscaling import Load, compute_replicas

POLICY = ConsumerSpec()
STARTUP_SECONDS = 3


def replay_loads(loads, policy=POLICY, replicas=0):
    """The replicas after each load, a second apart."""
    history, decided = (), []
    for second, load in enumerate(loads):
        replicas, history = compute_replicas(policy, replicas, load, history, second)
        decided.append(replicas)
    return decided


def load_recording(shape):
    """One real worker with a 20 ms handler on Redis, read each second: ready, in flight, held by it, and finished."""
    rows = json.loads(Path(__file__).with_name("recorded_load.json").read_text())[shape]
    return [
        Load(ready, in_flight, busy_pods=min(1, held), occupancy=min(1, held), finished=finished)
        for ready, in_flight, held, finished in rows
    ]


def simulate_arrivals(rate_at, seconds, handling=0.1, limit=None, seed=1):
    """Random arrivals served by pods that are slow to start. Returns the replicas and the backlog at each second."""
    generator = random.Random(seed)
    next_allowed_at = 0
    free_at, waiting, history, replicas_seen, backlog_seen = [], [], (), [], []
    for now in range(1, seconds + 1):
        clock = now - 1
        while rate_at(now) and (clock := clock + generator.expovariate(rate_at(now))) < now:
            waiting.append(clock)
        started = 0
        while free_at and started < len(waiting) and min(free_at) < now:
            pod = free_at.index(min(free_at))
            start = max(free_at[pod], waiting[started], next_allowed_at)
            if start >= now:
                break
            free_at[pod], next_allowed_at = start + handling, start + 1 / limit if limit else 0
            started += 1
        del waiting[:started]
        busy = sum(now < timestamp <= now + handling for timestamp in free_at)
        load = Load(len(waiting), busy, busy_pods=busy, occupancy=busy, finished=started, rate_limited=bool(limit))
        replicas, history = compute_replicas(POLICY, len(free_at), load, history, now)
        free_at = sorted(free_at, reverse=True)[:replicas] + [now + STARTUP_SECONDS] * (replicas - len(free_at))
        replicas_seen.append(replicas)
        backlog_seen.append(len(waiting))
    return replicas_seen, backlog_seen


@pytest.mark.parametrize(
    ("load", "replicas"),
    [(Load(), 0), (Load(1), 1), (Load(20), 1), (Load(20, 1), 2), (Load(0, 45), 3), (Load(10**9), 10)],
)
def test_replicas_follow_ready_and_in_flight_counts(load, replicas):
    assert replay_loads([load]) == [replicas]


def test_messages_per_replica_is_at_least_concurrency():
    assert replay_loads([Load(150)], ConsumerSpec(concurrency=100)) == [2]


def test_scales_up_before_delayed_message_is_due():
    assert replay_loads([Load(next_due=seconds) for seconds in (600, 6, 5)]) == [0, 0, 1]
    assert replay_loads([Load(next_due=600)] * 61, replicas=1)[-1] == 0


def test_broker_outage_restarts_stabilization_window():
    decided = replay_loads([Load(100), *[None] * 500, *[Load()] * 61])
    assert decided == [5] * 561 + [0]


def test_transient_zero_depth_does_not_scale_down():
    assert set(replay_loads([Load(100), *[Load()] * 20] * 10)) == {5}


def test_long_handler_keeps_one_replica():
    assert replay_loads([Load(0, 1, busy_pods=1, occupancy=1)] * 200, replicas=6)[-1] == 1


def test_lower_max_replicas_keeps_busy_pods():
    assert replay_loads([Load(500, 4, busy_pods=4)], ConsumerSpec(max_replicas=2), replicas=10) == [4]


def test_burst_scales_to_max_then_zero():
    replicas, backlog = simulate_arrivals(lambda now: 3000 if now == 5 else 0, 200)
    assert replicas[3:5] == [0, 10]
    assert replicas[4:] == sorted(replicas[4:], reverse=True)
    assert (backlog[50], replicas[-1]) == (0, 0)


def test_replicas_follow_ramp():
    replicas, backlog = simulate_arrivals(lambda now: max(0, 60 - abs(now - 400) * 0.15), 900)
    assert replicas[100] < replicas[400] > replicas[750] > replicas[-1] == 0
    assert max(backlog) < 200


@pytest.mark.parametrize("rate", [0.3, 4, 11, 25, 48])
def test_steady_stream_does_not_flap(rate):
    replicas, _ = simulate_arrivals(lambda _: rate, 900)
    settled = replicas[200:]
    assert min(settled) > rate * 0.1
    assert sum(after > before for before, after in pairwise(settled)) == 0
    assert settled[-1] <= rate * 0.1 / 0.6 + 1


@pytest.mark.parametrize(("limit", "min_replicas", "max_replicas"), [(1.3, 1, 1), (33, 4, 6)])
def test_rate_limit_caps_replicas(limit, min_replicas, max_replicas):
    replicas, _ = simulate_arrivals(lambda now: 20_000 if now == 1 else 0, 300, limit=limit)
    assert min_replicas <= min(replicas[100:]) <= max(replicas) <= max_replicas


@pytest.mark.parametrize("shape", ["burst", "ramp"])
def test_recorded_peak_scales_monotonically(shape):
    replicas = replay_loads(load_recording(shape), ConsumerSpec(idle_seconds=20))
    peak = replicas.index(max(replicas))
    assert replicas[: peak + 1] == sorted(replicas[: peak + 1])
    assert replicas[peak:] == sorted(replicas[peak:], reverse=True)
    assert (replicas[peak], replicas[-1]) == (10, 0)


def test_recorded_steady_stream_keeps_one_replica():
    stream = load_recording("steady")
    assert sum(load.ready + load.in_flight == 0 for load in stream) > len(stream) / 2
    assert set(replay_loads(stream, ConsumerSpec(idle_seconds=20))) == {1}


loads = st.builds(
    Load,
    ready=st.integers(0, 500),
    in_flight=st.integers(0, 50),
    next_due=st.none() | st.floats(0, 100),
    busy_pods=st.integers(0, 12),
    occupancy=st.floats(0, 12),
    finished=st.integers(0, 5),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.none() | loads, st.floats(0, 5)), max_size=30), st.integers(0, 3), st.integers(3, 8))
def test_replicas_stay_within_bounds_and_keep_busy_pods(steps, min_replicas, max_replicas):
    policy = ConsumerSpec(min_replicas=min_replicas, max_replicas=max_replicas, idle_seconds=3)
    replicas, history, now = min_replicas, (), 0
    for load, elapsed in steps:
        before, now = replicas, now + elapsed
        replicas, history = compute_replicas(policy, before, load, history, now)
        assert min_replicas <= replicas <= max_replicas
        assert len(history) <= 7
        if load is None:
            assert replicas == before
        else:
            assert replicas >= max(min(before, load.busy_pods), min(1, load.ready + load.in_flight))


@pytest.mark.parametrize(("shape", "handler_seconds"), [("step", 10), ("spike", 10), ("daily", 10), ("spike", 0.01)])
def test_target_latency_is_held_with_fewer_pod_seconds_than_best_fixed_setting(shape, handler_seconds):
    arrivals, target = simulation.generate_arrivals(shape, handler_seconds), simulation.TARGET_SECONDS[handler_seconds]
    outcome = simulation.simulate(arrivals, handler_seconds, target_latency_seconds=target)
    assert outcome.p99_wait <= target
    _, fixed = simulation.find_best_fixed_setting(arrivals, handler_seconds, candidate_count=12)
    assert outcome.pod_seconds < fixed.pod_seconds


def test_target_latency_starts_no_more_pods_than_messages():
    loads = [Load(1, 1, busy_pods=1, occupancy=1)] * 600
    assert max(replay_loads(loads, ConsumerSpec(target_latency_seconds=10), replicas=1)) == 2
