"""Defers callbacks until a connection commits, so that an in-memory queue behaves like a table."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import sqlalchemy as sa


class _PendingCallbacks:
    def __init__(self, connection: sa.Connection) -> None:
        self.callbacks: list[Callable[[], object]] = []
        # The callback count when each savepoint began. It is 0 for one that began before this object existed.
        self._savepoint_counts: list[int] = []
        for event in ("commit", "rollback", "savepoint", "release_savepoint", "rollback_savepoint"):
            sa.event.listen(connection, event, getattr(self, f"_on_{event}"))

    def _on_commit(self, *_: object) -> None:
        for callback in self.callbacks:
            callback()
        self._on_rollback()

    def _on_rollback(self, *_: object) -> None:
        self.callbacks, self._savepoint_counts = [], []

    def _on_savepoint(self, *_: object) -> None:
        self._savepoint_counts.append(len(self.callbacks))

    def _on_release_savepoint(self, *_: object) -> None:
        del self._savepoint_counts[-1:]

    def _on_rollback_savepoint(self, *_: object) -> None:
        del self.callbacks[self._savepoint_counts.pop() if self._savepoint_counts else 0 :]


_pending: WeakKeyDictionary[sa.Connection, _PendingCallbacks] = WeakKeyDictionary()


def call_on_commit(connection: sa.Connection, callback: Callable[[], object]) -> None:
    if connection not in _pending:
        _pending[connection] = _PendingCallbacks(connection)
    _pending[connection].callbacks.append(callback)
