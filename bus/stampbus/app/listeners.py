"""An application's listeners. They cannot block the event loop or affect a message."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable, isclass
from typing import Any

from stampbus.concurrency.attempt_state import call_cancellable
from stampbus.concurrency.greenlet_bridge import run_blocking, wait_for
from stampbus.dependencies.injector import Injection, Injector
from stampbus.errors import ConfigError
from stampbus.events import PUBLIC_EVENTS, EventDispatcher, MessageEvent
from stampbus.handlers.signature import Parameter, Signature

logger = logging.getLogger("stampbus")


@dataclass(eq=False, frozen=True)
class Listener:
    name: str
    function: Callable[..., Any]
    is_async: bool
    event_classes: tuple[type, ...]
    parameters: tuple[Parameter, ...]


def create_listener(function: Callable[..., Any], scope: Mapping[str, Any]) -> Listener:
    """`scope` holds the local names that postponed annotations may refer to."""
    try:
        signature = Signature(function, scope, "Listener")
        event_classes = signature.get_message_classes(signature.get_message_hint())
    except ConfigError as error:
        raise _create_error(function) from error
    if isclass(function) or not set(event_classes) <= set(PUBLIC_EVENTS):
        raise _create_error(function)
    return Listener(signature.name, function, signature.is_async, event_classes, signature.get_injected_parameters(1))


def build_event_dispatcher(listeners: Iterable[Listener], injector: Injector) -> EventDispatcher:
    events = EventDispatcher()
    for listener in listeners:
        injection = injector.compile_injection(f"Listener {listener.name}", listener.parameters)
        injection.reject_chain("session_chain", "a listener runs outside the transaction")
        if not any(issubclass(event_class, MessageEvent) for event_class in listener.event_classes):
            injection.reject_chain("envelope_chain", "a worker's event has no message")
        for event_class in listener.event_classes:
            events.add_listener(event_class, partial(_notify_listener, listener, injection))
    return events


def _notify_listener(listener: Listener, injection: Injection, event: object) -> None:
    try:
        if listener.is_async:
            copy_context().run(call_cancellable, _inject_and_call, listener, injection, event)
        else:
            run_blocking(copy_context().run, _inject_and_call, listener, injection, event)
    except BaseException:
        logger.exception("Listener %s raised an exception on %s", listener.name, type(event).__name__)


def _inject_and_call(listener: Listener, injection: Injection, event: object) -> None:
    if not listener.parameters:
        return _await_result(listener.function(event))
    return injection.call_in_new_scope(
        lambda scope: _await_result(listener.function(event, **injection.resolve_arguments(scope))),
        getattr(event, "envelope", None),
    )


def _await_result(result: object) -> None:
    if result is not None and isawaitable(result):
        wait_for(result)


def _create_error(function: object) -> ConfigError:
    return ConfigError(
        f"Listener {getattr(function, '__qualname__', function)} must be a function whose first parameter is "
        f"hinted as one or more of {', '.join(event_class.__name__ for event_class in PUBLIC_EVENTS)}"
    )
