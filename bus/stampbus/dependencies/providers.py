"""Providers: the functions, generators and classes that create dependencies."""

import inspect
import sys
from collections import abc
from collections.abc import Callable, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self, get_args, get_origin

from stampbus.errors import ConfigError
from stampbus.handlers.signature import Parameter, Signature, format_hint, is_message_context, normalize_hint

ScopeName = Literal["app", "message"]

_ITERATOR_CLASSES = abc.Iterator, abc.Iterable, abc.Generator, abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator

_wrap_generator: Callable[[Any], Any] = contextmanager(lambda generator: generator)
_wrap_async_generator: Callable[[Any], Any] = asynccontextmanager(lambda generator: generator)


@dataclass(eq=False, frozen=True, slots=True)
class Provider:
    name: str
    key: Any
    """The type hint that it provides."""
    factory: Callable[..., Any]
    scope: ScopeName
    parameters: tuple[Parameter, ...] = ()
    is_async: bool = False
    has_teardown: bool = False
    """Whether `factory` returns a context manager, whose value is the dependency."""

    @property
    def may_block(self) -> bool:
        return not self.is_async and not inspect.isclass(get_origin(self.factory) or self.factory)


def create_provider(
    factory: Callable[..., Any], scope: ScopeName, provides: Any, local_names: Mapping[str, Any]
) -> Provider:
    signature = Signature(factory, local_names, "Provider")
    if scope not in get_args(ScopeName):
        raise ConfigError(f"Provider {signature.name} has scope={scope!r}. Expected 'app' or 'message'.")
    key = normalize_hint(provides) if provides is not None else _get_provided_hint(factory, signature)
    if is_message_context(key):
        raise ConfigError(f"Provider {signature.name} cannot provide {format_hint(key)}, which comes from the message")
    parameters = () if _is_settings_class(factory) else signature.get_injected_parameters(0)
    # A plain decorator around an async function gives a `def` that returns a coroutine.
    functions = signature.code, inspect.unwrap(signature.code), type(factory).__call__
    is_async = any(map(inspect.iscoroutinefunction, functions)) or any(map(inspect.isasyncgenfunction, functions))
    if has_teardown := signature.wraps_generator:
        factory = partial(_create_context_manager, factory)
    return Provider(signature.name, key, factory, scope, parameters, is_async, has_teardown)


def _create_context_manager(factory: Callable[..., Any], /, **arguments: Any) -> Any:
    """A decorated generator function returns its generator or, under `contextmanager`, a context manager."""
    result = factory(**arguments)
    if inspect.isgenerator(result):
        return _wrap_generator(result)
    return _wrap_async_generator(result) if inspect.isasyncgen(result) else result


def _get_provided_hint(factory: Callable[..., Any], signature: Signature) -> Any:
    if inspect.isclass(get_origin(factory) or factory):
        return factory
    hint = signature.get_return_hint()
    if signature.wraps_generator:
        hint = get_args(hint)[0] if get_origin(hint) in _ITERATOR_CLASSES and get_args(hint) else None
    if hint is Self and inspect.ismethod(factory):
        return factory.__self__ if inspect.isclass(factory.__self__) else type(factory.__self__)
    if hint in (None, type(None), Any):
        expected = "Iterator[T] or AsyncIterator[T]" if signature.wraps_generator else "the type that it provides"
        raise ConfigError(f"Provider {signature.name} needs a return hint of {expected}, or provides=")
    return normalize_hint(hint)


def _is_settings_class(factory: object) -> bool:
    """The constructor of a pydantic-settings class reads its required fields from the environment."""
    module = sys.modules.get("pydantic_settings")
    return bool(module and inspect.isclass(factory) and issubclass(factory, module.BaseSettings))
