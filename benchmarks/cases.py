"""The benchmark cases and their targets. A case without peers belongs in `_generate_stampbus_only_cases`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.measurements import (
    Measurement,
    create_command_measurement,
    measure_bulk_retry,
    measure_drain,
    measure_group,
    measure_idle_cpu,
    measure_in_process_dispatch,
    measure_job_drain,
    measure_latency,
    measure_lateness,
    measure_process_speedup,
    measure_result_latency,
    measure_send_many,
    measure_single_sends,
    measure_startup,
    measure_traced_drain,
)
from benchmarks.libraries.registry import ASYNC_PEERS, FASTSTREAM, NODE_PEERS, PEERS, Library
from benchmarks.workload import Scenario

BROKER_LABELS = {
    "redis": "Redis",
    "classic": "RabbitMQ classic",
    "quorum": "RabbitMQ quorum",
    "postgres": "PostgreSQL",
    "sqlite": "SQLite",
}
_SINGLE_SEND_RATIO = 0.8
_BACKLOG_SIZES = {"redis": 100_000, "classic": 50_000, "quorum": 50_000, "postgres": 50_000, "sqlite": 50_000}
_SINGLE_SEND_COUNTS = {"redis": 5000, "classic": 4000, "quorum": 4000, "postgres": 4000, "sqlite": 1000}


@dataclass(frozen=True)
class Case:
    name: str
    measurement: Measurement
    scenario: Scenario
    metric: str = "rate"
    """The key of the metric to report. Cases with the same measurement and scenario share a trial."""
    peers: tuple[Library, ...] = ()
    """Peers run the scenario without stampbus's options, each with its fastest handler type."""
    peer_case: "Case | None" = None
    """The case that the peers run, if it differs from this one."""
    target_ratio: float | None = None
    """The target, as a multiple of the best peer."""
    target_value: float | None = None
    """The target, as an absolute value of the metric."""
    is_slow: bool = False
    """Runs only with --slow."""

    @property
    def title(self) -> str:
        label = BROKER_LABELS.get(self.scenario.broker)
        return f"{label}: {self.name}" if label else self.name


def build_backlog(broker: str, count: int | None = None, **overrides: Any) -> Scenario:
    return Scenario(broker, count or _BACKLOG_SIZES[broker], **overrides)


def build_single_sends(broker: str, **overrides: Any) -> Scenario:
    return Scenario(broker, _SINGLE_SEND_COUNTS[broker], **overrides)


def _generate_drain_cases() -> Iterator[Case]:
    for broker, sync_ratio, async_ratio in [
        ("redis", 8, 4),
        ("classic", 2.5, 2),
        ("quorum", 2, 2),
        ("postgres", 2, None),
    ]:
        yield Case("drain, def", measure_drain, build_backlog(broker), peers=PEERS, target_ratio=sync_ratio)
        scenario = build_backlog(broker, is_async=True)
        yield Case("drain, async def", measure_drain, scenario, peers=PEERS, target_ratio=async_ratio)
    untraced = Case("drain", measure_drain, build_backlog("redis"))
    for trace_ratio, count, target_ratio in [(0.1, None, 3), (1, 20_000, None)]:
        name, scenario = f"drain, {trace_ratio:.0%} traced", build_backlog("redis", count, trace_ratio=trace_ratio)
        yield Case(name, measure_traced_drain, scenario, peers=PEERS, peer_case=untraced, target_ratio=target_ratio)
        yield Case(f"{name}, traces exported", measure_traced_drain, scenario, "exported")


def _generate_send_cases() -> Iterator[Case]:
    for broker, batch_ratio in [("redis", 5), ("classic", 5), ("quorum", 5), ("postgres", None)]:
        single_send = Case(
            "dispatch", measure_single_sends, build_single_sends(broker), peers=PEERS, target_ratio=_SINGLE_SEND_RATIO
        )
        yield single_send
        scenario = build_single_sends(broker, is_async=True)
        yield Case("adispatch", measure_single_sends, scenario, peers=ASYNC_PEERS, target_ratio=_SINGLE_SEND_RATIO)
        scenario = build_single_sends(broker, is_async=True, uvloop=False)
        yield Case("adispatch, without uvloop", measure_single_sends, scenario, peers=ASYNC_PEERS)
        scenario = build_backlog(broker, 30_000)
        yield Case(
            "dispatch_many", measure_send_many, scenario, peers=PEERS, peer_case=single_send, target_ratio=batch_ratio
        )


def _generate_latency_and_resource_cases() -> Iterator[Case]:
    for broker in ("redis", "classic", "quorum", "postgres"):
        scenario = Scenario(broker, 1020)
        yield Case("idle latency, p99", measure_latency, scenario, "p99", PEERS, target_ratio=1)
        yield Case("idle latency, median", measure_latency, scenario, "p50", PEERS)
        yield Case("idle CPU", measure_idle_cpu, Scenario(broker, 1), "cpu", target_value=1)
        for handler_type in ("def", "async def"):
            scenario = Scenario(broker, 50_000, handler_seconds=0.01, concurrency=100, is_async=handler_type != "def")
            yield Case(
                f"100 handlers that wait 10 ms, {handler_type}", measure_drain, scenario, "efficiency", target_value=90
            )
        yield Case("worker memory", measure_drain, build_backlog(broker), "memory", PEERS, target_value=70)
        peers = PEERS if broker == "redis" else ()
        yield Case("start to first message", measure_startup, Scenario(broker, 1), "time", peers, target_value=400)


def _generate_feature_cases() -> Iterator[Case]:
    yield Case("outbox, one dispatch a transaction", measure_single_sends, build_single_sends("postgres", outbox=True))
    yield Case("outbox, relay from SQLite and drain", measure_drain, build_backlog("redis", 20_000, outbox=True))
    yield Case("schedule, median lateness", measure_lateness, Scenario("redis", 4, scheduled=True), "p50")
    yield Case("drain, batch handler", measure_drain, build_backlog("redis", batch_size=100), peers=(FASTSTREAM,))
    for broker in ("redis", "postgres"):
        is_slow = broker != "redis"
        yield Case(
            "dispatch, unique messages", measure_single_sends, build_single_sends(broker, unique=True), is_slow=is_slow
        )
        yield Case("drain, unique messages", measure_drain, build_single_sends(broker, unique=True), is_slow=is_slow)
        for limit, count in [(5000, 10_000), (1_000_000, 50_000)]:
            scenario = build_backlog(broker, count, transport={"rate_limit": {"limit": limit}})
            yield Case(f"drain, rate limit of {limit:,}/s", measure_drain, scenario, is_slow=is_slow)
    for broker in ("redis", "classic"):
        is_slow, symfony = broker != "redis", {"serializer": "symfony"}
        yield Case(
            "dispatch, serializer: symfony",
            measure_single_sends,
            build_single_sends(broker, transport=symfony),
            is_slow=is_slow,
        )
        yield Case(
            "drain, serializer: symfony",
            measure_drain,
            build_backlog(broker, 20_000, transport=symfony),
            is_slow=is_slow,
        )


def _generate_key_cases() -> Iterator[Case]:
    for broker, ratio in [("redis", 2), ("postgres", 10)]:
        scenario = build_backlog(broker, key_count=1000)
        yield Case("drain, 1,000 ordering keys", measure_drain, scenario, peers=NODE_PEERS, target_ratio=ratio)
    yield Case("drain, one ordering key", measure_drain, Scenario("redis", 10_000, key_count=1), target_value=2000)


def _generate_job_cases() -> Iterator[Case]:
    celery, taskiq = (next(peer for peer in PEERS if peer.name == name) for name in ("Celery", "Taskiq"))
    scenario = build_backlog("redis", 30_000, stores_results=True)
    yield Case("jobs, drain with stored results", measure_job_drain, scenario, peers=(taskiq, celery), target_ratio=2)
    scenario = build_single_sends("redis", stores_results=True)
    yield Case("jobs, submit_job", measure_single_sends, scenario, peers=(taskiq, celery))
    scenario = Scenario("redis", 10_001, stores_results=True)
    yield Case("jobs, a group of 10,000", measure_group, scenario, peers=(celery,), target_ratio=5)
    for broker in ("redis", "postgres"):
        scenario = Scenario(broker, 520, stores_results=True)
        yield Case("jobs, submit to result, median", measure_result_latency, scenario, "p50", target_value=5)
    yield Case("jobs, drain with stored results", measure_drain, build_backlog("postgres", 10_000, stores_results=True))


def _generate_stampbus_only_cases() -> Iterator[Case]:
    for handler_type in ("def", "async def"):
        scenario = build_backlog("redis", is_async=handler_type != "def", has_dependencies=True)
        yield Case(f"drain, two dependencies and a listener, {handler_type}", measure_drain, scenario)
    yield Case("drain, pydantic models", measure_drain, build_backlog("redis", 50_000, pydantic=True))
    yield Case("drain, three handlers", measure_drain, build_backlog("redis", 50_000, handler_count=3))
    yield Case("drain, 1,000 routes and types", measure_drain, build_backlog("redis", 50_000, type_count=1000))
    yield Case("drain, --status-port", measure_drain, build_backlog("redis", 50_000, has_status_port=True))
    scenario = Scenario("redis", 2000, handler_iterations=100_000)
    yield Case("CPU-bound handlers, --processes 2", measure_process_speedup, scenario, "speedup", target_value=1.8)
    yield Case("start, 1,000 routes and types", measure_startup, Scenario("redis", 1, type_count=1000), "time")
    yield Case("start, --status-port", measure_startup, Scenario("redis", 1, has_status_port=True), "time")
    yield Case(
        "worker memory, --status-port", measure_drain, build_backlog("redis", 50_000, has_status_port=True), "memory"
    )
    yield Case("drain, def", measure_drain, build_backlog("sqlite"))
    yield Case("dispatch", measure_single_sends, build_single_sends("sqlite"))
    yield Case("dispatch_many", measure_send_many, Scenario("sqlite", 30_000))
    yield Case("In process: dispatch", measure_in_process_dispatch, Scenario("none", 100_000))
    yield Case("In process: adispatch", measure_in_process_dispatch, Scenario("none", 50_000, is_async=True))
    yield Case("CLI: stampbus --help", create_command_measurement("--help"), Scenario("none", 1), "time")
    yield Case("CLI, stampbus stats", create_command_measurement("stats"), Scenario("redis", 1), "time")
    # RabbitMQ is last, because its delayed messages are not deleted after a trial.
    for broker in ("redis", "postgres", "sqlite", "quorum"):
        is_slow, large_messages = broker != "redis", build_backlog(broker, 2000, size=100_000)
        yield Case("drain, 100 kB messages", measure_drain, large_messages, is_slow=is_slow)
        yield Case("worker memory, 100 kB messages", measure_drain, large_messages, "memory", is_slow=is_slow)
        yield Case(
            "drain, four transports", measure_drain, build_backlog(broker, 50_000, transport_count=4), is_slow=is_slow
        )
        yield Case(
            "drain, every message fails once",
            measure_drain,
            build_backlog(broker, 20_000, failure_count=1),
            is_slow=is_slow,
        )
        yield Case("bulk retry", measure_bulk_retry, build_backlog(broker, 20_000), is_slow=is_slow)
        yield Case(
            "drain, delays that expire together",
            measure_drain,
            build_backlog(broker, 50_000, delay_ms=100),
            is_slow=True,
        )
        yield Case(
            "drain, with a million delayed",
            measure_drain,
            build_backlog(broker, 50_000, delayed_count=1_000_000),
            is_slow=is_slow,
        )


CASES = [
    *_generate_drain_cases(),
    *_generate_send_cases(),
    *_generate_latency_and_resource_cases(),
    *_generate_feature_cases(),
    *_generate_key_cases(),
    *_generate_job_cases(),
    *_generate_stampbus_only_cases(),
]
