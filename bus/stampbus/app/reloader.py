"""Rebuilds an app's runtime when its configuration file changes."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from stampbus._internal.fork import register_fork_reset
from stampbus._internal.formatting import format_error
from stampbus.app.registry import Registry
from stampbus.app.runtime import Runtime
from stampbus.config import Config, ConfigSource
from stampbus.config.resolved import prefix_errors
from stampbus.dependencies.app_scope import AppScope
from stampbus.errors import StampbusError
from stampbus.sending.endpoint import Endpoint
from stampbus.topics.subscriptions import create_all_endpoints

logger = logging.getLogger("stampbus")

_CHECK_INTERVAL_SECONDS = 0.2


class RuntimeReloader:
    """`get_runtime` checks the files for changes, so no watcher thread has to be restarted after a fork."""

    def __init__(self, source: ConfigSource, registry: Registry) -> None:
        self.path = source.path
        self.config = source.load()
        self.endpoints = create_all_endpoints(self.config)
        self.reload_error: str | None = None
        """Why the current file was rejected, or None if it is applied."""
        self.has_route_warnings = True
        """Whether routes that match nothing are logged."""
        self._source = source
        self._registry = registry
        self._runtime: Runtime | None = None
        self._next_check_at = 0.0
        self._is_suspended = False
        self._warned_routes: set[str] = set()
        self._reset_lock()
        register_fork_reset(self, RuntimeReloader._reset_lock)

    def get_runtime(self) -> Runtime:
        if (runtime := self._runtime) and time.monotonic() < self._next_check_at:
            return runtime
        with self._lock:
            if not self._is_suspended and self._source.has_changed():
                self._reload()
            runtime = self._runtime or self._apply_config(self.config)
            self._next_check_at = time.monotonic() + _CHECK_INTERVAL_SECONDS
            return runtime

    def invalidate(self) -> None:
        """Discard the runtime, because the registry has changed."""
        with self._lock:
            self._runtime = None

    @contextmanager
    def substitute_endpoints(self, endpoints: dict[str, Endpoint]) -> Iterator[None]:
        """Use `endpoints` inside the block. Reloading is suspended, because it would restore the configured ones."""
        previous, self.endpoints, self._is_suspended = (self.endpoints, self._is_suspended), endpoints, True
        self.invalidate()
        try:
            yield
        finally:
            self.endpoints, self._is_suspended = previous
            self.invalidate()

    @contextmanager
    def substitute_dependencies(self, overrides: Mapping[Any, object]) -> Iterator[None]:
        """Use `overrides` and a new app scope inside the block, and close that scope afterwards."""
        dependencies = self._registry.dependencies
        previous = dependencies.overrides, dependencies.app_scope
        dependencies.overrides, dependencies.app_scope = {**dependencies.overrides, **overrides}, AppScope()
        self.invalidate()
        try:
            yield
        finally:
            dependencies.app_scope.close()
            dependencies.overrides, dependencies.app_scope = previous
            self.invalidate()

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def _reload(self) -> None:
        try:
            self._apply_config(self._source.load(allow_empty=False))
        except Exception as error:
            # Drivers, middleware and message classes run here too. Their errors must not reach an unrelated dispatch.
            self.reload_error = str(error) if isinstance(error, StampbusError) else format_error(error)
            logger.error(
                "The changed configuration is invalid, so the previous one stays active: %s", self.reload_error
            )
        else:
            self.reload_error = None
            logger.info("Reloaded the configuration")

    def _apply_config(self, config: Config) -> Runtime:
        endpoints = self.endpoints if config is self.config else create_all_endpoints(config, self.endpoints)
        runtime = Runtime(config, self._registry, endpoints)
        for added in set(endpoints.values()) - set(self.endpoints.values()):
            # Some errors, such as a missing driver, appear only when the transport is created, and would stop a worker.
            with prefix_errors(f"transports.{added.name}"):
                _ = added.transport
        for removed in set(self.endpoints.values()) - set(endpoints.values()):
            removed.close_when_unused()
        self.config, self.endpoints, self._runtime = config, endpoints, runtime
        for unmatched in (
            runtime.router.find_unmatched_routes(ignored_routes=self._warned_routes) if self.has_route_warnings else ()
        ):
            self._warned_routes.add(unmatched.route)
            logger.warning("%s", unmatched)
        return runtime
