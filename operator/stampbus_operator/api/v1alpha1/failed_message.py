from typing import Annotated, ClassVar, Literal

from pydantic import AwareDatetime, ConfigDict, Field

from stampbus_operator.api.v1alpha1.base import (
    AGE,
    IMMUTABLE,
    MESSAGE,
    Column,
    Model,
    Resource,
    ResourceName,
    Status,
    Text,
    Timestamp,
    TransportName,
    build_cel_rules,
)

Action = Literal["retry", "discard"]


class FailedMessageSpec(Model):
    model_config = ConfigDict(json_schema_extra=IMMUTABLE)

    app: ResourceName
    """The MessageApp that it belongs to."""
    id: str
    """The failure's id, as `stampbus failed` shows it. It is also the name of the resource."""
    type: str
    """The message's type."""
    transport: str
    """The transport on which it failed, and to which a retry sends it."""
    failure_transport: str
    """The transport that holds it."""
    error_class: str
    """The class of the last exception."""
    error: str
    """The last exception, in a line."""
    attempts: int
    """The number of attempts."""
    failed_at: Timestamp
    """When the last attempt failed."""
    correlation_id: str | None = None
    """The id that it shares with the messages and log lines of the same request."""
    trace_id: str | None = None
    """The trace in which it failed."""
    blocked_key: str | None = None
    """The ordering key that waits until this failure is retried or discarded."""
    traceback: str | None = None
    """The end of the last traceback."""
    payload: str | None = None
    """The start of its body, if the app sets failedMessages.includePayload."""


class FailedMessage(Resource[FailedMessageSpec]):
    """A view of one failure. Annotate it with stampbus.io/action=retry or discard. Deleting it deletes no message."""

    plural = "failedmessages"
    short_name = "fm"
    max_name_length = 253
    selectable: ClassVar[list[str]] = [".spec.app", ".spec.transport", ".spec.type", ".spec.errorClass"]
    columns: ClassVar[list[Column]] = [
        Column("Type", ".spec.type"),
        Column("Transport", ".spec.transport"),
        Column("Error", ".spec.error"),
        Column("Attempts", ".spec.attempts", "integer"),
        Column("Age", ".spec.failedAt", "date"),
        Column("App", ".spec.app", wide=True),
        Column("Blocked-key", ".spec.blockedKey", wide=True),
        Column("Correlation", ".spec.correlationId", wide=True),
        Column("Trace", ".spec.traceId", wide=True),
    ]


class RetryFilter(Model):
    type: Text | None = None
    """The message's type, as in `stampbus failed retry --type`."""
    error: Text | None = None
    """Text in the exception's class or message, as in `stampbus failed retry --error`."""
    transport: TransportName | None = None
    """The transport on which they failed."""
    since: AwareDatetime | None = None
    """The earliest time of failure."""
    until: AwareDatetime | None = None
    """The latest time of failure. Failures newer than this resource are never selected."""


class RetrySpec(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("self == oldSelf", "cannot be changed; create another resource"),
            ("self.action == 'retry' || !has(self.to)", "to needs action: retry"),
        )
    )

    app: ResourceName
    """The MessageApp whose failures are selected, in this namespace."""
    action: Action = "retry"
    """Whether to send them back or delete them permanently."""
    filter: RetryFilter = RetryFilter()
    """Which failures to select. By default, all."""
    to: TransportName | None = None
    """Where to send them. By default, the transport on which each failed."""
    rate: Annotated[float, Field(ge=0.1)] | None = None
    """The maximum number of messages per second. By default there is no limit."""
    dry_run: bool = False
    """Only count them."""


class RetryStatus(Status):
    phase: Literal["Pending", "Running", "Succeeded", "Failed"] | None = None
    """The job's phase. Succeeded means that the messages were sent back or discarded, not that they were handled."""
    matched: int | None = None
    """How many failures the filter matched."""
    processed: int | None = None
    """How many have been sent back or discarded."""


class FailedMessageRetry(Resource[RetrySpec]):
    """Retries or discards, once, all the failures that match a filter, with or without a FailedMessage resource."""

    plural = "failedmessageretries"
    short_name = "fmr"
    max_name_length = 253
    status_model = RetryStatus
    columns: ClassVar[list[Column]] = [
        Column("App", ".spec.app"),
        Column("Action", ".spec.action"),
        Column("Dry-run", ".spec.dryRun", "boolean"),
        Column("Phase", ".status.phase"),
        Column("Matched", ".status.matched", "integer"),
        Column("Processed", ".status.processed", "integer"),
        AGE,
        MESSAGE,
    ]
