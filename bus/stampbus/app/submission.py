"""Submits jobs and groups. A record is stored before its messages are sent."""

import threading
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, Protocol

from stampbus.claim_check.uploads import delete_uploads, write_uploads
from stampbus.concurrency.context import current_ids
from stampbus.concurrency.greenlet_bridge import run_blocking, run_shielded, wait_for
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError, StampbusError
from stampbus.jobs.groups import store_callback
from stampbus.jobs.steps import get_chain_steps
from stampbus.jobs.stores import CANCEL, PENDING_TTL
from stampbus.middleware.outbox import Outbox, find_outbox, get_open_transaction
from stampbus.middleware.workflows import SubmissionStamp, WorkflowDispatcher, create_cause
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.serializer import get_delay_seconds
from stampbus.stamps import (
    CorrelationStamp,
    DispatchAfterCurrentBusStamp,
    DuplicateStamp,
    MessageIdStamp,
    ReceivedStamp,
    Stamp,
)
from stampbus.telemetry import get_tracing
from stampbus.transports.base import DEFAULT_RESULT_TTL
from stampbus.transports.jobs.base import JobStatus, JobStore, Transition

_MEMBERS_PER_BATCH = 500
_END: Any = object()


class _Bus(Protocol):
    def dispatch(self, message: Any) -> Envelope[Any]: ...
    def dispatch_many(self, messages: Iterable[object]) -> list[Envelope[Any]]: ...


class Submitter:
    def __init__(self, bus: _Bus, dispatcher: WorkflowDispatcher) -> None:
        self._bus = bus
        self._dispatcher = dispatcher
        self._resolver = dispatcher.resolver

    def submit_job(self, envelope: Envelope[Any]) -> str:
        """Return the job's id. For a duplicate of a job, that is the original's."""
        _validate_stamps(envelope)
        endpoint = self._find_first_endpoint(envelope)
        submission = self._create_record("job", endpoint, _sum_delays(envelope))
        id_stamps = [] if envelope.last(MessageIdStamp) else [MessageIdStamp(submission.job_id)]
        try:
            envelope = self._bus.dispatch(envelope.with_stamps(submission, *id_stamps))
        except BaseException:
            self._cancel_record(submission.job_id)
            raise
        if original_id := self._cancel_if_duplicate(envelope):
            store = self._dispatcher.stores.find_store(original_id) if original_id.startswith("job-") else None
            return original_id if store else submission.job_id
        return submission.job_id

    def submit_group(
        self, messages: Iterable[object] | AsyncIterable[object], stamps: Sequence[Stamp], on_complete: object
    ) -> str:
        if tracing := get_tracing():
            return tracing.call_in_span("submit_group", self._submit_group, messages, stamps, on_complete)
        return self._submit_group(messages, stamps, on_complete)

    def _submit_group(
        self, messages: Iterable[object] | AsyncIterable[object], stamps: Sequence[Stamp], on_complete: object
    ) -> str:
        iterator = _iterate_blocking(messages) if isinstance(messages, AsyncIterable) else iter(messages)
        members: Iterator[Envelope[Any]] = (_validate_stamps(Envelope.wrap(message, *stamps)) for message in iterator)
        if on_complete is not None and any(endpoint.is_external for endpoint in self._resolver.endpoints.values()):
            members = map(self._reject_external_member, members)
        encoder, first = self._dispatcher.create_encoder(), next(members, None)
        endpoint = self._find_first_endpoint(first) if first else None
        step = None if on_complete is None else encoder.encode_step(Envelope.wrap(on_complete), endpoint)
        submission = self._create_record("group", endpoint, _sum_delays(first) if first else 0)
        group_id, store = submission.job_id, self._dispatcher.stores.require_store(submission.job_id)
        try:
            if step:
                run_blocking(write_uploads, encoder.uploads)
                run_blocking(store_callback, store, group_id, step)
            self._send_members(store, submission, first, members)
        except BaseException:
            if self._cancel_record(group_id) and encoder.uploads:
                run_shielded(lambda: run_blocking(delete_uploads, encoder.uploads))
            raise
        return group_id

    def _send_members(
        self, store: JobStore, group: SubmissionStamp, first: Envelope[Any] | None, others: Iterator[Envelope[Any]]
    ) -> None:
        """The group is sealed before its last batch is sent, so that a member's outcome always completes it."""
        group_id, member_count = group.job_id, 0
        correlation_stamp = CorrelationStamp(current_ids.get()[0] or group_id)
        if not first:
            run_blocking(store.seal_group, group_id, 0)
            [record] = run_blocking(store.read_jobs, [group_id])
            cause = create_cause(Envelope(None, [correlation_stamp]))
            self._dispatcher.complete_groups({(store, group_id): record}, cause, group.result_ttl)
        while first:
            batch = []
            for index, member in enumerate([first, *islice(others, _MEMBERS_PER_BATCH - 1)], member_count):
                correlation_stamps = () if member.last(CorrelationStamp) else (correlation_stamp,)
                batch.append(
                    member.with_stamps(SubmissionStamp(group_id, index, group.result_ttl), *correlation_stamps)
                )
            member_count += len(batch)
            if not (first := next(others, None)):
                run_blocking(store.seal_group, group_id, member_count)
            for envelope in self._bus.dispatch_many(batch):
                self._cancel_if_duplicate(envelope)

    def _find_first_endpoint(self, envelope: Envelope[Any]) -> Endpoint | None:
        """Return the transport of the first step that has a route."""
        find_endpoint = self._dispatcher.create_encoder().find_endpoint
        return find_endpoint(envelope) or next(filter(None, map(find_endpoint, get_chain_steps(envelope))), None)

    def _reject_external_member(self, member: Envelope[Any]) -> Envelope[Any]:
        for envelope in (member, *get_chain_steps(member)):
            for endpoint in self._resolver.resolve(envelope).endpoints:
                if endpoint.is_external:
                    raise ConfigError(
                        f"Another service cannot send on_complete, so a member cannot go to {endpoint.name!r}"
                    )
        return member

    def _create_record(self, kind: Literal["job", "group"], endpoint: Endpoint | None, delay: float) -> SubmissionStamp:
        stores, endpoints = self._dispatcher.stores, self._resolver.endpoints
        store_name = stores.select_store_name(endpoint.name if endpoint else None)
        store_endpoint = endpoints[store_name] if store_name else None
        outbox = find_outbox(endpoint, self._resolver, has_own_transaction=False) if endpoint else None
        if store_endpoint:
            _reject_locked_store(store_endpoint)
        job_id = stores.create_id(kind, store_name)
        # The send that follows makes the earlier writes to its server durable.
        is_durable = endpoint is not store_endpoint or outbox is not None
        transition = Transition((JobStatus.UNKNOWN,), JobStatus.QUEUED, PENDING_TTL + delay, is_durable)
        run_blocking(lambda: stores.require_store(job_id).update_jobs(transition, {job_id: ""}))
        if outbox:
            # On a thread, since it may be called on an event loop.
            cancel = partial(self._cancel_record, job_id, "its transaction was rolled back")
            outbox.call_on_rollback(threading.Thread(target=cancel, name="stampbus-job-rollback", daemon=False).start)
        owner = endpoint or store_endpoint
        return SubmissionStamp(job_id, None, owner.spec.options.result_ttl if owner else DEFAULT_RESULT_TTL)

    def _cancel_record(self, job_id: str, reason: str = "its submission failed") -> bool:
        with suppress(StampbusError):
            store = self._dispatcher.stores.require_store(job_id)
            return bool(run_shielded(lambda: run_blocking(store.update_jobs, CANCEL, {job_id: reason})))
        return False

    def _cancel_if_duplicate(self, envelope: Envelope[Any]) -> str | None:
        """Return the id of the original, if `envelope` was dropped as a duplicate."""
        if not (stamp := envelope.last(DuplicateStamp)) or not (submission := envelope.last(SubmissionStamp)):
            return None
        reason = f"it was dropped as a duplicate of the message {stamp.original_id}"
        self._dispatcher.record_outcome(submission, JobStatus.CANCELLED, reason, create_cause(envelope))
        return stamp.original_id


def _sum_delays(envelope: Envelope[Any]) -> float:
    return sum(map(get_delay_seconds, [envelope, *get_chain_steps(envelope)]))


def _validate_stamps(envelope: Envelope[Any]) -> Envelope[Any]:
    if envelope.last(ReceivedStamp):
        raise ConfigError(
            "A job or a group's member cannot have a ReceivedStamp, since it would be handled without an outcome. "
            "Submit envelope.message."
        )
    if envelope.last(DispatchAfterCurrentBusStamp):
        raise ConfigError(
            "A job or a group's member cannot have a DispatchAfterCurrentBusStamp, since it would stay QUEUED if the "
            "message were never sent. Submit it in the handler of a deferred message."
        )
    return envelope


def _reject_locked_store(store_endpoint: Endpoint) -> None:
    transaction = get_open_transaction() if store_endpoint.spec.dsn.scheme == "sqlite" else None
    if transaction and Outbox(store_endpoint, transaction).is_reachable():
        raise ConfigError(
            f"A job or a group cannot be submitted inside a transaction on the SQLite file of {store_endpoint.name!r}, "
            "which admits one writer. Submit it after the commit, or give the transport a `store` in another file."
        )


def _iterate_blocking(messages: AsyncIterable[object]) -> Iterator[object]:
    iterator = aiter(messages)
    while (message := wait_for(anext(iterator, _END))) is not _END:
        yield message
