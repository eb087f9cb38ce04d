"""Reconciles an app's subscriptions on the brokers, and the statuses of its MessageTopics."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import ClassVar

from stampbus._internal.formatting import get_error_message
from stampbus.config import Config
from stampbus.errors import StampbusError
from stampbus_operator.api import formatting
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.api.v1alpha1.topic import MAX_LISTED_SUBSCRIBERS, TopicStatus
from stampbus_operator.cluster import status
from stampbus_operator.cluster.cache import AppKey
from stampbus_operator.cluster.kinds import TOPIC
from stampbus_operator.config.applied import AppliedConfig, FormerSubscription
from stampbus_operator.config.orphaned_queues import get_queue_entry
from stampbus_operator.controllers.reconcile_loop import run_in_own_thread
from stampbus_operator.controllers.state import AppState
from stampbus_operator.monitors.subscriptions import SubscriptionId, TopicReport, sync_topic, unsubscribe_queue

logger = logging.getLogger(__name__)

_PERIOD_SECONDS = 10
_REPEAT_REMOVAL_SECONDS = 30
"""A removal is repeated for this long, because a worker that starts with the earlier configuration adds it again."""
_MOVED_TOPIC_DELAY_SECONDS = 110
"""Publishers use a topic's former address until they reload, which takes about this long without the app's label."""
_REMOVAL_TIMEOUT_SECONDS = 3600


class TopicController:
    _desired_subscriptions: ClassVar[dict[AppKey, frozenset[SubscriptionId]]] = {}
    """Of all apps. One's former subscription may be current under another host name, or in another app."""

    def __init__(self, app_state: AppState, on_change: Callable[[], None]) -> None:
        self._app_state = app_state
        self._on_change = on_change
        self._removal_started_at: dict[str, float] = {}
        self.loop = app_state.start_loop("topics", self._reconcile, _PERIOD_SECONDS)

    def stop(self) -> None:
        self.loop.stop()
        self._desired_subscriptions.pop(self._app_state.key, None)

    async def _reconcile(self) -> None:
        app_state, applied = self._app_state, self._app_state.applied
        reports = await self._sync_topics(applied) if applied else {}
        errors = {name: report for name, report in reports.items() if isinstance(report, ConditionFailure)}
        if (app_state.subscribed_config, app_state.topic_errors) != (applied, errors):
            self._on_change()
        app_state.subscribed_config, app_state.topic_errors = applied, errors
        if applied is not app_state.applied:
            return  # The change has woken this loop again.
        for body in app_state.list_objects(TOPIC).values():
            await self._write_status(body, reports)
        if applied:
            await self._remove_former_subscriptions(applied)

    async def _sync_topics(self, applied: AppliedConfig) -> dict[str, TopicReport | ConditionFailure]:
        if not applied.topics:
            self._desired_subscriptions.pop(self._app_state.key, None)
            return {}
        config = self._app_state.transport_monitors.operator_config
        described = [
            name for name in config.work_transports if not get_queue_entry(name, applied, config).orphan_reason
        ]
        results = await asyncio.gather(*(self._sync_topic(config, name, described) for name in config.topics))
        reports = dict(zip(config.topics, results, strict=True))
        self._desired_subscriptions[self._app_state.key] = frozenset(
            subscription
            for settings in (config.transports[name] for name in described)
            for topic_name in settings.subscriptions
            if isinstance(report := reports[topic_name], TopicReport)
            if (subscription := report.subscriptions.get(settings.spec.options.queue_name))
        )
        return reports

    async def _sync_topic(self, config: Config, name: str, described: list[str]) -> TopicReport | ConditionFailure:
        try:
            return await run_in_own_thread(sync_topic, config, name, described, self._app_state.api.is_leader)
        except StampbusError as error:
            message = f"the subscriptions of the topic {name!r} cannot be updated: {get_error_message(error)}"
            return ConditionFailure("TopicUnreachable", message)

    async def _remove_former_subscriptions(self, applied: AppliedConfig) -> None:
        now, records = time.monotonic(), applied.former_subscriptions
        self._removal_started_at = {key: self._removal_started_at.get(key, now) for key in records}
        self._app_state.removed_subscriptions &= records.keys()
        await asyncio.gather(
            *(self._remove_subscription(key, records[key], now - self._removal_started_at[key]) for key in records)
        )

    async def _remove_subscription(self, key: str, record: FormerSubscription, age: float) -> None:
        app_state = self._app_state
        age -= _MOVED_TOPIC_DELAY_SECONDS * record.is_topic_moved
        # Without a report on each current topic, it is unknown whether the subscription is still desired.
        if age < 0 or app_state.topic_errors:
            return
        config = app_state.transport_monitors.build_operator_config(record.config, record.config.resolve())
        try:
            await run_in_own_thread(
                unsubscribe_queue, config, record.topic_name, record.queue_name, self._should_remove
            )
        except StampbusError as error:
            if age < _REMOVAL_TIMEOUT_SECONDS:
                return
            logger.warning(
                "%s: the queue %s may still be subscribed to the former topic %s: %s",
                *(app_state.key, record.queue_name, record.topic_name, get_error_message(error)),
            )
        if age > _REPEAT_REMOVAL_SECONDS:
            app_state.removed_subscriptions.add(key)

    def _should_remove(self, subscription: SubscriptionId) -> bool:
        """Thread-safe."""
        is_desired = any(subscription in desired for desired in list(self._desired_subscriptions.values()))
        return self._app_state.api.is_leader() and not is_desired

    async def _write_status(self, body: Json, reports: dict[str, TopicReport | ConditionFailure]) -> None:
        app_state = self._app_state
        if not (validation := app_state.get_validation(body)):
            return
        name = app_state.applied.get_topic_name(body["metadata"]["name"]) if app_state.applied else None
        report = reports.get(name or "")
        error = report if isinstance(report, ConditionFailure) else None
        topic_status = TopicStatus(conditions=[status.build_condition("Ready", validation.condition_failure or error)])
        if name and app_state.applied:
            fields: Json = {"topic": str(app_state.applied.topics[name].settings["options"]["topic_name"])}
            if isinstance(report, TopicReport):
                queue_names = sorted(report.subscriptions)[:MAX_LISTED_SUBSCRIBERS]
                fields |= {
                    "subscribers": len(report.subscriptions),
                    "queues": [formatting.format_name(queue_name) for queue_name in queue_names] or None,
                    "unmatched": report.unmatched_count,
                }
            topic_status = topic_status.model_copy(update=fields)
        await status.write_status(app_state.api, TOPIC, body, topic_status)
