import asyncio
import re
from collections.abc import AsyncIterator

import pytest
from fastapi import FastAPI, HTTPException, Request
from fastapi.testclient import TestClient

from stampbus import App, ConfigError, CorrelationStamp, Envelope
from stampbus.asgi import RequestIdMiddleware, create_lifespan
from tests.support.apps.simple import Order, create_queued_app, run_worker
from tests.support.polling import wait_until


def create_api(app):
    api = FastAPI(lifespan=create_lifespan(app, configure_telemetry=False))
    api.add_middleware(RequestIdMiddleware)

    @api.post("/sync")
    def dispatch_order(request: Request):
        return [app.dispatch(Order()).last(CorrelationStamp).id, request.state.request_id]

    return api


@pytest.mark.parametrize("database_dsn", ["postgres"], indirect=True)
@pytest.mark.parametrize("database", ["async sqlalchemy"], indirect=True)
def test_committed_request_reaches_worker_with_its_id(database):
    app, correlation_ids = create_queued_app(database.dsn, options={"application_name": "web"}), []
    api = create_api(app)

    @api.post("/orders")
    async def place_order(order: Order):
        async with database.session_factory.begin() as session:
            with app.outbox(session):
                await app.adispatch(order)
            if order.number < 0:
                raise HTTPException(422)

    @app.handler
    def record_id(order: Order, envelope: Envelope):
        correlation_ids.append(envelope.last(CorrelationStamp).id)

    connections_query = "SELECT FROM pg_stat_activity WHERE application_name = 'web'"
    with TestClient(api) as client:
        for number, status_code in [(-1, 422), (1, 200)]:
            response = client.post("/orders", json={"number": number}, headers={"X-Request-Id": f"request{number}"})
            assert (response.status_code, response.headers["X-Request-Id"]) == (status_code, f"request{number}")
        assert database.execute(connections_query)
    wait_until(lambda: not database.execute(connections_query))
    run_worker(app, "async", limit=1)
    app.close()
    assert correlation_ids == ["request1"]


@pytest.mark.parametrize(
    "header", [None, b"", b"x" * 129, b"a\x1b[31m", b"a\r\nSet-Cookie: b", b"a\n", b"a b", b"\xff", b'a"}', b"--force"]
)
def test_invalid_request_id_is_replaced(header):
    with TestClient(create_api(create_queued_app())) as client:
        response = client.post("/sync", headers={} if header is None else {b"X-Request-Id": header})
    assert re.fullmatch("[0-9a-f]{32}", request_id := response.headers["X-Request-Id"])
    assert response.json() == [request_id, request_id]


def test_lifespan_opens_and_closes_dependencies_on_server_loop():
    app, events = App({}), []

    @app.register_provider
    async def provide_loop() -> AsyncIterator[asyncio.AbstractEventLoop]:
        events.append("opened")
        yield (loop := asyncio.get_running_loop())
        events.append("closed" if loop is asyncio.get_running_loop() else "closed on another loop")

    @app.handler
    async def place_order(order: Order, loop: asyncio.AbstractEventLoop):
        events.append("handled" if loop is asyncio.get_running_loop() else "handled on another loop")

    with TestClient(create_api(app)) as client:
        assert events == []
        client.portal.call(app.adispatch, Order())
    assert events == ["opened", "handled", "closed"]


def test_invalid_configuration_stops_server_start():
    api = create_api(create_queued_app(buses={"main": {"middleware": ["unknown"]}}))
    with pytest.raises(ConfigError, match="unknown"), TestClient(api):
        pass
