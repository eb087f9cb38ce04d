"""Dispatch after the current bus: defers messages until the dispatch that caused them has succeeded.

Each dispatch, transaction and handler call is a `DeferralScope`. When a scope ends it passes its messages to its
parent, and the outermost one dispatches them. A scope that fails passes on only the messages of committed transactions.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable, Container, Sequence
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from stampbus._internal.fork import call_after_fork
from stampbus._internal.formatting import format_error
from stampbus.concurrency.context import attach_to_stack, create_stack_variable
from stampbus.concurrency.greenlet_bridge import raise_if_cancelled, run_shielded
from stampbus.envelope import Envelope
from stampbus.errors import DeferredDispatchError, HandlerFailedError, Undelivered
from stampbus.handlers.batch import convert_to_exception
from stampbus.middleware import Middleware, Next
from stampbus.stamps import DispatchAfterCurrentBusStamp, ReceivedStamp, TransportMessageIdStamp

logger = logging.getLogger("stampbus")

T = TypeVar("T")


class Dispatcher(Protocol):
    """The bus that deferred a message. The outermost dispatch may belong to another app."""

    def dispatch(self, envelope: Envelope[Any]) -> Envelope[Any]:
        """Dispatch `envelope` from the start of its bus."""

    def validate_sendable(self, envelope: Envelope[Any]) -> None:
        """Raise if `envelope` has a route but could never be sent."""

    def is_routed(self, envelope: Envelope[Any]) -> bool:
        """Return whether dispatching `envelope` only sends it, and calls no handler."""

    def has_sql_route(self, envelope: Envelope[Any]) -> bool:
        """Return whether the configuration allows `envelope` to join a transaction. This does no I/O."""

    def send_in_transaction(self, envelope: Envelope[Any]) -> Envelope[Any] | None:
        """Send to the transports that can join the current transaction. Return what remains to be dispatched."""

    def queue_in_transaction(self, envelope: Envelope[Any]) -> bool:
        """Queue `envelope` for a worker to dispatch, if the current transaction has a store and a source for that."""


@dataclass(eq=False, slots=True)
class DeferredMessage:
    envelope: Envelope[Any]
    dispatcher: Dispatcher
    context: Context
    """The context of the call that deferred it."""
    is_committed: bool = False

    def call_in_context(self, function: Callable[[Envelope[Any]], T]) -> T:
        return attach_to_stack(self.context).run(function, self.envelope)


class DeferralScope:
    """As a context manager, it fails if its block raises."""

    __slots__ = ("_token", "has_failed", "is_committed", "is_open", "messages", "parent")

    def __init__(self, parent: DeferralScope | None) -> None:
        self.parent = parent
        self.messages: list[DeferredMessage] = []
        self.is_open = True
        self.has_failed = self.is_committed = False
        self._token = _current_scope.set(self)

    def __enter__(self) -> DeferralScope:
        return self

    def __exit__(self, error_class: object, error: object, traceback: object) -> None:
        # The parent has ended already if this thread has outlived a cancelled `adispatch`.
        if messages := self.close(has_failed=error_class is not None):
            _log_undelivered(_dispatch_shielded(messages))

    def remove(self, messages: Container[DeferredMessage]) -> None:
        with _lock:
            self.messages = [message for message in self.messages if message not in messages]

    def close(self, *, has_failed: bool) -> Sequence[DeferredMessage]:
        """Return the messages that are due, because no enclosing scope is open."""
        _current_scope.reset(self._token)
        self.has_failed, self.is_open = has_failed, False
        if not self.messages:
            return ()
        with _lock:
            messages, self.messages = self.messages, []
            return _enqueue(self, messages)


_current_scope: ContextVar[DeferralScope | None] = create_stack_variable("stampbus.deferral_scope")
_lock = threading.RLock()


def get_open_scope() -> DeferralScope | None:
    """A task can outlive the scopes that it was started in."""
    scope = _current_scope.get()
    while scope and not scope.is_open:
        scope = scope.parent
    return scope


def call_in_scope(parent: DeferralScope | None, function: Callable[[Any], T], argument: object) -> T:
    """Drop what `function` defers if it raises. Without a `parent`, there is no dispatch to defer to."""
    if parent is None:
        return function(argument)
    scope, error_class = DeferralScope(parent), None
    try:  # Not `with`, which makes the interpreter call two methods through C, once for every handler call.
        return function(argument)
    except BaseException as error:
        error_class = type(error)
        raise
    finally:
        scope.__exit__(error_class, None, None)


def create_deferral_middleware(dispatcher: Dispatcher) -> Middleware:
    def defer_or_dispatch(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        parent = get_open_scope()
        if envelope.last(DispatchAfterCurrentBusStamp):
            envelope = envelope.without_all(DispatchAfterCurrentBusStamp)
            if parent:
                dispatcher.validate_sendable(envelope)
                if not _enqueue(parent, [DeferredMessage(envelope, dispatcher, copy_context())]):
                    return envelope
            raise_if_cancelled()

        scope = DeferralScope(parent)
        try:
            envelope = call_next(envelope)
        except HandlerFailedError as error:
            # The remaining messages are from handlers that succeeded, and that will not run again.
            if messages := scope.close(has_failed=False):
                error.undelivered = _dispatch_after(envelope, messages)
            raise
        except BaseException as error:
            # A cancellation does not undo a finished handler. A middleware that raises may have rolled back.
            messages = scope.close(has_failed=isinstance(error, Exception))
            if messages and not isinstance(error, GeneratorExit):
                _log_undelivered(_dispatch_after(envelope, messages))
            raise
        if (messages := scope.close(has_failed=False)) and (undelivered := _dispatch_after(envelope, messages)):
            raise DeferredDispatchError(envelope, undelivered) from undelivered[0].error
        return envelope

    return defer_or_dispatch


def _enqueue(scope: DeferralScope | None, messages: list[DeferredMessage]) -> list[DeferredMessage]:
    """Add `messages` to the innermost open scope, starting at `scope`. Return them if there is none."""
    with _lock:
        while scope and messages:
            # `close` clears `is_open` and then reads `messages` without the lock, so add first and check second.
            scope.messages += messages
            if scope.is_open:
                return []
            del scope.messages[-len(messages) :]
            for message in messages:
                message.is_committed |= scope.is_committed
            messages = [message for message in messages if message.is_committed or not scope.has_failed]
            scope = scope.parent
    return messages


def _dispatch_after(envelope: Envelope[Any], messages: Sequence[DeferredMessage]) -> list[Undelivered]:
    if not (envelope.last(ReceivedStamp) and envelope.last(TransportMessageIdStamp)):
        return _dispatch_shielded(messages)
    # A worker queues what is undelivered, and its `handler_timeout` must reach the handlers of deferred messages.
    pending, undelivered = deque(messages), list[Undelivered]()
    while pending:
        try:
            _dispatch_all(pending, undelivered)
        except BaseException as error:
            undelivered.append(Undelivered(pending.popleft().envelope, convert_to_exception(error)))
    return undelivered


def _dispatch_shielded(messages: Sequence[DeferredMessage]) -> list[Undelivered]:
    """If Ctrl-C or SystemExit interrupts this, the routed messages are still sent, and the others are logged."""
    pending, undelivered = deque(messages), list[Undelivered]()

    def dispatch_pending() -> None:
        try:
            _dispatch_all(pending, undelivered)
        except BaseException as error:
            for message in [message for message in pending if not message.dispatcher.is_routed(message.envelope)]:
                pending.remove(message)
                undelivered.append(Undelivered(message.envelope, convert_to_exception(error)))
            _dispatch_all(pending, undelivered)
            raise

    try:
        run_shielded(dispatch_pending)
    except BaseException:
        _log_undelivered(undelivered)
        raise
    return undelivered


def _dispatch_all(pending: deque[DeferredMessage], undelivered: list[Undelivered]) -> None:
    """First in, first out. A message that is interrupted by a BaseException stays at the front of `pending`."""
    while pending:
        message, scope = pending[0], DeferralScope(None)
        try:
            message.call_in_context(message.dispatcher.dispatch)
        except Exception as error:
            # A middleware may propagate the error of another dispatch.
            if isinstance(error, HandlerFailedError) and error.envelope.message is message.envelope.message:
                message.envelope = error.envelope
            undelivered.append(Undelivered(message.envelope, error))
        finally:
            pending += scope.close(has_failed=False)
        pending.popleft()


def _log_undelivered(undelivered: Sequence[Undelivered]) -> None:
    """For a dispatch that raises another error, or whose caller has been cancelled."""
    for envelope, error in undelivered:
        logger.error(
            "The deferred %s failed: %s", type(envelope.message).__qualname__, format_error(error), exc_info=error
        )


@call_after_fork
def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
