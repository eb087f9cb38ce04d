"""A keyed queue in sorted sets and a hash, which share the cluster slot of the transport's stream."""

import json
import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from stampbus.transports.base import BATCH_COUNT, Depth, Outgoing, Stored
from stampbus.transports.keyed.base import DIGEST_LENGTH, BlockedMessage, KeyedDelivery, KeyedOutgoing, KeyedStored
from stampbus.transports.redis import scripts
from stampbus.transports.redis.client import Client
from stampbus.transports.redis.pools import Argument

_KEY_SUFFIXES = ("entries", "payloads", "delayed", "throttled", "admitted", "turns", "leases", "blocked", "last_id")
_ID_IN_ENTRY = slice(DIGEST_LENGTH, DIGEST_LENGTH + 16)
_ID_IN_LEASE = slice(DIGEST_LENGTH + 16, DIGEST_LENGTH + 32)

# A lease that a failover undid would let a second worker start the key's messages again.
_FETCH_REPLICA_TIMEOUT_SECONDS = 0.5


class RedisKeyedQueue:
    def __init__(self, client: Client, prefix: str, lease_seconds: float) -> None:
        self._client = client
        self._keys = tuple(prefix + suffix for suffix in _KEY_SUFFIXES)
        self._lease_ms = math.ceil(lease_seconds * 1000)

    def send(self, messages: Sequence[KeyedOutgoing]) -> list[str]:
        descriptions = [
            (
                message.keys.ordering,
                _convert_to_milliseconds(message.delay),
                message.keys.concurrency and f"{message.keys.limit:05}{message.keys.concurrency}",
            )
            for message in messages
        ]
        payloads = [message.payload for message in messages]
        reply = self._client.run_durable_script(scripts.KEYED_SEND, self._keys, json.dumps(descriptions), *payloads)
        first_id = int(reply or 0)
        return [str(first_id + index) for index in range(len(messages))]

    def fetch(self, limit: int) -> list[KeyedDelivery]:
        arguments = limit, secrets.token_hex(8), self._lease_ms
        reply = self._client.run_keys_script(
            scripts.KEYED_FETCH, self._keys, *arguments, replica_timeout=_FETCH_REPLICA_TIMEOUT_SECONDS
        )
        if not reply:
            return []
        leases, payloads, redelivered_count = reply
        deliveries = [
            KeyedDelivery(lease[_ID_IN_LEASE], payload, False, lease)
            for lease, payload in zip(leases.decode().split(), payloads, strict=True)
        ]
        for delivery in deliveries[:redelivered_count]:
            delivery.redelivered = True
        return deliveries

    def renew(self, leases: Sequence[str]) -> None:
        self._update_leases("renew", leases, self._lease_ms)

    def release(self, leases: Sequence[str]) -> None:
        self._update_leases("release", leases)

    def settle(self, leases: Sequence[str]) -> None:
        self._update_leases("settle", leases)

    def block(self, leases: Sequence[str]) -> None:
        self._update_leases("block", leases)

    def requeue(self, replacements: Sequence[tuple[str, Outgoing]]) -> list[bool]:
        leases = json.dumps([lease for lease, _ in replacements])
        arguments: list[Argument] = []
        for _, (payload, delay) in replacements:
            arguments += _convert_to_milliseconds(delay), payload
        flags = self._client.run_durable_script(scripts.KEYED_UPDATE, self._keys, "requeue", leases, *arguments)
        return [flag == "1" for flag in (flags or b"").decode()]

    def depth(self) -> Depth:
        ready, in_flight, delayed, parked, blocked, next_due = self._run_script(scripts.KEYED_DEPTH)
        next_due = None if next_due < 0 else next_due / 1000
        return Depth(ready, in_flight, delayed, next_due, parked=parked, blocked_keys=blocked)

    def count_blocked(self) -> int:
        return self.depth().blocked_keys

    def list_blocked(self, offset: int, limit: int) -> list[BlockedMessage]:
        leases, payloads = self._run_script(scripts.KEYED_BLOCKED, offset, offset + limit - 1)
        return [BlockedMessage(lease.decode(), payload) for lease, payload in zip(leases, payloads, strict=False)]

    def pages(self) -> Iterator[list[KeyedStored]]:
        page, newest_id = self._run_script(scripts.KEYED_BROWSE, "-")
        while page:
            yield [
                KeyedStored(payload, delay / 1000, entry, entry[:DIGEST_LENGTH].decode().strip("-"), bool(is_leased))
                for entry, payload, delay, is_leased in page
                if int(entry[_ID_IN_ENTRY]) <= int(newest_id)
            ]
            page, _ = self._run_script(scripts.KEYED_BROWSE, b"(" + page[-1][0])

    def remove(self, messages: Sequence[Stored]) -> None:
        self._run_script(scripts.KEYED_REMOVE, *(message.receipt for message in messages))

    def _update_leases(self, action: str, leases: Sequence[str], *arguments: Argument) -> None:
        for start in range(0, len(leases), BATCH_COUNT):
            self._run_script(scripts.KEYED_UPDATE, action, json.dumps(leases[start : start + BATCH_COUNT]), *arguments)

    def _run_script(self, script: scripts.Script, *arguments: Argument) -> Any:
        return self._client.run_keys_script(script, self._keys, *arguments)


def _convert_to_milliseconds(delay: float) -> int:
    return max(0, math.ceil(delay * 1000))
