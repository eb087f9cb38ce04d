"""The transport protocol on Redis Streams. Each method is one script or command, and so atomic."""

import json
import math
import os
import random
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from stampbus.errors import TransportError
from stampbus.transports.base import BATCH_COUNT, Delivery, Depth, Outgoing, TransportSpec
from stampbus.transports.capabilities import Browser
from stampbus.transports.fan_out import Copy, FanOutResult, Precondition
from stampbus.transports.redis import scripts
from stampbus.transports.redis.browser import RedisBrowser
from stampbus.transports.redis.client import Client, InterruptedReadError
from stampbus.transports.redis.job_store import RedisJobStore
from stampbus.transports.redis.keyed_queue import RedisKeyedQueue
from stampbus.transports.redis.keys import QueueKeys, build_same_slot_key
from stampbus.transports.redis.options import RedisOptions
from stampbus.transports.redis.pools import Command
from stampbus.transports.redis.store import RedisStore

_SWEEP_INTERVAL_SECONDS = 0.25
_CROSS_SLOT_REASON = "hash to the same slot"

# Only a new entry ends a blocking read. Releases, expired leases and new delays are found between reads.
_MAX_BLOCK_SECONDS = 0.5


class RedisTransport:
    """A delivery's receipt is its delivery count, which tells one lease on an entry from the next. None means 1."""

    has_blocking_fetch = True

    def __init__(self, spec: TransportSpec[RedisOptions]) -> None:
        self._options = spec.options
        self._keys = QueueKeys.from_spec(spec)
        self._client = Client(spec, self._keys)
        self.store = RedisStore(self._client, spec.options.queue_name)
        self.job_store = RedisJobStore(self._client, spec.options)
        self._auto_setup = b"%d" % spec.options.auto_setup
        self._send_settings = self._keys.group, self._auto_setup, b"%d" % self._keys.is_shared_with_php
        xadd_flags: Command = () if spec.options.auto_setup else (b"NOMKSTREAM",)
        self._xadd_prefix: Command = (b"XADD", self._keys.stream, *xadd_flags, b"*", b"message")
        lease_ms = math.ceil(spec.options.redeliver_timeout * 1000)
        self._name = f"stampbus:{lease_ms}:{socket.gethostname()}:{secrets.token_hex(6)}"
        self._has_cross_slot_copies = False
        self._sweep_at = 0.0
        self._sweep_cursor = random.randrange(1 << 16)

    @property
    def _consumer(self) -> str:
        return f"{self._name}:{os.getpid()}"

    def setup(self) -> None:
        self._client.run_script(scripts.SETUP)

    def send(self, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        if not messages:
            return []
        reply = self._add_messages(messages)
        if reply is None:
            raise self._build_not_set_up_error()
        return [entry_id or None for entry_id in reply.decode().split(",")]

    def send_copies(self, copies: Sequence[Copy], precondition: Precondition) -> FanOutResult:
        if self._has_cross_slot_copies:
            return FanOutResult.UNSUPPORTED
        keys, indexes, descriptions = [self.store.get_redis_key(precondition.key)], dict[str, int](), []
        for spec, message in copies:
            if (name := spec.options.queue_name) not in indexes:
                indexes[name], queue_keys = len(keys) + 1, QueueKeys.from_spec(spec)
                keys += queue_keys.stream, queue_keys.delayed
            descriptions.append((indexes[name], message.delay))
        arguments: Command = (precondition.revision, json.dumps(descriptions), *(copy.payload for copy in copies))
        try:
            reply = self._client.run_durable_script(scripts.SEND_COPIES, tuple(keys), *arguments)
        except TransportError as error:
            if error.outcome_unknown or _CROSS_SLOT_REASON not in error.reason:
                raise
            self._has_cross_slot_copies = True
            return FanOutResult.UNSUPPORTED
        return FanOutResult.SENT if reply else FanOutResult.PRECONDITION_FAILED

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        deliveries, next_due = self._lease_available(limit)
        if deliveries or wait <= 0 or limit < 1:
            return deliveries
        block_seconds = min(wait, _MAX_BLOCK_SECONDS, self._options.timeout / 2)
        if next_due is not None and next_due <= block_seconds:
            return self._wait_for_entry(next_due) or self._lease_available(limit)[0]
        return self._wait_for_entry(block_seconds)

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        for batch in _split_into_batches(deliveries):
            self._client.run_script(scripts.SETTLE, *[delivery.id for delivery in batch])

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leases("renew", deliveries)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leases("release", deliveries)

    def pause(self) -> None:
        """Nothing is read ahead."""

    def depth(self) -> Depth:
        ready, in_flight, delayed, next_due, oldest_age = self._client.run_script(
            scripts.DEPTH, self._keys.foreign_lease_ms
        )
        return Depth(ready, in_flight, delayed, _convert_to_seconds(next_due), _convert_to_seconds(oldest_age))

    def browse(self) -> AbstractContextManager[Browser]:
        return nullcontext(RedisBrowser(self._client, self._keys))

    def open_keyed_queue(self, name: str, lease_seconds: float) -> RedisKeyedQueue:
        prefix = build_same_slot_key(self._options.queue_name, f"keyed:{name}:" if name else "keyed:")
        return RedisKeyedQueue(self._client, prefix, lease_seconds)

    def close(self) -> None:
        self._client.close()

    def _add_messages(self, messages: Sequence[Outgoing]) -> bytes | None:
        """Return the comma-separated entry ids, or None if the queue may not be created."""
        if len(messages) == 1 and not messages[0].delay > 0:
            # One command is atomic without a script, and takes the server half the time.
            return self._client.run_durable_command(*self._xadd_prefix, messages[0].payload)
        payloads = [message.payload for message in messages]
        delays = [message.delay for message in messages]
        # PHP's sorted set can be in another cluster slot than the stream, so it is declared only when it is used.
        keys = self._keys.stream, self._keys.delayed if any(delays) else self._keys.stream
        return self._client.run_durable_script(scripts.SEND, keys, *self._send_settings, json.dumps(delays), *payloads)

    def _lease_available(self, limit: int) -> tuple[list[Delivery], float | None]:
        """Return the deliveries that are available without blocking, and the seconds until the next delay ends."""
        now = time.monotonic()
        is_sweep_due = now >= self._sweep_at
        reply = self._client.run_script(
            scripts.FETCH,
            self._keys.foreign_lease_ms,
            self._consumer,
            limit,
            self._auto_setup,
            self._sweep_cursor if is_sweep_due else "",
        )
        if reply is None:
            raise self._build_not_set_up_error()
        ids, contents, claims, next_due = reply
        # A sweep that finds something may have left more.
        if is_sweep_due and not claims:
            self._sweep_at = now + _SWEEP_INTERVAL_SECONDS
            self._sweep_cursor += 1
        deliveries = list(map(Delivery, ids.decode().split(), self._keys.extract_payloads(contents)))
        for delivery, (count, redelivered) in zip(deliveries, claims, strict=False):
            delivery.receipt, delivery.redelivered = count, bool(redelivered)
        return deliveries, _convert_to_seconds(next_due)

    def _wait_for_entry(self, seconds: float) -> list[Delivery]:
        # Scripts cannot block. Outside one nothing bounds the bytes, so this takes a single entry.
        reader = ("GROUP", self._keys.group, self._consumer)
        block = ("BLOCK", max(1, math.ceil(seconds * 1000)))
        try:
            reply = self._client.run_command(
                "XREADGROUP", *reader, "COUNT", 1, *block, "STREAMS", self._keys.stream, ">"
            )
        except InterruptedReadError:
            return []
        if not reply:
            return []
        [[_, [[id, fields]]]] = reply
        return [Delivery(id.decode(), self._keys.extract_payloads([fields])[0])]

    def _build_not_set_up_error(self) -> TransportError:
        reason = "the queue does not exist and auto_setup is off: run `stampbus setup`"
        return TransportError(f"{self._client.label}: {reason}")

    def _update_leases(self, action: Literal["renew", "release"], deliveries: Sequence[Delivery]) -> None:
        for batch in _split_into_batches(deliveries):
            leases = [part for delivery in batch for part in (delivery.id, delivery.receipt or 1)]
            self._client.run_script(scripts.UPDATE_LEASES, self._keys.foreign_lease_ms, self._consumer, action, *leases)


def _split_into_batches(deliveries: Sequence[Delivery]) -> Iterator[Sequence[Delivery]]:
    return (deliveries[start : start + BATCH_COUNT] for start in range(0, len(deliveries), BATCH_COUNT))


def _convert_to_seconds(milliseconds: int) -> float | None:
    return None if milliseconds < 0 else milliseconds / 1000
