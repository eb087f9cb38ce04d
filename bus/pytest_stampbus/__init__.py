"""The pytest plugin. Every pytest run loads it, so it is outside `stampbus`, which only the fixture imports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from stampbus.testing import Harness


@pytest.fixture
def stampbus_harness() -> Iterator[Callable[..., Harness]]:
    """A function that takes the arguments of Harness, and returns one that is entered until the test ends."""
    from stampbus.testing import Harness

    with ExitStack() as exit_stack:
        yield lambda *apps, **options: exit_stack.enter_context(Harness(*apps, **options))
