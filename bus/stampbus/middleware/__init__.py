"""A bus is a chain of middleware. Sending and handling are middleware too."""

from collections.abc import Callable, Sequence
from typing import Any

from stampbus.envelope import Envelope

Next = Callable[[Envelope[Any]], Envelope[Any]]
Middleware = Callable[[Envelope[Any], Next], Envelope[Any]]


def build_chain(steps: Sequence[Middleware | None]) -> Next:
    call_next: Next = lambda envelope: envelope  # noqa: E731
    for middleware in filter(None, reversed(steps)):
        call_next = _bind_next(middleware, call_next)
    return call_next


def _bind_next(middleware: Middleware, call_next: Next) -> Next:
    return lambda envelope: middleware(envelope, call_next)
