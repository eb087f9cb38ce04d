"""The measurements. Each is the same for every library, and verifies that the workload was completed."""

import json
import statistics
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from subprocess import Popen
from typing import Any

import psutil

from benchmarks.harness.brokers import Redis
from benchmarks.harness.otlp_sink import run_otlp_sink
from benchmarks.harness.trial import Trial

Metrics = dict[str, float]
Iterations = Generator[None, None, Metrics]
"""A measurement that lets the other libraries' trials run at each `yield`."""
Measurement = Callable[[Trial], Metrics | Iterations]

_IDLE_SECONDS = 4
_STARTUP_RUN_COUNT = 3


def measure_drain(trial: Trial) -> Metrics:
    """Measure from the first handler call to the last, on a backlog that is sent before the worker starts."""
    trial.scenario = trial.scenario.scale_counts(trial.library.backlog_fraction)
    trial.produce("fill")
    return _drain_backlog(trial)


def measure_job_drain(trial: Trial) -> Metrics:
    metrics = measure_drain(trial)
    trial.check_count("stored results", Redis.count_results(trial.scenario), trial.scenario.count)
    return metrics


def measure_group(trial: Trial) -> Metrics:
    """Measure from the start of the submission until the callback has read every result, with an idle worker."""
    member_count = trial.scenario.count - 1
    trial.produce("fill", stop=1)
    with trial.start_worker() as worker:
        trial.wait_for_event("first", worker)
        trial.produce("group", start=1)
        completion = trial.wait_for_event("completed", worker)
    trial.check_count("as the sum of the results", completion["total"], sum(range(trial.scenario.count)))
    return {"rate": member_count / (completion["timestamp"] - trial.read_event("submitted")["timestamp"])}


def measure_result_latency(trial: Trial) -> Metrics:
    """Measure from just before `submit_job` until `get_result` returns."""
    trial.produce("fill", stop=1)
    with trial.start_worker() as worker:
        trial.wait_for_event("first", worker)
        trial.produce("round_trip", start=1)
    return _compute_percentiles(trial.read_event("results")["latencies"])


def measure_traced_drain(trial: Trial) -> Metrics:
    """The SDK drops spans that it cannot export in time, so this also counts the traces that arrived."""
    with run_otlp_sink() as sink:
        trial.environment |= sink.build_environment(trial.scenario.trace_ratio)
        trial.produce("fill")
        sink.bodies.clear()
        metrics = _drain_backlog(trial, wait_for_exit=True)
        if not (trace_count := sink.count_traces()):
            raise trial.create_error("the worker exported no spans")
    return metrics | {"exported": 100 * trace_count / trial.scenario.count}


def measure_process_speedup(trial: Trial) -> Metrics:
    """Drain the same backlog with one process and with `--processes=2`, from the first handler call to the last."""
    count, log_path = trial.scenario.count, trial.directory / "calls.log"

    def time_drain(*arguments: str) -> float:
        trial.produce("fill")
        trial.run_module("stampbus", "consume", f"--app={trial.library.module}:app", f"--limit={count}", *arguments)
        ids, start_times, end_times = zip(*map(str.split, log_path.read_text().splitlines()), strict=True)
        log_path.unlink()
        trial.check_count("handled messages", len(set(ids)), count)
        _check_broker_count(trial, 0)
        return max(map(float, end_times)) - min(map(float, start_times))

    return {"speedup": time_drain() / time_drain("--processes=2")}


def measure_single_sends(trial: Trial) -> Iterations:
    yield from trial.produce_in_iterations("single")
    return _read_send_metrics(trial)


def measure_send_many(trial: Trial) -> Metrics:
    trial.produce("batch")
    return _read_send_metrics(trial)


def measure_in_process_dispatch(trial: Trial) -> Iterations:
    yield from trial.produce_in_iterations("single")
    trial.check_count("handled messages", trial.read_event("last")["handled"], trial.scenario.count)
    return trial.read_event("sent")


def measure_latency(trial: Trial) -> Iterations:
    """Measure from just before the producer's send call to the handler call in the worker process."""
    trial.produce("fill", stop=1)
    with trial.start_worker() as worker:
        trial.wait_for_event("first", worker)
        yield from trial.produce_in_iterations("paced", start=1)
        last_call = _wait_for_completion(trial, worker)
    _check_broker_count(trial, 0)
    return _compute_percentiles(last_call["latencies"])


def measure_lateness(trial: Trial) -> Metrics:
    """Measure from a schedule's tick to the handler call."""
    with trial.start_worker() as worker:
        return _compute_percentiles(_wait_for_completion(trial, worker)["latencies"])


def measure_idle_cpu(trial: Trial) -> Metrics:
    trial.produce("fill")
    with trial.start_worker() as worker:
        process = psutil.Process(trial.wait_for_event("first", worker)["pid"])
        time.sleep(0.5)  # Exclude the acknowledgement from the measurement.
        cpu = process.cpu_percent(_IDLE_SECONDS)
        if worker.poll() is not None:
            raise trial.create_error("the worker exited during the idle measurement")
        return {"cpu": cpu}


def measure_startup(trial: Trial) -> Metrics:
    """Measure from the worker's launch to its first handler call."""

    def time_startup() -> float:
        trial.produce("fill")
        launch_time = time.monotonic()
        with trial.start_worker() as worker:
            seconds = _wait_for_completion(trial, worker)["timestamp"] - launch_time
        (trial.directory / "last.json").unlink()
        _check_broker_count(trial, 0)
        return seconds

    _warm_up, *durations = [time_startup() for _ in range(1 + _STARTUP_RUN_COUNT)]
    return {"time": 1000 * statistics.median(durations)}


def create_command_measurement(*arguments: str) -> Measurement:
    """Return a measurement of the wall time of `stampbus ARGUMENTS`."""

    def measure_command(trial: Trial) -> Metrics:
        trial.produce("fill")
        _warm_up, *durations = [trial.run_module("stampbus", *arguments) for _ in range(1 + _STARTUP_RUN_COUNT)]
        return {"time": 1000 * statistics.median(durations)}

    return measure_command


def measure_bulk_retry(trial: Trial) -> Metrics:
    """Measure messages per second over the wall time of `stampbus failed retry --all`."""
    count = trial.scenario.count
    trial.scenario = replace(trial.scenario, failure_count=1, transport={"retry_strategy": {"max_retries": 0}})
    trial.produce("fill")
    trial.run_module("stampbus", "consume", f"--app={trial.library.module}:app", f"--limit={count}")
    trial.check_count("ready messages before the retry", _count_ready(trial), 0)
    seconds = trial.run_module("stampbus", "failed", "retry", "--all", "--force")
    trial.check_count("ready messages after the retry", _count_ready(trial), count)
    return {"rate": count / seconds}


def _drain_backlog(trial: Trial, wait_for_exit: bool = False) -> Metrics:
    scenario = trial.scenario
    with trial.start_worker() as worker:
        first_call = trial.wait_for_event("first", worker)
        process, rss_samples = psutil.Process(first_call["pid"]), []
        trial.wait_for_event("last", worker, lambda: rss_samples.append(process.memory_info().rss))
        rss_samples.append(process.memory_info().rss)
        last_call = _wait_for_completion(trial, worker)
        if wait_for_exit:
            worker.terminate()
            worker.wait(30)
    _check_broker_count(trial, 0)
    # The first timestamp is taken after the first handler's sleep, so add that sleep.
    rate = scenario.count / (last_call["timestamp"] - first_call["timestamp"] + scenario.handler_seconds)
    return {
        "rate": rate,
        "memory": max(rss_samples) / 1e6,
        "efficiency": 100 * rate * scenario.handler_seconds / scenario.concurrency,
    }


def _wait_for_completion(trial: Trial, worker: Popen[bytes]) -> dict[str, Any]:
    last_call = trial.wait_for_event("last", worker)
    trial.check_count("messages with the full number of handler calls", last_call["handled"], trial.scenario.count)
    trial.broker.await_acknowledgements(trial.scenario, worker)
    return last_call


def _compute_percentiles(seconds: list[float]) -> Metrics:
    percentiles = statistics.quantiles(seconds, n=100, method="inclusive")
    return {"p50": 1000 * percentiles[49], "p99": 1000 * percentiles[98]}


def _read_send_metrics(trial: Trial) -> Metrics:
    _check_broker_count(trial, trial.scenario.count)
    return trial.read_event("sent")


def _check_broker_count(trial: Trial, count: int) -> None:
    trial.check_count("messages in the broker", trial.broker.count_messages(trial.scenario), count)


def _count_ready(trial: Trial) -> int:
    (trial.directory / "output.log").unlink()
    trial.run_module("stampbus", "stats", "--format=json")
    return json.loads(trial.read_output())[trial.scenario.queue]["ready"]
