"""The bytes that Symfony Messenger's Redis transport reads and writes."""

import json

import pytest

from stampbus.config import resolve_config
from stampbus.transports import Outgoing
from tests.support.transport_helpers import browse_all, fetch_exactly, fetch_for, get_payloads

MESSAGE = r'{"body":"{\"orderId\":7,\"note\":\"ž\"}","headers":{"type":"App\\Message\\Ping"}}'.encode()


def serialize_php_string(value):
    return b's:%d:"%s";' % (len(value), value)


@pytest.fixture
def client(redis_server):
    with redis_server.client() as client:
        yield client


@pytest.fixture
def connect(redis_server, queue_name):
    opened = []

    def connect(dsn_suffix="", **options):
        shared = {"dsn": f"{redis_server.dsn}/{queue_name}{dsn_suffix}", "serializer": "symfony", "options": options}
        settings = resolve_config({"transports": {"shared": shared}}).transports["shared"]
        opened.append(settings.driver.create(settings.spec))
        return opened[-1]

    yield connect
    for transport in opened:
        transport.close()


def get_server_time_ms(client):
    seconds, microseconds = client.time()
    return seconds * 1000 + microseconds // 1000


@pytest.mark.parametrize(("dsn_suffix", "group"), [("", b"symfony"), ("/shop/php-1", b"shop")])
def test_the_only_group_is_that_of_php(connect, client, queue_name, dsn_suffix, group):
    transport = connect(dsn_suffix)
    transport.send([Outgoing(MESSAGE)])
    fetch_exactly(transport, 1)
    assert [found["name"] for found in client.xinfo_groups(queue_name)] == [group]
    assert [fields for _, fields in client.xrange(queue_name)] == [{b"message": MESSAGE}]


def test_entries_are_read_with_or_without_the_wrapping_of_phpredis(connect, client, queue_name):
    miscounted = b's:3:"too long";'
    for value in (MESSAGE, serialize_php_string(MESSAGE), miscounted):
        client.xadd(queue_name, {"message": value})
    transport = connect()
    assert (
        get_payloads(browse_all(transport))
        == get_payloads(fetch_exactly(transport, 3))
        == [MESSAGE, MESSAGE, miscounted]
    )


def test_a_delay_is_kept_where_and_how_php_looks_for_it(connect, client, queue_name):
    before = get_server_time_ms(client)
    connect().send([Outgoing(MESSAGE, 60), Outgoing(MESSAGE, 60)])
    members = client.zrange(f"{queue_name}__queue", 0, -1, withscores=True)
    assert len(members) == 2
    for member, score in members:
        fields = json.loads(member)
        assert isinstance(fields.pop("uniqid"), str)
        assert fields == json.loads(MESSAGE)
        # PHP compares scores as strings of digits.
        assert score.is_integer()
        assert before <= score - 60_000 <= get_server_time_ms(client) + 1


def test_delays_of_php_are_counted_and_promoted_without_their_uniqid(connect, client, queue_name):
    member = MESSAGE[:-1] + rb',"uniqid":"65f1\/c0de.12345678"}'
    now = get_server_time_ms(client)
    client.zadd(
        f"{queue_name}__queue", {member: now - 2, serialize_php_string(member): now - 1, MESSAGE: now + 600_000}
    )
    transport = connect()
    assert transport.depth()[:3] == (2, 0, 1)
    assert get_payloads(browse_all(transport)) == [MESSAGE] * 3
    assert get_payloads(fetch_exactly(transport, 2)) == [MESSAGE] * 2


def test_any_bytes_survive_a_delay(connect):
    sent = [MESSAGE, b"", b"{}", b"\xff not JSON", b"#", b'{"a":1,"uniqid":"its own"}']
    transport = connect()
    transport.send([Outgoing(payload, 0.01) for payload in sent])
    assert sorted(get_payloads(fetch_exactly(transport, len(sent)))) == sorted(sent)


def test_a_php_worker_keeps_its_message_for_the_timeout_that_php_was_given(connect, client, queue_name):
    transport = connect(redeliver_timeout=1)
    transport.setup()
    entry = client.xadd(queue_name, {"message": MESSAGE})
    client.xreadgroup("symfony", "consumer", {queue_name: ">"})
    client.xclaim(queue_name, "symfony", "consumer", 0, [entry], idle=600_000)
    assert fetch_for(transport) == []
    assert transport.depth()[:2] == (0, 1)
    (delivery,) = fetch_exactly(connect("?redeliver_timeout=300"), 1)
    assert delivery.redelivered


def test_a_released_message_looks_abandoned_to_php(connect, client, queue_name):
    transport = connect()
    transport.send([Outgoing(MESSAGE)])
    transport.release(fetch_exactly(transport, 1))
    (oldest,) = client.xpending_range(queue_name, "symfony", "-", "+", 1)
    assert oldest["time_since_delivered"] > 3600 * 1000


def test_entries_that_php_handled_and_kept_are_not_work(connect, client, queue_name):
    transport = connect()
    transport.setup()
    (entry,) = transport.send([Outgoing(MESSAGE)])
    client.xreadgroup("symfony", "consumer", {queue_name: ">"})
    client.xack(queue_name, "symfony", entry)
    assert (transport.depth().ready, browse_all(transport), transport.fetch(1, 0)) == (0, [], [])
