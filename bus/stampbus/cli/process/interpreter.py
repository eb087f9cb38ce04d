"""Interpreter settings that speed up a worker."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from stampbus.transports.base import BATCH_COUNT

_OBJECTS_PER_HANDLER = 70


@contextmanager
def freeze_imported_objects() -> Iterator[None]:
    """Exclude all objects that exist at the end of the block from later garbage collections, also at exit."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def tune_interpreter(concurrency: int) -> None:
    # Fetching and settling need the GIL back after each system call, and by default each would wait 5 ms for it.
    # Every waiting thread requests it at this interval, so many threads need a longer one.
    sys.setswitchinterval(min(0.0005 * concurrency, 0.005))
    # The objects of the messages in flight are not garbage, but would trigger one collection after another.
    if threshold := gc.get_threshold()[0]:
        gc.set_threshold(max(threshold, 2 * BATCH_COUNT, _OBJECTS_PER_HANDLER * concurrency))
