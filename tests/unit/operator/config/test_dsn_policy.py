import pytest

from stampbus.transports import Dsn
from stampbus_operator.config.dsn_policy import qualify_hostnames
from tests.support.operator.builders import PASSWORD, REDIS, build_app, build_transport, merge_config


@pytest.mark.parametrize(
    ("dsn", "expected_message"),
    [
        ("sqlite:///bus.db", "SQLite"),
        ("sqlite+pysqlite:///bus.db", "SQLite"),
        ("doctrine://default", "must start with"),
        ("in-memory://", "must start with"),
        (PASSWORD, "must start with"),
        (f"{PASSWORD}://x", "must start with"),
        ("postgresql:///shop", "host"),
        ("postgresql://%2Fvar%2Frun/shop", "host"),
        ("postgresql://db%2C%2Fvar%2Frun/shop", "host"),
        ("postgresql://db,localhost/shop", "host"),
        ("redis://127.0.0.1", "host"),
        ("redis://127.1", "host"),
        ("redis://[::1]", "host"),
        ("amqp://", "host"),
        ("postgresql://db/shop?host=/var/run", "names a file"),
        ("postgresql://db/shop?sslkey=/tmp/key", "names a file"),
        ("postgresql://db/shop?passfile=/tmp/key", "unknown option"),
        ("rediss://redis?ssl_ca_file=/tmp/ca", "names a file"),
        ("amqps://rabbitmq?cert=/tmp/cert", "names a file"),
    ],
)
def test_rejects_dsn_with_local_host_or_file(dsn, expected_message):
    state, condition_failures = merge_config(build_transport(), dsn=dsn)
    assert state.queues == {}
    assert expected_message in condition_failures["async"].message
    assert PASSWORD not in condition_failures["async"].message


@pytest.mark.parametrize("option", ["host", "sentinel_master", "sentinel_password", "ssl_verify", "sslmode", "cacert"])
def test_rejects_connection_option_in_resource(option):
    state, condition_failures = merge_config(build_transport(options={option: "x"}), dsn=REDIS)
    assert state.queues == {}
    assert "go in the DSN" in condition_failures["async"].message


@pytest.mark.parametrize(
    "resource",
    [
        build_transport(options={"queue_name": "%file(/tmp/token)%"}),
        build_transport(options={"group": "a%env(HOME)%"}),
        build_app(buses={"bus": {"middleware": ["%env(HOME)%"]}}),
    ],
)
def test_rejects_placeholder_in_resource(resource):
    assert "cannot be used in a resource" in merge_config(resource)[1][resource.name].message


def test_qualifies_bare_hostname_with_app_namespace():
    dsn = qualify_hostnames("prod", Dsn.parse("redis://redis:1,redis.other:2,10.0.0.1:3,[fd00::1]:4"))
    assert list(map(str, dsn.hosts)) == ["redis.prod.svc:1", "redis.other:2", "10.0.0.1:3", "[fd00::1]:4"]


def test_rejects_ambiguous_pod_hostname():
    state, condition_failures = merge_config(build_transport(), dsn="redis://redis-0.redis")
    assert state.queues == {}
    assert "in full" in condition_failures["async"].message
    assert merge_config(build_transport(), dsn="redis://redis-0.redis.shop.svc")[0].queues
