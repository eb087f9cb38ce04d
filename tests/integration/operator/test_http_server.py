import asyncio

from aiohttp.test_utils import TestClient, TestServer
from kubernetes.aio.client import ApiClient

from stampbus_operator.cluster.cache import Cache
from stampbus_operator.cluster.client import Api
from stampbus_operator.controllers import reconcile_loop
from stampbus_operator.controllers.metrics import OperatorMetrics
from stampbus_operator.manager.http_server import create_status_app


def test_livez_names_stalled_loop(monkeypatch):
    async def scenario():
        running, hung = set(), asyncio.Event()

        async def hang():
            hung.set()
            await asyncio.Event().wait()

        loop = reconcile_loop.ReconcileLoop("prod/shop configuration", hang, 0.01, running)
        app = create_status_app(running, asyncio.Event(), OperatorMetrics(Api(ApiClient(), Cache()), list))
        async with TestClient(TestServer(app)) as client:
            await hung.wait()
            assert (await client.get("/livez")).status == 200

            monkeypatch.setattr(reconcile_loop, "STUCK_SECONDS", 0)
            reply = await client.get("/livez")
            assert (reply.status, await reply.text()) == (503, "stuck: prod/shop configuration")

            loop.stop()
            assert (await client.get("/livez")).status == 200

    asyncio.run(scenario())
