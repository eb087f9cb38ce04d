from typing import Annotated, ClassVar

from pydantic import ConfigDict, Field

from stampbus_operator.api.v1alpha1.base import (
    AGE,
    MESSAGE,
    READY,
    Column,
    EnvVar,
    Image,
    Json,
    Model,
    Name,
    Resource,
    SecretSource,
    Status,
    Timestamp,
    TransportName,
    build_cel_rules,
)

MAX_FAILED_MESSAGES = 500


class Bus(Model):
    middleware: list[Name] = Field(default_factory=list, max_length=64)
    """Middleware by name, outermost first."""
    default_middleware: bool = True
    """Whether the bus has the middleware that sends and handles."""
    allow_no_handlers: bool = False
    """Whether a message may have no handler, as an event may."""
    allow_no_senders: bool = True
    """Whether a message with no route is handled at once. If false, dispatching it is an error."""


class Tracing(Model):
    endpoint: Annotated[str, Field(max_length=2000, pattern=r"^https?://[^@ \t\r\n]+$")]
    """The collector's OTLP/HTTP address, such as http://jaeger:4318."""
    service_name: Name | None = None
    """The service name on spans. By default, the name of each consumer's Deployment."""
    sample_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of new traces to sample. A message inherits its sender's sampling decision. By default, 1."""
    headers_from: SecretSource | None = None
    """Headers for the collector, as comma-separated key=value pairs."""


class FailedMessageSettings(Model):
    limit: Annotated[int, Field(ge=0, le=MAX_FAILED_MESSAGES)] = MAX_FAILED_MESSAGES
    """How many failures appear as FailedMessage resources: the newest of each kind, then the newest of all."""
    include_payload: bool = False
    """Whether they include the start of the message's body. Everyone who may read them can see it."""


class AppSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("!has(self.buses) || size(self.buses) < 2 || has(self.defaultBus)", "several buses need a defaultBus"),
            (
                "!has(self.buses) || !has(self.defaultBus) || self.defaultBus in self.buses",
                "defaultBus must be one of buses",
            ),
        )
    )

    image: Image
    """The image that consumers run. It has `stampbus` on its PATH, and a numeric user other than root."""
    entrypoint: Annotated[str, Field(max_length=300, pattern=r"^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$")]
    """Where the App is, as module:attribute."""
    env: list[EnvVar] = Field(default_factory=list, max_length=500)
    """Environment variables for consumers."""
    env_from: list[Json] = Field(default_factory=list)
    """Sources of environment variables, as in a container."""
    resources: Json | None = None
    """Requests and limits for each consumer, as in a container."""
    pod_template: Json | None = None
    """A strategic merge patch for the consumers' pod template. The container is `consumer`."""
    buses: Annotated[dict[str, Bus], Field(max_length=32)] | None = None
    """The buses, by name. By default there is one."""
    default_bus: Name | None = None
    """The bus that `app.dispatch` uses."""
    failure_transport: TransportName | None = None
    """Where failures go. By default, the transport named `failed`, or else one queue per transport."""
    store: TransportName | None = None
    """The Redis or PostgreSQL transport for rate limits, schedules and unique keys. By default, each uses itself."""
    failed_messages: FailedMessageSettings = FailedMessageSettings()
    """How failures appear in kubectl."""
    tracing: Tracing | None = None
    """Where consumers send their spans."""


class ErrorCount(Model):
    type: str
    """The message's type."""
    error_class: str
    """The exception's class."""
    count: int
    """How many failures have both."""


class Stranded(Model):
    transport: str
    """The name under which the queue stays in the configuration."""
    messages: int | None = None
    """How many messages it holds. Absent while its broker cannot be read."""
    ticket: str | None = None
    """The value of the annotation stampbus.io/forget that removes the queue from the configuration."""
    advice: str
    """The cause, and the command that moves the messages."""


class AppStatus(Status):
    observed_at: Timestamp | None = None
    """Refreshed every minute. If it is older, no operator is acting, and the statuses of the app are stale."""
    revision: str | None = None
    """The revision of the applied configuration."""
    transports: int | None = None
    """The number of transports in the applied configuration."""
    replicas: int | None = None
    """The total number of consumer replicas."""
    failed: int | None = None
    """The total number of failures, including those without a FailedMessage resource."""
    top_errors: list[ErrorCount] | None = None
    """The most frequent combinations of message type and exception class."""
    unrouted_messages: list[str] | None = None
    """Messages that the workers know and no route matches. They are handled in the process that dispatches them."""
    stranded: list[Stranded] | None = None
    """Queues of transports that were deleted or moved to another broker, until they are empty."""


class MessageApp(Resource[AppSpec]):
    """An application that handles messages: its image, its buses, and what its consumers share."""

    plural = "messageapps"
    short_name = "mapp"
    status_model = AppStatus
    selectable: ClassVar[list[str]] = []
    columns: ClassVar[list[Column]] = [
        Column("Status", f"{READY}.reason"),
        Column("Transports", ".status.transports", "integer"),
        Column("Replicas", ".status.replicas", "integer"),
        Column("Failed", ".status.failed", "integer"),
        Column("Stranded", ".status.stranded[0].transport"),
        Column("Rolled-out", '.status.conditions[?(@.type=="RolledOut")].status'),
        Column("Observed", ".status.observedAt", "date"),
        AGE,
        Column("Image", ".spec.image", wide=True),
        MESSAGE,
    ]
