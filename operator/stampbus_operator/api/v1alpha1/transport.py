from typing import Annotated, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, WithJsonSchema, model_validator

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1.base import (
    AGE,
    MESSAGE,
    READY,
    Column,
    EnvVar,
    Image,
    Json,
    Model,
    Status,
    Text,
    Timestamp,
    TransportName,
    build_cel_rules,
)
from stampbus_operator.api.v1alpha1.connection import ConnectionResource, ConnectionSpec

Positive = Annotated[int, Field(ge=1, le=2**31 - 1)]
Natural = Annotated[int, Field(ge=0, le=2**31 - 1)]
ProcessCount = Annotated[
    Annotated[int, Field(ge=1, le=1024)] | Literal["auto"],
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            **build_cel_rules(
                ("type(self) == int ? self >= 1 && self <= 1024 : self == 'auto'", "give 1 to 1024, or auto")
            ),
        }
    ),
]
SubscriptionPatterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=300, pattern=r"^[^*]*\*?$")]],
    Field(min_length=1, max_length=200),
]
Size = Annotated[str, Field(max_length=20, pattern=r"^[1-9][0-9]*[KMG]$")]


class RetryStrategy(Model):
    max_retries: Natural | None = None
    """How many times a failed message is tried again. By default, 3."""
    delay: Natural | None = None
    """Milliseconds before the first retry. By default, 1000."""
    multiplier: Annotated[float, Field(ge=1)] | None = None
    """What each delay is multiplied by to give the next. By default, 2."""
    max_delay: Natural | None = None
    """The longest delay in milliseconds. By default 0, which sets no limit."""
    jitter: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of a delay by which it varies at random. By default, 0.1."""


class RateLimit(Model):
    limit: Positive
    """The maximum number of messages that start in each interval, over all replicas."""
    interval: Annotated[float, Field(ge=0.001)] | None = None
    """In seconds. By default, 1."""


class BatchSpec(Model):
    size: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many messages a batch handler is called with. By default, 100."""
    wait: Annotated[int, Field(ge=0, le=600_000)] | None = None
    """Milliseconds after which it is called with fewer. By default, 1000."""


class CircuitBreaker(Model):
    failure_ratio: Annotated[float, Field(ge=0.01, le=1)] | None = None
    """The fraction of a worker's last minimumAttempts attempts that must fail to pause it. By default, 0.9."""
    minimum_attempts: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """By default, 20."""
    pause_seconds: Annotated[float, Field(ge=0.1, le=86_400)] | None = None
    """The interval at which a paused worker tries one message. By default, 30."""


class ClaimCheck(Model):
    url: Annotated[str, Field(max_length=2000, pattern=r"^(file:///|s3://)[^@?]+$")]
    """Where large bodies are stored: s3://BUCKET/PREFIX, or file:///DIRECTORY on a volume that all pods mount."""
    threshold: Size | None = None
    """A larger body travels as a reference. By default, 256K."""
    max_size: Size | None = None
    """The largest body. By default, 128M."""
    options: Json | None = None
    """Arguments of s3fs, such as endpoint_url. Credentials go in the pods' environment."""


class Schedule(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("has(self.cron) != has(self.every)", "give either cron or every"),
            ("has(self.cron) || !has(self.timezone)", "a timezone goes with cron"),
        )
    )

    message: Text
    """The message's wire name."""
    fields: Json | None = None
    """The message's fields."""
    cron: Text | None = None
    """Minute, hour, day, month and weekday."""
    timezone: Text | None = None
    """The zone of `cron`, such as Europe/Berlin. By default, UTC."""
    every: Positive | None = None
    """Seconds between messages."""
    catch_up: bool | None = None
    """Whether one message is sent for all missed ticks. By default, true."""
    bus: Text | None = None
    """The bus that handles it. By default, the default bus."""


class ConsumerSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            (
                "!has(self.minReplicas) || self.minReplicas <= self.maxReplicas",
                "minReplicas must not exceed maxReplicas",
            )
        )
    )

    enabled: bool = True
    """Whether the transport has a Deployment of consumers. A failure transport never has one."""
    autoscale: bool = True
    """Whether the operator sets the replicas. If false, KEDA, an HPA or you may."""
    min_replicas: Annotated[int, Field(ge=0, le=1000)] = 0
    """The minimum number of consumers."""
    max_replicas: Annotated[int, Field(ge=1, le=1000)] = 10
    """The maximum number of consumers."""
    messages_per_replica: Positive = 20
    """How many ready and in-flight messages require one consumer. At least `concurrency` is assumed."""
    target_latency_seconds: Annotated[int, Field(ge=1, le=86_400)] | None = None
    """How long a message may wait for a consumer. If set, it sizes the Deployment in place of messagesPerReplica."""
    idle_seconds: Annotated[int, Field(ge=1, le=3600)] = 60
    """The stabilization window: how long a consumer must have been unneeded before it is stopped."""
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 1
    """How many messages each worker process handles at once."""
    processes: ProcessCount | None = None
    """The number of worker processes in each pod, or auto for one per CPU of its limit. By default, 1."""
    grace_period_seconds: Positive = 3600
    """How long running handlers may take to finish when their pod is stopped. An idle pod stops at once."""
    image: Image | None = None
    """The image, in place of the app's."""
    env: Annotated[list[EnvVar], Field(max_length=500)] | None = None
    """Environment variables, added to the app's. They replace those with the same name."""
    env_from: list[Json] | None = None
    """Sources of environment variables, appended to the app's."""
    pod_template: Json | None = None
    """A strategic merge patch for the pod template, applied after the app's."""
    resources: Json | None = None
    """Requests and limits, in place of the app's."""
    limit: Positive | None = None
    """Restart the worker process after this many messages."""
    time_limit: Positive | None = None
    """Restart the worker process after this many seconds."""
    memory_limit: Size | None = None
    """Restart the worker process once it uses this much memory, such as 256M."""
    failure_limit: Positive | None = None
    """Restart the worker process after this many failed attempts."""

    @property
    def pod_concurrency(self) -> int:
        """How many messages a pod handles at once. With `processes: auto`, a lower bound."""
        return self.concurrency * (self.processes if isinstance(self.processes, int) else 1)

    @model_validator(mode="after")
    def _validate_replica_bounds(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError("minReplicas must not exceed maxReplicas")
        return self


class MessageTransportSpec(ConnectionSpec):
    options: Json = Field(default_factory=dict)
    """The queue's options, as in stampbus.yaml. `queue_name` is <namespace>.<resource name> by default."""
    serializer: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The wire format: native (the default), symfony, or a serializer installed in the operator and the app."""
    retry_strategy: RetryStrategy | None = None
    """When a message whose handler failed is tried again."""
    failure_transport: TransportName | None = None
    """Where its failures go, in place of the app's choice."""
    rate_limit: RateLimit | None = None
    """How fast its messages may be handled."""
    batch: BatchSpec | None = None
    """How its messages are gathered for batch handlers."""
    circuit_breaker: CircuitBreaker | None = None
    """Pauses consumption while most attempts fail, so that messages keep their retries."""
    claim_check: ClaimCheck | None = None
    """Where its large message bodies are stored."""
    outbox: TransportName | None = None
    """A PostgreSQL transport that takes its messages first, within the sender's transaction."""
    store: TransportName | None = None
    """The Redis or PostgreSQL transport that keeps its rate limit, schedules and unique keys, in place of the app's."""
    schedules: Annotated[dict[str, Schedule], Field(max_length=100)] | None = None
    """Messages to send to it on a schedule, by name."""
    subscriptions: Annotated[dict[str, SubscriptionPatterns], Field(max_length=32)] | None = None
    """For each of the app's MessageTopics, the wire names and prefixes, such as orders.*, that this queue receives."""
    send_only: bool = False
    """Whether the queue belongs to another app, so that it is only sent to. It requires `options.queue_name`."""
    consumer: ConsumerSpec = ConsumerSpec()
    """The pods that handle its messages."""


class TransportStatus(Status):
    queue: str | None = None
    """The queue's name on the broker."""
    ready: int | None = None
    """Messages that wait for a consumer."""
    in_flight: int | None = None
    """Messages that consumers hold."""
    oldest_ready_at: Timestamp | None = None
    """Since when the oldest ready message has waited. On RabbitMQ, when the backlog last shrank."""
    delayed: int | None = None
    """Messages that are not due yet, retries included."""
    parked: int | None = None
    """Messages that wait for others with their ordering key or concurrency key."""
    blocked_keys: int | None = None
    """Ordering keys that wait for a failure to be retried or discarded."""
    failed: int | None = None
    """Failures that came from this transport, or that it holds if it is a failure transport."""
    replicas: int | None = None
    """The desired number of consumers."""
    ready_replicas: int | None = None
    """How many consumers are running and ready."""


class MessageTransport(ConnectionResource[MessageTransportSpec]):
    """A queue on Redis, RabbitMQ or PostgreSQL, and the consumers that are scaled to its depth."""

    plural = "messagetransports"
    short_name = "mt"
    status_model = TransportStatus
    columns: ClassVar[list[Column]] = [
        Column("App", ".spec.app"),
        Column("Status", f"{READY}.reason"),
        Column("Ready", ".status.ready", "integer"),
        Column("In-flight", ".status.inFlight", "integer"),
        Column("Delayed", ".status.delayed", "integer"),
        Column("Failed", ".status.failed", "integer"),
        Column("Replicas", ".status.replicas", "integer"),
        Column("Degraded", '.status.conditions[?(@.type=="Degraded")].status'),
        Column("Oldest", ".status.oldestReadyAt", "date"),
        AGE,
        Column("Parked", ".status.parked", "integer", wide=True),
        Column("Blocked-keys", ".status.blockedKeys", "integer", wide=True),
        Column("Subscriptions", ".spec.subscriptions", wide=True),
        Column("Queue", ".status.queue", wide=True),
        MESSAGE,
    ]

    @property
    def paused(self) -> bool:
        return self.metadata.annotations.get(names.PAUSED, "").lower() == "true"
