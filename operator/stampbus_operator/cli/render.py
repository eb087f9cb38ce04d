"""Renders an app's configuration from manifests, with no cluster."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from stampbus._internal.formatting import format_suggestion
from stampbus.config.files import read_bytes
from stampbus.config.resolved import prefix_errors
from stampbus.config.yaml_loader import AmbiguousScalar, parse_yaml_documents
from stampbus.errors import ConfigError
from stampbus.transports import get_driver
from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import (
    RESOURCES,
    Json,
    MessageApp,
    MessageRoute,
    MessageTopic,
    MessageTransport,
    Resource,
)
from stampbus_operator.config.applied import AppliedConfig, to_yaml
from stampbus_operator.config.conversion import Secrets
from stampbus_operator.config.dsn_policy import list_network_drivers
from stampbus_operator.config.merge import AppResources, merge_resources

ResourceT = TypeVar("ResourceT", bound=Resource[Any])
ConnectionT = TypeVar("ConnectionT", MessageTransport, MessageTopic)

_CERTIFICATE = "-----BEGIN CERTIFICATE-----"


def render_config(path: Path, app_name: str | None, namespace: str, *, in_memory: bool) -> str:
    try:
        resources = list(_read_resources(path, namespace))
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    apps = {app.name for app in _filter_by_model(MessageApp, resources)}
    for resource in resources:
        if isinstance(resource, MessageTransport | MessageTopic | MessageRoute) and resource.spec.app not in apps:
            raise ConfigError(f"{type(resource).__name__} {resource.name}: there is no MessageApp {resource.spec.app}")
    app = _select_app(_filter_by_model(MessageApp, resources), app_name)
    app_resources = [
        resource
        for resource in resources
        if resource.metadata.namespace == app.metadata.namespace and getattr(resource.spec, "app", None) == app.name
    ]
    transports = [_assign_placeholder_secret(item) for item in _filter_by_model(MessageTransport, app_resources)]
    topics = [_assign_placeholder_secret(item) for item in _filter_by_model(MessageTopic, app_resources)]
    routes, secrets = _filter_by_model(MessageRoute, app_resources), _build_placeholder_secrets([*transports, *topics])
    applied, condition_failures = merge_resources(
        AppResources(app, transports, routes, secrets, topics), AppliedConfig()
    )
    if condition_failures:
        raise ConfigError(
            "\n".join(f"{kind} {name}: {failure.message}" for (kind, name), failure in condition_failures.items())
        )
    if not in_memory:
        return to_yaml(applied.render_mounted_files()[0])
    sync_transports = applied.resolve().sync_transports
    connections: dict[str, Json] = {
        name: {"dsn": "sync://" if name in sync_transports else "in-memory://", "options": {}}
        for name in applied.queues
    }
    for name, topic in applied.topics.items():
        options = {"topic_name": topic.settings["options"]["topic_name"]}
        connections[name] = {"dsn": "in-memory://", "options": options, "store": None}
    return to_yaml(applied.build_document(connections))


def _read_resources(path: Path, namespace: str) -> Iterator[Resource[Any]]:
    """Yield the resources in the files that `kubectl apply -f` would read."""
    files = (
        sorted(file for file in path.iterdir() if file.suffix in (".yaml", ".yml", ".json"))
        if path.is_dir()
        else [path]
    )
    models = {model.__name__: model for model in RESOURCES}
    for file in files:
        for document in _read_documents(file):
            if document.get("apiVersion") == names.API_VERSION:
                kind = str(document.get("kind"))
                with prefix_errors(f"{file}: {kind}"):
                    if kind not in models:
                        raise ValueError(f"no such kind.{format_suggestion(kind, models)}")
                    if models[kind] in (MessageTransport, MessageTopic):
                        _reject_ambiguous_scalars(document.get("spec"), ("spec",))
                    # The API server receives JSON, which has only plain numbers and strings.
                    resource = models[kind].model_validate(json.loads(json.dumps(document)), by_name=False)
                if "namespace" not in resource.metadata.model_fields_set:
                    resource = resource.model_copy(
                        update={"metadata": resource.metadata.model_copy(update={"namespace": namespace})}
                    )
                yield resource


def _read_documents(file: Path) -> Iterator[Json]:
    content = read_bytes(file)
    with prefix_errors(str(file)):
        for document in parse_yaml_documents(content):
            yield from _flatten_lists(document)


def _flatten_lists(document: object) -> Iterator[Json]:
    """Yield the objects of a document. A document that is no mapping is not a manifest, and is skipped."""
    if not isinstance(document, dict):
        return
    if not str(document.get("kind")).endswith("List") or "items" not in document:
        yield document
        return
    items = document["items"] or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError(f"the `items` of a {document['kind']} must be a list of mappings")
    for item in items:
        yield from _flatten_lists(item)


def _reject_ambiguous_scalars(value: object, path: tuple[str, ...]) -> None:
    """kubectl reads YAML 1.1, so the cluster would get another number, or a boolean in a message's string field."""
    if isinstance(value, AmbiguousScalar) and (not value.isalpha() or "fields" in path):
        raise ValueError(
            f"{'.'.join(path)}: kubectl reads the unquoted {value} as YAML 1.1 does. "
            "Put quotes around a string, write a number without leading zeros, or write true or false"
        )
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _reject_ambiguous_scalars(item, (*path, str(key)))


def _filter_by_model(model: type[ResourceT], resources: Sequence[Resource[Any]]) -> list[ResourceT]:
    return [resource for resource in resources if isinstance(resource, model)]


def _select_app(apps: list[MessageApp], name: str | None) -> MessageApp:
    matching = [app for app in apps if name in (None, app.name)]
    if len(matching) != 1:
        app_names = ", ".join(f"{app.metadata.namespace}/{app.name}" for app in apps) or "none"
        raise ConfigError(
            f"expected one MessageApp{f' named {name}' if name else ''}, and found: {app_names}. See --app"
        )
    return matching[0]


def _assign_placeholder_secret(resource: ConnectionT) -> ConnectionT:
    """Give `resource` its own Secret key, because each placeholder DSN depends on its resource's options."""
    if not resource.spec.dsn_from:
        return resource
    source = {"secretKeyRef": {"name": type(resource).__name__.lower(), "key": resource.name}}
    spec = resource.spec.model_validate(resource.spec.to_json() | {"dsnFrom": source})
    return resource.model_copy(update={"spec": spec})


def _build_placeholder_secrets(resources: Sequence[MessageTransport | MessageTopic]) -> Secrets:
    """Secrets are not read offline, so each DSN is replaced by one that suits its resource."""
    outbox_names = {resource.spec.outbox for resource in resources}
    secrets = {}
    for group in _group_by_broker(resources):
        dsn = _select_placeholder_dsn(group, outbox_names)
        for spec in (resource.spec for resource in group):
            if spec.dsn_from:
                secrets[spec.dsn_from.secret_key_ref] = dsn
            if spec.ca_from:
                secrets[spec.ca_from.secret_key_ref] = _CERTIFICATE
    return secrets


def _group_by_broker(
    resources: Sequence[MessageTransport | MessageTopic],
) -> list[list[MessageTransport | MessageTopic]]:
    """A topic and its subscribers are on one broker."""
    groups = [[resource] for resource in resources]
    for transport in _filter_by_model(MessageTransport, resources):
        linked_names = {transport.transport_name, *(transport.spec.subscriptions or ())}
        linked = [group for group in groups if any(item.transport_name in linked_names for item in group)]
        groups = [*(group for group in groups if group not in linked), [item for group in linked for item in group]]
    return groups


def _select_placeholder_dsn(group: list[MessageTransport | MessageTopic], outbox_names: set[str | None]) -> str:
    """Use a DSN that `group` states, or else one of the first driver that supports its options and roles."""
    if dsn := next((resource.spec.dsn for resource in group if resource.spec.dsn), None):
        return dsn
    options = {option for resource in group for option in resource.spec.options} - {"topic_name"}
    is_outbox = any(resource.transport_name in outbox_names for resource in group)
    has_external_store = any(topic.spec.store for topic in _filter_by_model(MessageTopic, group))
    # Schemes with TLS come first, because `caFrom` needs one.
    drivers = [*((scheme, get_driver(scheme)) for scheme in ("rediss", "amqps")), *list_network_drivers().items()]
    schemes = (
        scheme
        for scheme, driver in drivers
        if options <= driver.options.model_fields.keys()
        if (driver.has_outbox or not is_outbox) and not (driver.has_store and has_external_store)
    )
    return f"{next(schemes, 'rediss')}://broker"
