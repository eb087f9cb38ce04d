"""Store selection and permissions. The store's contract is in stampbus.transports.testing."""

import subprocess
import sys
from pathlib import Path

import pytest

from stampbus import App, ConfigError, DeduplicateStamp, TransportError
from stampbus.transports.store import read_value
from tests.support.apps.simple import Order
from tests.support.servers.redis_topologies import run_command

RABBITMQ_DSN = "amqp://localhost"
"""No test connects to it: the configuration is rejected first."""


def test_sql_store_requires_setup_without_auto_setup(make_app, tmp_path):
    endpoint = make_app({"transports": {"a": f"sqlite:///{tmp_path}/bus.db?auto_setup=false"}}).reloader.endpoints["a"]
    with pytest.raises(TransportError, match="stampbus setup"):
        read_value(endpoint.store, "key")
    endpoint.transport.setup()
    assert endpoint.store.compare_and_set("key", "", "a", 60).is_set


def test_documented_redis_acl_permits_store_commands(make_app, redis_server, queue_name):
    page = (Path(__file__).parents[3] / "docs/transports/redis.md").read_text()
    permissions = next(line for line in page.splitlines() if line.startswith("~NAME")).replace("NAME", queue_name)
    run_command(redis_server, "ACL", "SETUSER", queue_name, "on", ">secret-staple", *permissions.split())
    dsn = f"redis://{queue_name}:secret-staple@{redis_server.address}?queue_name={queue_name}"
    store = make_app({"transports": {"async": dsn}}).reloader.endpoints["async"].store
    assert [store.compare_and_set("key", "", "a", 60).is_set, store.compare_and_set("key", "a", "", 0).is_set] == [
        True,
        True,
    ]


def test_unused_features_import_no_libraries():
    script = """
import sys, stampbus
from tests.support.apps.workload import Quick
app = stampbus.App({"transports": {"async": "in-memory://"}, "routing": {"*": "async"}})
app.handler(lambda message: None, handles=Quick)
app.reloader.endpoints["async"].transport.store = None
app.dispatch(Quick(1))
worker = stampbus.Worker(app, limit=1)
worker.run()
print(worker.counts.failed, {"cronsim", "sqlalchemy", "redis"} & sys.modules.keys())
"""
    root = Path(__file__).parents[3]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True, timeout=90) == "0 set()\n"


def test_missing_store_error_names_the_setting():
    advice = "Add a Redis or SQL transport, and name it in `store:`"
    with pytest.raises(ConfigError, match=f"transports.async.rate_limit needs .*{advice}"):
        App({"transports": {"async": {"dsn": RABBITMQ_DSN, "rate_limit": {"limit": 1}}}})
    with pytest.raises(ConfigError, match=f"schedules.tick needs .*{advice}"):
        App({"transports": {"async": RABBITMQ_DSN}, "schedules": {"tick": {"message": "m", "every": 1}}})
    with pytest.raises(ConfigError, match=f"DeduplicateStamp needs .*{advice}"):
        App({"transports": {"async": RABBITMQ_DSN}, "routing": {"*": "async"}}).dispatch(
            Order(), DeduplicateStamp("key")
        )


def test_store_selection_precedence():
    transports = {"a": RABBITMQ_DSN, "b": "redis://localhost", "c": {"dsn": "redis://localhost", "store": "b"}}
    config = App({"transports": transports | {"d": "sqlite:///bus.db"}, "store": "d"}).reloader.config
    assert [config.get_store_name(name, "") for name in "abcd"] == ["d", "b", "b", "d"]


@pytest.mark.parametrize(
    ("settings", "top_level_settings", "expected_error"),
    [
        ({}, {"store": "nowhere"}, "^store: unknown transport 'nowhere'"),
        ({}, {"store": "async"}, "^store: 'async' has no store .SupportsStore."),
        ({"store": "memory"}, {}, "transports.async.store: 'memory' has no durable store"),
        ({"store": "now"}, {}, "transports.async.store: 'now' is sync://"),
        ({"outbox": "memory"}, {}, "transports.async.outbox: 'memory' is not an SQL transport"),
        ({"outbox": "nowhere"}, {}, "transports.async.outbox: unknown transport"),
        ({"rate_limit": {"limit": 0}}, {}, "transports.async.rate_limit.limit"),
        ({"batch": {"size": 1001}}, {}, "transports.async.batch.size"),
        ({"dsn": "sync://", "rate_limit": {"limit": 1}}, {}, "transports.async.rate_limit: has no effect"),
    ],
)
def test_invalid_setting_error_names_config_path(settings, top_level_settings, expected_error):
    transports = {"async": {"dsn": RABBITMQ_DSN} | settings, "memory": "in-memory://", "now": "sync://"}
    with pytest.raises(ConfigError, match=expected_error):
        App({"transports": transports} | top_level_settings)
