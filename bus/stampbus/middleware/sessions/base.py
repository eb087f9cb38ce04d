"""What transactions, the outbox and the inbox need from a database framework."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from stampbus.middleware.sessions.commit_marker import CommitMarker
from stampbus.transports import OutboxConnection

T = TypeVar("T")

SessionFactory = Callable[[], Any]
"""A `sessionmaker`, an `async_sessionmaker`, or a function that returns a Django connection."""

COMMIT_STATEMENT = re.compile(r"(?:^|;)\s*(?:COMMIT|END)\b", re.IGNORECASE)

_PARAMETER = re.compile(r"(?<![:\w\\]):(\w+)")
_PLACEHOLDERS = {
    "format": "%s",
    "pyformat": "%s",
    "qmark": "?",
    "numeric_dollar": "${}",
    "numeric": ":{}",
    "named": "?",
}


class SessionConnection(OutboxConnection, Protocol):
    def is_autocommit(self) -> bool: ...

    def call_on_commit(self, callback: Callable[[], object]) -> None:
        """A rollback of the transaction, or of the current savepoint, discards `callback`."""


class SessionAdapter(Protocol):
    session: Any
    """The framework's own object."""

    @property
    def is_thread_bound(self) -> bool:
        """Whether only one thread can use the session, which makes a lock unnecessary."""

    def run_on_session_thread(self, function: Callable[[], T]) -> T:
        """Call `function` where it may use the methods below."""

    def open_transaction(self) -> AbstractContextManager[Callable[[], None]]:
        """Yield the function that commits. Leaving the block rolls back whatever is not committed."""

    def open_savepoint(self, *, is_internal: bool = False) -> AbstractContextManager[object]:
        """If the block raises, only its own changes are rolled back. `is_internal` fires no session listeners."""

    def call_after_commit(self, callback: Callable[[], None]) -> None:
        """Call after `open_transaction` has committed. If that was nested in the application's, wait for that too."""

    def flush(self) -> bool:
        """Write the application's pending changes. Return False if the session has no default connection."""

    def call_on_rollback(self, callback: Callable[[], object], marker: CommitMarker | None) -> None:
        """Call `callback` if the next statements are certainly rolled back. If that is unknown, never call it.

        Where the framework reports no rollback, use `marker`, which has the same callback.
        """

    def run_with_connection(self, function: Callable[[SessionConnection], T]) -> T:
        """Call `function` where it may block on the session's connection."""


def bind_parameters(statement: str, parameters: Mapping[str, object], paramstyle: str) -> tuple[str, list[object]]:
    """Convert a statement with `:name` parameters to the positional placeholders of a DBAPI `paramstyle`."""
    converted_statement, names = _convert_placeholders(statement, _PLACEHOLDERS[paramstyle])
    return converted_statement, [parameters[name] for name in names]


@lru_cache(maxsize=256)
def _convert_placeholders(statement: str, placeholder: str) -> tuple[str, list[str]]:
    names: list[str] = []

    def replace_parameter(match: re.Match[str]) -> str:
        names.append(match[1])
        return placeholder.format(len(names))

    escaped_statement = statement.replace("%", "%%") if placeholder == "%s" else statement
    return _PARAMETER.sub(replace_parameter, escaped_statement).replace("\\:", ":"), names
