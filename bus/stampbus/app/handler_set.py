"""The registration of handlers, listeners and providers, which an app and a HandlerSet share."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, get_origin, overload

from stampbus._internal.identifiers import get_qualified_name
from stampbus.app.listeners import Listener, create_listener
from stampbus.dependencies.providers import Provider, ScopeName, create_provider
from stampbus.errors import ConfigError
from stampbus.handlers.batch import parse_batch_hint
from stampbus.handlers.registry import Handler
from stampbus.handlers.signature import Parameter, Signature, get_generic_hints, is_message_context

CallableT = TypeVar("CallableT", bound=Callable[..., Any])


class HandlerRegistration(NamedTuple):
    handler: Handler
    constructor: Provider | None
    """Set for a handler class."""


Registration = HandlerRegistration | Listener | Provider


class Registrar(ABC):
    def __init__(self) -> None:
        self._registrations: dict[Registration, None] = {}
        """An ordered set. One registration can arrive through several handler sets."""

    @overload
    def handler(
        self,
        function: CallableT,
        /,
        *,
        bus: str | None = None,
        priority: int = 0,
        from_transport: str | None = None,
        handles: Any = None,
        name: str | None = None,
        method: str | None = None,
    ) -> CallableT: ...
    @overload
    def handler(
        self,
        /,
        *,
        bus: str | None = None,
        priority: int = 0,
        from_transport: str | None = None,
        handles: Any = None,
        name: str | None = None,
        method: str | None = None,
    ) -> Callable[[CallableT], CallableT]: ...
    def handler(
        self,
        function: Any = None,
        /,
        *,
        bus: str | None = None,
        priority: int = 0,
        from_transport: str | None = None,
        handles: Any = None,
        name: str | None = None,
        method: str | None = None,
    ) -> Any:
        """Register a handler for the class, or union of classes, that its first parameter or `handles` names.

        Its other parameters are injected. For a class, so are its constructor's, and `method` replaces `__call__`.
        """
        scope = sys._getframe(1).f_locals

        def register(target: CallableT) -> CallableT:
            read_callee = _read_class if inspect.isclass(get_origin(target) or target) else _read_callable
            callee = read_callee(target, method, scope)
            signature, index = callee.signature, callee.message_index
            signature.get_message_parameter(index)
            hint, batch_of = parse_batch_hint(handles or signature.get_message_hint(index))
            instance_parameters = (Parameter("self", target),) if callee.constructor else ()
            handler = Handler(
                name or callee.name,
                callee.function,
                signature.get_message_classes(hint),
                is_async=signature.is_async,
                parameters=instance_parameters + signature.get_injected_parameters(index + 1),
                bus=bus,
                from_transport=from_transport,
                priority=priority,
                batch_of=batch_of,
                generic_hints=get_generic_hints(hint),
            )
            if batch_of and any(is_message_context(parameter.key) for parameter in handler.parameters):
                raise ConfigError(
                    f"Handler {handler.name} takes a batch. For its stamps, hint it as list[Envelope[...]]."
                )
            self._add(HandlerRegistration(handler, callee.constructor))
            return target

        return register if function is None else register(function)

    @overload
    def register_provider(
        self, factory: CallableT, /, *, scope: ScopeName = "app", provides: Any = None
    ) -> CallableT: ...
    @overload
    def register_provider(
        self, /, *, scope: ScopeName = "app", provides: Any = None
    ) -> Callable[[CallableT], CallableT]: ...
    def register_provider(self, factory: Any = None, /, *, scope: ScopeName = "app", provides: Any = None) -> Any:
        """Register a function, generator or class as the source of the type that it returns, or of `provides`.

        With scope="app" it is called once in a process, and with scope="message" once for each attempt.
        """
        local_names = sys._getframe(1).f_locals

        def register(factory: CallableT) -> CallableT:
            self._add(create_provider(factory, scope, provides, local_names))
            return factory

        return register if factory is None else register(factory)

    def register_listener(self, function: CallableT, /) -> CallableT:
        """Have workers call `function` with each event of the classes that its first parameter names."""
        self._add(create_listener(function, sys._getframe(1).f_locals))
        return function

    def include_handlers(self, *handler_sets: "HandlerSet") -> None:
        """Add what each set has, and what is registered on it later. Including a set again has no effect."""
        for handler_set in handler_sets:
            if not isinstance(handler_set, HandlerSet):
                raise ConfigError(f"include_handlers takes a HandlerSet, got {handler_set!r}")
            handler_set._subscribe(self._add)

    def _add(self, registration: Registration) -> None:
        if registration not in self._registrations:
            self._registrations[registration] = None
            self._register(registration)

    @abstractmethod
    def _register(self, registration: Registration) -> None: ...


class HandlerSet(Registrar):
    """Handlers, listeners and providers of a module that does not import the app. See `App.include_handlers`."""

    def __init__(self) -> None:
        super().__init__()
        self._subscribers: list[Callable[[Registration], None]] = []

    def _subscribe(self, subscriber: Callable[[Registration], None]) -> None:
        self._subscribers.append(subscriber)
        for registration in list(self._registrations):
            subscriber(registration)

    def _register(self, registration: Registration) -> None:
        for subscriber in self._subscribers:
            subscriber(registration)


class _Callee(NamedTuple):
    name: str
    function: Callable[..., Any]
    signature: Signature
    message_index: int = 0
    constructor: Provider | None = None


def _read_callable(target: Callable[..., Any], method: str | None, scope: Mapping[str, Any]) -> _Callee:
    signature = Signature(target, scope)
    if method:
        raise ConfigError(f"Handler {signature.name} is not a class, so it cannot have method={method!r}")
    return _Callee(signature.name, target, signature)


def _read_class(target: Callable[..., Any], method: str | None, scope: Mapping[str, Any]) -> _Callee:
    """`target` is a class, with or without type arguments."""
    handler_class: Any = get_origin(target) or target
    class_name, method_name = get_qualified_name(handler_class), method or "__call__"
    # `getattr` on a class finds its metaclass's `__call__`.
    if not any(method_name in vars(base) for base in handler_class.__mro__):
        raise ConfigError(f"Handler {class_name} has no method {method_name}. Define it, or name another with method=.")

    def call_method(message: object, /, self: object, **arguments: object) -> Any:
        return getattr(self, method_name)(message, **arguments)

    is_unbound = not isinstance(inspect.getattr_static(handler_class, method_name), staticmethod | classmethod)
    return _Callee(
        class_name if method_name == "__call__" else f"{class_name}.{method_name}",
        call_method,
        Signature(target, scope, method_name=method_name),
        int(is_unbound),
        create_provider(target, "message", None, scope),
    )
