"""The benchmarked libraries, with the brokers that they support and their worker commands."""

from dataclasses import dataclass, field

RABBITMQ_QUEUE_TYPES = ("classic", "quorum")


@dataclass(frozen=True)
class Library:
    name: str
    distribution: str
    brokers: tuple[str, ...]
    worker_command: str = "{module}"
    """The arguments after `python -m`."""
    environment: dict[str, str] = field(default_factory=dict)
    backlog_fraction: float = 1
    """Scales a case's backlog, so that the drains of all libraries take about the same time."""
    is_async: bool = False

    @property
    def module(self) -> str:
        return "benchmarks.libraries." + self.name.lower().replace(" ", "_")


STAMPBUS = Library(
    "stampbus",
    "stampbus",
    ("redis", *RABBITMQ_QUEUE_TYPES, "postgres", "sqlite", "none"),
    "stampbus consume --all -a {module}:app",
)

FASTSTREAM = Library("FastStream", "faststream", ("redis", *RABBITMQ_QUEUE_TYPES), backlog_fraction=0.2, is_async=True)

PEERS = (
    Library(
        "Taskiq",
        "taskiq",
        ("redis", *RABBITMQ_QUEUE_TYPES),
        "taskiq worker {module}:broker --workers 1 --max-async-tasks 100 --max-prefetch 100 --no-parse"
        " --ack-type when_executed --log-level WARNING",
        backlog_fraction=0.2,
        is_async=True,
    ),
    Library(
        "Dramatiq",
        "dramatiq",
        ("redis", *RABBITMQ_QUEUE_TYPES),
        "dramatiq {module} --processes 1 --threads 1",
        {"dramatiq_queue_prefetch": "1000", "dramatiq_worker_timeout": "100"},
        backlog_fraction=0.4,
    ),
    FASTSTREAM,
    Library(
        "Celery",
        "celery",
        ("redis", *RABBITMQ_QUEUE_TYPES),
        "celery --quiet --app {module} worker --pool solo --concurrency 1 --loglevel WARNING"
        " --without-gossip --without-mingle --without-heartbeat",
        backlog_fraction=0.1,
    ),
    Library("Procrastinate", "procrastinate", ("postgres",), backlog_fraction=0.03, is_async=True),
    Library("PgQueuer", "pgqueuer", ("postgres",), backlog_fraction=0.5, is_async=True),
)

ASYNC_PEERS = tuple(peer for peer in PEERS if peer.is_async)

NODE_PEERS = (
    Library("GroupMQ", "groupmq", ("redis",), backlog_fraction=0.5),
    Library("graphile-worker", "graphile-worker", ("postgres",), backlog_fraction=0.1),
)
"""They have ordering keys. Each is a script in `libraries/node`, named after its npm package."""

BARE_CLIENTS = (
    Library("bare redis", "redis", ("redis",)),
    Library("bare pika", "pika", RABBITMQ_QUEUE_TYPES),
    Library("bare psycopg", "psycopg", ("postgres",)),
)
