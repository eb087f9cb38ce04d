"""The messages and scenario parameters. Every library imports this module, so it uses only the standard library."""

import json
import os
import random
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

SEED = 7
_SCENARIO_VARIABLE = "BENCHMARK_SCENARIO"


@dataclass
class Order:
    id: int
    customer: str
    cents: int
    note: str
    sent_at: float = 0.0


@dataclass(frozen=True)
class Scenario:
    broker: str
    """redis, classic or quorum (RabbitMQ), postgres, sqlite, or none."""
    count: int
    size: int = 200
    """Bytes of JSON in a message."""
    batch_size: int = 0
    """Messages per call of a batch handler."""
    key_count: int = 0
    """The number of ordering keys, which the messages have in turn."""
    stores_results: bool = False
    """Each message is a job, whose handler returns a number."""

    # Options that apply only to stampbus.
    is_async: bool = False
    uvloop: bool = True
    """Whether the producer runs on uvloop, as the async peers do."""
    handler_seconds: float = 0
    """Seconds that a handler sleeps."""
    handler_iterations: int = 0
    """Iterations of a pure Python loop in each handler call."""
    concurrency: int = 1
    has_dependencies: bool = False
    """The handler has an app-scoped and a message-scoped dependency, and a listener receives each success."""
    pydantic: bool = False
    handler_count: int = 1
    type_count: int = 1
    transport_count: int = 1
    failure_count: int = 0
    """Failing attempts per message."""
    delay_ms: int = 0
    """Milliseconds that each message is delayed."""
    delayed_count: int = 0
    """Additional messages that are delayed by one day."""
    trace_ratio: float = 0
    """The fraction of traces to export."""
    has_status_port: bool = False
    unique: bool = False
    outbox: bool = False
    """Each send is a transaction. For a non-SQL broker, messages are relayed from a SQLite outbox."""
    scheduled: bool = False
    """The messages come from a schedule, one a second."""
    transport: dict[str, Any] = field(default_factory=dict)
    """Additional keys of the transport's configuration."""

    # Set by `prepare_trial`.
    dsn: str = ""
    queue: str = ""

    @property
    def queues(self) -> list[str]:
        return [self.queue, *(f"{self.queue}-{number}" for number in range(1, self.transport_count))]

    @property
    def calls_per_message(self) -> int:
        """Handler calls for each message."""
        return self.handler_count + self.failure_count

    def without_stampbus_options(self) -> Self:
        return type(self)(self.broker, self.count, self.size, self.batch_size, self.key_count, self.stores_results)

    def scale_counts(self, factor: float) -> Self:
        count = max(round(self.count * factor), min(self.count, 50))
        return replace(self, count=count, delayed_count=round(self.delayed_count * factor))

    def to_environment(self) -> dict[str, str]:
        return {_SCENARIO_VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[_SCENARIO_VARIABLE]))


def generate_orders(ids: range, size: int) -> Iterator[Order]:
    rng = random.Random(SEED)
    padding_length = size - len(
        json.dumps(vars(Order(10_000, "customer-1000@example.com", 1000, "")), separators=(",", ":"))
    )
    for number in ids:
        customer = f"customer-{rng.randrange(1000, 10_000)}@example.com"
        yield Order(number, customer, rng.randrange(1000, 10_000), rng.randbytes(padding_length // 2).hex())
