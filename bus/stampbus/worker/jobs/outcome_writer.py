"""Stores the outcomes of jobs and members in the background, in batches, until the store confirms them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stampbus.concurrency.backoff import Backoff
from stampbus.jobs.groups import build_completion_update, read_callback
from stampbus.jobs.recorder import apply_updates
from stampbus.jobs.stores import JobUpdate
from stampbus.worker.attempt import Attempt, Republish
from stampbus.worker.background_writer import BackgroundWriter
from stampbus.worker.jobs.workflows import get_cause, plan_step

_MIN_BATCH_INTERVAL_SECONDS = 0.005

SendCopies = Callable[[Sequence[Republish], Callable[[], None]], None]


class _WriteRequest(NamedTuple):
    attempt: Attempt
    update: JobUpdate
    on_stored: Callable[[], None]


def write_now(attempt: Attempt, updates: Sequence[JobUpdate], send: Callable[[Sequence[Republish]], None]) -> None:
    """Write on the caller's thread, without retrying."""

    def send_copies(republishes: Sequence[Republish], on_sent: Callable[[], None]) -> None:
        send(republishes)
        on_sent()

    def write_request(request: _WriteRequest) -> None:
        _write_batch([request], send_copies, write_request)

    for update in updates:
        write_request(_WriteRequest(attempt, update, lambda: None))


class OutcomeWriter:
    def __init__(self, send_copies: SendCopies) -> None:
        self.backoff = Backoff("store the outcomes of jobs")
        self._writer: BackgroundWriter[_WriteRequest] = BackgroundWriter(
            "stampbus-job-outcomes",
            self.backoff,
            lambda batch: _write_batch(batch, send_copies, self._writer.add_request),
            count_bytes=lambda request: len(request.update.value),
            min_interval_seconds=_MIN_BATCH_INTERVAL_SECONDS,
        )

    def submit(self, attempt: Attempt, updates: Sequence[JobUpdate], on_stored: Callable[[], None]) -> None:
        """Write `updates` in order, and call `on_stored` when any group that they complete has sent `on_complete`."""
        if not updates:
            return on_stored()
        if len(updates) > 1:
            on_stored = partial(self.submit, attempt, updates[1:], on_stored)
        return self._writer.add_request(_WriteRequest(attempt, updates[0], on_stored))

    def close(self) -> None:
        self._writer.close()


def _write_batch(
    batch: Sequence[_WriteRequest], send_copies: SendCopies, add_request: Callable[[_WriteRequest], None]
) -> None:
    """The last member of a complete group stays unsettled until `on_complete` is sent, so a crash repeats the send."""
    completions: dict[int, tuple[list[Republish], _WriteRequest]] = {}
    for (store, group_id), record in apply_updates(request.update for request in batch).items():
        index = max(index for index, request in enumerate(batch) if request.update.job_id == group_id)
        attempt, _, on_stored = batch[index]
        callback = read_callback(store, group_id, record, get_cause(attempt))
        update = build_completion_update(store, group_id, record, attempt.endpoint.spec.options.result_ttl)
        completions[index] = (
            plan_step(attempt, *callback) if callback else [],
            _WriteRequest(attempt, update, on_stored),
        )
    for index, request in enumerate(batch):
        if index in completions:
            send_copies(completions[index][0], partial(add_request, completions[index][1]))
        else:
            request.on_stored()
