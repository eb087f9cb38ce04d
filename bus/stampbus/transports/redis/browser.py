"""Pages through a queue without leasing anything."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stampbus.transports.base import Stored
from stampbus.transports.redis import scripts
from stampbus.transports.redis.client import Client
from stampbus.transports.redis.keys import QueueKeys


class _Member(NamedTuple):
    value: bytes
    score: bytes


class RedisBrowser:
    def __init__(self, client: Client, keys: QueueKeys) -> None:
        self._client = client
        self._keys = keys
        self._score = b"-inf"
        self._skip_count = 0

    def pages(self) -> Iterator[list[Stored]]:
        after, last, started_at = b"0-0", b"", b""
        while after:
            ids, contents, after, last, now = self._client.run_script(
                scripts.BROWSE_READY, self._keys.foreign_lease_ms, after, last
            )
            started_at = started_at or now
            if ids:
                yield [
                    Stored(payload, 0, id)
                    for id, payload in zip(ids, self._keys.extract_payloads(contents), strict=True)
                ]

        self._score, self._skip_count = b"-inf", 0
        while self._score:
            page, self._score, self._skip_count = self._client.run_script(
                scripts.BROWSE_DELAYED, started_at, self._score, self._skip_count
            )
            if page:
                yield [Stored(payload, delay / 1000, _Member(*member)) for payload, delay, *member in page]

    def remove(self, messages: Sequence[Stored]) -> None:
        receipts = [message.receipt for message in messages]
        if ids := [receipt for receipt in receipts if isinstance(receipt, bytes)]:
            self._client.run_script(scripts.SETTLE, *ids)
        if members := [receipt for receipt in receipts if isinstance(receipt, _Member)]:
            self._client.run_command("ZREM", self._keys.delayed, *(member.value for member in members))
            self._skip_count = max(0, self._skip_count - sum(member.score == self._score for member in members))
