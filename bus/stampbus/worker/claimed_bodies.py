"""Reads the body that a message's claim check refers to, and deletes it when the message has ended."""

import errno
import logging
from collections.abc import Iterator, Sequence

from stampbus._internal.formatting import format_error
from stampbus._internal.identifiers import compute_digest
from stampbus.claim_check.storage import BodyStorage
from stampbus.concurrency.attempt_state import suspend_timeout
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.errors import ClaimCheckError, RecoverableError, TransportError
from stampbus.serialization.frame import Frame
from stampbus.transports.store import Store, read_value
from stampbus.worker.attempt import Attempt, Republish

logger = logging.getLogger("stampbus")

_TOMBSTONE_TTL_SECONDS = 7 * 24 * 3600
_OUTAGE_DELAY_MILLISECONDS = 5000


def load_claimed_frame(attempt: Attempt) -> Frame | None:
    """Return the frame with its stored body, or None if another copy of the message has succeeded.

    `attempt.frame` keeps the reference, so that retries and failures stay small.
    """
    with suspend_timeout():
        body = run_blocking(_read_body, attempt)
    return None if body is None else Frame(attempt.frame.header, body)


def is_body_released(attempt: Attempt) -> bool:
    """Return whether another copy of the message has ended, and has stored any outcome."""
    with suspend_timeout():
        return run_blocking(_has_tombstone, attempt)


def release_body(attempt: Attempt, republishes: Sequence[Republish]) -> None:
    """Delete the body unless one of `republishes` refers to it. Call after they are confirmed, and before settling.

    The tombstone is written first. It tells a later copy of the message that the object was not lost.
    """
    claim = attempt.frame.header["claim"]
    if any(republish.frame.header.get("claim") == claim for republish in republishes):
        return
    for storage, store in _iterate_storages(attempt):
        if attempt.body_storage not in (None, storage):
            continue
        try:
            run_blocking(store.compare_and_set, _get_tombstone_key(attempt), "", "1", _TOMBSTONE_TTL_SECONDS)
        except TransportError as error:
            logger.warning("The unused object %.80s remains in %s: %s", claim["key"], storage.config.url, error)
        else:
            run_blocking(storage.delete_bodies, [claim["key"]])
        if attempt.body_storage:
            return


def _read_body(attempt: Attempt) -> bytes | None:
    claim, storages = attempt.frame.header["claim"], list(_iterate_storages(attempt))
    if not storages:
        raise ClaimCheckError(
            f"The body is in a claim check, but transports.{attempt.endpoint.name} has no claim_check"
        )
    urls = " or ".join(dict.fromkeys(storage.config.url for storage, _ in storages))
    failure: Exception = ClaimCheckError(f"The body is missing: there is no object {claim['key'][:80]} in {urls}")
    for storage, _ in storages:
        try:
            if (body := storage.read_body(claim)) is not None:
                attempt.body_storage = storage
                return body
        except ClaimCheckError as error:
            failure = error
        except Exception as error:
            failure = _convert_read_error(storage, error)
    if _has_tombstone(attempt):
        return None
    raise failure


def _has_tombstone(attempt: Attempt) -> bool:
    try:
        return any(read_value(store, _get_tombstone_key(attempt)).value for _, store in _iterate_storages(attempt))
    except TransportError as error:
        raise RecoverableError(error.reason, delay=_OUTAGE_DELAY_MILLISECONDS) from error


def _convert_read_error(storage: BodyStorage, error: Exception) -> Exception:
    """An outage postpones the message. A request that the storage rejects counts as an attempt."""
    reason = f"Reading the body from {storage.config.url} failed: {format_error(error)}"
    if isinstance(error, PermissionError) or (isinstance(error, OSError) and error.errno == errno.EINVAL):
        return TransportError(reason)
    return RecoverableError(reason, delay=_OUTAGE_DELAY_MILLISECONDS)


def _iterate_storages(attempt: Attempt) -> Iterator[tuple[BodyStorage, Store]]:
    """Yield the attempt's own storage first. After `move` or `failed retry --to`, the body is in another."""
    runtime = attempt.runtime
    for name in dict.fromkeys([attempt.endpoint.name, *runtime.config.work_transports, *runtime.config.topics]):
        if storage := runtime.endpoints[name].body_storage:
            yield storage, runtime.endpoints[runtime.config.get_store_name(name, "claim_check")].store


def _get_tombstone_key(attempt: Attempt) -> str:
    return f"claim-released:{compute_digest(attempt.frame.header['claim']['key'])}"
