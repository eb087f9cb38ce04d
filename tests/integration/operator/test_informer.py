"""The operator as a process, with kopf and the client, against an API server that misbehaves."""

import os
import subprocess
import sys
from contextlib import closing

import pytest

from stampbus_operator.cluster.kinds import APP, POD, ROUTE
from tests.support.operator.api_server import ApiServer
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port

# Runs the operator with the service account files of the working directory.
OPERATOR_SCRIPT = """
from kubernetes.aio.config import incluster_config
from stampbus_operator import cli

incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME = "token", "ca.crt"
cli.main()
"""


@pytest.fixture
def server(tmp_path):
    with closing(ApiServer(tmp_path)) as server:
        yield server


@pytest.fixture
def operator(server, tmp_path):
    """Its imports take longer than a test takes to configure the server."""
    (tmp_path / "token").write_text("a-token")
    address = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(server.server_port)}
    command = [sys.executable, "-c", OPERATOR_SCRIPT, "run"]
    # The resync is postponed, so that it cannot hide a fault of the watches.
    settings = {"STAMPBUS_OPERATOR_STATUS_PORT": str(find_free_port()), "STAMPBUS_OPERATOR_RESYNC_SECONDS": "3600"}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | address | settings) as process:
        yield process
        process.kill()


def wait_for_watch(server, kind=ROUTE):
    wait_until(lambda: server.watches[kind.plural], 60, description=f"a watch of {kind.plural}")


def wait_for_route_status(server, name):
    """A route with no app is given a status that says so."""
    server.add(ROUTE, name, {"app": "shop", "messages": ["*"], "transports": ["async"]})
    return wait_until(lambda: server.was_written(name), 60, description=f"the status of {name}")


def fail_watch(server, code):
    (watch,) = server.watches[ROUTE.plural]
    server.send(ROUTE, {"type": "ERROR", "object": {"kind": "Status", "code": code}})
    server.send(ROUTE, None)
    wait_until(lambda: watch not in server.watches[ROUTE.plural], 60)


def test_watches_recover_from_error_event_and_401(server, operator):
    wait_for_watch(server)
    fail_watch(server, 500)
    wait_for_watch(server)
    assert wait_for_route_status(server, "after-an-error")

    server.error_status, server.requests = 401, []
    server.end_watches()
    wait_until(lambda: ("GET", f"/apis/{APP.api_version}") in server.requests, 60, description="kopf to stop")
    server.error_status = None
    wait_for_watch(server)
    assert wait_for_route_status(server, "after-a-401")
    operator.terminate()
    assert operator.wait(60) == 0


def test_foreign_kopf_finalizer_is_not_removed(server, operator):
    wait_for_watch(server, POD)
    wait_for_watch(server)
    server.add(POD, "web", {}, labels={"stampbus.io/app": "shop"}, finalizers=["kopf.zalando.org/KopfFinalizerMarker"])
    assert wait_for_route_status(server, "later")
    assert not server.was_written("web")


def test_late_discovered_kind_is_watched(server, operator):
    server.undiscovered = {ROUTE.plural}
    wait_until(
        lambda: server.requests.count(("GET", f"/apis/{APP.api_version}")) > 1,
        60,
        description="a second discovery request",
    )
    server.undiscovered = set()
    wait_for_watch(server)
    assert wait_for_route_status(server, "late")


def test_expired_watch_triggers_resync_that_detects_restore(server, operator):
    wait_for_watch(server)
    assert wait_for_route_status(server, "before")
    server.objects.clear()
    server.version = 10
    server.add(ROUTE, "restored", {"app": "shop", "messages": ["*"], "transports": ["async"]})
    fail_watch(server, 410)
    assert operator.wait(60) == 0


def test_sigterm_stops_operator_waiting_for_api_server(server, operator):
    server.error_status = 503
    wait_until(lambda: server.requests, 60)
    operator.terminate()
    assert operator.wait(60) == 0
