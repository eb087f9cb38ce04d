"""Sharing a queue with PHP, simulated by plain pika."""

import json
from contextlib import closing

import pika
import pytest

from stampbus.errors import TransportError
from stampbus.transports import Dsn, Outgoing, TransportSpec
from stampbus.transports.amqp import DRIVER
from tests.support.transport_helpers import browse_all, fetch_exactly, get_payloads

STAMP = "X-Message-Stamp-Symfony\\Component\\Messenger\\Stamp\\"
HEADERS = {"type": "App\\Ping", f"{STAMP}BusNameStamp": '[{"busName":"bus"}]'}
MESSAGE = {"body": '{"note":"ž"}', "headers": {**HEADERS, "Content-Type": "application/json"}}


@pytest.fixture
def php(rabbitmq_server, queue_name):
    """A channel that has declared what PHP does."""
    with rabbitmq_server.client() as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.exchange_declare(queue_name, "fanout", durable=True)
        channel.queue_declare(queue_name, durable=True)
        channel.queue_bind(queue_name, queue_name, "")
        yield channel


@pytest.fixture
def transport(rabbitmq_server, queue_name):
    dsn = Dsn.parse(f"{rabbitmq_server.dsn}/{queue_name}?heartbeat=5&confirm_timeout=1")
    options = DRIVER.options(timeout=30, **DRIVER.read_dsn(dsn), **dsn.query)
    transport = DRIVER.create(TransportSpec(dsn, options, layout="symfony"))
    yield transport
    transport.close()


def encode_payload(message):
    return json.dumps(message).encode()


def test_php_reads_a_raw_body_headers_and_a_content_type(transport, php, queue_name):
    transport.send([Outgoing(encode_payload(MESSAGE))])
    method, properties, body = php.basic_get(queue_name)
    assert (method.exchange, body) == (queue_name, MESSAGE["body"].encode())
    assert (properties.headers, properties.content_type, properties.delivery_mode) == (HEADERS, "application/json", 2)


def test_php_can_declare_what_we_declared(transport, request):
    transport.send([Outgoing(encode_payload(MESSAGE))])
    assert request.getfixturevalue("php").is_open


def test_a_message_from_php_arrives_without_the_brokers_own_headers(transport, php, queue_name):
    headers = {**HEADERS, "x-death": [{"queue": "delay"}], "x-first-death-queue": "delay"}
    php.basic_publish(queue_name, "", MESSAGE["body"], pika.BasicProperties("application/json", headers=headers))
    assert json.loads(fetch_exactly(transport, 1)[0].payload) == MESSAGE


def test_a_message_is_the_same_after_two_delays_and_a_release(transport):
    payload = encode_payload(MESSAGE)
    for _ in range(2):
        transport.send([Outgoing(payload, 0.1)])
        transport.release(fetch_exactly(transport, 1))
        (delivery,) = fetch_exactly(transport, 1)
        transport.settle([delivery])
        payload = delivery.payload
    assert json.loads(payload) == MESSAGE


def test_bytes_that_are_not_utf8_survive_a_fetch_and_a_send(transport, php, queue_name):
    body, headers = bytes(range(256)) + "🐎".encode() + b"\xed\xa0\x80", {"type": b"\xff", b"\xfe": "name"}
    php.basic_publish(queue_name, "", body, pika.BasicProperties(headers=headers))
    held = fetch_exactly(transport, 1)
    transport.pause()
    transport.send([Outgoing(payload) for payload in get_payloads(held)])
    _, properties, again = php.basic_get(queue_name)
    assert (again, properties.headers) == (body, headers)


@pytest.mark.parametrize(
    "payload",
    [b"", b"\xff", b"[]", b'{"body": {}, "headers": {}}', b'{"body": "\\ud800", "headers": {}}', b"[" * 100_000],
    ids=["empty", "binary", "array", "nested", "surrogate", "deep"],
)
def test_any_other_payload_is_sent_as_a_bare_body(transport, php, queue_name, payload):
    transport.send([Outgoing(payload)])
    _, properties, body = php.basic_get(queue_name)
    assert (body, properties.headers or {}) == (payload, {})


@pytest.mark.parametrize("headers", [{"type": "x" * 140_000}, {"x" * 256: ""}], ids=["value", "name"])
def test_headers_that_amqp_cannot_carry_are_rejected_before_anything_is_sent(transport, headers):
    with pytest.raises(TransportError, match="allows") as caught:
        transport.send([Outgoing(encode_payload(MESSAGE)), Outgoing(encode_payload({"body": "", "headers": headers}))])
    assert not caught.value.outcome_unknown
    assert transport.depth().ready == 0


def test_a_retry_goes_to_its_own_queue_and_a_new_message_to_all(transport, php, queue_name):
    other = php.queue_declare("", exclusive=True).method.queue
    php.queue_bind(other, queue_name, "")
    retry = {"body": "retry", "headers": {f"{STAMP}RedeliveryStamp": '[{"retryCount":1}]'}}
    transport.send([Outgoing(encode_payload(retry)), Outgoing(encode_payload(MESSAGE))])
    assert [json.loads(payload) for payload in get_payloads(fetch_exactly(transport, 2))] == [retry, MESSAGE]
    assert php.queue_declare(other, passive=True).method.message_count == 1


def test_a_deleted_exchange_is_declared_again(transport, php, queue_name):
    transport.send([Outgoing(b"before")])
    php.exchange_delete(queue_name)
    transport.send([Outgoing(b"after")])
    assert transport.depth().ready == 2


def test_a_failure_queue_keeps_its_name_and_browsing_marks_nothing_as_redelivered(rabbitmq_server, php, queue_name):
    options = DRIVER.options(timeout=30, queue_name=queue_name)
    spec = TransportSpec(Dsn.parse(rabbitmq_server.dsn), options, layout="symfony", holds_failures=True)
    with closing(DRIVER.create(spec)) as failures:
        failures.send([Outgoing(encode_payload(MESSAGE))])
        assert [json.loads(payload) for payload in get_payloads(browse_all(failures))] == [MESSAGE]
    method, _, body = php.basic_get(queue_name)
    assert (method.redelivered, body) == (False, MESSAGE["body"].encode())
