"""`zset://[:password@]host[:port]`: an example transport on Redis sorted sets. For production, use redis://.

A queue has two sorted sets of message ids: `due`, scored by due time, and `leased`, scored by lease expiry.
"""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from stampbus import ConfigError, TransportError
from stampbus.transports import (
    BATCH_BYTES,
    Delivery,
    Depth,
    Driver,
    Dsn,
    NetworkAccess,
    Outgoing,
    Stored,
    TransportOptions,
    TransportSpec,
    split_into_batches,
)

# Times are microseconds on the server's clock. `owners` maps an id to its lease token, also after the lease expires.
PRELUDE = """
local due, leased, payloads, owners, counter = unpack(KEYS)
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
for _, id in ipairs(redis.call('ZRANGEBYSCORE', leased, '-inf', now)) do
  redis.call('ZREM', leased, id)
  redis.call('ZADD', due, now, id)
end
"""
SEND = """
local ids = {}
for i = 1, #ARGV, 2 do
  local id = string.format('%016d', redis.call('INCR', counter))  -- Equal scores are ordered by id.
  redis.call('HSET', payloads, id, ARGV[i])
  redis.call('ZADD', due, now + ARGV[i + 1], id)
  table.insert(ids, id)
end
return ids
"""
FETCH = """
local rows, bytes = {}, 0
for _, id in ipairs(redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, ARGV[1])) do
  local payload = redis.call('HGET', payloads, id)
  redis.call('ZREM', due, id)
  redis.call('ZADD', leased, now + ARGV[2], id)
  table.insert(rows, {id, payload, redis.call('HSET', owners, id, ARGV[3]) == 0 and 1 or 0})
  bytes = bytes + #payload
  if bytes > tonumber(ARGV[4]) then break end
end
return rows
"""
DELETE = """
for _, id in ipairs(ARGV) do
  redis.call('ZREM', due, id); redis.call('ZREM', leased, id)
  redis.call('HDEL', payloads, id); redis.call('HDEL', owners, id)
end
"""
# ARGV is the new lease duration, or 0 to release, followed by pairs of id and lease token.
UPDATE_LEASES = """
for i = 2, #ARGV, 2 do
  local id = ARGV[i]
  if redis.call('HGET', owners, id) == ARGV[i + 1] and redis.call('ZREM', leased, id) == 1 then
    redis.call('ZADD', ARGV[1] == '0' and due or leased, now + ARGV[1], id)
    if ARGV[1] == '0' then redis.call('HDEL', owners, id) end
  end
end
"""
DEPTH = """
local ready = redis.call('ZCOUNT', due, '-inf', now)
return {ready, redis.call('ZCARD', leased), redis.call('ZCARD', due) - ready}
"""
LIST_IDS = "return redis.call('ZRANGE', due, 0, -1)"
READ = """
local score = redis.call('ZSCORE', due, ARGV[1])
return score and {redis.call('HGET', payloads, ARGV[1]), math.max(0, score - now)}
"""


class ZsetTransport:
    """Implements CoreTransport, SupportsLeaseRenewal, SupportsDepth and SupportsBrowse."""

    def __init__(self, spec: TransportSpec[TransportOptions]) -> None:
        (host,), options = spec.dsn.hosts, spec.options
        self._keys = [f"zset:{kind}:{options.queue_name}" for kind in ("due", "leased", "payloads", "owners", "ids")]
        self._lease_microseconds = math.ceil(options.redeliver_timeout * 1e6)
        self._client = redis.Redis(
            host.name,
            host.port or 6379,
            username=spec.dsn.username,
            password=spec.dsn.password,
            socket_timeout=options.timeout,
            socket_connect_timeout=options.timeout,
            retry=Retry(NoBackoff(), 0),  # A repeated send would duplicate its messages.
        )

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        arguments = [value for message in messages for value in (message.payload, math.ceil(message.delay * 1e6))]
        return [message_id.decode() for message_id in self._run_script(SEND, *arguments)]

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        token = uuid.uuid4().hex
        rows = self._run_script(FETCH, limit, self._lease_microseconds, token, BATCH_BYTES)
        return [Delivery(id_.decode(), payload, bool(redelivered), token) for id_, payload, redelivered in rows]

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        self._run_script(DELETE, *(delivery.id for delivery in deliveries))

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leases(deliveries, 0)

    def close(self) -> None:
        self._client.close()

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leases(deliveries, self._lease_microseconds)

    def depth(self) -> Depth:
        return Depth(*self._run_script(DEPTH))

    def browse(self) -> AbstractContextManager[Self]:
        return nullcontext(self)

    def pages(self) -> Iterator[list[Stored]]:
        rows = ((message_id, self._run_script(READ, message_id)) for message_id in self._run_script(LIST_IDS))
        return split_into_batches(Stored(row[0], row[1] / 1e6, message_id) for message_id, row in rows if row)

    def remove(self, messages: Sequence[Stored]) -> None:
        self._run_script(DELETE, *(message.receipt for message in messages))

    def _update_leases(self, deliveries: Sequence[Delivery], microseconds: int) -> None:
        pairs = [value for delivery in deliveries for value in (delivery.id, delivery.receipt)]
        self._run_script(UPDATE_LEASES, microseconds, *pairs)

    def _run_script(self, script: str, *arguments: Any) -> Any:
        try:
            return self._client.eval(PRELUDE + script, len(self._keys), *self._keys, *arguments)
        except redis.RedisError as error:
            raise TransportError(str(error), outcome_unknown=script is SEND) from None


def read_dsn(dsn: Dsn) -> Mapping[str, object]:
    if len(dsn.hosts) != 1 or dsn.segments:
        raise ConfigError("a zset:// DSN has one host and no path")
    return {}


DRIVER = Driver(ZsetTransport, read_dsn=read_dsn, network_access=NetworkAccess())
