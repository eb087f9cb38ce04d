"""The names of a queue's keys and group, and the format of a stream entry."""

import json
import re
from dataclasses import dataclass
from typing import Self

from stampbus.transports.base import SYMFONY_LAYOUT, TransportSpec
from stampbus.transports.redis.options import HASH_TAG, RedisOptions

Content = bytes | list[bytes]
"""The value of an entry's `message` field, or else all of its names and values."""

_PHP_STRING = re.compile(rb's:(\d{1,10}):"(.*)";', re.DOTALL)


@dataclass(frozen=True)
class QueueKeys:
    stream: str
    delayed: str
    group: str
    foreign_lease_ms: int
    """How long another program's consumer may hold a message."""
    is_shared_with_php: bool = False

    @classmethod
    def from_spec(cls, spec: TransportSpec[RedisOptions]) -> Self:
        options, name = spec.options, spec.options.queue_name
        if spec.layout == SYMFONY_LAYOUT:
            # PHP does not renew its leases: its handlers count on the timeout that it was given.
            lease_ms = round(options.php_redeliver_timeout * 1000)
            return cls(name, f"{name}__queue", options.group or "symfony", lease_ms, is_shared_with_php=True)
        lease_ms = round(options.redeliver_timeout * 1000)
        return cls(name, build_same_slot_key(name, "delayed"), options.group or "stampbus", lease_ms)

    def extract_payloads(self, contents: list[Content]) -> list[bytes]:
        payloads = [content if isinstance(content, bytes) else _extract_payload(content) for content in contents]
        return list(map(_unwrap_php_string, payloads)) if self.is_shared_with_php else payloads


def build_same_slot_key(stream: str, suffix: str) -> str:
    """A key in the same cluster slot as the stream."""
    return f"{stream}:{suffix}" if HASH_TAG.match(stream) else f"{{{stream}}}:{suffix}"


def _extract_payload(fields: list[bytes]) -> bytes:
    """The `message` field, or else a JSON object of every field, in which bytes that are not UTF-8 stay as they are."""
    names = fields[::2]
    if b"message" in names:
        return fields[2 * names.index(b"message") + 1]
    texts = [json.dumps(field.decode(errors="surrogateescape"), ensure_ascii=False) for field in fields]
    members = ",".join(f"{name}:{value}" for name, value in zip(texts[::2], texts[1::2], strict=True))
    return f"{{{members}}}".encode(errors="surrogateescape")


def _unwrap_php_string(payload: bytes) -> bytes:
    wrapped = _PHP_STRING.fullmatch(payload)
    return wrapped[2] if wrapped and int(wrapped[1]) == len(wrapped[2]) else payload
