"""Validates the graph of providers, and compiles each parameter to a function that returns its value."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

from stampbus._internal.formatting import format_error, format_suggestion
from stampbus._internal.identifiers import find_subclasses
from stampbus.concurrency.greenlet_bridge import get_target_loop, run_blocking
from stampbus.dependencies.app_scope import AppScope
from stampbus.dependencies.message_scope import MessageScope
from stampbus.dependencies.providers import Provider
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError, StampbusError, UnrecoverableError
from stampbus.handlers.signature import Parameter, format_hint, get_class, is_message_context, is_session_class
from stampbus.stamps import Stamp

T = TypeVar("T")


@dataclass
class Dependencies:
    """What an app declares for injection, and the instances that outlive a reload of its configuration."""

    providers: dict[Any, Provider] = field(default_factory=dict)
    constructors: dict[Any, Provider] = field(default_factory=dict)
    """For handler classes that have no provider."""
    find_external: Callable[[Any], Provider | None] = lambda key: None
    constants: dict[Any, object] = field(default_factory=dict)
    overrides: Mapping[Any, object] = field(default_factory=dict)
    app_scope: AppScope = field(default_factory=AppScope)

    def add_provider(self, provider: Provider) -> None:
        if (other := self.providers.setdefault(provider.key, provider)) is not provider:
            raise ConfigError(f"Both {other.name} and {provider.name} provide {format_hint(provider.key)}")

    def find_provider(self, key: Any) -> Provider | None:
        return self.providers.get(key) or self.find_external(key) or self.constructors.get(key)


class _Node(NamedTuple):
    """A parameter's source. A chain lists the types that lead to a dependency, and is empty if there is none."""

    resolve: Callable[[MessageScope], Any]
    source: str
    message_chain: tuple[Any, ...] = ()
    """To anything that lasts for one message."""
    envelope_chain: tuple[Any, ...] = ()
    session_chain: tuple[Any, ...] = ()
    is_loop_bound: bool = False
    may_block: bool = False
    has_teardown: bool = False
    """This and `may_block` describe message-scoped providers."""
    injection: "Injection | None" = None


class Injection:
    """The arguments of one handler, listener or provider."""

    def __init__(self, owner: str, nodes: Mapping[Parameter, _Node]) -> None:
        self._owner = owner
        self._nodes = nodes
        self._resolvers = [(parameter.name, node.resolve) for parameter, node in nodes.items()]
        self.is_loop_bound = any(node.is_loop_bound for node in nodes.values())
        self.may_block = any(node.may_block for node in nodes.values())
        self.has_teardown = any(node.has_teardown for node in nodes.values())

    def resolve_arguments(self, scope: MessageScope) -> dict[str, Any]:
        arguments = {}
        for name, resolve in self._resolvers:  # Before Python 3.12, a comprehension costs a function call.
            arguments[name] = resolve(scope)
        return arguments

    def call_in_new_scope(self, function: Callable[[MessageScope], T], envelope: Envelope[Any] | None) -> T:
        """A provider that may block runs on a thread, and so does `function`, which may use what it opened."""
        scope = MessageScope(envelope)
        return run_blocking(scope.run, function) if self.may_block else scope.run(function)

    def describe_parameters(self) -> dict[str, str]:
        """Those of a handler class's constructor are named `self.NAME`."""
        descriptions = {}
        for parameter, node in self._nodes.items():
            descriptions[parameter.name] = f"{format_hint(parameter.key)}, from {node.source}"
            if parameter.name == "self" and node.injection:
                descriptions |= {f"self.{name}": text for name, text in node.injection.describe_parameters().items()}
        return descriptions

    def find_chain(self, chain_name: str) -> tuple[Any, ...]:
        return next(filter(None, (getattr(node, chain_name) for node in self._nodes.values())), ())

    def reject_chain(self, chain_name: str, reason: str) -> None:
        if chain := self.find_chain(chain_name):
            raise ConfigError(f"{self._owner} needs {_format_chain(chain)}, but {reason}")


class Injector:
    """`get_session` returns the session of the current transaction, or None."""

    def __init__(self, dependencies: Dependencies, get_session: Callable[[], Any]) -> None:
        self._dependencies = dependencies
        self._constants = {**dependencies.constants, **dependencies.overrides}
        self._get_session = get_session
        self._nodes: dict[Any, _Node] = {}
        self.requested_keys: set[Any] = set()

    def compile_providers(self) -> None:
        """Also validate the providers that no handler or listener needs."""
        for provider in self._dependencies.providers.values():
            self._compile_parameter(f"Provider {provider.name}", Parameter("", provider.key), ())

    def compile_injection(self, owner: str, parameters: Iterable[Parameter], path: tuple[Any, ...] = ()) -> Injection:
        """Raise ConfigError for a missing provider, a cycle, or an app-scoped provider that needs a message's."""
        parameters = filter(None, map(self._resolve_forward_reference, parameters))
        nodes = {parameter: self._compile_parameter(owner, parameter, path) for parameter in parameters}
        return Injection(owner, {parameter: node for parameter, node in nodes.items() if node})

    def open_app_scope(self) -> None:
        """Open every app-scoped provider, in order of registration and after its own dependencies."""
        for key in dict.fromkeys([*self._dependencies.providers, *self._nodes]):
            if key in self._nodes and not self._nodes[key].message_chain:
                try:
                    self._nodes[key].resolve(MessageScope(None))
                except Exception as error:
                    raise StampbusError(f"Cannot open {format_hint(key)}: {format_error(error)}") from error

    def _resolve_forward_reference(self, parameter: Parameter) -> Parameter | None:
        """Return None if the parameter keeps its default, because its hint is undefined and names nothing to inject."""
        try:
            return parameter.read_again() if parameter.read_again else parameter
        except ConfigError as error:
            keys = [*self._dependencies.providers, *self._constants, Envelope, *find_subclasses(Stamp)]
            names = {format_hint(get_class(key)) for key in keys}
            if parameter.has_default and names.isdisjoint(re.findall(r"\w+", parameter.key)):
                return None
            raise ConfigError(f"{error}. Import it at run time, and not under TYPE_CHECKING.") from None

    def _compile_parameter(self, owner: str, parameter: Parameter, path: tuple[Any, ...]) -> _Node | None:
        """Return None if the parameter keeps its default."""
        provider = self._dependencies.find_provider(key := parameter.key)
        if provider and key not in self._constants and provider.key in self._dependencies.overrides:
            key = provider.key  # `FromDishka[T]` is another spelling of `T`.
        self.requested_keys.add(key)
        if key in self._constants:
            value = self._constants[key]
            return _Node(lambda _: value, "an override" if key in self._dependencies.overrides else "the app")
        if is_message_context(key):
            return _Node(partial(_read_envelope, owner, parameter), "the message", (key,), (key,))
        if key in path:
            raise ConfigError(f"The providers have a cycle: {_format_chain([*path[path.index(key) :], key])}")
        if provider:
            if key not in self._nodes:
                self._nodes[key] = self._compile_provider(owner, provider, (*path, key))
            return self._nodes[key]
        if is_session_class(get_class(key)):
            return _Node(partial(self._read_session, owner, parameter), "the transaction", (key,), (), (key,))
        if parameter.has_default:
            return None
        suggestion = format_suggestion(format_hint(key), map(format_hint, self._dependencies.providers))
        raise ConfigError(
            f"{owner} needs {_format_chain([*path, key])}, but {format_hint(key)} has no provider for the parameter "
            f"{parameter.name!r}. Add one with app.register_provider.{suggestion}"
        )

    def _compile_provider(self, owner: str, provider: Provider, path: tuple[Any, ...]) -> _Node:
        injection = self.compile_injection(owner, provider.parameters, path)
        source, key = f"{provider.name} ({provider.scope} scope)", provider.key
        if provider.scope == "app":
            if chain := injection.find_chain("message_chain"):
                raise ConfigError(
                    f"Provider {provider.name} has scope='app', but depends on something that lasts for one message: "
                    f"{_format_chain([key, *chain])}. Give it scope='message'."
                )
            is_loop_bound = provider.is_async or injection.is_loop_bound
            resolve = _create_app_resolver(self._dependencies.app_scope, provider, injection, is_loop_bound)
            return _Node(resolve, source, is_loop_bound=is_loop_bound, injection=injection)

        def resolve_instance(scope: MessageScope) -> Any:
            if provider in scope.instances:
                return scope.instances[provider]
            return scope.open_instance(provider, injection.resolve_arguments(scope))

        envelope_chain, session_chain = map(injection.find_chain, ("envelope_chain", "session_chain"))
        return _Node(
            resolve_instance,
            source,
            (key,),
            envelope_chain and (key, *envelope_chain),
            session_chain and (key, *session_chain),
            may_block=provider.may_block or injection.may_block,
            has_teardown=provider.has_teardown or injection.has_teardown,
            injection=injection,
        )

    def _read_session(self, owner: str, parameter: Parameter, _: MessageScope) -> Any:
        if isinstance(session := self._get_session(), session_class := get_class(parameter.key)):
            return session
        reason = "its bus has no `transaction` middleware"
        reason = f"session_factory returns {type(session).__name__}" if session else reason
        raise ConfigError(f"{owner} expects {session_class.__name__} for {parameter.name!r}, but {reason}")


def _create_app_resolver(
    app_scope: AppScope, provider: Provider, injection: Injection, is_loop_bound: bool
) -> Callable[[MessageScope], Any]:
    def resolve_instance(scope: MessageScope) -> Any:
        key = provider, get_target_loop() if is_loop_bound else None
        try:
            return app_scope.instances[key]
        except KeyError:
            pass
        return app_scope.open_instance(key, injection.resolve_arguments(scope))

    return resolve_instance


def _read_envelope(owner: str, parameter: Parameter, scope: MessageScope) -> Any:
    envelope, kind = scope.envelope, get_class(parameter.key)
    if (value := envelope if kind is Envelope or envelope is None else envelope.last(kind)) is not None:
        return value
    if parameter.has_default or parameter.is_optional:
        return parameter.default if parameter.has_default else None
    raise UnrecoverableError(
        f"{owner} needs a {kind.__name__} for {parameter.name!r}, and the message has none. "
        f"If it is optional, hint it as `{kind.__name__} | None`."
    )


def _format_chain(keys: Sequence[Any]) -> str:
    return " -> ".join(map(format_hint, keys))
