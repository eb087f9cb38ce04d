"""Reads and writes the subscriptions of a topic. The functions block, and open and close their own connections."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from stampbus.config import Config
from stampbus.config.queue_identity import is_same_queue
from stampbus.errors import TransportError
from stampbus.topics.endpoint import TopicEndpoint, create_topic_endpoints
from stampbus.topics.subscriptions import sync_topic_subscriptions


class SubscriptionId(NamedTuple):
    epoch: str
    """Identifies a topic's stored subscriptions, under whichever host name its broker is reached."""
    queue_name: str


class TopicReport(NamedTuple):
    subscriptions: Mapping[str, SubscriptionId]
    """Those of all apps, by `queue_name`."""
    unmatched_count: int


def sync_topic(config: Config, name: str, transport_names: list[str], is_leader: Callable[[], bool]) -> TopicReport:
    """Give the queues of `transport_names` exactly their configured subscriptions to the topic `name`."""
    with closing(_open_topic(config, name)) as topic:
        unmatched_count = topic.unmatched.read_total()
        if not is_leader():
            raise TransportError("this operator is not the leader")
        sync_topic_subscriptions(_merge_aliases(config, name), topic, transport_names)
        snapshot = topic.registry.read_snapshot()
    return TopicReport(
        {queue_name: SubscriptionId(snapshot.epoch, queue_name) for queue_name in snapshot.subscriptions},
        unmatched_count,
    )


def unsubscribe_queue(
    config: Config, name: str, queue_name: str, should_remove: Callable[[SubscriptionId], bool]
) -> None:
    with closing(_open_topic(config, name)) as topic:
        registry = topic.registry
        registry.update_subscription(
            queue_name,
            lambda current: None if should_remove(SubscriptionId(registry.snapshot.epoch, queue_name)) else current,
        )


def _merge_aliases(config: Config, name: str) -> Config:
    """Two names may address one topic, as during a rename. Each would remove the subscriptions of the other."""
    aliases = [other for other in config.topics if is_same_queue(config.transports[other], config.transports[name])]
    transports = {}
    for key, settings in config.transports.items():
        patterns = tuple(pattern for alias in aliases for pattern in settings.subscriptions.get(alias, ()))
        transports[key] = replace(settings, subscriptions={name: patterns})
    return replace(config, transports=transports)


def _open_topic(config: Config, name: str) -> TopicEndpoint:
    transports = {key: settings for key, settings in config.transports.items() if key == name or not settings.is_topic}
    return create_topic_endpoints(replace(config, transports=transports), {}, {})[name]
