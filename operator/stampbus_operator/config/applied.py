"""The last valid version of each of an app's resources, and the files that are rendered from them.

It is stored as accepted.json in the generated Secret, so an invalid resource changes nothing, even across a restart.
Field names and aliases are the stored keys: a renamed field needs an alias, or its state is silently dropped.
"""

from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from stampbus.config import Config, resolve_config
from stampbus.config.cron import normalize_cron_steps
from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.config import dsn_policy


class StoredModel(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, validate_by_name=True, serialize_by_alias=True)

    def copy_with(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Connection(StoredModel):
    resource: str
    """The MessageTransport or MessageTopic that it came from."""
    dsn: str = Field(repr=False)
    ca: str | None = Field(default=None, repr=False)
    settings: Json
    """Its section of stampbus.yaml, without the DSN."""


class Topic(Connection):
    is_deleted: bool = False
    """A deleted topic stays configured while a route or a subscription names it."""


class Queue(Connection):
    subscriptions: dict[str, list[str]] = Field(default_factory=dict)
    schedules: dict[str, Json] = Field(default_factory=dict)
    orphan_reason: Literal["deleted", "moved"] | None = Field(default=None, alias="retired")
    """Why no resource describes it any more."""
    removal_token: str | None = Field(default=None, alias="ticket")
    """Token that the `stampbus.io/forget` annotation must match. Unique per removal, so a stale one has no effect."""

    @field_validator("schedules")
    @classmethod
    def _normalize_stored_cron(cls, schedules: dict[str, Json], info: ValidationInfo) -> dict[str, Json]:
        """A stored schedule may have a step such as `*/90`, which must not invalidate the app's whole record."""
        if info.mode != "json":
            return schedules
        return {
            name: schedule | {"cron": normalize_cron_steps(str(schedule["cron"]))} if "cron" in schedule else schedule
            for name, schedule in schedules.items()
        }


class Route(StoredModel):
    messages: list[str]
    transports: list[str]


class RoutingReport(StoredModel):
    """A worker's report on the last configuration that a worker loaded."""

    input_digest: str = Field(alias="about")
    buses: Json
    unmatched: dict[str, str | None]
    unrouted: list[str]


class Rejection(StoredModel):
    """Workers rejected the buses of this generation of the app."""

    generation: int
    error: str


class FormerSubscription(StoredModel):
    queue_name: str
    topic_name: str
    config: "AppliedConfig"
    """The topic and its store, as they were configured."""
    is_topic_moved: bool = False


class AppliedConfig(StoredModel):
    serial: int = 0
    buses: Json | None = None
    """The keys `buses` and `default_bus`. None until they have been valid once."""
    transport_references: dict[str, str] = Field(default_factory=dict, alias="helpers")
    """The top-level keys that name a transport: `failure_transport` and `store`."""
    queues: dict[str, Queue] = Field(default_factory=dict)
    topics: dict[str, Topic] = Field(default_factory=dict)
    former_subscriptions: dict[str, FormerSubscription] = Field(default_factory=dict)
    routes: dict[str, Route] = Field(default_factory=dict)
    routing_report: RoutingReport | None = Field(default=None, alias="findings")
    rejection: Rejection | None = None

    @property
    def connections(self) -> dict[str, Connection]:
        return {**self.queues, **self.topics}

    @property
    def routing(self) -> dict[str, list[str]]:
        routing: dict[str, list[str]] = {}
        for _, route in sorted(self.routes.items()):
            for message in route.messages:
                routing[message] = list(dict.fromkeys([*routing.get(message, ()), *route.transports]))
        return routing

    def get_transport_name(self, resource: str) -> str | None:
        return next(
            (name for name, queue in self.queues.items() if queue.resource == resource and not queue.orphan_reason),
            None,
        )

    def get_topic_name(self, resource: str) -> str | None:
        return next(
            (name for name, topic in self.topics.items() if topic.resource == resource and not topic.is_deleted), None
        )

    def resolve(self) -> Config:
        """Validate as a worker would, and against the DSN policy. Raises ConfigError."""
        for connection in self.connections.values():
            dsn_policy.parse_dsn(connection.dsn)
        dsn_policy.reject_placeholders(self.build_document({name: {"dsn": ""} for name in self.connections}))
        config = resolve_config(
            self.build_document({name: {"dsn": item.dsn} for name, item in self.connections.items()}), expand=False
        )
        for settings in config.transports.values():
            dsn_policy.reject_file_options(settings.spec)
        return config

    def build_document(self, connections: dict[str, Json]) -> Json:
        """`connections` has the DSN of each transport and topic, and any other keys to put in place of its own."""
        transports = {
            name: {"dsn": "", **queue.settings, **connections[name]} for name, queue in sorted(self.queues.items())
        }
        for name, queue in self.queues.items():
            if queue.subscriptions and not queue.orphan_reason:
                transports[name]["subscriptions"] = queue.subscriptions
        topics = {
            name: {"dsn": "", **topic.settings, **connections[name]} for name, topic in sorted(self.topics.items())
        }
        schedules = {
            f"{name}.{schedule_name}": {**schedule, "transport": name}
            for name, queue in sorted(self.queues.items())
            for schedule_name, schedule in queue.schedules.items()
            if not queue.orphan_reason
        }
        document = {
            **(self.buses or {}),
            **self.transport_references,
            "transports": transports,
            "routing": self.routing,
        }
        return document | {key: section for key, section in (("topics", topics), ("schedules", schedules)) if section}

    def render_mounted_files(self) -> tuple[Json, dict[str, str]]:
        """Return the configuration that pods mount, and the secret files that it refers to."""
        connections: dict[str, Json] = {}
        files = {}
        for name, entry in self.connections.items():
            files[f"{name}.dsn"] = entry.dsn
            connections[name] = {"dsn": f"%file({name}.dsn)%"}
            if entry.ca:
                # Named by content, so that a new CA is a change of configuration.
                file = f"{names.compute_digest(entry.ca)}.crt"
                files[file] = entry.ca
                option = dsn_policy.get_ca_option(dsn_policy.parse_dsn(entry.dsn).scheme)
                connections[name]["options"] = entry.settings["options"] | {option: f"{names.CONFIG_DIRECTORY}/{file}"}
        return self.build_document(connections), files


def to_yaml(document: Json) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True)
