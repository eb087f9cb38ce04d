"""The benchmark harness: aggregation, trial order, reruns and failure detection."""

import re
from collections import defaultdict
from dataclasses import replace

import psutil
import pytest

from benchmarks.cases import CASES
from benchmarks.harness import cpu_steal, measurements
from benchmarks.harness.brokers import Sqlite
from benchmarks.harness.runner import Runner
from benchmarks.harness.trial import TrialError, prepare_trial
from benchmarks.libraries.registry import STAMPBUS
from benchmarks.reporting.report import format_markdown
from benchmarks.reporting.results import Result
from benchmarks.workload import Scenario


def find_case(title):
    return next(case for case in CASES if case.title == title)


def run_cases(peers, repeat, cases, retry_budget=0):
    return Runner(
        defaultdict(Sqlite), cpu_steal.CpuStealGuard(retry_budget), re.compile(peers), scale=1, repeat=repeat
    ).run(cases)


def build_drain_result(**peers):
    slow_peers = {name: [1, 1, 1] for name in ("Taskiq", "Dramatiq", "FastStream", "Celery")}
    return Result(find_case("Redis: drain, def"), {"stampbus": [100, 50, 90], **slow_peers, **peers})


def test_ratio_is_median_of_repetitions_against_best_peer():
    result = build_drain_result(Taskiq=[10, 10, 10], Dramatiq=[20, 5, 15])
    assert (result.best_peer, result.ratios, result.ratio, result.is_target_met) == ("Dramatiq", [5, 10, 6], 6, False)
    assert "| 90/s | 15/s (Dramatiq) | 6.00\xd7 | 8\xd7 | **no** | 5.00 to 10.00\xd7 |" in format_markdown([result], {})


def test_ratio_is_inverted_when_lower_is_better():
    assert Result(find_case("Redis: idle latency, p99"), {"stampbus": [2], "Taskiq": [3], "Celery": [8]}).ratio == 1.5


def test_target_is_undecided_when_peer_trial_failed():
    assert build_drain_result().is_target_met is True
    assert build_drain_result(Celery=[1, None, 1]).is_target_met is None


def test_compared_trials_alternate_and_run_once_per_repetition():
    trials = []

    def record_order(trial):
        trials.append(trial)
        return {"rate": len(trials)}

    titles = ["Redis: drain, def", "SQLite: drain, def", "Redis: drain, async def"]
    sync_result, sqlite_result, async_result = run_cases(
        "Taskiq", 2, [replace(find_case(title), measurement=record_order) for title in titles]
    )
    assert sync_result.samples == {"stampbus": [1, 4], "Taskiq": [2, 5]}
    assert async_result.samples == {"stampbus": [3, 6], "Taskiq": [2, 5]}
    assert sqlite_result.samples == {"stampbus": [7, 8]}


def test_iterations_interleave_in_random_order_and_failure_is_isolated():
    iterations = []

    def measure_in_iterations(trial):
        for _ in range(10):
            iterations.append(trial.library.name)
            if trial.library.name == "Celery":
                raise TrialError
            yield
        return {"rate": 1}

    (result,) = run_cases(
        "Taskiq|Celery", 1, [replace(find_case("Redis: dispatch"), measurement=measure_in_iterations)]
    )
    assert result.samples == {"stampbus": [1], "Taskiq": [1], "Celery": [None]}
    iterations.remove("Celery")
    assert set(zip(iterations[::2], iterations[1::2], strict=True)) == {("stampbus", "Taskiq"), ("Taskiq", "stampbus")}


def test_producer_blocks_between_iterations():
    with prepare_trial(STAMPBUS, Scenario("sqlite", 250), Sqlite()) as trial:
        assert [trial.broker.count_messages(trial.scenario) for _ in trial.produce_in_iterations("single")] == [
            20,
            120,
            220,
            250,
        ]


@pytest.mark.parametrize(("retry_budget", "expected"), [(60, ("second", 1, 0)), (0, ("first", 0, 1))])
def test_high_cpu_steal_reruns_trial_within_retry_budget(monkeypatch, retry_budget, expected):
    readings = iter([("first", 0.2), (None, 0.2), (None, 0.0), ("second", 0.01)])
    monkeypatch.setattr(cpu_steal, "_measure_steal_fraction", lambda _: next(readings))
    steal_guard = cpu_steal.CpuStealGuard(retry_budget)
    assert (steal_guard.run_with_retries(None), steal_guard.retried_count, steal_guard.accepted_count) == expected


def test_rerun_preserves_trial_failure(monkeypatch):
    steal_fractions, rates = iter([0.2, 0.0, 0.0]), iter([None, 1])
    monkeypatch.setattr(cpu_steal, "_generate_wakeups", lambda: None)
    monkeypatch.setattr(cpu_steal, "_measure_steal_fraction", lambda function: (function(), next(steal_fractions)))

    def fail_once(trial):
        trial.check_count("messages in the broker", next(rates), 1)
        return {"rate": 1}

    (result,) = run_cases(
        "nobody", 1, [replace(find_case("SQLite: drain, def"), measurement=fail_once)], retry_budget=60
    )
    assert result.samples == {"stampbus": [None]}
    assert list(rates) == []


def test_producer_crash_between_iterations_raises_trial_error():
    with prepare_trial(STAMPBUS, Scenario("sqlite", 250), Sqlite()) as trial:
        iterations = trial.produce_in_iterations("single")
        next(iterations)
        (producer,) = [
            process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(trial.directory.resolve())
        ]
        producer.kill()
        producer.wait()
        with pytest.raises(TrialError, match="the producer did not finish its iteration"):
            next(iterations)


def test_worker_exit_fails_idle_measurement():
    limited_library = replace(STAMPBUS, worker_command=STAMPBUS.worker_command + " --limit=1")
    with (
        prepare_trial(limited_library, Scenario("sqlite", 1), Sqlite()) as trial,
        pytest.raises(TrialError, match="worker exited"),
    ):
        measurements.measure_idle_cpu(trial)
