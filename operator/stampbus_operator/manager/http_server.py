"""The operator's status port: /livez, /readyz and /metrics. It shares the event loop, so it stalls when that does."""

import asyncio
import time
from collections.abc import Collection

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from stampbus_operator.controllers.reconcile_loop import ReconcileLoop


def create_status_app(loops: Collection[ReconcileLoop], ready: asyncio.Event, metrics: Collector) -> web.Application:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)

    async def handle_livez(_: web.Request) -> web.Response:
        now = time.monotonic()
        stalled = sorted(loop.name for loop in loops if loop.is_stalled(now))
        return web.Response(status=503, text=f"stuck: {', '.join(stalled)}") if stalled else web.Response(text="ok")

    async def handle_readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready.is_set() else web.Response(status=503, text="starting")

    async def handle_metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application()
    app.add_routes(
        [web.get("/livez", handle_livez), web.get("/readyz", handle_readyz), web.get("/metrics", handle_metrics)]
    )
    return app
