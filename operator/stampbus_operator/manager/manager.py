"""Assembles the operator, and runs it until SIGTERM or SIGINT."""

import asyncio
import logging
import signal
import threading
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress

import aiohttp
from aiohttp import web
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config import load_incluster_config

from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.cache import AppKey, Cache
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.informer import Informer
from stampbus_operator.cluster.kinds import Kind
from stampbus_operator.cluster.leader_election import LeaderElector
from stampbus_operator.controllers.app import AppController
from stampbus_operator.controllers.metrics import OperatorMetrics
from stampbus_operator.controllers.reconcile_loop import ReconcileLoop
from stampbus_operator.controllers.state import Services
from stampbus_operator.manager.http_server import create_status_app
from stampbus_operator.manager.settings import OperatorSettings

logger = logging.getLogger(__name__)


class Operator:
    """Keeps an AppController for each app that any object names."""

    def __init__(self, services: Services) -> None:
        self.controllers: dict[AppKey, AppController] = {}
        self._services = services

    def start(self) -> None:
        cache = self._services.api.cache
        self.controllers = {key: AppController(key, self._services) for key in cache.apps}
        cache.on_change = self._on_change

    def stop(self) -> None:
        self._services.api.cache.on_change = None
        for controller in self.controllers.values():
            controller.stop()
        self.controllers = {}

    def _on_change(self, key: AppKey, kind: Kind, body: Json) -> None:
        if key not in self._services.api.cache.apps:
            self.controllers.pop(key).stop()
        elif key in self.controllers:
            self.controllers[key].on_change(kind, body)
        else:
            self.controllers[key] = AppController(key, self._services)


async def run_operator(namespaces: Sequence[str], settings: OperatorSettings) -> None:
    def stop() -> None:
        if not serve_task.cancelling():
            serve_task.cancel()

    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop)
    serve_task = asyncio.create_task(_serve(namespaces, settings, stop))
    with suppress(asyncio.CancelledError):
        await serve_task


async def _serve(namespaces: Sequence[str], settings: OperatorSettings, stop: Callable[[], None]) -> None:
    # With trust_env, aiohttp looks for a proxy and a .netrc on a thread before every request.
    configuration = Configuration(client_session_kwargs={"trust_env": False})
    load_incluster_config(configuration)  # type: ignore[no-untyped-call]
    worker_connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with ApiClient(configuration) as client, aiohttp.ClientSession(connector=worker_connector) as http:
        lease_client = ApiClient(configuration)
        elector, api = None, Api(client, Cache())
        if settings.lease_namespace:
            lease_api = Api(lease_client, Cache())
            elector = LeaderElector(lease_api, settings.lease_namespace, settings.lease_name, settings.pod_name)
            api.is_leader = elector.is_leader
        services, ready = Services(api, http, set()), asyncio.Event()
        operator, informer = Operator(services), Informer(services.api, namespaces, restart=stop)
        metrics = OperatorMetrics(
            services.api, lambda: [controller.app_state for controller in operator.controllers.values()]
        )
        server = web.AppRunner(create_status_app(services.loops, ready, metrics), access_log=None)
        await server.setup()
        await web.TCPSite(server, port=settings.status_port).start()

        await _fill_cache(informer)
        resync_loop = ReconcileLoop("cache resync", informer.resync, settings.resync_seconds, services.loops)
        ready.set()
        try:
            # A standby watches too, so that it takes over with a full cache.
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(informer.watch(on_gap=resync_loop.wake))
                tasks.create_task(_run_while_leader(operator, elector, lease_client))
        finally:
            resync_loop.stop()
            await server.cleanup()


async def _run_while_leader(operator: Operator, elector: LeaderElector | None, lease_client: ApiClient) -> None:
    """The elector has its own event loop and connections, so that busy controllers cannot delay a renewal."""
    lease_loop = asyncio.new_event_loop()
    threading.Thread(target=lease_loop.run_forever, name="lease", daemon=True).start()

    def start_on_lease_loop(coroutine: Coroutine[object, object, object]) -> asyncio.Future[object]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, lease_loop))

    try:
        while True:
            if elector:
                await start_on_lease_loop(elector.acquire())
            term_end = start_on_lease_loop(elector.renew_until_lost()) if elector else asyncio.Future()
            operator.start()
            await term_end
            operator.stop()
    finally:
        operator.stop()
        if elector:
            await start_on_lease_loop(elector.release())
            await start_on_lease_loop(lease_client.close())  # type: ignore[no-untyped-call]


async def _fill_cache(informer: Informer) -> None:
    # Helm may start the operator before its CRDs are served, or its roles apply.
    while True:
        try:
            return await informer.fill_cache()
        except ApiError as error:
            logger.warning("Waiting for the API server: %s", error)
            await asyncio.sleep(1)
