"""A former subscription is one that no resource describes. It stays recorded until it is removed from its topic."""

from stampbus.config import Config
from stampbus.config.queue_identity import is_same_broker, is_same_queue
from stampbus_operator.api import names
from stampbus_operator.config.applied import AppliedConfig, FormerSubscription, Queue, Topic


def record_former_subscriptions(before: AppliedConfig, after: AppliedConfig) -> AppliedConfig:
    """Add the subscriptions of `before` that `after` lacks."""
    if not before.topics:
        return after
    old_config, new_config, records = before.resolve(), after.resolve(), dict(after.former_subscriptions)
    current = _list_subscriptions(new_config)
    for topic_name, queue_name in sorted(_list_subscriptions(old_config)):
        if any(
            other_queue == queue_name and _is_same_topic(old_config, topic_name, new_config, other_topic)
            for other_topic, other_queue in current
        ):
            continue
        records[names.compute_digest(topic_name, queue_name, before.serial)] = FormerSubscription(
            queue_name=queue_name,
            topic_name=topic_name,
            config=_extract_topic(before, old_config, topic_name),
            is_topic_moved=topic_name in after.topics
            and not _is_same_topic(old_config, topic_name, new_config, topic_name),
        )
    return after.copy_with(former_subscriptions=records)


def _list_subscriptions(config: Config) -> set[tuple[str, str]]:
    """Return pairs of a topic and a `queue_name`."""
    return {
        (topic_name, settings.spec.options.queue_name)
        for settings in (config.transports[name] for name in config.work_transports)
        for topic_name in settings.subscriptions
    }


def _is_same_topic(first: Config, first_name: str, second: Config, second_name: str) -> bool:
    topics = first.transports[first_name], second.transports[second_name]
    return is_same_queue(*topics) and is_same_broker(
        first.transports[str(topics[0].store)], second.transports[str(topics[1].store)]
    )


def _extract_topic(applied: AppliedConfig, config: Config, name: str) -> AppliedConfig:
    """Return a configuration with only the topic `name` and its store."""
    topic, queues = applied.topics[name], {}
    settings = {"options": topic.settings["options"]}
    if (store_name := str(config.transports[name].store)) != name:
        store = applied.queues[store_name]
        store_settings = {"options": store.settings["options"], "send_only": True}
        queues[store_name] = Queue(resource=store.resource, dsn=store.dsn, ca=store.ca, settings=store_settings)
        settings["store"] = store_name
    minimal_topic = Topic(resource=topic.resource, dsn=topic.dsn, ca=topic.ca, settings=settings)
    return AppliedConfig(queues=queues, topics={name: minimal_topic})
