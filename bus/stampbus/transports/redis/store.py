"""Shared state in string keys. A permanent one has no TTL, so that a `volatile-*` policy cannot evict it."""

import math

from stampbus.transports.redis import scripts
from stampbus.transports.redis.client import Client
from stampbus.transports.redis.keys import build_same_slot_key
from stampbus.transports.store import PERMANENT_TTL, CompareAndSetResult

# A deletion that a failover undid would deduplicate new messages against one that was already handled.
# A permanent value is not written again, so a failover must not undo it either.
_REPLICA_TIMEOUT_SECONDS = 0.5


class RedisStore:
    """Its keys share the queue's cluster slot, and so its connections."""

    def __init__(self, client: Client, queue_name: str) -> None:
        self._client = client
        self._prefix = build_same_slot_key(queue_name, "")

    def get_redis_key(self, key: str) -> str:
        return self._prefix + key

    def compare_and_set(self, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        is_permanent = ttl >= PERMANENT_TTL
        replica_timeout = _REPLICA_TIMEOUT_SECONDS if (expected and not new) or is_permanent else 0
        is_swapped, value, seconds, microseconds = self._client.run_key_script(
            scripts.COMPARE_AND_SET,
            self.get_redis_key(key),
            expected,
            new,
            "" if is_permanent else math.ceil(ttl * 1000),
            replica_timeout=replica_timeout,
        )
        return CompareAndSetResult(bool(is_swapped), value.decode(), int(seconds) + int(microseconds) / 1e6)
