"""Resolves topics, and validates subscriptions and `send_only` transports."""

from collections.abc import Callable
from dataclasses import replace

from stampbus.config.models import MessengerConfig, TransportConfig, validate_known_keys
from stampbus.config.queue_identity import is_same_broker
from stampbus.config.resolved import Config, TransportSettings, prefix_errors
from stampbus.errors import ConfigError

_CONSUMER_KEYS = {"failure_transport", "retry_strategy", "rate_limit", "circuit_breaker", "batch", "subscriptions"}


def resolve_topic(
    name: str, document: MessengerConfig, resolve_transport: Callable[[MessengerConfig], TransportSettings | None]
) -> TransportSettings:
    """A topic has the settings of a `send_only` transport. Its `queue_name` names no queue, but its keys in a store."""
    topic, config_path = document.topics[name], f"topics.{name}"
    options = dict(topic.options)
    with prefix_errors(f"{config_path}.options"):
        if "queue_name" in options:
            raise ValueError("a topic has no queue_name. Set topic_name")
        if not isinstance(topic_name := options.pop("topic_name", name), str) or not 0 < len(topic_name) <= 180:
            raise ValueError(f"topic_name must be a string of 1 to 180 characters, got {topic_name!r:.80}")
    options["queue_name"] = f"stampbus.topic.{topic_name}"
    transport = TransportConfig.model_validate({**dict(topic), "options": options, "send_only": True})
    settings = resolve_transport(document.model_copy(update={"transports": {name: transport}}))
    if not settings:
        raise ConfigError(f"{config_path}.dsn: sync:// cannot hold subscriptions. Use in-memory://")
    if settings.spec.options.queue_name != options["queue_name"]:
        raise ConfigError(f"{config_path}: a topic has no queue_name or stream. Set options.topic_name")
    if settings.spec.layout:
        raise ConfigError(
            f"{config_path}.serializer: a {settings.spec.layout} consumer cannot subscribe. Set `serializer: native`"
        )
    if settings.driver.has_store and topic.store:
        raise ConfigError(f"{config_path}.store: has no effect, because the topic's own broker holds its subscriptions")
    if not settings.store:
        raise ConfigError(
            f"{config_path}.store: {settings.spec.dsn.scheme}:// has no store for subscriptions. Add a Redis or SQL "
            "transport on a server that every publisher and subscriber uses, and name it here."
        )
    return replace(settings, is_topic=True)


def validate_send_only(name: str, document: MessengerConfig) -> None:
    if unused_keys := sorted(document.transports[name].model_fields_set & _CONSUMER_KEYS):
        raise ConfigError(f"transports.{name}.{unused_keys[0]}: has no effect, because {name!r} is send_only")
    if name in {document.failure_transport, *(other.failure_transport for other in document.transports.values())}:
        raise ConfigError(f"transports.{name}.send_only: a failure transport must be readable")


def validate_subscriptions(name: str, config: Config) -> None:
    settings = config.transports[name]
    for topic_name in settings.subscriptions:
        with prefix_errors(f"transports.{name}.subscriptions"):
            validate_known_keys([topic_name], config.topics, "topic")
        topic = config.transports[topic_name]
        with prefix_errors(f"transports.{name}.subscriptions.{topic_name}"):
            if not is_same_broker(settings, topic):
                raise ValueError(
                    f"the topic is on {topic.spec.dsn}, and this transport is on {settings.spec.dsn}. A subscriber "
                    "must use its topic's broker, with the same database, table_name or vhost."
                )
            if settings.codec.name != topic.codec.name:
                raise ValueError(
                    f"the topic's serializer is {topic.codec.name!r}, and this transport's is {settings.codec.name!r}"
                )
            if topic.driver.has_store:
                continue
            if not settings.store or not is_same_broker(
                config.transports[settings.store], config.transports[str(topic.store)]
            ):
                raise ValueError(
                    "publishers write keyed messages to the subscriber's store, which must be on the server of the "
                    f"topic's. Set `store: {topic.store}` on this transport."
                )
