"""Starts and stops the controllers of one app, and routes change notifications to them."""

import asyncio

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.cache import AppKey
from stampbus_operator.cluster.kinds import DEPLOYMENT, FAILED, POD, RETRY, TRANSPORT, Kind
from stampbus_operator.controllers.app_status import write_app_and_route_statuses
from stampbus_operator.controllers.config import ConfigController
from stampbus_operator.controllers.environment import EnvironmentDigests
from stampbus_operator.controllers.failed_message import FailedMessageController
from stampbus_operator.controllers.failed_message_retry import RetryJob
from stampbus_operator.controllers.producer import ProducerController
from stampbus_operator.controllers.state import AppState, Services
from stampbus_operator.controllers.topic import TopicController
from stampbus_operator.controllers.transport import TransportController
from stampbus_operator.monitors.transports import TransportMonitors
from stampbus_operator.planning.retry_execution import is_finished

_MAX_FREQUENTLY_POLLED_APPS = 25
_IDLE_PERIOD_SECONDS = 5
"""An app's Secrets are read every second. With more apps, those of an app without pods are read at this interval."""


class AppController:
    """It exists for as long as any object names the app, even if the MessageApp itself is missing."""

    def __init__(self, key: AppKey, services: Services) -> None:
        self._event_loop = asyncio.get_running_loop()
        transport_monitors = TransportMonitors(key.namespace, self._on_queue_change_threadsafe, services.api.is_leader)
        self.app_state = AppState(key, services, transport_monitors)
        self._config_controller = ConfigController(self.app_state, self._on_config_change)
        self._transport_controllers: dict[str, TransportController] = {}
        self._environment_digests = EnvironmentDigests(services.api, key.namespace)
        self._producer_controller = ProducerController(self.app_state)
        self._retry_jobs: dict[str, RetryJob] = {}
        self._failed_message_controller = FailedMessageController(self.app_state)
        self._topic_controller = TopicController(self.app_state, self._wake_all)
        self._loop = self.app_state.start_loop("configuration", self._reconcile, _IDLE_PERIOD_SECONDS)

    def stop(self) -> None:
        self._loop.stop()
        self._failed_message_controller.stop()
        self._topic_controller.stop()
        for controller in self._transport_controllers.values():
            controller.stop()
        for job in self._retry_jobs.values():
            job.stop()
        self.app_state.transport_monitors.close()

    def on_change(self, kind: Kind, body: Json) -> None:
        metadata = body["metadata"]
        if kind == FAILED:
            self._failed_message_controller.loop.wake()
        elif kind in (DEPLOYMENT, POD):
            self._wake_transport_controller(metadata["labels"].get(names.CONSUMER_LABEL))
        else:
            self._wake_transport_controller(metadata["name"] if kind == TRANSPORT else None)
            self._loop.wake()

    async def _reconcile(self) -> None:
        app_state = self.app_state
        if len(app_state.api.cache.apps) <= _MAX_FREQUENTLY_POLLED_APPS or app_state.list_objects(POD):
            self._loop.requeue()
        transports = app_state.list_objects(TRANSPORT)
        for name in self._transport_controllers.keys() - transports.keys():
            self._transport_controllers.pop(name).stop()
        for name in transports.keys() - self._transport_controllers.keys():
            self._transport_controllers[name] = TransportController(app_state, name, self._environment_digests)

        await self._config_controller.reconcile()

        retries = {
            body["metadata"]["uid"]: body for body in app_state.list_objects(RETRY).values() if not is_finished(body)
        }
        for uid in self._retry_jobs.keys() - retries.keys():
            self._retry_jobs.pop(uid).stop()
        for uid in retries.keys() - self._retry_jobs.keys():
            self._retry_jobs[uid] = RetryJob(app_state, retries[uid])
        await write_app_and_route_statuses(app_state)
        await self._producer_controller.reconcile()

    def _on_config_change(self) -> None:
        self._topic_controller.loop.wake()
        self._wake_all()

    def _wake_all(self) -> None:
        self._failed_message_controller.loop.wake()
        for controller in self._transport_controllers.values():
            controller.loop.wake()

    def _wake_transport_controller(self, resource: str | None) -> None:
        if resource in self._transport_controllers:
            self._transport_controllers[resource].loop.wake()

    def _on_queue_change_threadsafe(self, transport: str) -> None:
        if not self._event_loop.is_closed():
            self._event_loop.call_soon_threadsafe(self._on_queue_change, transport)

    def _on_queue_change(self, transport: str) -> None:
        applied = self.app_state.applied
        if transport in self.app_state.transport_monitors.config.failure_transports:
            self._wake_all()
        elif applied and transport in applied.queues:
            self._wake_transport_controller(applied.queues[transport].resource)
