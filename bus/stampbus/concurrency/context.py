"""The context variables of the dispatch in progress."""

from contextvars import Context, ContextVar
from typing import Any

from stampbus._internal.fork import call_after_fork

current_ids: ContextVar[tuple[str | None, str | None]] = ContextVar("stampbus.ids", default=(None, None))
"""The correlation id and the message id."""

_stack_variables: list[ContextVar[Any]] = []


def create_stack_variable(name: str) -> ContextVar[Any]:
    """Return a variable that refers to a call further up the stack, such as an open transaction.

    Its value is None by default and in a forked child, and it does not follow a deferred message.
    """
    _stack_variables.append(ContextVar(name, default=None))
    return _stack_variables[-1]


def attach_to_stack(captured: Context) -> Context:
    """Return a copy of `captured` in which the stack variables have the caller's values."""
    context = captured.copy()
    for variable in _stack_variables:
        context.run(variable.set, variable.get())
    return context


@call_after_fork
def _reset_after_fork() -> None:
    for variable in _stack_variables:
        variable.set(None)
