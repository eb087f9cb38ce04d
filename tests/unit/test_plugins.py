"""Transports and serializers that are registered as entry points."""

import pytest

from stampbus import App, ConfigError, plugins
from stampbus.transports import get_driver
from stampbus.transports.redis import DRIVER as REDIS_DRIVER
from tests.support.extensions import CoreOnlyTransport, write_distribution

CORE_DRIVER = "tests.support.extensions:CORE_DRIVER"

for_each_group = pytest.mark.parametrize(
    ("group", "transport"),
    [("stampbus.transports", "acme://host"), ("stampbus.serializers", {"dsn": "in-memory://", "serializer": "acme"})],
    ids=["transport", "serializer"],
)


@pytest.fixture
def site_directory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_entry_point_adds_scheme_despite_unrelated_broken_entry_point(site_directory):
    write_distribution(site_directory, "acme", "stampbus.transports", acme=CORE_DRIVER, broken="missing:DRIVER")
    assert isinstance(App({"transports": {"async": "acme://"}}).get_transport("async"), CoreOnlyTransport)
    with pytest.raises(ConfigError, match=r"unknown scheme 'acmi'\. Did you mean 'acme'"):
        App({"transports": {"async": "acmi://"}})


@for_each_group
@pytest.mark.parametrize(
    ("value", "expected_error"),
    [
        ("missing:PLUGIN", "missing:PLUGIN from vendor: ModuleNotFoundError"),
        ("json:PLUGIN", "json:PLUGIN from vendor: AttributeError"),
        ("json:loads", r"json:loads from vendor, must be a (Driver|Serializer) instance, got function"),
    ],
)
def test_broken_entry_point_error_names_distribution(site_directory, group, transport, value, expected_error):
    write_distribution(site_directory, "vendor", group, acme=value)
    with pytest.raises(ConfigError, match=rf"^transports\.async\..*{group} entry point 'acme', {expected_error}"):
        App({"transports": {"async": transport}})


@for_each_group
def test_duplicate_entry_point_error_names_both_distributions(site_directory, group, transport):
    write_distribution(site_directory, "first", group, acme="a:PLUGIN")
    write_distribution(site_directory, "second", group, acme="b:PLUGIN")
    with pytest.raises(ConfigError, match="more than once: a:PLUGIN from first and b:PLUGIN from second"):
        App({"transports": {"async": transport}})


def test_entry_point_cannot_replace_built_in_scheme(site_directory, caplog):
    write_distribution(site_directory, "vendor", "stampbus.transports", acme=CORE_DRIVER, redis=CORE_DRIVER)
    get_driver("acme")
    assert get_driver("redis") is REDIS_DRIVER
    assert "from vendor: the stampbus.transports name 'redis' is built in" in caplog.text


def test_built_in_names_do_not_scan_distributions(site_directory, monkeypatch):
    monkeypatch.setattr(plugins, "entry_points", lambda group: pytest.fail(f"scanned {group}"))
    App({"transports": {"a": {"dsn": "redis://host", "serializer": "symfony"}, "b": "sqlite:///b.db", "c": "sync://"}})
