from typing import Annotated, ClassVar

from pydantic import Field

from stampbus_operator.api.v1alpha1.base import AGE, MESSAGE, READY, Column, Json, Status, TransportName
from stampbus_operator.api.v1alpha1.connection import ConnectionResource, ConnectionSpec
from stampbus_operator.api.v1alpha1.transport import ClaimCheck

MAX_LISTED_SUBSCRIBERS = 100


class TopicSpec(ConnectionSpec):
    options: Json = Field(default_factory=dict)
    """The topic's options, as in stampbus.yaml. `topic_name` is <namespace>.<name> by default."""
    serializer: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The wire format, which subscribers must share: native (the default), or an installed serializer."""
    claim_check: ClaimCheck | None = None
    """Where its large message bodies are stored."""
    outbox: TransportName | None = None
    """A PostgreSQL transport that takes its messages first, within the sender's transaction."""
    store: TransportName | None = None
    """On RabbitMQ, the Redis or PostgreSQL transport that keeps its subscriptions."""


class TopicStatus(Status):
    topic: str | None = None
    """The `topic_name`, which identifies the topic across apps."""
    subscribers: int | None = None
    """The number of subscribed queues, of all apps."""
    queues: list[str] | None = None
    """The names of the first 100 subscribed queues."""
    unmatched: int | None = None
    """How many publications matched no subscription, and so reached no queue."""


class MessageTopic(ConnectionResource[TopicSpec]):
    """A destination for routes. A message is copied to every transport, of any app, that subscribes to its name."""

    plural = "messagetopics"
    short_name = "mtopic"
    status_model = TopicStatus
    columns: ClassVar[list[Column]] = [
        Column("App", ".spec.app"),
        Column("Status", f"{READY}.reason"),
        Column("Topic", ".status.topic"),
        Column("Subscribers", ".status.subscribers", "integer"),
        Column("Unmatched", ".status.unmatched", "integer"),
        AGE,
        Column("Queues", ".status.queues", wide=True),
        MESSAGE,
    ]
