"""A marker in the broker that shows that an isolated message was running when its worker crashed.

Without it, an isolated message that was only buffered would lose an attempt for another message's crash.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stampbus._internal.identifiers import compute_digest
from stampbus.errors import TransportError
from stampbus.transports import SupportsCrashMarkers, SupportsStore
from stampbus.transports.store import Store, read_value
from stampbus.worker.attempt import Attempt

_MARKER_TTL_SECONDS = 24 * 3600
_RUNNING = "1"


@contextmanager
def mark_running(attempt: Attempt) -> Iterator[None]:
    _update_marker(attempt, "", _RUNNING)
    yield
    _update_marker(attempt, _RUNNING, "")


def was_running(attempt: Attempt) -> bool:
    """Return True if it is unknown, or a message that crashes its workers could be redelivered indefinitely."""
    try:
        return not (store := _get_marker_store(attempt)) or read_value(store, _build_key(attempt)).value == _RUNNING
    except TransportError:
        return True


def _update_marker(attempt: Attempt, expected: str, new: str) -> None:
    with suppress(TransportError):
        if store := _get_marker_store(attempt):
            store.compare_and_set(_build_key(attempt), expected, new, _MARKER_TTL_SECONDS)


def _get_marker_store(attempt: Attempt) -> Store | None:
    transport = attempt.endpoint.transport
    if isinstance(transport, SupportsStore):
        return transport.store
    return transport.crash_markers if isinstance(transport, SupportsCrashMarkers) else None


def _build_key(attempt: Attempt) -> str:
    header = attempt.frame.header
    copy_identity = header["id"], header.get("crashes"), header.get("due_at")
    return f"running:{compute_digest(attempt.endpoint.spec.options.queue_name, *copy_identity)}"
