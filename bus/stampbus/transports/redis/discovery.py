"""Finds the primary that holds a queue: a standalone server, one that Sentinel names, or a cluster node."""

import logging
import math
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis
from pydantic import SecretStr
from redis.exceptions import AuthenticationError, RedisError, ResponseError

from stampbus._internal.redaction import register_secret
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.errors import ConfigError
from stampbus.transports.base import TransportSpec
from stampbus.transports.dsn import Host
from stampbus.transports.redis.options import RedisOptions
from stampbus.transports.redis.server_info import ServerInfo

logger = logging.getLogger("stampbus.redis")

# A replaced primary accepts writes, which are then lost, until Sentinel demotes it.
_SENTINEL_RECHECK_SECONDS = 1.0
_SENTINEL_BACKOFF_SECONDS = 30.0
_MAX_PROBE_SECONDS = 2.0


class FailoverError(RedisError):
    """The primary is unreachable or was replaced, and other servers are about to name its successor."""


class PrimaryResolver:
    """A queue's keys share a slot, so even in a cluster one server has them all, and any other redirects to it."""

    def __init__(self, spec: TransportSpec[RedisOptions]) -> None:
        dsn, options = spec.dsn, spec.options
        self._options = options
        default_port = 26379 if options.sentinel_master else 6379
        self._seeds = [Host(host.name, host.port or default_port) for host in dsn.hosts]
        self._probe_timeout = min(_MAX_PROBE_SECONDS, options.timeout / (len(self._seeds) + 1))
        self.use_tls = dsn.scheme == "rediss"
        self._tls_settings = _build_tls_settings(options, use_tls=self.use_tls)
        # A single word before the @ is a password, as it is to redis-cli and to Symfony.
        username, password = (dsn.username, dsn.password) if dsn.password else (None, dsn.username)
        register_secret(password or "")
        self._credentials = {"username": username, "password": password, "db": options.dbindex}
        self._sentinel_credentials = {
            "username": options.sentinel_username,
            "password": _reveal_secret(options.sentinel_password),
        }
        self._primary: Host | None = None
        self._recheck_at = math.inf

    def get_primary(self, *, recheck: bool) -> Host:
        """Return the cached address. With `recheck`, confirm it with Sentinel at most once a second."""
        if not (primary := self._primary):
            primary = self._primary = run_blocking(self._discover_primary)
        elif recheck and time.monotonic() >= self._recheck_at:
            # A reply shortens this backoff. Unreachable sentinels must not delay every send.
            self._recheck_at = time.monotonic() + _SENTINEL_BACKOFF_SECONDS
            try:
                primary = self._primary = run_blocking(self._query_sentinels)
            except RedisError as error:
                logger.debug("Keeping the primary %s: %s", primary, error)
        return primary

    def redirect(self, primary: Host) -> None:
        """Follow a cluster's MOVED reply, unless `primary` is unreachable."""
        self._primary = None
        with suppress(RedisError):
            run_blocking(self._query, primary, self._credentials)
            self._primary = primary

    def invalidate(self, host: Host) -> None:
        """Discover the primary again on the next call, trying `host` last."""
        self._primary = None
        self._move_seed_to_end(host)

    def has_alternative_to(self, host: Host) -> bool:
        return bool(self._options.sentinel_master) or self._seeds != [host]

    def find_promoted_replica(self, primary: ServerInfo, replicas: Iterable[Host]) -> Host | None:
        """Return the one of `replicas` that has replaced `primary`."""
        for replica in replicas:
            with suppress(RedisError):
                if ServerInfo(self._query(replica, self._credentials, "INFO", "replication")).is_promoted_from(primary):
                    return replica
        return None

    def build_connection_settings(self, host: Host) -> dict[str, Any]:
        for path in _list_certificate_files(self._options):
            if not os.access(path, os.R_OK):
                raise RedisError(f"cannot read {path}")
        return {
            "host": host.name,
            "port": host.port,
            "protocol": 2,
            "socket_connect_timeout": self._options.timeout / len(self._seeds),
            "socket_keepalive": True,
            **self._credentials,
            **self._tls_settings,
        }

    def _discover_primary(self) -> Host:
        if self._options.sentinel_master:
            return self._query_sentinels()
        if len(self._seeds) == 1:
            return self._seeds[0]
        errors = []
        for seed in self._seeds:
            try:
                self._query(seed, self._credentials)
            except (AuthenticationError, ResponseError):
                pass  # The host is reachable. The pool's connection reports this error.
            except RedisError as error:
                errors.append(f"{seed}: {error}")
                self._move_seed_to_end(seed)
                continue
            return seed
        raise RedisError(f"no host is reachable ({'; '.join(errors)})")

    def _query_sentinels(self) -> Host:
        # `Sentinel.discover_master` raises one error for a failover, an unknown name and unreachable sentinels.
        name, errors = self._options.sentinel_master, []
        for seed in self._seeds:
            try:
                if address := self._query(
                    seed, self._sentinel_credentials, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", name
                ):
                    self._recheck_at = time.monotonic() + _SENTINEL_RECHECK_SECONDS
                    return Host(address[0].decode(), int(address[1]))
                errors.append(f"{seed} does not know it")
            except RedisError as error:
                errors.append(f"{seed}: {error}")
            self._move_seed_to_end(seed)
        raise RedisError(f"no sentinel named the master {name!r} ({'; '.join(errors)})")

    def list_sentinel_replicas(self) -> list[Host]:
        """Return the replicas that Sentinel considers up. Without Sentinel, return none."""
        if name := self._options.sentinel_master:
            with suppress(RedisError):
                reply = self._query(self._seeds[0], self._sentinel_credentials, "SENTINEL", "REPLICAS", name)
                records = [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in reply]
                live_records = [record for record in records if b"s_down" not in record[b"flags"]]
                return [Host(record[b"ip"].decode(), int(record[b"port"])) for record in live_records]
        return []

    def _move_seed_to_end(self, host: Host) -> None:
        self._seeds = sorted(self._seeds, key=lambda seed: seed == host)

    def _query(self, host: Host, credentials: dict[str, Any], *command: object) -> Any:
        """Connect with a short timeout, so that a silent host leaves time for the others, and run `command`."""
        timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), self._probe_timeout)
        settings: dict[str, Any] = self.build_connection_settings(host) | {"db": 0} | credentials | timeouts
        connection: Any = (redis.SSLConnection if self.use_tls else redis.Connection)(**settings)
        try:
            connection.connect()
            if not command:
                return None
            connection.send_command(*command)
            return connection.read_response()
        finally:
            connection.disconnect()


def _list_certificate_files(options: RedisOptions) -> list[Path]:
    return [path for path in (options.ssl_ca_file, options.ssl_cert_file, options.ssl_key_file) if path]


def _build_tls_settings(options: RedisOptions, *, use_tls: bool) -> dict[str, Any]:
    if not use_tls:
        if _list_certificate_files(options):
            raise ConfigError("the ssl_ options need a rediss:// DSN: redis:// is not encrypted")
        return {}
    settings = {
        "ssl_cert_reqs": "required" if options.ssl_verify else "none",
        "ssl_check_hostname": options.ssl_verify,
        "ssl_ca_certs": options.ssl_ca_file,
    }
    if not (options.ssl_cert_file or options.ssl_key_file):
        return settings
    return settings | {
        "ssl_certfile": options.ssl_cert_file,
        "ssl_keyfile": options.ssl_key_file,
        # Without a password, OpenSSL would prompt for one on the terminal.
        "ssl_password": _reveal_secret(options.ssl_key_password) or "",
    }


def _reveal_secret(secret: SecretStr | None) -> str | None:
    if secret is None:
        return None
    register_secret(secret.get_secret_value())
    return secret.get_secret_value()
