import json
import shutil

import pytest
import yaml

from tests.integration.examples.programs import EXAMPLES, ProcessRunner, connect_client
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.redis import RedisServer

ORDER = {"order_id": 1, "email": "customer@example.com", "total": "9.50"}


def start_server(processes):
    port = find_free_port()
    return processes.start("web", "-m", "uvicorn", "shop.web:api", f"--port={port}"), connect_client(port)


@pytest.fixture
def traced_processes(tmp_path):
    environment = {
        "STAMPBUS_CONFIG": shutil.copy(EXAMPLES / "stampbus.yaml", tmp_path),
        "OTEL_TRACES_EXPORTER": "console",
    }
    with ProcessRunner(tmp_path, PYTHONPATH=EXAMPLES, OTEL_BSP_SCHEDULE_DELAY=50, **environment) as processes:
        yield processes


def test_request_id_and_trace_propagate_to_worker(traced_processes):
    traced_processes.start("worker", "-m", "stampbus", "consume", "--app=shop:app")
    web_process, client = start_server(traced_processes)
    with client:
        response = client.post("/orders", json=ORDER, headers={"X-Request-Id": "request-1"})
    assert response.status_code == 202
    assert response.headers["X-Request-Id"] == response.json()["correlation_id"] == "request-1"

    (line,) = wait_until(
        lambda: [line for line in traced_processes.read_log("worker").splitlines() if "Closed order 1" in line], 60
    )
    record, _ = json.JSONDecoder().raw_decode(line, line.index('{"time"'))
    assert (record["correlation_id"], record["trace_id"]) == ("request-1", response.json()["trace_id"])

    wait_until(lambda: '"name": "POST /orders"' in traced_processes.read_log("web"))
    web_process.terminate()
    web_process.wait(60)
    assert "Application shutdown complete" in traced_processes.read_log("web")


def test_response_reports_dispatch_outcome(tmp_path):
    with RedisServer() as redis, ProcessRunner(tmp_path, PYTHONPATH=EXAMPLES) as processes:
        config = yaml.safe_load((EXAMPLES / "stampbus.yaml").read_text()) | {"transports": {"async": redis.dsn}}
        (tmp_path / "stampbus.yaml").write_text(yaml.safe_dump(config))
        redis.stop()
        with start_server(processes)[1] as client:
            error_response = client.post("/orders", json=ORDER)
            assert (error_response.status_code, error_response.json()["may_have_been_placed"]) == (503, False)

            redis.start()
            first, second = (client.post("/orders", json=ORDER) for _ in range(2))
            assert first.json() == {"correlation_id": first.headers["X-Request-Id"], "trace_id": None}
            assert first.json() != second.json()

            assert client.post("/orders", json=ORDER | {"total": "much"}).status_code == 422
            assert client.post("/orders", json=ORDER | {"email": "x" * 9_000_000}).status_code == 422
        with redis.client() as redis_client:
            assert redis_client.xlen("async") == 2
