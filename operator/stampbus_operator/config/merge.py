"""Merges an app's resources into its configuration one by one. An invalid one keeps its last valid version."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

from stampbus._internal.formatting import format_suggestion
from stampbus.errors import ConfigError
from stampbus_operator.api.conditions import ConditionError, ConditionFailure
from stampbus_operator.api.v1alpha1 import MessageApp, MessageRoute, MessageTopic, MessageTransport, Resource
from stampbus_operator.config import conversion
from stampbus_operator.config.applied import AppliedConfig
from stampbus_operator.config.conversion import Secrets
from stampbus_operator.config.former_subscriptions import record_former_subscriptions
from stampbus_operator.config.orphaned_queues import update_orphaned_queues

Change = Callable[[AppliedConfig], AppliedConfig]
ConditionFailures = dict[tuple[str, str], ConditionFailure]
"""Keyed by resource kind and name."""


class AppResources(NamedTuple):
    app: MessageApp
    transports: Sequence[MessageTransport]
    routes: Sequence[MessageRoute]
    secrets: Secrets
    topics: Sequence[MessageTopic] = ()
    awaited: frozenset[tuple[str, str]] = frozenset()
    """The kind and name of resources that a restore has yet to create. They do not count as deleted."""


def merge_resources(
    desired: AppResources, previous: AppliedConfig, removable_queues: Collection[str] = ()
) -> tuple[AppliedConfig, ConditionFailures]:
    state = _remove_deleted(desired, previous)
    transports, topics = sorted(desired.transports, key=_get_age_order), sorted(desired.topics, key=_get_age_order)
    pending: list[tuple[Resource[Any], Change]] = [
        (desired.app, partial(_apply_buses, desired.app)),
        *((transport, partial(_apply_transport, transport, desired.secrets)) for transport in transports),
        *((topic, partial(_apply_topic, topic, desired.secrets)) for topic in topics),
        (desired.app, partial(_apply_transport_references, desired.app)),
        *((route, partial(_apply_route, route)) for route in desired.routes),
    ]
    # A change may depend on a later one, so rejected changes are retried until a pass applies none.
    while True:
        rejected, condition_failures = [], {}
        for resource, change in pending:
            outcome = _try_change(change, state)
            if isinstance(outcome, ConditionFailure):
                rejected.append((resource, change))
                condition_failures[type(resource).__name__, resource.name] = outcome
            else:
                state = outcome
        if len(rejected) == len(pending):
            if not (joint_result := _try_topic_changes_jointly(rejected, state)):
                break
            state, rejected = joint_result
        pending = rejected

    state = update_orphaned_queues(previous, _drop_deleted_topics(state), removable_queues)
    state = record_former_subscriptions(previous, state)
    return state.copy_with(
        serial=previous.serial + (state.render_mounted_files() != previous.render_mounted_files())
    ), condition_failures


def list_resource_keys(resources: AppResources) -> frozenset[tuple[str, str]]:
    items: list[Resource[Any]] = [*resources.transports, *resources.topics, *resources.routes]
    return frozenset((type(item).__name__, item.name) for item in items)


def _get_age_order(resource: Resource[Any]) -> tuple[str, str]:
    return resource.metadata.creation_timestamp, resource.name


def _try_topic_changes_jointly(
    rejected: list[tuple[Resource[Any], Change]], state: AppliedConfig
) -> tuple[AppliedConfig, list[tuple[Resource[Any], Change]]] | None:
    """A topic and its subscribers can change broker only together. Return the new state and the other changes."""
    joint_changes, remaining = [], []
    for resource, change in rejected:
        if isinstance(resource, MessageTopic | MessageTransport):
            with suppress(ConditionError, ConfigError):
                if _affects_subscriptions(resource, state) and change(state) != state:
                    joint_changes.append(change)
                    continue
        remaining.append((resource, change))
    outcome = _try_change(partial(reduce, lambda applied, change: change(applied), joint_changes), state)
    return (outcome, remaining) if joint_changes and isinstance(outcome, AppliedConfig) else None


def _affects_subscriptions(resource: MessageTopic | MessageTransport, state: AppliedConfig) -> bool:
    if isinstance(resource, MessageTopic):
        return True
    previous = state.queues.get(resource.transport_name)
    subscribers = [queue for queue in state.queues.values() if queue.subscriptions]
    stores = {item.settings.get("store") for item in (*state.topics.values(), *subscribers)}
    return bool(resource.spec.subscriptions) or previous in subscribers or resource.transport_name in stores


def _try_change(change: Change, state: AppliedConfig) -> AppliedConfig | ConditionFailure:
    try:
        changed = change(state)
        if changed != state:
            changed.resolve()
    except ConditionError as error:
        return error.condition_failure
    except ConfigError as error:
        return ConditionFailure("Invalid", str(error))
    return changed


def _remove_deleted(desired: AppResources, state: AppliedConfig) -> AppliedConfig:
    retained = list_resource_keys(desired) | desired.awaited
    return state.copy_with(
        queues={
            name: queue
            if (MessageTransport.__name__, queue.resource) in retained or queue.orphan_reason
            else queue.copy_with(orphan_reason="deleted")
            for name, queue in state.queues.items()
        },
        topics={
            name: topic if (MessageTopic.__name__, topic.resource) in retained else topic.copy_with(is_deleted=True)
            for name, topic in state.topics.items()
        },
        routes={name: route for name, route in state.routes.items() if (MessageRoute.__name__, name) in retained},
    )


def _drop_deleted_topics(state: AppliedConfig) -> AppliedConfig:
    referenced = {name for route in state.routes.values() for name in route.transports}
    referenced |= {name for queue in state.queues.values() if not queue.orphan_reason for name in queue.subscriptions}
    return state.copy_with(
        topics={name: topic for name, topic in state.topics.items() if name in referenced or not topic.is_deleted}
    )


def _apply_buses(app: MessageApp, state: AppliedConfig) -> AppliedConfig:
    if state.rejection and state.rejection.generation == app.metadata.generation:
        raise ConditionError(
            "ConfigRejected", f"workers rejected the buses, so the last valid ones remain: {state.rejection.error}"
        )
    return state.copy_with(buses=conversion.convert_buses(app), rejection=None)


def _apply_transport_references(app: MessageApp, state: AppliedConfig) -> AppliedConfig:
    transport_references = app.spec.model_dump(include={"failure_transport", "store"}, exclude_none=True)
    for name in transport_references.values():
        _require_transport(name, state)
    return state.copy_with(transport_references=transport_references)


def _apply_transport(transport: MessageTransport, secrets: Secrets, state: AppliedConfig) -> AppliedConfig:
    name, former_name = transport.transport_name, state.get_transport_name(transport.name)
    existing = state.queues.get(name)
    if existing and not existing.orphan_reason and existing.resource != transport.name:
        raise ConditionError("NameConflict", f"the MessageTransport {existing.resource} already has the name {name!r}")
    renamed = {former_name: state.queues[former_name].copy_with(orphan_reason="moved")} if former_name else {}
    state = state.copy_with(
        queues=state.queues | renamed | {name: conversion.convert_transport(transport, secrets)},
        topics={other: topic for other, topic in state.topics.items() if other != name or not topic.is_deleted},
    )
    for reference in (transport.spec.failure_transport, transport.spec.outbox, transport.spec.store):
        _require_transport(reference, state)
    for topic_name in transport.spec.subscriptions or ():
        _require_name(topic_name, _list_topic_names(state), "topic")
    return state


def _apply_topic(topic: MessageTopic, secrets: Secrets, state: AppliedConfig) -> AppliedConfig:
    name, former_name = topic.transport_name, state.get_topic_name(topic.name)
    existing = state.topics.get(name)
    if existing and not existing.is_deleted and existing.resource != topic.name:
        raise ConditionError("NameConflict", f"the MessageTopic {existing.resource} already has the name {name!r}")
    for reference in (topic.spec.outbox, topic.spec.store):
        _require_transport(reference, state)
    renamed = {former_name: state.topics[former_name].copy_with(is_deleted=True)} if former_name else {}
    return state.copy_with(
        topics=state.topics | renamed | {name: conversion.convert_topic(topic, secrets)},
        # `update_orphaned_queues` restores an orphan that had the name, under another name.
        queues={other: queue for other, queue in state.queues.items() if other != name or not queue.orphan_reason},
    )


def _apply_route(route: MessageRoute, state: AppliedConfig) -> AppliedConfig:
    for name in route.spec.transports:
        _require_name(name, [*_list_transport_names(state), *_list_topic_names(state)], "transport")
    return state.copy_with(routes=state.routes | {route.name: conversion.convert_route(route)})


def _list_transport_names(state: AppliedConfig) -> list[str]:
    return [name for name, queue in state.queues.items() if not queue.orphan_reason]


def _list_topic_names(state: AppliedConfig) -> list[str]:
    return [name for name, topic in state.topics.items() if not topic.is_deleted]


def _require_transport(transport: str | None, state: AppliedConfig) -> None:
    if transport is not None:
        _require_name(transport, _list_transport_names(state), "transport")


def _require_name(name: str, known_names: list[str], kind: str) -> None:
    if name not in known_names:
        message = f"the app has no {kind} {name!r}, or it is not ready.{format_suggestion(name, known_names)}"
        raise ConditionError(f"{kind.title()}NotFound", message)
