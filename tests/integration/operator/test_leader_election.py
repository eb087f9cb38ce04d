import asyncio
from contextlib import closing

import pytest
from kubernetes.aio.client import ApiClient, Configuration

from stampbus.errors import TransportError
from stampbus_operator.cluster import leader_election
from stampbus_operator.cluster.cache import Cache
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import LEASE, SECRET
from stampbus_operator.cluster.leader_election import LeaderElector
from stampbus_operator.monitors.fenced_endpoint import FencedEndpoint
from tests.support.operator.api_server import ApiServer
from tests.support.operator.builders import build_transport, merge_config


@pytest.mark.parametrize("fault", ["release", "freeze", "deleted lease", "outage"])
def test_term_ends_before_standby_acquires_lease(tmp_path, monkeypatch, fault):
    for name, seconds in {
        "LEASE": 3600 if fault == "release" else 1.5,
        "TERM": 1,
        "_RENEW": 0.1,
        "_POLL": 0.05,
    }.items():
        monkeypatch.setattr(leader_election, f"{name}_SECONDS", seconds)

    async def run_scenario(server):
        configuration = Configuration(
            f"https://127.0.0.1:{server.server_port}",
            ssl_ca_cert=str(server.ca_path),
            client_session_kwargs={"trust_env": False},
        )
        async with ApiClient(configuration) as client:
            leader, standby = (LeaderElector(Api(client, Cache()), "prod", "lease", name) for name in ("a", "b"))
            await leader.acquire()
            await standby._try_update()
            assert not standby.is_leader()
            if fault == "release":
                await leader.release()
            elif fault == "deleted lease":
                server.objects[LEASE.plural].clear()
            elif fault == "outage":
                server.error_status = 503
                await leader.renew_until_lost()
                server.error_status = None
            await standby.acquire()
            assert not leader.is_leader()
            assert server.objects[LEASE.plural]["lease"]["spec"]["holderIdentity"] == "b"

            with pytest.raises(ApiError, match="not the leader"):
                await Api(client, Cache(), leader.is_leader).create(SECRET, {"metadata": {"namespace": "prod"}})
            spec = merge_config(build_transport())[0].resolve().transports["async"].spec
            with pytest.raises(TransportError, match="not the leader"):
                FencedEndpoint("async", spec, leader.is_leader).send([])

    with closing(ApiServer(tmp_path)) as server:
        asyncio.run(run_scenario(server))
