import socket
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from stampbus import App, ConfigError
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, Receipt, create_queued_app, run_worker, run_worker_thread
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port


@contextmanager
def serve_worker(app):
    port = find_free_port()
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)
    with run_worker_thread(app, status_port=port) as worker, client:

        def is_up():
            with suppress(httpx.ConnectError):
                return client.get("/status").json()["in_flight"]

        wait_until(is_up)
        yield worker, client.get


def get_samples(get):
    families = text_string_to_metric_families(get("/metrics").text)
    metric_samples = (sample for family in families for sample in family.samples if "le" not in sample.labels)
    return {(sample.name.removeprefix("stampbus_"), sample.labels["type"]): sample.value for sample in metric_samples}


def test_stopping_worker_is_live_but_not_ready():
    app, release = create_queued_app(), threading.Event()
    app.handler(lambda message: release.wait(30), handles=Order)
    app.dispatch(Order())
    with serve_worker(app) as (worker, get):
        wait_until(lambda: worker._capacity.running_count)
        assert get("/status").json()["in_flight"] == {"async": 1}
        assert [get(path).status_code for path in ("/livez", "/readyz?probe", "/other")] == [200, 200, 404]
        worker.stop()
        assert [get(path).status_code for path in ("/livez", "/readyz")] == [200, 503]
        release.set()


def test_status_reports_applied_revision_and_reload_error(tmp_path):
    file, valid_config = (
        tmp_path / "stampbus.yaml",
        "revision: r1\ntransports: {a: 'in-memory://'}\nrouting: {x.Receipt: a}",
    )
    file.write_text(valid_config)
    app = App(file)
    app.message(Receipt, name="receipt")
    with serve_worker(app) as (_, get):
        status = get("/status").json()
        assert status["unmatched_routes"] == [{"route": "x.Receipt", "nearest": "tests.support.apps.simple.Receipt"}]
        assert status["unrouted_messages"] == ["receipt"]
        file.write_text("routin: {}")
        assert "unknown key 'routin'" in wait_until(lambda: get("/status").json()["config"]["error"])
        file.write_text(valid_config)
        wait_until(lambda: get("/status").json()["config"] == {"revision": "r1", "error": None})


def test_metrics_start_at_zero_count_outcomes_and_omit_unknown_types():
    app = create_queued_app(retry={"max_retries": 1}, options={"unknown_type_grace": 0})
    app.message(Order, name="order")
    app.handler(lambda message: 1 / message.number, handles=Order)
    with serve_worker(app) as (_, get):
        assert get_samples(get)["messages_failed_total", "order"] == 0
        app.dispatch_many(map(Order, range(3)))
        app.reloader.endpoints["async"].send([Outgoing(b'{"v":1,"type":"made.up%d"}\n{}' % n) for n in range(5)])
        wait_until(lambda: get_samples(get).get(("queue_wait_seconds_count", "order")) == 4)
        wait_until(lambda: get_samples(get)["messages_failed_total", "(unknown)"] == 5)
        metric_samples = get_samples(get)
    assert [metric_samples[f"messages_{name}_total", "order"] for name in ("handled", "retried", "failed")] == [2, 1, 1]
    assert metric_samples["handler_duration_seconds_count", "order"] == 4
    assert not any("made.up" in type_name for _, type_name in metric_samples)


def test_queue_wait_buckets_are_cumulative():
    app = create_queued_app()
    app.message(Order, name="order")
    app.handler(lambda message: None, handles=Order)
    due_times = [(time.time() - wait_seconds) * 1000 for wait_seconds in (200, 1000, 5000)]
    with serve_worker(app) as (_, get):
        header = b'{"v":1,"type":"order","due_at":%d}\n{"number":1}'
        app.reloader.endpoints["async"].send([Outgoing(header % due_at) for due_at in due_times])
        wait_until(lambda: get_samples(get).get(("queue_wait_seconds_count", "order")) == 3)
        assert get_samples(get)["queue_wait_seconds_sum", "order"] == pytest.approx(6200, abs=200)
        (waits,) = [family for family in text_string_to_metric_families(get("/metrics").text) if "wait" in family.name]
    buckets = {sample.labels["le"]: sample.value for sample in waits.samples if "le" in sample.labels}
    assert [buckets[bound] for bound in ("1.0", "120.0", "600.0", "3600.0", "+Inf")] == [0, 0, 1, 2, 3]


def test_port_in_use_raises_config_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_socket,
        pytest.raises(ConfigError, match="Cannot serve status"),
    ):
        run_worker(create_queued_app(), status_port=occupied_socket.getsockname()[1])
