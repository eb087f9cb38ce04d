import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from kubernetes.aio.client import ApiClient, Configuration

from stampbus_operator.cluster.cache import Cache
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import APP, SECRET
from stampbus_operator.controllers.reconcile_loop import ReconcileLoop


@asynccontextmanager
async def serve_response(**reply):
    async def answer(_):
        return web.Response(**reply)

    async with RawTestServer(answer) as server:
        configuration = Configuration(str(server.make_url("")), client_session_kwargs={"trust_env": False})
        async with ApiClient(configuration) as client:
            yield Api(client, Cache())


@pytest.mark.parametrize(
    ("status", "body", "expected_message"),
    [
        (403, b'{"kind": "Status", "message": "messageapps is forbidden"}', "^messageapps is forbidden$"),
        (404, b"404 page not found\n", "messageapps was answered with 404: 404 page not found$"),
        (502, b"\xff Bad\nGateway", "502: Bad Gateway$"),
        (503, b'"unavailable"', '503: "unavailable"$'),
    ],
)
def test_api_error_keeps_status_and_message(status, body, expected_message):
    async def run_scenario():
        async with serve_response(status=status, body=body) as api:
            await anext(api.list_pages(APP, None))

    with pytest.raises(ApiError, match=expected_message) as caught:
        asyncio.run(run_scenario())
    assert caught.value.status == status


def test_reconcile_loop_honors_retry_after():
    async def run_scenario():
        attempt_times = asyncio.Queue()
        async with serve_response(status=429, text="Too many requests", headers={"Retry-After": "1"}) as api:

            async def reconcile():
                attempt_times.put_nowait(time.monotonic())
                await api.get(SECRET, "prod", "brokers")

            loop = ReconcileLoop("secrets", reconcile, 60, set())
            first, second = await attempt_times.get(), await attempt_times.get()
            loop.stop()
        return second - first

    assert asyncio.run(run_scenario()) >= 1
