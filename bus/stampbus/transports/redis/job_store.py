"""A hash for each job or group, in the cluster slot of the transport's stream."""

import math
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from stampbus.transports.jobs.base import OUTCOMES, JobRecord, JobStatus, MemberRecord, Transition
from stampbus.transports.redis import scripts
from stampbus.transports.redis.client import Client
from stampbus.transports.redis.keys import build_same_slot_key
from stampbus.transports.redis.options import RedisOptions


class RedisJobStore:
    def __init__(self, client: Client, options: RedisOptions) -> None:
        self._client = client
        self._timeout = options.timeout
        self._prefix = build_same_slot_key(options.queue_name, "jobs:")
        self._notification_key = f"{self._prefix}outcomes"

    def update_jobs(self, transition: Transition, values: Mapping[str, str]) -> set[str]:
        run_script = self._client.run_durable_script if transition.is_durable else self._client.run_keys_script
        flags = run_script(
            scripts.JOBS_UPDATE,
            (self._notification_key, *(self._prefix + job_id for job_id in values)),
            *_encode_statuses(transition),
            "" if transition.ttl is None else math.ceil(transition.ttl * 1000),
            int(transition.status in OUTCOMES),
            *values.values(),
        )
        return {job_id for job_id, flag in zip(values, (flags or b"").decode(), strict=True) if flag == "1"}

    def read_jobs(self, ids: Sequence[str]) -> list[JobRecord]:
        keys = tuple(self._prefix + job_id for job_id in ids)
        return _decode_records(self._client.run_keys_script(scripts.JOBS_READ, keys))

    def seal_group(self, group_id: str, total: int) -> None:
        self._client.run_durable_script(scripts.JOBS_SEAL, (self._prefix + group_id,), total)

    def update_members(self, group_id: str, transition: Transition, values: Mapping[int, str]) -> JobRecord:
        arguments = [part for index, value in values.items() for part in (str(index), value)]
        reply = self._client.run_durable_script(
            scripts.JOBS_UPDATE_MEMBERS, (self._prefix + group_id,), *_encode_statuses(transition), *arguments
        )
        return _decode_records(reply or b"")[0]

    def read_members(self, group_id: str, start: int, stop: int) -> list[MemberRecord]:
        contents = self._client.run_command("HMGET", self._prefix + group_id, *range(start, stop))
        members = []
        for index, content in enumerate(contents, start):
            if content:
                status, _, value = content.decode().partition(":")
                members.append(MemberRecord(index, JobStatus(status), value))
        return members

    def create_listener(self) -> "_StreamListener":
        return _StreamListener(self._client, self._notification_key, self._timeout / 2)


class _StreamListener:
    """Reads a stream that keeps only its latest entry. Unlike a subscription, it misses nothing between two reads."""

    def __init__(self, client: Client, key: str, max_block_seconds: float) -> None:
        self._client = client
        self._key = key
        self._max_block_seconds = max_block_seconds
        self._last_id = b"0"

    def clear(self) -> None:
        pass

    def wait(self, timeout: float) -> bool:
        milliseconds = math.ceil(min(timeout, self._max_block_seconds) * 1000)
        if reply := self._client.run_command("XREAD", "BLOCK", milliseconds, "STREAMS", self._key, self._last_id):
            [[_, [*_, [self._last_id, _]]]] = reply
        return bool(reply)

    def close(self) -> None:
        pass


def _encode_statuses(transition: Transition) -> tuple[str, str]:
    return " ".join(transition.expected), transition.status.value


def _decode_records(reply: bytes) -> list[JobRecord]:
    return [
        JobRecord(JobStatus(status or "unknown"), value or "", int(total) if total else None, *map(int, counts))
        for status, value, total, *counts in from_json(reply)
    ]
