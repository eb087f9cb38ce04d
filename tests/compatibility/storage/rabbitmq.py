import json
import uuid
import warnings
from contextlib import contextmanager
from urllib.parse import urlsplit

import pika

from tests.compatibility.adapter import get_dsn, run_rabbitmqctl
from tests.compatibility.storage.clock import FIXTURE_AGE_SECONDS
from tests.compatibility.storage.encoding import encode_text, read_json, write_json

# Delayed messages are still in the delay queues when the first worker declares its topology.
_MINIMUM_TTL_MS = 4000


@contextmanager
def create_namespace(server, directory):
    vhost, url = f"compatibility-{uuid.uuid4().hex}", urlsplit(get_dsn(server))
    run_rabbitmqctl(server, "add_vhost", vhost)
    try:
        run_rabbitmqctl(server, "set_permissions", "--vhost", vhost, url.username, ".*", ".*", ".*")
        yield url._replace(path=f"/{vhost}").geturl()
    finally:
        run_rabbitmqctl(server, "delete_vhost", vhost)


def insert_payload(dsn, queue_name, payload):
    with _open_channel(dsn) as channel:
        channel.basic_publish("", queue_name, payload, pika.BasicProperties(delivery_mode=2), mandatory=True)


def dump_namespace(server, dsn, fixture_directory):
    definitions = json.loads(run_rabbitmqctl(server, "export_definitions", "-"))
    vhost = urlsplit(dsn).path.removeprefix("/")
    topology = {
        section: sorted((item for item in definitions[section] if item.pop("vhost") == vhost), key=json.dumps)
        for section in ("exchanges", "queues", "bindings")
    }
    write_json(fixture_directory / "topology.json", topology)
    with _open_channel(dsn) as channel:
        messages = [message for queue in topology["queues"] for message in _drain_queue(channel, queue["name"])]
    write_json(fixture_directory / "messages.json", messages)


def restore_namespace(server, dsn, fixture_directory, time_offset):
    """RabbitMQ stores no deadline. The TTL of a delayed message is shortened by the fixture's age."""
    topology = read_json(fixture_directory / "topology.json")
    messages = read_json(fixture_directory / "messages.json")
    ttl_by_queue = {queue["name"]: queue["arguments"].get("x-message-ttl") for queue in topology["queues"]}
    with _open_channel(dsn) as channel:
        _declare_topology(channel, topology)
        for message in messages:
            properties = pika.BasicProperties(**message["properties"])
            if ttl := ttl_by_queue[message["queue"]]:
                properties.expiration = str(max(_MINIMUM_TTL_MS, ttl - FIXTURE_AGE_SECONDS * 1000))
            body = encode_text(message["body"])
            channel.basic_publish(message["exchange"], message["routing_key"], body, properties, mandatory=True)
        # Closing the channel with a delivery unacknowledged marks it as redelivered. Such messages head their queues.
        for message in messages:
            if message["redelivered"]:
                assert channel.basic_get(message["queue"])[2] == encode_text(message["body"])


def _declare_topology(channel, topology):
    for exchange in topology["exchanges"]:
        options = {key: exchange[key] for key in ("durable", "auto_delete", "arguments")}
        channel.exchange_declare(exchange["name"], exchange["type"], **options)
    for queue in topology["queues"]:
        channel.queue_declare(queue["name"], **{key: queue[key] for key in ("durable", "auto_delete", "arguments")})
    for binding in topology["bindings"]:
        bind = channel.queue_bind if binding["destination_type"] == "queue" else channel.exchange_bind
        bind(binding["destination"], binding["source"], binding["routing_key"], binding["arguments"])


def _drain_queue(channel, queue_name):
    while (delivery := channel.basic_get(queue_name, auto_ack=True))[0]:
        method, properties, body = delivery
        yield {
            "queue": queue_name,
            "exchange": method.exchange,
            "routing_key": method.routing_key,
            "redelivered": method.redelivered,
            "properties": {name: value for name, value in vars(properties).items() if value is not None},
            "body": body,
        }


@contextmanager
def _open_channel(dsn):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        connection = pika.BlockingConnection(pika.URLParameters(dsn))
    with connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel
