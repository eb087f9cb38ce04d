"""Resets per-process state in a forked child, which inherits locks and sockets but none of the threads."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_callbacks_by_owner: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def call_after_fork(callback: Callable[[], None]) -> Callable[[], None]:
    """Decorate a module's function, to call it in every forked child."""
    register_fork_reset(callback, lambda function: function())
    return callback


def register_fork_reset(owner: T, reset: Callable[[T], object]) -> None:
    """Call `reset(owner)` in every forked child. `owner` is referenced weakly, so pass an unbound method."""
    _callbacks_by_owner[owner] = reset


def exit_forked_child(request: SystemExit) -> NoReturn:
    """Exit with the status of `request`, without unwinding the stack that the child shares with its parent."""
    has_message = not isinstance(request.code, int | None)
    with suppress(AttributeError, OSError, ValueError):
        if has_message:
            sys.stderr.write(f"{request.code}\n")
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(request.code if isinstance(request.code, int) else int(has_message))


def _run_callbacks() -> None:
    for owner, reset in list(_callbacks_by_owner.items()):
        reset(owner)


os.register_at_fork(after_in_child=_run_callbacks)
