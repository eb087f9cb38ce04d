"""Converts each resource to its section of stampbus.yaml."""

import json
import re
from collections.abc import Mapping

from stampbus.errors import ConfigError
from stampbus.transports import Dsn, get_driver
from stampbus_operator.api.conditions import ConditionError, ConditionFailure
from stampbus_operator.api.v1alpha1 import Json, MessageApp, MessageRoute, MessageTopic, MessageTransport
from stampbus_operator.api.v1alpha1.base import SecretKeyRef, SecretSource
from stampbus_operator.config import dsn_policy
from stampbus_operator.config.applied import Connection, Queue, Route, Topic

Secrets = Mapping[SecretKeyRef, str | ConditionFailure]
"""The value of each Secret key that a resource refers to, or the reason why it is unavailable."""

_COPIED_FIELDS = {
    "serializer",
    "retry_strategy",
    "failure_transport",
    "rate_limit",
    "batch",
    "circuit_breaker",
    "claim_check",
    "outbox",
    "store",
}
"""The fields of a transport or a topic that stampbus.yaml has under the same names."""

_CREDENTIAL_OPTION = r'"(secret|token|password|aws_secret_access_key|aws_session_token)":'


def convert_buses(app: MessageApp) -> Json:
    return app.spec.model_dump(include={"default_bus", "buses"}, exclude_defaults=True)


def convert_route(route: MessageRoute) -> Route:
    return Route(messages=route.spec.messages, transports=route.spec.transports)


def convert_transport(transport: MessageTransport, secrets: Secrets) -> Queue:
    spec = transport.spec
    connection = _convert_connection(transport, spec.options, secrets)
    if "queue_name" not in spec.options and not _has_queue_name(dsn_policy.parse_dsn(connection.dsn)):
        if spec.send_only:
            raise ConfigError(
                "sendOnly requires options.queue_name. It is status.queue of the owner's MessageTransport"
            )
        connection.settings["options"] = {
            "queue_name": f"{transport.metadata.namespace}.{transport.name}"
        } | spec.options
    if spec.send_only:
        connection.settings["send_only"] = True
    schedules = {name: schedule.model_dump(exclude_none=True) for name, schedule in (spec.schedules or {}).items()}
    queue = Queue(**dict(connection), subscriptions=spec.subscriptions or {}, schedules=schedules)
    dsn_policy.reject_parameters({"transports": [queue.settings, queue.subscriptions], "schedules": queue.schedules})
    return queue


def convert_topic(topic: MessageTopic, secrets: Secrets) -> Topic:
    options = dict(topic.spec.options)
    topic_name = options.pop("topic_name", f"{topic.metadata.namespace}.{topic.transport_name}")
    connection = _convert_connection(topic, options, secrets)
    connection.settings["options"] = {"topic_name": topic_name} | options
    dsn_policy.reject_parameters({"topics": connection.settings})
    return Topic(**dict(connection))


def _convert_connection(resource: MessageTransport | MessageTopic, options: Json, secrets: Secrets) -> Connection:
    spec = resource.spec
    text = _get_secret_value(spec.dsn_from, secrets) or spec.dsn or ""
    dsn = dsn_policy.parse_dsn(text)
    dsn_policy.validate_options(options, dsn.scheme)
    ca = _get_secret_value(spec.ca_from, secrets)
    if ca is not None:
        dsn_policy.get_ca_option(dsn.scheme)
    if ca is not None and "-----BEGIN CERTIFICATE-----" not in ca:
        raise ConfigError("caFrom holds no certificate in PEM")
    if spec.claim_check and re.search(_CREDENTIAL_OPTION, json.dumps(spec.claim_check.options)):
        raise ConfigError(
            "claimCheck.options would put a credential in the ConfigMap. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY from a Secret with envFrom"
        )
    settings = {"options": options, **spec.model_dump(include=_COPIED_FIELDS, exclude_none=True)}
    return Connection(resource=resource.name, dsn=text, ca=ca, settings=settings)


def _get_secret_value(source: SecretSource | None, secrets: Secrets) -> str | None:
    if source is None:
        return None
    value = secrets[source.secret_key_ref]
    if isinstance(value, ConditionFailure):
        raise ConditionError(*value)
    return value.strip()


def _has_queue_name(dsn: Dsn) -> bool:
    return dsn.scheme == "sync" or "queue_name" in {**get_driver(dsn.scheme).read_dsn(dsn), **dsn.query}
