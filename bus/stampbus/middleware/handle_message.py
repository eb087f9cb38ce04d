"""Calls a message's handlers."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import isawaitable
from typing import Any

from stampbus._internal.fork import exit_forked_child
from stampbus.concurrency.attempt_state import AttemptState, current_caller
from stampbus.concurrency.greenlet_bridge import is_in_greenlet, raise_if_cancelled, run_blocking, wait_for
from stampbus.config import Config
from stampbus.dependencies.injector import Injection
from stampbus.dependencies.message_scope import MessageScope
from stampbus.envelope import Envelope
from stampbus.errors import HandlerFailedError, NoHandlerError
from stampbus.handlers.batch import BatchSlotStamp, build_batch_argument, get_batch_outcomes
from stampbus.handlers.registry import Handler, HandlerRegistry
from stampbus.middleware import Middleware, Next
from stampbus.middleware.dispatch_after_current_bus import DeferralScope, call_in_scope, get_open_scope
from stampbus.serialization.message_types import MessageTypes
from stampbus.stamps import HandledStamp, ReceivedStamp
from stampbus.telemetry import get_tracing

_Injections = Mapping[Handler, Injection]


def create_handle_middleware(
    bus: str, config: Config, registry: HandlerRegistry, types: MessageTypes, injections: _Injections
) -> Middleware:
    find_handlers = registry.find_for_message
    is_handler_required = config.buses[bus].is_handler_required

    def handle_message(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        received = envelope.last(ReceivedStamp)
        handlers = find_handlers(envelope.message, bus, received.transport_name if received else None)
        if not handlers and is_handler_required:
            name = types.get_wire_name(type(envelope.message))
            origin = f", from the transport {received.transport_name!r}" if received else ""
            raise NoHandlerError(f"No handler for {name} on the bus {bus!r}{origin}")
        if envelope.last(HandledStamp):
            handlers = _exclude_succeeded(handlers, envelope)
        if not injections or injections.keys().isdisjoint(handlers):
            return call_next(_call_handlers(handlers, envelope, injections, None))
        for handler in handlers:
            if (injection := injections.get(handler)) and (injection.may_block or injection.has_teardown):
                return call_next(_call_in_message_scope(handlers, envelope, injections))
        return call_next(_call_handlers(handlers, envelope, injections, MessageScope(envelope)))

    return handle_message


def _call_in_message_scope(handlers: list[Handler], envelope: Envelope[Any], injections: _Injections) -> Envelope[Any]:
    """The handlers share the scope. A generator that sees an error may roll back, like the `transaction` middleware."""
    if is_in_greenlet() and any(handler.parameters and injections[handler].may_block for handler in handlers):
        # All on one thread, because a connection or a context variable's token may be bound to it.
        return run_blocking(_call_in_message_scope, handlers, envelope, injections)
    scope, parent = MessageScope(envelope), get_open_scope()
    owner_names = [handler.name for handler in handlers if handler.parameters and injections[handler].has_teardown]
    if not owner_names:
        return _call_handlers(handlers, envelope, injections, scope)
    deferral, is_rolled_back = parent and DeferralScope(parent), True
    try:
        try:
            handled, errors = _call_handlers(handlers, envelope, injections, scope), dict[str, Any]()
        except HandlerFailedError as failure:
            handled, errors = failure.envelope, failure.by_handler
        except BaseException as interruption:
            scope.close(interruption)
            raise
        name = next((name for name in [*owner_names, *errors] if name in errors), owner_names[0])
        if (error := scope.close(errors.get(name))) is not None:
            errors[name] = error
        succeeded_names = {stamp.handler_name for stamp in handled.all(HandledStamp)}
        is_rolled_back = bool(errors) and not succeeded_names.isdisjoint(owner_names)
        if not errors:
            return handled
        if (
            not isinstance(error, Exception)
            and error is not None
            and not isinstance(current_caller.get(), AttemptState)
        ):
            raise error
        raise HandlerFailedError(envelope if is_rolled_back else handled, errors) from error
    finally:
        if deferral:
            deferral.__exit__(is_rolled_back or None, None, None)


def _call_handlers(
    handlers: list[Handler], envelope: Envelope[Any], injections: _Injections, scope: MessageScope | None
) -> Envelope[Any]:
    errors: dict[str, Any] = {}
    for index, handler in enumerate(handlers):
        if handler.batch_of and not errors and (batch_slot := envelope.last(BatchSlotStamp)):
            batch_slot.handlers, batch_slot.envelope = handlers[index:], envelope
            break
        try:
            function = handler.function
            if scope and handler.parameters:
                scope.envelope = envelope
                function = partial(function, **injections[handler].resolve_arguments(scope))
                if injections[handler].may_block:
                    raise_if_cancelled()  # The attempt may have timed out while a provider blocked this thread.
            result = (
                call_in_scope(get_open_scope(), partial(_call_batch_handler, handler, function), envelope)
                if handler.batch_of
                else call_handler(handler, function, envelope.message)
            )
        except BaseException as error:
            # Outside a worker, SystemExit, KeyboardInterrupt and CancelledError must reach the caller.
            attempt = caller if isinstance(caller := current_caller.get(), AttemptState) else None
            if not attempt and not isinstance(error, Exception):
                raise
            if attempt and attempt.timeout_error:
                errors[handler.name], attempt.timeout_error.__cause__ = attempt.timeout_error, error
                attempt.restart_timeout()  # For the rollback, and for what the earlier handlers deferred.
                break
            errors[handler.name] = error
        else:
            envelope = envelope.with_stamps(handler.create_stamp(result))
    if errors:
        try:
            raise HandlerFailedError(envelope, errors) from next(iter(errors.values()))
        finally:
            del errors  # Their tracebacks hold this frame, which would make a cycle.
    return envelope


def call_handler(handler: Handler, function: Callable[[Any], Any], argument: object) -> Any:
    """`function` is the handler's, with its injected arguments."""
    # In a worker, mark the call as running. A handler's nested dispatch is part of that handler's call.
    attempt, token = current_caller.get(), None
    if type(attempt) is AttemptState:
        call = attempt.begin_handler_call()
        token = current_caller.set(call)
    try:
        if tracing := get_tracing():
            return tracing.call_in_span(handler.name, _call_function, function, argument, handler.is_async)
        return _call_function(function, argument, handler.is_async)
    except SystemExit as error:
        if token and current_caller.get() is None:  # A fork resets the variable. The child must not resume the worker.
            exit_forked_child(error)
        raise
    finally:
        if token:
            call.thread_id = None
            current_caller.reset(token)


def _call_function(function: Callable[[Any], Any], argument: object, is_async: bool) -> Any:
    # The scope of a `def` handler is on its thread, which runs to its end even if the dispatch is cancelled.
    scope = get_open_scope()
    result = function(argument) if is_async else run_blocking(call_in_scope, scope, function, argument)
    # A plain decorator around an async function gives a `def` that returns a coroutine.
    return call_in_scope(scope, wait_for, result) if result is not None and isawaitable(result) else result


def _call_batch_handler(handler: Handler, function: Callable[[Any], Any], envelope: Envelope[Any]) -> Any:
    """Call a batch handler with a list of one message."""
    [outcome] = get_batch_outcomes(
        handler, call_handler(handler, function, build_batch_argument(handler, [envelope])), 1
    )
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _exclude_succeeded(handlers: list[Handler], envelope: Envelope[Any]) -> list[Handler]:
    succeeded_names = {stamp.handler_name for stamp in envelope.all(HandledStamp)}
    return [handler for handler in handlers if handler.name not in succeeded_names]
