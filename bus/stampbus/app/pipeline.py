"""Builds each bus's middleware chain from the names in the configuration."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import cast

from stampbus.app.registry import Registry
from stampbus.config.models import validate_known_keys
from stampbus.config.resolved import prefix_errors
from stampbus.dependencies.injector import Injection
from stampbus.handlers.registry import Handler
from stampbus.inbox.middleware import Inbox
from stampbus.middleware import Middleware, Next, build_chain
from stampbus.middleware.bus_name import create_bus_name_middleware
from stampbus.middleware.correlation import assign_ids
from stampbus.middleware.deferred_dispatcher import DeferredDispatcher
from stampbus.middleware.dispatch_after_current_bus import create_deferral_middleware
from stampbus.middleware.handle_message import create_handle_middleware
from stampbus.middleware.send_message import create_send_middleware
from stampbus.middleware.sessions import resolve_session_factory
from stampbus.middleware.stamp_propagation import StampPropagation
from stampbus.middleware.transaction import TRANSACTION_NAMES, create_transaction_middleware
from stampbus.middleware.validation import validate_message
from stampbus.middleware.workflows import WorkflowDispatcher
from stampbus.sending.destinations import DestinationResolver

_LEADING_NAMES = ("bus_name", "correlation", "dispatch_after_current_bus", "deduplicate")
_TRAILING_NAMES = ("send_message", "handle_message")
_BATCH_NAMES = ("dispatch_after_current_bus", *TRANSACTION_NAMES)


class BusPipeline:
    """The middleware of the bus `name`. `run` passes an envelope through it."""

    def __init__(
        self, name: str, registry: Registry, resolver: DestinationResolver, injections: Mapping[Handler, Injection]
    ) -> None:
        self.name = name
        self.injections = injections
        self.registry = registry
        self.resolver = resolver
        settings = resolver.config.buses[name]
        self.middleware_names = [*settings.middleware]
        if settings.default_middleware.enabled:
            self.middleware_names = [*_LEADING_NAMES, *settings.middleware, *_TRAILING_NAMES]
        with prefix_errors(f"buses.{name}.middleware"):
            self._validate_names()
            steps = [*map(self._create_middleware, self.middleware_names)]
            if "inbox" in self.middleware_names:
                index = self._find_transaction_index()
                steps[index] = self.inbox.wrap_transaction(cast("Middleware", steps[index]))
        stamp_classes = registry.types.stamps.propagated_classes
        self._propagation = StampPropagation(stamp_classes) if stamp_classes else None
        if self._propagation:
            # Bound again before the handlers, because a middleware may have added a stamp.
            steps.insert(self.middleware_names.index("handle_message"), self._propagation.bind_stamps)
            steps.insert(0, self._propagation.inherit_stamps)
        self.run: Next = build_chain(steps)
        self.workflows = WorkflowDispatcher(name, resolver, self.run)

    @cached_property
    def inbox(self) -> Inbox:
        return Inbox(self.name, resolve_session_factory(self.registry.session_factory), self.resolver)

    def build_batch_chain(self, handle: Middleware) -> Next:
        """Each message has passed through the bus already, so only deferral and the transaction wrap `handle`."""
        names = [name for name in self.middleware_names if name in _BATCH_NAMES]
        bind_stamps = self._propagation.bind_batch_stamps if self._propagation else None
        return build_chain([bind_stamps, *map(self._create_middleware, names), handle])

    def _create_middleware(self, name: str) -> Middleware | None:
        return self.registry.middleware.get(name) or BUILT_IN_MIDDLEWARE[name](self)

    def _find_transaction_index(self) -> int:
        """Raise ValueError unless the middleware before `inbox` include the transaction."""
        names = self.middleware_names
        for index, name in enumerate(names[: names.index("inbox")]):
            if name in TRANSACTION_NAMES and names.index("inbox") < min(map(names.index, _TRAILING_NAMES)):
                return index
        raise ValueError("'inbox' must come after 'transaction', and before 'send_message': [transaction, inbox]")

    def _validate_names(self) -> None:
        names = self.middleware_names
        validate_known_keys(names, [*BUILT_IN_MIDDLEWARE, *self.registry.middleware], "middleware")
        if repeated_names := [name for name in BUILT_IN_MIDDLEWARE if names.count(name) > 1]:
            raise ValueError(f"{repeated_names[0]!r} is on the bus already")
        if not set(_TRAILING_NAMES) <= set(names):
            required = " and ".join(_TRAILING_NAMES)
            raise ValueError(f"without default middleware, list {required}, or messages would be dropped")
        for index, name in enumerate(names):
            if name == "dispatch_after_current_bus" and not set(TRANSACTION_NAMES).isdisjoint(names[:index]):
                raise ValueError(f"{name!r} must come before the transaction, or it would dispatch before the commit")


BUILT_IN_MIDDLEWARE: Mapping[str, Callable[[BusPipeline], Middleware | None]] = {
    "bus_name": lambda bus: create_bus_name_middleware(bus.name),
    "correlation": lambda bus: assign_ids,
    "dispatch_after_current_bus": lambda bus: create_deferral_middleware(
        DeferredDispatcher(bus.resolver, lambda: bus.workflows.dispatch)
    ),
    # Listing it makes `send_message` accept a DeduplicateStamp. It adds no step to the chain.
    "deduplicate": lambda bus: None,
    "validation": lambda bus: validate_message,
    **dict.fromkeys(TRANSACTION_NAMES, lambda bus: create_transaction_middleware(bus.registry.session_factory)),
    "inbox": lambda bus: bus.inbox.skip_repeat,
    "send_message": lambda bus: create_send_middleware(bus.name, bus.middleware_names, bus.resolver),
    "handle_message": lambda bus: create_handle_middleware(
        bus.name, bus.resolver.config, bus.registry.handlers, bus.registry.types, bus.injections
    ),
}
