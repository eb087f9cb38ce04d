"""What makes a write safe to confirm: a server that does not evict it, and a replica that has it."""

import functools
import logging
import math
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from redis.exceptions import RedisError, ResponseError

from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.transports.dsn import Host
from stampbus.transports.redis.discovery import FailoverError, PrimaryResolver
from stampbus.transports.redis.options import RedisOptions
from stampbus.transports.redis.pools import Command, Execute
from stampbus.transports.redis.server_info import ServerInfo

logger = logging.getLogger("stampbus.redis")

_INFO: Command = (b"INFO",)
_INFO_REPLICATION: Command = (b"INFO", b"replication")

_FULL_INFO_INTERVAL_SECONDS = 1.0
# While a server has no replica, it is asked for one at most this often. A replica takes longer to synchronize.
_NO_REPLICA_CACHE_SECONDS = 0.005
# WAIT does not return when the last replica disconnects, so the replicas are counted again at this interval.
_WAIT_INTERVAL_MS = 100
# A replica acknowledges once a second, and INFO rounds its lag to whole seconds.
_MAX_RESPONSIVE_LAG_SECONDS = 1


class DurabilityGuard:
    """The checks for one primary."""

    def __init__(self, host: Host, options: RedisOptions, resolver: PrimaryResolver) -> None:
        self._host = host
        self._options = options
        self._resolver = resolver
        self._wait_interval_ms = math.ceil(min(_WAIT_INTERVAL_MS, options.timeout * 1000 / 2))
        self._is_verified = False
        self._full_info_at = 0.0
        self._replication_info_at = 0.0
        self._has_automatic_failover = bool(options.sentinel_master)
        self._last_replicas: Collection[Host] | None = None

    def verify_server(self, execute: Execute) -> None:
        """Raise if no message may be written to this server. After a success, `confirm_write` takes over."""
        if self._is_verified:
            return
        info = self._parse_info(execute([_INFO])[0])
        if info and self._options.wait_for_replica and self._get_replicas(info):
            # This returns at once. It detects a missing permission before anything is written.
            [reply] = execute([(b"WAIT", b"0", b"1")])
            if isinstance(reply, ResponseError):
                raise _build_command_error("WAIT", reply)
        self._is_verified = True

    def get_info_commands(self) -> list[Command]:
        """Return the commands to pipeline after a write, whose replies `confirm_write` needs."""
        if (now := time.monotonic()) >= self._full_info_at:
            self._full_info_at = now + _FULL_INFO_INTERVAL_SECONDS
            return [_INFO]
        return [_INFO_REPLICATION] if self._options.wait_for_replica and now >= self._replication_info_at else []

    def confirm_write(self, execute: Execute, info_replies: list[Any], deadline: float) -> None:
        """Return once the connection's last write is safe from eviction and from the death of the primary."""
        try:
            info = self._parse_info(info_replies[0]) if info_replies else None
            if info and self._options.wait_for_replica:
                self._wait_for_replica(execute, info, deadline)
        except RedisError:
            self._is_verified = False
            raise

    def try_wait_for_replica(self, execute: Execute, timeout: float) -> None:
        if self._options.wait_for_replica and time.monotonic() >= self._replication_info_at:
            with suppress(RedisError):
                self.confirm_write(execute, execute([_INFO_REPLICATION]), time.monotonic() + timeout)

    def _wait_for_replica(self, execute: Execute, info: ServerInfo | None, deadline: float) -> None:
        """Give all responsive replicas one interval to acknowledge, then accept a single one.

        One is enough when the primary dies, because the replica with the highest offset is promoted. In a manual
        failover the primary is alive, and any replica may be promoted while the others keep acknowledging.
        """
        acknowledged_count = 0
        while info and (replicas := self._get_replicas(info)) and not acknowledged_count:
            if time.monotonic() >= deadline:
                raise RedisError(
                    f"no replica of {self._host} acknowledged the write within {self._options.timeout:g} s (`timeout`)"
                )
            expected_count = max(1, sum(lag <= _MAX_RESPONSIVE_LAG_SECONDS for lag in replicas.values()))
            [reply] = execute([(b"WAIT", expected_count, self._wait_interval_ms)])
            if isinstance(reply, ResponseError):
                raise _build_command_error("WAIT", reply)
            if (acknowledged_count := reply) >= len(replicas):
                return
            info = self._parse_info(execute([_INFO_REPLICATION])[0])

    def _parse_info(self, reply: bytes | ResponseError) -> ServerInfo | None:
        """Return None if the server rejects INFO and the options allow that. Raise if it evicts queues."""
        if not isinstance(reply, ResponseError):
            info = ServerInfo(reply)
            if info.has_section(b"Memory"):
                self._check_persistence(info)
                self._has_automatic_failover |= info.get_field("cluster_enabled") == "1"
            return info
        if self._options.wait_for_replica:
            raise _build_command_error("INFO", reply)
        _warn_once(self._host, "rejects INFO, so its maxmemory-policy is unknown. It must not be allkeys-*.")
        return None

    def _check_persistence(self, info: ServerInfo) -> None:
        policy = info.get_field("maxmemory_policy")
        if policy.startswith("allkeys") and not self._options.allow_eviction:
            raise RedisError(
                f"the server has maxmemory-policy {policy}, which deletes whole queues when memory is full. "
                "Set it to noeviction, or accept the risk with the option allow_eviction=true"
            )
        if info.get_field("aof_enabled") == "0":
            _warn_once(
                self._host,
                "has no append-only file, so a crash loses the messages since its last snapshot. "
                "Set appendonly to yes.",
            )

    def _get_replicas(self, info: ServerInfo) -> dict[Host, int]:
        """Return each synchronized replica's lag. Raise FailoverError if the primary was demoted or replaced."""
        if self._last_replicas and info.get_field("role") == "slave":
            self._last_replicas = None
            raise FailoverError(f"{self._host} was demoted to a replica")
        replicas, last_replicas = info.get_synchronized_replicas(), self._last_replicas
        if self._has_automatic_failover:
            if last_replicas is None:
                last_replicas = run_blocking(self._resolver.list_sentinel_replicas)
            missing = [replica for replica in last_replicas if replica not in replicas]
            if missing and (promoted := run_blocking(self._resolver.find_promoted_replica, info, missing)):
                raise FailoverError(f"the primary {self._host} was replaced by {promoted}")
        self._last_replicas = replicas
        has_no_replica = info.get_field("connected_slaves") == "0"
        self._replication_info_at = time.monotonic() + _NO_REPLICA_CACHE_SECONDS if has_no_replica else 0.0
        return replicas


def _build_command_error(command: str, reply: ResponseError) -> RedisError:
    if str(reply).startswith(("UNBLOCKED", "WAIT cannot be used with replica")):
        return FailoverError(str(reply))
    return RedisError(
        f"the server rejected {command} ({reply}). A send needs INFO and WAIT to confirm that a replica has it: "
        "grant the ACL user +info +wait, or set the option wait_for_replica=false"
    )


@functools.lru_cache(maxsize=1024)
def _warn_once(host: Host, text: str) -> None:
    logger.warning("Redis at %s %s", host, text)
