"""An app's controllers, with the real client, against a fake API server that applies writes and a real Redis."""

import asyncio
import json
import time
from base64 import b64decode, b64encode
from contextlib import asynccontextmanager, closing

import pytest
import yaml
from kubernetes.aio.client import ApiClient, Configuration

from stampbus.serialization.frame import Frame
from stampbus.topics.endpoint import create_topic_endpoints
from stampbus.transports import Outgoing
from stampbus_operator.cluster.cache import AppKey, Cache
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.informer import Informer
from stampbus_operator.cluster.kinds import APP, CONFIG_MAP, DEPLOYMENT, FAILED, ROUTE, SECRET, TOPIC, TRANSPORT
from stampbus_operator.config import dsn_policy
from stampbus_operator.controllers import topic as topic_controller
from stampbus_operator.controllers.state import Services
from stampbus_operator.manager.manager import Operator
from tests.support.operator.api_server import ApiServer
from tests.support.operator.builders import build_secret_source
from tests.support.polling import wait_until
from tests.support.servers.redis import RedisServer


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(dsn_policy, "_is_remote", lambda _: True)
    with RedisServer() as broker, ApiServer(tmp_path) as server:
        server.add(SECRET, "brokers", {})
        server.objects[SECRET.plural]["brokers"]["data"] = {"dsn": b64encode(broker.dsn.encode()).decode()}
        server.add(APP, "shop", {"image": "shop:1", "entrypoint": "shop:app"})
        server.add(TRANSPORT, "async", {"app": "shop", "dsnFrom": build_secret_source("dsn")})
        server.add(ROUTE, "orders", {"app": "shop", "messages": ["shop.Order"], "transports": ["async"]})
        yield server
        server.shutdown()


@asynccontextmanager
async def run_operator(server):
    configuration = Configuration(
        f"https://127.0.0.1:{server.server_port}",
        ssl_ca_cert=str(server.ca_path),
        client_session_kwargs={"trust_env": False},
    )
    async with ApiClient(configuration) as client:
        api = Api(client, Cache())
        await Informer(api, [], restart=pytest.fail).fill_cache()
        operator = Operator(Services(api, None, set()))
        operator.start()
        try:
            await wait_for(lambda: get_ready_reason(server, APP, "shop"))
            yield operator.controllers[AppKey("prod", "shop")].app_state
        finally:
            operator.stop()


async def wait_for(condition):
    return await asyncio.to_thread(wait_until, condition, 60)


def get_ready_reason(server, kind, name):
    conditions = server.objects[kind.plural][name].get("status", {}).get("conditions", [])
    return next((condition["reason"] for condition in conditions if condition["type"] == "Ready"), None)


def load_mounted_config(server):
    return yaml.safe_load(server.objects[CONFIG_MAP.plural]["shop-stampbus"]["data"]["stampbus.yaml"])


def send_messages(app_state, transport_name, count, **header):
    endpoint = app_state.transport_monitors.queue_monitors[transport_name].endpoint
    frames = (Frame({"v": 1, "type": "shop.Order", "id": str(index), **header}, b"{}") for index in range(count))
    endpoint.send([Outgoing(endpoint.codec.encode(frame)) for frame in frames])


def test_last_valid_route_survives_operator_restart(server):
    async def run_scenario():
        async with run_operator(server):
            secret_data = server.objects[SECRET.plural]["shop-stampbus"]["data"]
            assert secret_data["async.dsn"] == server.objects[SECRET.plural]["brokers"]["data"]["dsn"]
            assert list(json.loads(b64decode(secret_data["accepted.json"]))["routes"]) == ["orders"]
            config = load_mounted_config(server)
            assert config["routing"] == {"shop.Order": ["async"]}
            assert config["transports"]["async"]["dsn"] == "%file(async.dsn)%"

        server.add(ROUTE, "orders", {"app": "shop", "messages": ["shop.Order"], "transports": ["typo"]})
        async with run_operator(server):
            await wait_for(lambda: get_ready_reason(server, ROUTE, "orders") == "TransportNotFound")
            assert load_mounted_config(server) == config

    asyncio.run(run_scenario())


def test_deployment_scales_with_queue_depth(server):
    async def run_scenario():
        async with run_operator(server) as app_state:
            send_messages(app_state, "async", 50)
            await wait_for(lambda: server.objects[TRANSPORT.plural]["async"].get("status", {}).get("ready") == 50)

    asyncio.run(run_scenario())
    assert server.objects[DEPLOYMENT.plural]["shop-async"]["spec"]["replicas"] == 3


def test_subscriptions_follow_resources_across_restarts(server, monkeypatch):
    monkeypatch.setattr(topic_controller, "_PERIOD_SECONDS", 0.1)
    monkeypatch.setattr(topic_controller, "_REPEAT_REMOVAL_SECONDS", 0)
    monkeypatch.setattr(topic_controller, "_MOVED_TOPIC_DELAY_SECONDS", 0)
    spec = {"app": "shop", "dsnFrom": build_secret_source("dsn")}
    secret_data = server.objects[SECRET.plural]["brokers"]["data"]

    async def apply_subscriptions(**subscriptions):
        """Return the patterns on the broker, once the operator has no removal left."""
        server.add(TRANSPORT, "async", spec | {"subscriptions": subscriptions})
        async with run_operator(server) as app_state:
            await wait_for(lambda: get_ready_reason(server, TRANSPORT, "async") == "Ready")
            await wait_for(lambda: not app_state.applied.former_subscriptions)
            config = app_state.applied.resolve()
        with closing(create_topic_endpoints(config, {}, {})["events"]) as topic:
            return {name: item.patterns for name, item in topic.registry.read_snapshot().subscriptions.items()}

    server.add(TOPIC, "events", spec)
    server.add(TOPIC, "alias", spec | {"options": {"topic_name": "prod.events"}})
    assert asyncio.run(apply_subscriptions(events=["a", "b.*"])) == {"prod.async": ("a", "b.*")}
    assert asyncio.run(apply_subscriptions(events=["a"], alias=["c"])) == {"prod.async": ("a", "c")}

    # The same broker under another host name looks like a moved topic.
    monkeypatch.setattr(dsn_policy, "qualify_hostnames", lambda _, dsn: dsn)
    monkeypatch.setattr("stampbus.config.queue_identity._normalize_host", str)
    secret_data["dsn"] = b64encode(b64decode(secret_data["dsn"]).replace(b"127.0.0.1", b"localhost")).decode()
    assert asyncio.run(apply_subscriptions(events=["a"])) == {"prod.async": ("a",)}
    assert asyncio.run(apply_subscriptions()) == {}


def test_retry_annotation_requeues_failure_and_deletes_resource(server):
    async def run_scenario():
        async with run_operator(server) as app_state:
            failure = {"id": "failure-1", "transport": "async", "failed_at": int(time.time() * 1000)}
            send_messages(app_state, "async_failed", 1, failure=failure)
            (resource,) = await wait_for(lambda: list(server.objects[FAILED.plural].values()))
            assert (resource["spec"]["id"], resource["spec"]["transport"]) == ("failure-1", "async")

            await app_state.api.annotate(FAILED, resource, {"stampbus.io/action": "retry"})
            await wait_for(lambda: not server.objects[FAILED.plural])
            depths = {
                name: monitor.endpoint.transport.depth()
                for name, monitor in app_state.transport_monitors.queue_monitors.items()
            }
            assert {name: depth.ready for name, depth in depths.items()} == {"async": 1, "async_failed": 0}

    asyncio.run(run_scenario())
