"""Decides, after an attempt or a crash, whether a message is settled, retried or sent to the failure transport."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from stampbus._internal.identifiers import generate_id
from stampbus.claim_check.uploads import get_step_uploads, write_uploads
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.envelope import Envelope
from stampbus.errors import (
    DecodeError,
    DeferredDispatchError,
    HandlerFailedError,
    StampbusError,
    Undelivered,
    UnknownTypeError,
    WorkerCrashedError,
)
from stampbus.middleware.deferred_dispatcher import create_deferred_frame
from stampbus.retry import MultiplierRetryStrategy, get_retry_delay, is_recoverable
from stampbus.sending.sender import encode_frame
from stampbus.serialization.error_records import create_error_record, format_traceback
from stampbus.serialization.frame import get_timestamp
from stampbus.stamps import HandledStamp, MessageIdStamp, RedeliveryStamp
from stampbus.worker.attempt import Attempt, Republish
from stampbus.worker.crash_recovery import was_running
from stampbus.worker.jobs.workflows import keep_results
from stampbus.worker.key_outcomes import NotInKeyedQueueError
from stampbus.worker.unique_lock import KeyLockedError, keep_key_for_retry, release_key, requeue_locked
from stampbus.worker.unknown_messages import requeue_unknown

logger = logging.getLogger("stampbus")


def plan_republishes(attempt: Attempt, error: BaseException | None) -> Sequence[Republish]:
    """End `attempt`, and return the copies that must be sent before its delivery is settled."""
    if error is not None and isinstance(error, KeyLockedError):
        return [requeue_locked(attempt)]
    if error is not None and isinstance(error, NotInKeyedQueueError):
        return [Republish(attempt.endpoint, attempt.frame, is_requeue=True)]
    if attempt.end_span:
        attempt.end_span(error)
    if error is not None:
        republishes = _plan_after_error(attempt, error)
        if attempt.workflow_run and attempt.workflow_run.is_skipped:
            # A cancelled job is not retried. What its finished handlers deferred is still sent.
            release_key(attempt)
            return [copy for copy in republishes if copy.frame.header["id"] != attempt.frame.header["id"]]
        return republishes
    header = attempt.frame.header
    if "unique" in header:
        release_key(attempt)
    if "relay_to" in header:
        return [Republish(attempt.runtime.endpoints[header["relay_to"]], attempt.frame.for_relay())]
    return ()


def _plan_after_error(original: Attempt, error: BaseException) -> list[Republish]:
    # Whatever the error, this message has run without crashing its worker.
    attempt = replace(original, frame=original.frame.without_crashes())
    if attempt.envelope is None:
        if isinstance(error, UnknownTypeError):
            return [requeue_unknown(attempt, error) or _plan_failure(attempt, error)]
        # A bad release can also fail to decode valid bodies.
        is_final = isinstance(error, DecodeError) and (attempt.decode_error or not attempt.is_circuit_open)
        return [_plan_failure(attempt, error) if is_final else _plan_retry_or_failure(attempt, error)]
    if not isinstance(error, HandlerFailedError | DeferredDispatchError) or not _belongs_to_attempt(
        error.envelope, attempt
    ):
        return [_plan_retry_or_failure(attempt, error)]

    try:
        republishes = [requeue_deferred(attempt, undelivered) for undelivered in error.undelivered]
    except StampbusError:
        # A deferred message cannot be stored. Running its handler again is the only way not to lose it.
        return [_plan_retry_or_failure(attempt, error)]
    if isinstance(error, HandlerFailedError) or attempt.is_waiting_for_batch:
        record_handled(attempt, error.envelope)
        republishes.append(_plan_retry_or_failure(attempt, error))
    else:
        original.handled_envelope = error.envelope
        release_key(attempt)
    return republishes


def plan_crash_recovery(attempt: Attempt, isolation_threshold: int) -> Republish:
    """A worker crashed holding this message, among others. That counts as an attempt only if it ran in isolation."""
    if attempt.decode_error:
        return _plan_failure(attempt, attempt.decode_error)
    header = attempt.frame.header
    if header.get("suspect") and was_running(attempt):
        return _plan_retry_or_failure(
            attempt, WorkerCrashedError("The worker died while it was handling only this message")
        )
    crashes = header.get("crashes", 0) + 1
    return Republish(
        attempt.endpoint,
        attempt.frame.replace_headers(crashes=crashes, suspect=header.get("suspect") or crashes >= isolation_threshold),
    )


def plan_attributed_crash(attempt: Attempt, error: WorkerCrashedError) -> Sequence[Republish]:
    """The child process that ran only this message has died. The retry is a suspect, so it also runs in a child."""
    return [_plan_retry_or_failure(replace(attempt, frame=attempt.frame.replace_headers(suspect=True)), error)]


def record_handled(attempt: Attempt, envelope: Envelope[Any]) -> None:
    """Make later attempts skip the handlers that have succeeded."""
    if envelope.last(HandledStamp):
        attempt.frame.header["handled"] = [stamp.handler_name for stamp in envelope.all(HandledStamp)]
        if attempt.workflow_run:
            keep_results(attempt.frame.header, envelope)


def _belongs_to_attempt(envelope: Envelope[Any], attempt: Attempt) -> bool:
    """Return False for the envelope of another dispatch, whose error a middleware has propagated."""
    return envelope.last(MessageIdStamp) == MessageIdStamp(attempt.frame.header["id"])


def requeue_deferred(attempt: Attempt, undelivered: Undelivered) -> Republish:
    """Queue a deferred message whose dispatch has failed on this transport, with its own attempt count."""
    envelope = undelivered.envelope
    frame = create_deferred_frame(envelope, attempt.runtime.registry.types, attempt.runtime.config)
    if "trace" in attempt.frame.header:
        frame.header["trace"] = attempt.frame.header["trace"]
    encode_frame(frame, attempt.endpoint)
    if uploads := get_step_uploads(envelope):
        run_blocking(write_uploads, uploads)
    return _plan_retry_or_failure(replace(attempt, frame=frame, envelope=envelope, unique_key=None), undelivered.error)


def _plan_retry_or_failure(attempt: Attempt, error: BaseException) -> Republish:
    attempt_count = attempt.frame.header.get("attempts", 0)
    recoverable_count = min(attempt.frame.header.get("recoverable_attempts", 0), attempt_count)
    try:
        delay = _get_retry_delay(
            attempt, error, attempt_count if is_recoverable(error) else attempt_count - recoverable_count
        )
    except Exception:
        logger.exception("The retry strategy of %r raised, so the message is not retried", attempt.endpoint.name)
        delay = None
    if attempt.is_circuit_open:
        return _plan_uncounted_retry(attempt, error, delay or 0)
    if delay is None:
        return _plan_failure(attempt, error)
    frame = attempt.frame.for_retry(create_error_record(error), delay)
    if is_recoverable(error):
        frame.header["recoverable_attempts"] = recoverable_count + 1
    keep_key_for_retry(attempt, delay)
    return Republish(attempt.endpoint, frame, delay, error, attempt.envelope)


def _plan_uncounted_retry(attempt: Attempt, error: BaseException, delay: float) -> Republish:
    frame = attempt.frame.replace_headers("unknown_since", error=create_error_record(error)).with_due_time(delay)
    keep_key_for_retry(attempt, delay)
    return Republish(attempt.endpoint, frame, delay, error, attempt.envelope)


def _get_retry_delay(attempt: Attempt, error: BaseException, retry_count: int) -> float | None:
    """Ask the retry strategy, with `retry_count` in the envelope's RedeliveryStamp."""
    runtime, name = attempt.runtime, attempt.endpoint.name
    stamps = [RedeliveryStamp(retry_count)] if retry_count else []
    if attempt.envelope:
        envelope = attempt.envelope.without_all(RedeliveryStamp).with_stamps(*stamps)
        return get_retry_delay(runtime.retry_strategies[name], envelope, error)
    # Decoding may be what crashes the worker, and the application's strategy expects a message.
    return get_retry_delay(
        MultiplierRetryStrategy(runtime.config.transports[name].retry), Envelope(None, stamps), error
    )


def _plan_failure(attempt: Attempt, error: BaseException) -> Republish:
    name, runtime = attempt.endpoint.name, attempt.runtime
    frame = attempt.frame.for_failure(
        create_error_record(error),
        {
            "id": generate_id()[:12],
            "transport": name,
            "failed_at": get_timestamp(),
            "traceback": format_traceback(error),
        },
    )
    release_key(attempt)
    failure_endpoint = runtime.endpoints[str(runtime.config.transports[name].failure_transport)]
    return Republish(failure_endpoint, frame, error=error, envelope=attempt.envelope, is_failure=True)
