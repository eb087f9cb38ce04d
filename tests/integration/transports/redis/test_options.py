import subprocess
import sys

import pytest

from stampbus.config import resolve_config
from stampbus.errors import ConfigError
from stampbus.transports import Dsn


def resolve_options(dsn):
    return resolve_config({"transports": {"async": dsn}}).transports["async"].spec.options


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("redis://host", ("async", None, 0)),
        ("redis://host/", ("async", None, 0)),
        ("redis://host/3", ("async", None, 3)),
        ("redis://host/orders", ("orders", None, 0)),
        ("redis://host/orders/shop/worker-1?dbindex=2", ("orders", "shop", 2)),
        ("redis://host/orders?queue_name=other", ("other", None, 0)),
        ("redis://host?stream=orders&group=shop&consumer=php", ("orders", "shop", 0)),
        ("redis://host/%7Bshop%7Dorders", ("{shop}orders", None, 0)),
    ],
)
def test_the_path_is_a_database_or_else_a_stream_and_group(dsn, expected):
    options = resolve_options(dsn)
    assert (options.queue_name, options.group, options.dbindex) == expected


@pytest.mark.parametrize(
    ("dsn", "expected_error"),
    [
        ("redis://", "needs a host"),
        ("redis:///var/run/redis.sock", "Unix sockets are not supported"),
        ("redis:?host[/var/run/redis.sock:]", "no Unix socket"),
        ("redis:?host[one:port]", "NAME:PORT"),
        ("redis:?host[one]=weight%3D2", "no value"),
        ("redis://two..dots", "not a valid host name"),
        ("redis://host/a/b/c/d", "STREAM/GROUP/CONSUMER"),
        ("redis://one:6379,redis://two:6379", "scheme once"),
    ],
)
def test_a_dsn_of_another_shape_is_rejected(dsn, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        resolve_options(dsn)


@pytest.mark.parametrize(
    ("dsn", "expected_dsn"),
    [
        ("redis:?host[one:26379]&host[two]&sentinel_master=main", "redis://one:26379,two:6379"),
        ("rediss:?sentinel_master=main&host%5Bone:1%5D&host[[::1]:2]", "rediss://one:1,[::1]:2"),
        ("redis:secret@/orders?host[one:1]", "redis://secret@one:1/orders"),
        ("redis://user:secret@ignored?host[one:1]", "redis://user:secret@one:1"),
    ],
)
def test_symfony_host_list_is_parsed(dsn, expected_dsn):
    assert resolve_config({"transports": {"async": dsn}}).transports["async"].spec.dsn == Dsn.parse(expected_dsn)


@pytest.mark.parametrize(
    ("dsn", "options", "expected_error"),
    [
        ("redis://host/1", {}, "stream=1 or .dbindex=1"),
        ("redis://host/0/", {}, "stream=0 or .dbindex=0"),
        ("redis://host/%7Bshop%7Dorders", {}, "percent-decode"),
        ("redis://host/orders//worker", {}, "empty segment"),
        ("redis://host/orders#1", {}, "at #"),
        ("redis://host/orders?stream=other", {}, "'orders' in the path"),
        ("redis://host/orders/shop", {"group": "other"}, "'shop' in the path"),
        ("redis://host?stream=a+b", {}, "as a space"),
        ("redis://one:26379,two?sentinel_master=main", {}, "default port"),
    ],
)
def test_dsn_that_symfony_reads_differently_is_rejected_only_with_its_serializer(dsn, options, expected_error):
    transport = {"dsn": dsn, "options": options}
    resolve_config({"transports": {"async": transport}})
    with pytest.raises(ConfigError, match=expected_error):
        resolve_config({"transports": {"async": transport | {"serializer": "symfony"}}})


@pytest.mark.parametrize(
    ("dsn", "expected"),
    [
        ("redis://host", ("messages", None, 0)),
        ("redis://host?stream=1&dbindex=2", ("1", None, 2)),
        ("redis://host/1/shop/", ("1", "shop", 0)),
        ("redis://host/{shop}orders?stream={shop}orders", ("{shop}orders", None, 0)),
        ("redis:?host[one]&sentinel_master=main", ("messages", None, 0)),
    ],
)
def test_unambiguous_symfony_dsn_is_accepted(dsn, expected):
    options = (
        resolve_config({"transports": {"async": {"dsn": dsn, "serializer": "symfony"}}})
        .transports["async"]
        .spec.options
    )
    assert (options.queue_name, options.group, options.dbindex) == expected


def test_compatible_options_of_php_are_accepted():
    query = "delete_after_ack=true&delete_after_reject=0&stream_max_entries=0&serializer=0&lazy=1&claim_interval=500"
    assert resolve_options(f"redis://host/orders?{query}").queue_name == "orders"
    assert resolve_options("redis://host?redis_sentinel=main").sentinel_master == "main"


@pytest.mark.parametrize(
    "option",
    ["stream_max_entries=1000", "delete_after_ack=false", "serializer=2", "auth=x", "gruop=x", "queue_name=a}b"],
)
def test_incompatible_and_unknown_options_are_rejected_by_name(option):
    with pytest.raises(ConfigError, match=option.partition("=")[0]):
        resolve_options(f"redis://host?{option}")


def test_the_failure_queue_is_not_the_stream_that_the_dsn_names():
    transports = resolve_config({"transports": {"async": "redis://host?stream=orders"}}).transports
    work, failures = (settings.spec.options.queue_name for settings in transports.values())
    assert work == "orders" != failures


def test_passwords_among_the_options_are_not_shown():
    assert "hunter" not in repr(resolve_options("rediss://host?sentinel_password=hunter2&ssl_key_password=hunter3"))


def test_certificates_on_an_unencrypted_dsn_are_rejected(open_transport):
    with pytest.raises(ConfigError, match="rediss://"):
        open_transport("redis://127.0.0.1", ssl_ca_file="ca.pem")


def test_the_driver_can_be_read_without_importing_the_client_library():
    program = "import sys, stampbus.transports.redis; print('redis' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
