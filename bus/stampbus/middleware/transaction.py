"""Wraps the rest of a bus in one database transaction."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from stampbus._internal.formatting import format_error
from stampbus.concurrency.attempt_state import AttemptState, current_caller
from stampbus.concurrency.greenlet_bridge import raise_if_cancelled, run_shielded
from stampbus.envelope import Envelope
from stampbus.errors import HandlerFailedError
from stampbus.middleware import Middleware, Next
from stampbus.middleware.dispatch_after_current_bus import DeferralScope, get_open_scope
from stampbus.middleware.follow_ups import current_follow_up_store
from stampbus.middleware.session_scope import Transaction, current_transaction, get_if_open
from stampbus.middleware.sessions import adapt_session, resolve_session_factory
from stampbus.middleware.sessions.base import SessionAdapter, SessionFactory
from stampbus.stamps import HandledStamp, NonSendableStamp, ReceivedStamp

logger = logging.getLogger("stampbus")

T = TypeVar("T")

TRANSACTION_NAMES = ("transaction", "doctrine_transaction")


@dataclass(frozen=True, slots=True)
class InTransactionStamp(NonSendableStamp):
    """Marks a deferred message that is dispatched before the commit, and so may only join the transaction."""


def create_transaction_middleware(configured_factory: SessionFactory | None) -> Middleware:
    session_factory = resolve_session_factory(configured_factory)

    def wrap_in_transaction(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        def bind_session(adapter: SessionAdapter) -> Transaction:
            return Transaction(current_transaction, adapter, session_factory, outer)

        def run_in_savepoint(adapter: SessionAdapter) -> Envelope[Any]:
            savepoint = nullcontext() if envelope.last(InTransactionStamp) else adapter.open_savepoint()
            with _open_scope(parent_scope), savepoint, bind_session(adapter):
                return call_next(envelope)

        def run_in_transaction(adapter: SessionAdapter) -> Envelope[Any]:
            with _open_scope(parent_scope) as scope, adapter.open_transaction() as commit:
                with bind_session(adapter):
                    result = call_next(envelope)
                if scope and scope.messages:
                    _send_deferred(adapter, scope, bind_session)
                    if (store := current_follow_up_store.get()) and store.adapter is adapter:
                        with bind_session(adapter):
                            _queue_deferred(scope)
                _commit(commit, scope, envelope)
                return result

        outer, parent_scope = get_if_open(current_transaction.get()), get_open_scope()
        try:
            if outer and outer.factory is session_factory:
                return outer.run_exclusively(partial(_run_on_session_thread, run_in_savepoint))
            return _run_on_session_thread(run_in_transaction, adapt_session(session_factory()))
        except HandlerFailedError as error:
            # The rollback undid every handler's changes, so all of them must run again.
            error.envelope = error.envelope.without_all(HandledStamp).with_stamps(*envelope.all(HandledStamp))
            raise

    return wrap_in_transaction


def _run_on_session_thread(function: Callable[[SessionAdapter], T], adapter: SessionAdapter) -> T:
    return adapter.run_on_session_thread(partial(function, adapter))


def _open_scope(parent: DeferralScope | None) -> AbstractContextManager[DeferralScope | None]:
    return DeferralScope(parent) if parent else nullcontext()


def _send_deferred(
    adapter: SessionAdapter, scope: DeferralScope, bind_session: Callable[[SessionAdapter], Transaction]
) -> None:
    """Write the deferred messages that can join the transaction, and leave the others in `scope`."""
    messages = [
        message
        for message in scope.messages
        if not message.is_committed and message.dispatcher.has_sql_route(message.envelope)
    ]
    # An error in the application's own changes must not be caught below.
    if not messages or not adapter.flush():
        return
    sent_messages = set()
    for message in messages:
        try:
            with DeferralScope(scope), adapter.open_savepoint(is_internal=True), bind_session(adapter):
                remainder = message.call_in_context(message.dispatcher.send_in_transaction)
        except Exception as error:
            name = type(message.envelope.message).__qualname__
            logger.warning("The deferred %s is dispatched after the commit, not in it: %s", name, format_error(error))
            continue
        if remainder:
            message.envelope = remainder
        else:
            sent_messages.add(message)
    scope.remove(sent_messages)


def _queue_deferred(scope: DeferralScope) -> None:
    """Under the inbox, a repeat runs no handler, so nothing that one has deferred may wait in memory."""
    pending_messages = [message for message in scope.messages if not message.is_committed]
    scope.remove(
        {message for message in pending_messages if message.call_in_context(message.dispatcher.queue_in_transaction)}
    )


def _commit(commit: Callable[[], None], scope: DeferralScope | None, envelope: Envelope[Any]) -> None:
    def commit_scope() -> None:
        commit()
        if scope:
            scope.is_committed = True

    raise_if_cancelled()
    if isinstance(attempt := current_caller.get(), AttemptState) and envelope.last(ReceivedStamp):
        attempt.restart_timeout()  # A timeout cannot stop the commit, and would retry a committed message.
    run_shielded(commit_scope)
