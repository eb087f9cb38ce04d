import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, overload

from stampbus._internal.formatting import format_suggestion
from stampbus._internal.identifiers import get_qualified_name
from stampbus.admin.failures import Failures
from stampbus.app.bus import Bus
from stampbus.app.handler_set import Registrar, Registration
from stampbus.app.listeners import Listener
from stampbus.app.pipeline import BUILT_IN_MIDDLEWARE
from stampbus.app.registry import Registry
from stampbus.app.reloader import RuntimeReloader
from stampbus.app.runtime import validate_handler
from stampbus.concurrency.greenlet_bridge import run_blocking, run_in_greenlet
from stampbus.config import ConfigInput, ConfigSource
from stampbus.dependencies.providers import Provider
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError
from stampbus.middleware import Middleware, Next
from stampbus.middleware.correlation import bind_correlation_id
from stampbus.middleware.outbox import enter_outbox
from stampbus.middleware.sessions.base import SessionFactory
from stampbus.retry import RetryStrategy
from stampbus.serialization import Serializer
from stampbus.serialization.message_types import Declaration
from stampbus.stamps import Stamp, to_name_tuple
from stampbus.transports import CoreTransport, Driver

MiddlewareT = TypeVar("MiddlewareT", bound=Middleware)
StampClassT = TypeVar("StampClassT", bound=type[Stamp])
ClassT = TypeVar("ClassT", bound=type)


class App(Bus, Registrar):
    """Messages, handlers and their configuration. It dispatches on the default bus.

    `config` is a path or a dict. Without it, STAMPBUS_CONFIG is read, or else ./stampbus.yaml if there is one.
    `session_factory` serves the `transaction` middleware. `drivers` adds DSN schemes, and `serializers` wire formats.
    `container` is a dishka container, whose types are injected in addition to those of `register_provider`.
    """

    def __init__(
        self,
        config: ConfigInput = None,
        *,
        session_factory: SessionFactory | None = None,
        drivers: Mapping[str, Driver] | None = None,
        serializers: Mapping[str, Serializer] | None = None,
        container: object = None,
    ) -> None:
        Registrar.__init__(self)
        self._registry = Registry(session_factory)
        self._dependencies = self._registry.dependencies
        self._dependencies.constants.update(dict.fromkeys({Bus, App, type(self)}, self))
        if container is not None:
            from stampbus.dependencies.dishka import add_container

            add_container(self._dependencies, container)
        self.reloader = RuntimeReloader(ConfigSource(config, drivers, serializers), self._registry)
        super().__init__(self.reloader.get_runtime)

    def bus(self, name: str) -> Bus:
        if name not in self.reloader.config.buses:
            self.reloader.get_runtime().get_pipeline(name)  # Raises ConfigError, unless a reload has added the bus.
        return Bus(self.reloader.get_runtime, name)

    @overload
    def message(
        self,
        message_class: ClassT,
        /,
        *,
        name: str | None = None,
        transport: str | Sequence[str] = (),
        aliases: Iterable[str] = (),
    ) -> ClassT: ...
    @overload
    def message(
        self, /, *, name: str | None = None, transport: str | Sequence[str] = (), aliases: Iterable[str] = ()
    ) -> Callable[[ClassT], ClassT]: ...
    def message(
        self,
        message_class: Any = None,
        /,
        *,
        name: str | None = None,
        transport: str | Sequence[str] = (),
        aliases: Iterable[str] = (),
    ) -> Any:
        """Declare a message class's wire `name`, its `aliases`, and a `transport` for when no route matches."""

        def register(message_class: ClassT) -> ClassT:
            for transport_name in to_name_tuple(transport):
                self.reloader.config.validate_destination(
                    transport_name, f"app.message({get_qualified_name(message_class)})"
                )
            self._registry.types.declare(
                message_class, Declaration(name, to_name_tuple(aliases), to_name_tuple(transport))
            )
            self.reloader.invalidate()
            return message_class

        return register if message_class is None else register(message_class)

    @overload
    def register_stamp(
        self,
        stamp_class: StampClassT,
        /,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        propagate: bool = False,
    ) -> StampClassT: ...
    @overload
    def register_stamp(
        self, /, *, name: str | None = None, aliases: Iterable[str] = (), propagate: bool = False
    ) -> Callable[[StampClassT], StampClassT]: ...
    def register_stamp(
        self,
        stamp_class: Any = None,
        /,
        *,
        name: str | None = None,
        aliases: Iterable[str] = (),
        propagate: bool = False,
    ) -> Any:
        """Declare a stamp class's wire `name` and `aliases`. With `propagate`, follow-up messages inherit the stamp."""

        def register(stamp_class: StampClassT) -> StampClassT:
            self._registry.types.stamps.register(stamp_class, name, to_name_tuple(aliases), propagate)
            self.reloader.invalidate()
            return stamp_class

        return register if stamp_class is None else register(stamp_class)

    @overload
    def middleware(self, function: MiddlewareT, /, *, name: str | None = None) -> MiddlewareT: ...
    @overload
    def middleware(self, /, *, name: str) -> Callable[[MiddlewareT], MiddlewareT]: ...
    def middleware(self, function: Any = None, /, *, name: str | None = None) -> Any:
        """Register `function(envelope, call_next)` under a name that buses can list."""

        def register(function: MiddlewareT) -> MiddlewareT:
            middleware_name = name or str(getattr(function, "__name__", type(function).__name__))
            if middleware_name in self._registry.middleware or middleware_name in BUILT_IN_MIDDLEWARE:
                raise ConfigError(f"There is already a middleware named {middleware_name!r}. Give this one name=.")
            self._registry.middleware[middleware_name] = _wrap_with_checks(middleware_name, function)
            self.reloader.invalidate()
            return function

        return register if function is None else register(function)

    def retry_strategy(self, name: str, strategy: RetryStrategy) -> None:
        """Register a strategy for transports that say `retry_strategy: {service: NAME}`."""
        for method in ("is_retryable", "waiting_time"):
            if not callable(getattr(strategy, method, None)):
                raise ConfigError(
                    f"The retry strategy {name!r} has no method {method}.{format_suggestion(method, dir(strategy))}"
                )
        self._registry.retry_strategies[name] = strategy
        self.reloader.invalidate()

    def correlation(self, correlation_id: object) -> AbstractContextManager[None]:
        """Set the correlation id of everything that is dispatched inside the `with`."""
        return bind_correlation_id(correlation_id)

    def outbox(self, session: object) -> AbstractContextManager[None]:
        """Send messages dispatched inside the `with` only if `session` commits. It is SQLAlchemy's or Django's."""
        return enter_outbox(session)

    @property
    def failures(self) -> Failures:
        # Without the application's code, a runtime may fail to build, and Failures does not need one.
        if any(self._registry.handlers) or self._registry.middleware:
            self.reloader.get_runtime()
        return Failures(self.reloader.endpoints, self.reloader.config)

    def get_transport(self, name: str) -> CoreTransport:
        """Return the transport that the configuration names `name`. Raise ConfigError if it is unknown or sync://."""
        self.reloader.config.validate_queue(name)
        return self.reloader.endpoints[name].transport

    def close(self) -> None:
        """Close the app-scoped dependencies and the connections. They open again if the app is used again."""
        self._dependencies.app_scope.close()
        for endpoint in self.reloader.endpoints.values():
            endpoint.close()

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        await run_in_greenlet(run_blocking, self.close)

    def _register(self, registration: Registration) -> None:
        if isinstance(registration, Provider):
            self._dependencies.add_provider(registration)
        elif isinstance(registration, Listener):
            self._registry.listeners.append(registration)
        else:
            handler, constructor = registration
            validate_handler(handler, self.reloader.config)
            self._registry.handlers.add(handler)
            for message_class in handler.types:
                self._registry.types.add(message_class)
            if constructor:
                self._dependencies.constructors.setdefault(constructor.key, constructor)
        self.reloader.invalidate()


def _wrap_with_checks(name: str, middleware: Middleware) -> Middleware:
    if inspect.iscoroutinefunction(middleware) or inspect.iscoroutinefunction(type(middleware).__call__):
        raise ConfigError(f"Middleware {name!r} must be a plain function. Inside it, stampbus.wait_for() awaits.")
    try:
        inspect.signature(middleware).bind(None, None)
    except TypeError:
        raise ConfigError(f"Middleware {name!r} must take (envelope, call_next)") from None

    @wraps(middleware)
    def call_middleware(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        result = middleware(envelope, call_next)
        # If it also omitted call_next, a worker would acknowledge unhandled messages.
        if not isinstance(result, Envelope):
            raise ConfigError(f"Middleware {name!r} must return an Envelope, but returned {type(result).__name__}")
        return result

    return call_middleware
