"""Detects a rollback in a framework that has only a commit hook."""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from stampbus._internal.identifiers import generate_id
from stampbus.errors import StampbusError
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import OutboxConnection
from stampbus.transports.capabilities import SupportsTransactionalWrite

logger = logging.getLogger("stampbus")

_TTL_SECONDS = 86_400


class CommitMarker:
    """A value in the store of an SQL transport, written in the application's transaction.

    A commit hook that is discarded does not prove a rollback: an earlier hook may have raised, or the reply to the
    commit may have been lost. The absence of the value does.
    """

    def __init__(self, endpoint: Endpoint, on_rollback: Callable[[], object]) -> None:
        self._endpoint = endpoint
        self._on_rollback = on_rollback
        self._key = f"commit-marker:{generate_id()}"
        self._deadline = time.time() + _TTL_SECONDS / 2

    def write_value(self, connection: OutboxConnection, value: str = "committed") -> None:
        transport = self._endpoint.transport
        assert isinstance(transport, SupportsTransactionalWrite)
        transport.write_value_within(connection, self._key, value, _TTL_SECONDS)

    def create_commit_hook(self, connection: OutboxConnection) -> Callable[[], None]:
        """Call after `write_value`. The value is checked if the result is garbage-collected without being called."""

        def delete_value() -> None:
            finalizer.detach()
            with suppress(StampbusError):
                self.write_value(connection, "")

        thread = threading.Thread(target=self._check_value, name="stampbus-commit-marker", daemon=False)
        finalizer = weakref.finalize(delete_value, thread.start)
        finalizer.atexit = False
        return delete_value

    def _check_value(self) -> None:
        try:
            # Unlike a read, this waits for a transaction that has written the key and has not ended.
            is_missing = self._endpoint.store.compare_and_set(self._key, "", "rolled back", 1).is_set
        except StampbusError as error:
            logger.warning("Checking whether a transaction was rolled back failed: %s", error)
            return
        if is_missing and time.time() < self._deadline:
            self._on_rollback()
