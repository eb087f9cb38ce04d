from stampbus.config import resolve_config
from stampbus.sending.endpoint import create_endpoints
from stampbus_operator.monitors.queue import QueueMonitor
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.redis import RedisServer


def test_error_changes_from_authentication_to_connection_failure():
    with RedisServer() as broker:
        config = resolve_config({"transports": {"async": broker.dsn.replace(broker.password, "not-the-password")}})
        monitor = QueueMonitor(create_endpoints(config)["async"], lambda: None)
        monitor.start()
        wait_until(lambda: "password" in (monitor.error or ""), 60)
    try:
        wait_until(lambda: "refused" in monitor.error, 60)
    finally:
        monitor.stop()
    assert monitor.depth is None


def test_single_error_is_reported_when_depth_is_stale(monkeypatch):
    monkeypatch.setattr("stampbus_operator.monitors.queue._POLL_SECONDS", 3600)
    config = resolve_config({"transports": {"async": f"redis://127.0.0.1:{find_free_port('127.0.0.1')}"}})
    monitor = QueueMonitor(create_endpoints(config)["async"], lambda: None)
    monitor.read_at -= 10
    monitor.start()
    try:
        assert "refused" in wait_until(lambda: monitor.error, 60)
    finally:
        monitor.stop()
