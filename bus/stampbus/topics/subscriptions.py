"""Adds and removes subscriptions. It needs a configuration, and none of the application's code."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from stampbus.config import Config
from stampbus.config.queue_identity import is_same_broker
from stampbus.sending.endpoint import Endpoint, create_endpoints
from stampbus.sending.keys import build_stored_queue_name
from stampbus.topics.endpoint import TopicEndpoint, create_topic_endpoints, get_topic
from stampbus.topics.registry import Subscription


class SubscriptionChange(NamedTuple):
    topic: str
    queue_name: str
    added_patterns: tuple[str, ...]
    removed_patterns: tuple[str, ...]


def create_all_endpoints(config: Config, previous: Mapping[str, Endpoint] | None = None) -> dict[str, Endpoint]:
    """Return the endpoints of transports and topics. An in-memory topic has its subscriptions from the start."""
    endpoints = create_endpoints(config, previous)
    topics = create_topic_endpoints(config, endpoints, previous or {})
    for topic in topics.values():
        if not topic.driver.durable:
            add_subscriptions(config, topic, config.work_transports)
    return {**endpoints, **topics}


def add_subscriptions(config: Config, topic: TopicEndpoint, transport_names: Iterable[str]) -> None:
    """Add the configured patterns, and keep all others: in a rollout, a newer worker may have added them."""
    for name in transport_names:
        if subscription := _build_subscription(config, name, topic.name):
            queue_name = config.transports[name].spec.options.queue_name
            topic.registry.update_subscription(queue_name, partial(_merge_subscriptions, subscription))


def sync_subscriptions(config: Config, transport_names: Iterable[str] | None = None) -> list[SubscriptionChange]:
    """Give the queues of `transport_names`, by default all work transports, exactly their configured subscriptions.

    Other queues keep theirs. It blocks, opens and closes its own connections, and raises TransportError.
    """
    names = config.work_transports if transport_names is None else list(transport_names)
    for name in names:
        config.validate_work_queue(name, "")
    changes = []
    with ExitStack() as stack:
        for topic in _open_topics(config, stack).values():
            changes += sync_topic_subscriptions(config, topic, names)
    return changes


def sync_topic_subscriptions(config: Config, topic: TopicEndpoint, names: list[str]) -> list[SubscriptionChange]:
    """Like `sync_subscriptions`, for one open topic."""
    subscriptions = _collect_subscriptions(config, topic, names)
    changes = [_replace_subscription(topic, queue_name, new) for queue_name, new in subscriptions.items()]
    return [change for change in changes if change.added_patterns or change.removed_patterns]


def remove_subscription(config: Config, topic_name: str, queue_name: str) -> SubscriptionChange:
    """Unsubscribe a queue, which need not be in `config`. It keeps the messages that it has."""
    with ExitStack() as stack:
        return _replace_subscription(get_topic(_open_topics(config, stack), topic_name), queue_name, None)


def _open_topics(config: Config, stack: ExitStack) -> dict[str, TopicEndpoint]:
    topics = create_topic_endpoints(config, {}, {})
    for topic in topics.values():
        stack.callback(topic.close)
    return topics


def _collect_subscriptions(config: Config, topic: TopicEndpoint, names: list[str]) -> dict[str, Subscription | None]:
    """Return them by `queue_name`. Several transports may address one queue, or equal names on different brokers."""
    neighbors = [name for name in config.work_transports if is_same_broker(config.transports[name], topic.settings)]
    queue_names = {name: config.transports[name].spec.options.queue_name for name in neighbors}
    subscriptions: dict[str, Subscription | None] = {queue_names[name]: None for name in names if name in queue_names}
    for name, queue_name in queue_names.items():
        if queue_name in subscriptions and (subscription := _build_subscription(config, name, topic.name)):
            subscriptions[queue_name] = _merge_subscriptions(subscription, subscriptions[queue_name])
    return subscriptions


def _replace_subscription(topic: TopicEndpoint, queue_name: str, new: Subscription | None) -> SubscriptionChange:
    previous = topic.registry.update_subscription(queue_name, lambda _: new)
    old_patterns, new_patterns = ({*item.patterns} if item else set() for item in (previous, new))
    added, removed = sorted(new_patterns - old_patterns), sorted(old_patterns - new_patterns)
    return SubscriptionChange(topic.name, queue_name, tuple(added), tuple(removed))


def _build_subscription(config: Config, transport_name: str, topic_name: str) -> Subscription | None:
    settings = config.transports[transport_name]
    if not (patterns := settings.subscriptions.get(topic_name)):
        return None
    store = None if settings.driver.has_store else config.transports[str(settings.store)]
    return Subscription(
        patterns=tuple(sorted({*patterns})),
        auto_setup=settings.spec.options.auto_setup,
        queue_type=dict(settings.spec.options).get("queue_type"),
        store_queue_name=store.spec.options.queue_name if store else None,
        keyed_queue_name=build_stored_queue_name(settings.spec) if store else None,
    )


def _merge_subscriptions(new: Subscription, previous: Subscription | None) -> Subscription:
    return new.model_copy(update={"patterns": tuple(sorted({*new.patterns, *(previous.patterns if previous else ())}))})
