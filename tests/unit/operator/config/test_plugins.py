"""The DSN policy for transports and serializers that are registered as entry points."""

import pytest

from tests.support.extensions import write_distribution
from tests.support.operator.builders import build_transport, merge_config

MODULE = "tests.support.extensions"


@pytest.fixture(autouse=True)
def install_plugins(tmp_path, monkeypatch):
    drivers = {"network": f"{MODULE}:NETWORK_DRIVER", "local": f"{MODULE}:CORE_DRIVER", "broken": "missing:DRIVER"}
    write_distribution(tmp_path, "drivers", "stampbus.transports", **drivers)
    write_distribution(tmp_path, "serializers", "stampbus.serializers", zlib=f"{MODULE}:ZLIB_SERIALIZER")
    monkeypatch.syspath_prepend(tmp_path)


def test_network_driver_and_serializer_are_accepted():
    state, errors = merge_config(build_transport(options={"partitions": 3}, serializer="zlib"), dsn="network://broker")
    spec = state.resolve().transports["async"].spec
    assert (errors, spec.options.partitions, spec.serializer) == ({}, 3, "zlib")


@pytest.mark.parametrize(
    ("dsn", "fields", "expected_error"),
    [
        ("local://broker", {}, "declare network_access"),
        ("broken://broker", {}, "cannot load the stampbus.transports entry point 'broken'"),
        ("network://localhost", {}, "not localhost"),
        ("network://broker", {"options": {"proxy": "other"}}, "go in the DSN"),
        ("network://broker", {"serializer": "gzip"}, "unknown serializer 'gzip'"),
    ],
)
def test_policy_applies_to_third_party_driver(dsn, fields, expected_error):
    state, errors = merge_config(build_transport(**fields), dsn=dsn)
    assert state.queues == {}
    assert expected_error in errors["async"].message
