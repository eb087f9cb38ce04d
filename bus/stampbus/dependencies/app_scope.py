"""The instances of app-scoped providers."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from contextvars import Context, ContextVar
from functools import partial
from typing import Any, NamedTuple

from stampbus._internal.fork import register_fork_reset
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.dependencies.hosted_context import HostedContext, reject_running_loop
from stampbus.dependencies.providers import Provider
from stampbus.errors import ConfigError

logger = logging.getLogger("stampbus")

Loop = asyncio.AbstractEventLoop
InstanceKey = tuple[Provider, Loop | None]
"""What an async provider creates belongs to an event loop, and so does everything that depends on it."""

_opening_providers: ContextVar[tuple[Provider, ...]] = ContextVar("stampbus.opening_providers", default=())
_inherited_teardowns: list[object] = []
"""A forked child keeps these referenced, because collecting a generator would close its parent's connections."""


class _Teardown(NamedTuple):
    key: InstanceKey
    manager: AbstractContextManager[Any]
    context: Context


class AppScope:
    instances: dict[InstanceKey, Any]
    _lock: threading.Lock

    def __init__(self) -> None:
        self._teardowns: list[_Teardown] = []
        self._reset_process_state()
        register_fork_reset(self, AppScope._reset_process_state)

    def open_instance(self, key: InstanceKey, arguments: Mapping[str, Any]) -> Any:
        """Call the provider, unless a concurrent caller does. `instances` has the result."""
        if (provider := key[0]) in (opening := _opening_providers.get()):
            raise ConfigError(f"Provider {provider.name} dispatched a message whose handler depends on that provider")
        return run_blocking(self._open_instance, key, arguments, (*opening, provider))

    @contextmanager
    def hold_open(self) -> Iterator[None]:
        """Close the instances when the last of the concurrent holders leaves."""
        with self._lock:
            self._holder_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                is_last_holder = self._holder_count == 0
            if is_last_holder:
                self.close()

    def close(self) -> None:
        """Close in reverse order of opening. An event loop cannot wait for itself, so there this returns earlier."""
        with self._lock:
            teardowns, self._teardowns, self.instances = self._teardowns, [], {}
        loop = asyncio._get_running_loop()
        if loop and any(teardown.key[1] is loop for teardown in teardowns):
            loop.run_in_executor(None, _run_teardowns, teardowns)
        else:
            _run_teardowns(teardowns)

    def _open_instance(self, key: InstanceKey, arguments: Mapping[str, Any], opening: tuple[Provider, ...]) -> Any:
        provider, loop = key
        reject_running_loop(loop)
        self._discard_closed_loops()
        with self._lock:
            provider_lock = self._provider_locks.setdefault(key, threading.Lock())
        with provider_lock:
            if key in self.instances:
                return self.instances[key]
            context = Context()  # The instance outlives the message, transaction and span that first needed it.
            context.run(_opening_providers.set, opening)
            manager, instance = None, context.run(provider.factory, **arguments)
            if loop and provider.is_async:
                async_manager = instance if provider.has_teardown else _await_instance(instance)
                manager = HostedContext(async_manager, loop, context.copy(), partial(self._evict_instances, key))
            elif provider.has_teardown:
                manager = instance
            if manager:
                instance = context.run(manager.__enter__)
            with self._lock:
                self.instances[key] = instance
                self._teardowns += [_Teardown(key, manager, context)] if manager else []
            return instance

    async def _evict_instances(self, key: InstanceKey) -> None:
        """The task of `key` was cancelled. Close what was opened after it on its loop, and so may depend on it."""
        with self._lock:
            keys = [other for other in self.instances if other[1] is key[1]]
            evicted_keys = keys[keys.index(key) :] if key in keys else []
            for evicted_key in evicted_keys:
                del self.instances[evicted_key]
            hosts = [teardown for teardown in self._teardowns if teardown.key[1] is key[1]]
        start = max((index for index, teardown in enumerate(hosts) if teardown.key == key), default=len(hosts))
        for teardown in reversed(hosts[start + 1 :]):
            if isinstance(host := teardown.manager, HostedContext):
                host.cancel()
                await asyncio.wait([host.task])
            elif self._remove_teardowns(teardown.__eq__):
                _run_teardowns([teardown])

    def _discard_closed_loops(self) -> None:
        def is_closed(key: InstanceKey) -> bool:
            return key[1] is not None and key[1].is_closed()

        with self._lock:
            for key in [*filter(is_closed, self._provider_locks)]:
                del self._provider_locks[key]
                self.instances.pop(key, None)
        _run_teardowns(self._remove_teardowns(lambda teardown: is_closed(teardown.key)))

    def _remove_teardowns(self, predicate: Callable[[_Teardown], bool]) -> list[_Teardown]:
        with self._lock:
            removed = [*filter(predicate, self._teardowns)]
            self._teardowns = [teardown for teardown in self._teardowns if teardown not in removed]
            return removed

    def _reset_process_state(self) -> None:
        _inherited_teardowns.extend(self._teardowns)
        self.instances = {}
        self._teardowns = []
        self._lock = threading.Lock()
        self._provider_locks: dict[InstanceKey, threading.Lock] = {}
        self._holder_count = 0


@asynccontextmanager
async def _await_instance(awaitable: Awaitable[Any]) -> AsyncIterator[Any]:
    yield await awaitable


def _run_teardowns(teardowns: list[_Teardown]) -> None:
    for (provider, _), manager, context in reversed(teardowns):
        try:
            context.run(manager.__exit__, None, None, None)
        except Exception:
            logger.exception("Provider %s raised an exception while closing", provider.name)
