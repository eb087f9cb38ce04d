"""The deadline of the current operation. It is a context variable, because the driver's hooks take no argument."""

import math
import time
from contextvars import ContextVar

_deadline: ContextVar[float] = ContextVar("stampbus_sql_deadline")


class Deadline:
    """Not a generator, whose finalizer could reset a later deadline if a KeyboardInterrupt left it suspended."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def __enter__(self) -> None:
        self._token = _deadline.set(time.monotonic() + self._timeout)

    def __exit__(self, *_: object) -> None:
        _deadline.reset(self._token)


def get_remaining_seconds() -> float:
    return max(0.0, _deadline.get(math.inf) - time.monotonic())
