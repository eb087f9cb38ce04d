"""Resource builders with defaults for the operator's tests."""

from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import MessageApp, MessageRoute, MessageTopic, MessageTransport
from stampbus_operator.config.applied import AppliedConfig
from stampbus_operator.config.merge import AppResources, merge_resources

PASSWORD = "s3cr3t-of-the-broker"
REDIS = f"redis://:{PASSWORD}@redis:6379"
OTHER = f"amqp://shop:{PASSWORD}@rabbitmq"


def build_app(generation=1, **spec):
    metadata = {"name": "shop", "namespace": "prod", "uid": "app-uid", "generation": generation}
    return MessageApp(metadata=metadata, spec={"image": "shop:1", "entrypoint": "shop:app", **spec})


def build_transport(resource="async", key="dsn", created="2030-01-01T00:00:00Z", **spec):
    source = {} if "dsn" in spec else {"dsnFrom": build_secret_source(key)}
    metadata = {"name": resource, "namespace": "prod", "uid": f"{resource}-uid", "creationTimestamp": created}
    return MessageTransport(metadata=metadata, spec={"app": "shop", **source, **spec})


def build_topic(resource="events", key="dsn", **spec):
    source = {} if "dsn" in spec else {"dsnFrom": build_secret_source(key)}
    return MessageTopic(metadata={"name": resource, "namespace": "prod"}, spec={"app": "shop", **source, **spec})


def build_secret_source(key):
    return {"secretKeyRef": {"name": "brokers", "key": key}}


def build_route(resource="orders", messages=("shop.Order",), transports=("async",)):
    spec = {"app": "shop", "messages": list(messages), "transports": list(transports)}
    return MessageRoute(metadata={"name": resource, "namespace": "prod"}, spec=spec)


def merge_config(*resources, before=None, removable_queues=(), **secret):
    """Return the applied configuration, and the condition failures by resource name."""
    secret = {"dsn": REDIS, "other": OTHER} | secret
    transports = [resource for resource in resources if isinstance(resource, MessageTransport)]
    topics = [resource for resource in resources if isinstance(resource, MessageTopic)]
    missing = ConditionFailure("SecretNotFound", "there is no such key")
    desired = AppResources(
        app=next((resource for resource in resources if isinstance(resource, MessageApp)), build_app()),
        transports=transports,
        routes=[resource for resource in resources if isinstance(resource, MessageRoute)],
        secrets={ref: secret.get(ref.key) or missing for item in transports + topics for ref in item.secret_refs},
        topics=topics,
    )
    state, condition_failures = merge_resources(desired, before or AppliedConfig(), removable_queues)
    return state, {name: condition_failure for (_, name), condition_failure in condition_failures.items()}
