"""Runs commands on the queue's primary, and retries only those that did not run or that a failover discarded."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from redis import exceptions

from stampbus.concurrency.greenlet_bridge import is_in_greenlet, run_blocking
from stampbus.errors import TransportError
from stampbus.transports.base import TransportSpec
from stampbus.transports.dsn import Host
from stampbus.transports.redis.discovery import FailoverError, PrimaryResolver
from stampbus.transports.redis.durability import DurabilityGuard
from stampbus.transports.redis.keys import QueueKeys
from stampbus.transports.redis.options import RedisOptions
from stampbus.transports.redis.pools import (
    Argument,
    Command,
    ConnectError,
    EventLoopPool,
    Execute,
    NoReplyError,
    Pool,
    ThreadPool,
)
from stampbus.transports.redis.scripts import Script

T = TypeVar("T")
_Operation = Callable[[Execute, DurabilityGuard], T]

_RETRY_DELAY_SECONDS = 0.05
_SCRIPT_LOCATION = re.compile(r" script: [0-9a-f]{40}.*")

# The command had no lasting effect, and will succeed once a restart, a failover or a slot migration is over.
_TRANSIENT_ERRORS = (
    FailoverError,
    exceptions.AskError,
    exceptions.MovedError,
    exceptions.BusyLoadingError,
    exceptions.ClusterDownError,
    exceptions.ReadOnlyError,
    exceptions.TryAgainError,
)


class InterruptedReadError(TransportError):
    """The stream or its group was deleted during a blocking read."""


class Client:
    def __init__(self, spec: TransportSpec[RedisOptions], keys: QueueKeys) -> None:
        self._options = spec.options
        self.label = f"Redis queue {keys.stream!r} at {spec.dsn}"
        self._script_prefix = (b"2", keys.stream, keys.delayed, keys.group)
        self._resolver = PrimaryResolver(spec)
        self._guards: dict[Host, DurabilityGuard] = {}
        self._pools: dict[tuple[Host, asyncio.AbstractEventLoop | None], Pool] = {}
        self._pid = os.getpid()

    def run_command(self, *command: Argument) -> Any:
        return self._run(lambda execute, _: _raise_if_error(execute([command])[0]))

    def run_script(self, script: Script, *arguments: Argument) -> Any:
        """Run `script` on the queue's keys."""
        arguments = (*self._script_prefix, *arguments)
        return self._run(lambda execute, _: _raise_if_error(_evaluate(execute, script, arguments)[0]))

    def run_key_script(self, script: Script, key: str, *arguments: Argument, replica_timeout: float = 0) -> Any:
        """Run `script` on `key`, then give a replica up to `replica_timeout` seconds to receive its effect."""
        return self.run_keys_script(script, (key,), *arguments, replica_timeout=replica_timeout)

    def run_keys_script(
        self, script: Script, keys: tuple[str, ...], *arguments: Argument, replica_timeout: float = 0
    ) -> Any:
        """Like `run_key_script`, on several keys. A reply of nil means that there is no effect to replicate."""

        def evaluate(execute: Execute, guard: DurabilityGuard) -> Any:
            reply = _raise_if_error(_evaluate(execute, script, (len(keys), *keys, *arguments))[0])
            if replica_timeout and reply is not None:
                guard.try_wait_for_replica(execute, replica_timeout)
            return reply

        return self._run(evaluate)

    def run_durable_command(self, *command: Argument) -> bytes | None:
        """Run a command that stores a message, and return once the death of the primary cannot lose it."""
        return self._run_durably(lambda execute, pipelined: execute([command, *pipelined]))

    def run_durable_script(self, script: Script, keys: tuple[str, ...], *arguments: Argument) -> bytes | None:
        """Like `run_durable_command`, for a script on `keys`."""
        return self._run_durably(
            lambda execute, pipelined: _evaluate(execute, script, (len(keys), *keys, *arguments), pipelined)
        )

    def close(self) -> None:
        pools, self._pools = self._pools, {}
        # After a fork, another thread of the parent may have held a pool's lock.
        if self._pid == os.getpid():
            for pool in list(pools.values()):
                pool.close()
        self._pid = os.getpid()

    def _run_durably(self, write: Callable[[Execute, list[Command]], list[Any]]) -> bytes | None:
        deadline = time.monotonic() + self._options.timeout
        may_be_stored = False

        def write_and_confirm(execute: Execute, guard: DurabilityGuard) -> bytes | None:
            nonlocal may_be_stored
            guard.verify_server(execute)
            pipelined = guard.get_info_commands()
            try:
                replies = write(execute, pipelined)
                reply: bytes | None = _raise_if_error(replies[0])
            except exceptions.RedisError as error:
                may_be_stored |= isinstance(error, NoReplyError) or str(error).startswith("PARTIAL")
                raise
            if reply is not None:
                may_be_stored = True
                guard.confirm_write(execute, replies[1:], deadline)
            return reply

        try:
            return self._run(write_and_confirm, is_send=True)
        except TransportError as error:
            raise TransportError(error.reason, outcome_unknown=may_be_stored) from None

    def _run(self, operation: _Operation[T], *, is_send: bool = False) -> T:
        if self._options.ssl_cert_file and is_in_greenlet():
            # redis.asyncio takes no password for a private key in redis-py 6.
            return run_blocking(lambda: self._run(operation, is_send=is_send))
        if self._pid != os.getpid():
            self.close()
        deadline = time.monotonic() + self._options.timeout
        retry_delay = 0.0
        while True:
            try:
                return self._run_once(operation, self._resolver.get_primary(recheck=is_send))
            except _TRANSIENT_ERRORS as error:
                if time.monotonic() + retry_delay >= deadline:
                    raise self._convert_error(error) from None
            except exceptions.RedisError as error:
                raise self._convert_error(error) from None
            run_blocking(time.sleep, retry_delay)
            retry_delay = _RETRY_DELAY_SECONDS

    def _run_once(self, operation: _Operation[T], host: Host) -> T:
        key = host, asyncio.get_running_loop() if is_in_greenlet() else None
        pool = self._pools.get(key) or self._create_pool(*key)
        guard = self._guards[host]
        try:
            return pool.run(lambda execute: operation(execute, guard))
        except exceptions.MovedError as moved:
            self._resolver.redirect(Host(moved.host or host.name, moved.port))
            raise
        except (ConnectError, NoReplyError, FailoverError, exceptions.ReadOnlyError) as error:
            # The other connections probably lead to the same failed or demoted server.
            self._resolver.invalidate(host)
            self.close()
            if isinstance(error, ConnectError) and self._resolver.has_alternative_to(host):
                raise FailoverError(str(error)) from None
            raise
        except BaseException as error:
            if isinstance(pool, ThreadPool) and not isinstance(error, exceptions.RedisError):
                # Ctrl-C inside redis-py's pool can leak one of its connections, or leave its lock held.
                self._close_pool(key)
            raise

    def _create_pool(self, host: Host, loop: asyncio.AbstractEventLoop | None) -> Pool:
        for other_host, other_loop in list(self._pools):
            if other_host != host or (other_loop and other_loop.is_closed()):
                self._close_pool((other_host, other_loop))
        self._guards.setdefault(host, DurabilityGuard(host, self._options, self._resolver))
        settings, use_tls = self._resolver.build_connection_settings(host), self._resolver.use_tls
        timeout, max_connections = self._options.timeout, self._options.max_connections
        if loop:
            return self._pools.setdefault((host, loop), EventLoopPool(settings, use_tls=use_tls, timeout=timeout))
        pool = ThreadPool(settings, use_tls=use_tls, timeout=timeout, max_connections=max_connections)
        return self._pools.setdefault((host, None), pool)

    def _close_pool(self, key: tuple[Host, asyncio.AbstractEventLoop | None]) -> None:
        with suppress(KeyError):
            self._pools.pop(key).close()

    def _convert_error(self, error: exceptions.RedisError) -> TransportError:
        reason = _SCRIPT_LOCATION.sub("", str(error)).removeprefix("NOSETUP ").removeprefix("PARTIAL ")
        if reason.startswith(("NOGROUP", "UNBLOCKED")):
            return InterruptedReadError(f"{self.label}: {reason}")
        if isinstance(error, exceptions.OutOfMemoryError):
            reason = f"the server is out of memory: {reason}"
        return TransportError(f"{self.label}: {reason}")


def _evaluate(execute: Execute, script: Script, arguments: Command, pipelined: Sequence[Command] = ()) -> list[Any]:
    """Return the replies to `script` and to the `pipelined` commands.

    redis-py's `register_script` falls back on SCRIPT LOAD, which an ACL user with only +eval +evalsha cannot run.
    """
    replies = execute([(b"EVALSHA", script.sha, *arguments), *pipelined])
    if isinstance(replies[0], exceptions.NoScriptError):
        replies = execute([(b"EVAL", script.source, *arguments), *pipelined])
    return replies


def _raise_if_error(reply: Any) -> Any:
    if isinstance(reply, exceptions.ResponseError):
        raise reply
    return reply
