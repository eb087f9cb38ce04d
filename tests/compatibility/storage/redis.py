"""Keys are dumped by content, because the output of DUMP depends on the server's version."""

from contextlib import contextmanager

import redis

from tests.compatibility.adapter import get_dsn
from tests.compatibility.storage.clock import FIXTURE_AGE_SECONDS, shift_store_value
from tests.compatibility.storage.encoding import read_json, write_json

_DATABASE_INDEX = 13


@contextmanager
def create_namespace(server, directory):
    dsn = f"{get_dsn(server)}?dbindex={_DATABASE_INDEX}"
    with _connect(dsn) as client:
        client.flushdb()
        try:
            yield dsn
        finally:
            client.flushdb()


def insert_payload(dsn, queue_name, payload):
    with _connect(dsn) as client:
        client.xadd(queue_name, {"message": payload})


def dump_namespace(server, dsn, fixture_directory):
    with _connect(dsn) as client:
        write_json(fixture_directory / "keys.json", {key: _dump_key(client, key) for key in sorted(client.keys())})


def restore_namespace(server, dsn, fixture_directory, time_offset):
    with _connect(dsn) as client:
        for key, content in read_json(fixture_directory / "keys.json").items():
            if content["type"] == "string":
                value = shift_store_value(key, content["value"], time_offset)
                client.set(key, value, px=content["ttl_ms"] - FIXTURE_AGE_SECONDS * 1000)
            elif content["type"] == "zset":
                client.zadd(key, {member: round(score + time_offset * 1000) for member, score in content["members"]})
            else:
                _restore_stream(client, key, content)


def _dump_key(client, key):
    key_type = client.type(key)
    if key_type == "string":
        return {"type": key_type, "value": client.get(key), "ttl_ms": client.pttl(key)}
    if key_type == "zset":
        return {"type": key_type, "members": client.zrange(key, 0, -1, withscores=True)}
    groups = [
        {
            "name": group["name"],
            "last_delivered_id": group["last-delivered-id"],
            "consumers": [consumer["name"] for consumer in client.xinfo_consumers(key, group["name"])],
            "pending": client.xpending_range(key, group["name"], "-", "+", 1000),
        }
        for group in client.xinfo_groups(key)
    ]
    last_id = client.xinfo_stream(key)["last-generated-id"]
    return {"type": key_type, "entries": client.xrange(key), "last_id": last_id, "groups": groups}


def _restore_stream(client, key, content):
    for entry_id, entry_fields in content["entries"]:
        client.xadd(key, entry_fields, id=entry_id)
    for group in content["groups"]:
        client.xgroup_create(key, group["name"], id=group["last_delivered_id"], mkstream=True)
        for consumer_name in group["consumers"]:
            client.xgroup_createconsumer(key, group["name"], consumer_name)
        for entry in group["pending"]:
            options = {"idle": FIXTURE_AGE_SECONDS * 1000, "retrycount": entry["times_delivered"], "force": True}
            client.xclaim(key, group["name"], entry["consumer"], 0, [entry["message_id"]], **options)
    if content["last_id"] != "0-0":
        client.execute_command("XSETID", key, content["last_id"])


def _connect(dsn):
    return redis.Redis.from_url(
        dsn.replace("dbindex=", "db="), decode_responses=True, encoding_errors="surrogateescape"
    )
