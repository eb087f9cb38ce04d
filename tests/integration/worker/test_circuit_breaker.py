"""A transport's `circuit_breaker`, and the recent attempts in the worker's status."""

import json
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from stampbus import App, ConfigError, TransportNamesStamp, UnrecoverableError, Worker
from stampbus.config.models import CircuitBreakerConfig
from stampbus.telemetry.worker_report import AttemptsReport
from stampbus.transports import Outgoing
from stampbus.worker.circuit_breaker import CircuitBreaker
from stampbus.worker.monitoring.recent_attempts import merge_attempts_reports
from stampbus.worker.monitoring.status import WorkerStatus
from tests.support.apps.simple import browse_frames
from tests.support.polling import wait_until


@dataclass
class Charge:
    number: int


def build_config(dsn, circuit_breaker):
    transport = {
        "dsn": dsn,
        "options": {"queue_name": uuid.uuid4().hex},
        "retry_strategy": {"max_retries": 0},
        "circuit_breaker": circuit_breaker,
    }
    return {"transports": {"async": transport, "other": "in-memory://"}, "routing": {"*": "async"}}


def create_app(config, error_class=ConnectionError):
    """The handler fails for non-negative numbers while `gateway.is_down`."""
    app, gateway = App(config), SimpleNamespace(is_down=True, failed=[], handled=[])
    app.message(Charge, name="Charge")

    @app.handler
    def charge_card(message: Charge):
        if gateway.is_down and message.number >= 0:
            gateway.failed.append(message.number)
            raise error_class("The gateway is unreachable")
        gateway.handled.append(message.number)

    return app, gateway


@contextmanager
def run_worker_thread(app):
    """Yield a function that returns the status of the transport `async`."""
    worker = Worker(app)
    status = WorkerStatus(worker)
    thread = threading.Thread(target=worker.run)
    thread.start()
    try:
        wait_until(lambda: status.build_document().transports)
        yield lambda: status.build_document().transports["async"].model_dump()
    finally:
        worker.stop()
        thread.join()
        app.close()


def test_outage_fails_only_messages_that_opened_breaker(broker):
    app, gateway = create_app(build_config(broker.dsn, {"minimum_attempts": 5, "pause_seconds": 0.05}))
    app.dispatch_many(map(Charge, range(50)))
    with run_worker_thread(app) as get_status:
        wait_until(lambda: len(gateway.failed) >= 10 and get_status()["circuit_breaker"] == "open")
        gateway.is_down = False
        wait_until(lambda: len(gateway.handled) == 45)
        assert get_status()["circuit_breaker"] == "closed"
    assert len(list(app.failures.find())) == 5
    app.close()


def test_open_breaker_releases_backlog_serves_other_transports_and_follows_configuration(tmp_path):
    config, path = build_config("in-memory://", {"minimum_attempts": 5, "pause_seconds": 3600}), tmp_path / "bus.yaml"
    path.write_text(json.dumps(config))
    app, gateway = create_app(path)
    app.dispatch_many(map(Charge, range(200)))
    with run_worker_thread(app) as get_status:
        wait_until(
            lambda: get_status()["circuit_breaker"] == "open" and not app.get_transport("async").depth().in_flight
        )
        failed_count = len(gateway.failed)
        app.dispatch(Charge(-1), TransportNamesStamp(["other"]))
        wait_until(lambda: gateway.handled)
        assert failed_count < 50
        assert get_status() == {
            "recent_attempts": failed_count,
            "recent_failures": failed_count,
            "circuit_breaker": "open",
            "commonest_error": {
                "type": "ConnectionError",
                "message": "The gateway is unreachable",
                "count": failed_count,
            },
        }
        gateway.is_down = False
        del config["transports"]["async"]["circuit_breaker"]
        path.write_text(json.dumps(config))
        wait_until(lambda: len(gateway.handled) == 196)
        assert get_status()["circuit_breaker"] is None


@pytest.mark.parametrize("body", [b'{"number":1}', b'{"number":"text"}'], ids=["unrecoverable", "undecodable"])
def test_probe_with_final_error_stays_queued(body):
    app, _ = create_app(
        build_config("in-memory://", {"minimum_attempts": 1, "pause_seconds": 0.01}), UnrecoverableError
    )
    app.get_transport("async").send([Outgoing(b'{"v":1,"type":"Charge"}\n' + body)] * 2)
    with run_worker_thread(app) as get_status:
        wait_until(lambda: get_status()["recent_failures"] >= 4)
    assert len(list(app.failures.find())) == 1
    assert [frame.header.get("attempts") for frame in browse_frames(app)] == [None]


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [("FFF", "closed"), ("FFSF", "open"), ("FSFSFSFS", "closed"), ("SSSSSSSSFFF", "open"), ("FFFFS", "open")],
)
def test_breaker_opens_at_ratio_of_last_attempts(outcomes, expected):
    breaker = CircuitBreaker("async")
    breaker.configure(CircuitBreakerConfig(failure_ratio=0.75, minimum_attempts=4))
    for outcome in outcomes:
        breaker.record_outcome(outcome == "F")
    assert breaker.state == expected


def test_statuses_of_processes_are_merged():
    def create_status(state, error_type, count):
        error = {"type": error_type, "message": "text", "count": count}
        return {"recent_attempts": 10, "recent_failures": count, "circuit_breaker": state, "commonest_error": error}

    statuses = [create_status("closed", "A", 3), create_status("open", "B", 4), create_status("half_open", "A", 2)]
    expected = create_status("open", "A", 5) | {"recent_attempts": 30, "recent_failures": 9}
    assert merge_attempts_reports([AttemptsReport(**status) for status in statuses]).model_dump() == expected


def test_invalid_ratio_is_config_error():
    with pytest.raises(ConfigError, match=r"circuit_breaker\.failure_ratio"):
        App(build_config("in-memory://", {"failure_ratio": 90}))
