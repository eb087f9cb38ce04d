"""The first step of a dispatch: encodes the chain and the job of a routed message, and runs an unrouted one's."""

import logging
from dataclasses import dataclass
from typing import Any

from stampbus._internal.identifiers import compute_digest, generate_id
from stampbus.claim_check.uploads import StepUploadsStamp
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.envelope import Envelope
from stampbus.errors import DeferredDispatchError, HandlerFailedError
from stampbus.jobs.groups import GroupCallback
from stampbus.jobs.recorder import GroupRecords, apply_updates, complete_groups, send_callback
from stampbus.jobs.results import encode_error, select_result, split_outcome
from stampbus.jobs.steps import StepEncoder, get_chain_steps, remove_chain_stamps
from stampbus.jobs.stores import JobStores, JobUpdate, get_final_transition
from stampbus.middleware import Next
from stampbus.middleware.correlation import assign_ids
from stampbus.middleware.dispatch_after_current_bus import get_open_scope
from stampbus.sending.destinations import DestinationResolver
from stampbus.serialization.error_records import create_error_record
from stampbus.serialization.frame import Header, Workflow, create_header
from stampbus.serialization.serializer import to_envelope
from stampbus.stamps import (
    ChainStamp,
    CorrelationStamp,
    DispatchAfterCurrentBusStamp,
    DispatchOnFailureStamp,
    FailedMessageStamp,
    JobStamp,
    MessageIdStamp,
    NonSendableStamp,
    ReceivedStamp,
    Stamp,
)
from stampbus.telemetry import get_tracing
from stampbus.transports.base import DEFAULT_RESULT_TTL
from stampbus.transports.jobs.base import JobStatus

logger = logging.getLogger("stampbus")


@dataclass(frozen=True, slots=True)
class SubmissionStamp(NonSendableStamp):
    """Makes a message a job or a member. Unlike a JobStamp, it is on no envelope that a worker receives."""

    job_id: str
    member_index: int | None = None
    result_ttl: float = DEFAULT_RESULT_TTL


_WORKFLOW_STAMPS = frozenset({ChainStamp, DispatchOnFailureStamp, SubmissionStamp})


class WorkflowDispatcher:
    def __init__(self, bus: str, resolver: DestinationResolver, run_pipeline: Next) -> None:
        self.resolver = resolver
        self.stores = JobStores(resolver.config, resolver.endpoints)
        self._bus = bus
        self._run_pipeline = run_pipeline

    def dispatch(self, envelope: Envelope[Any]) -> Envelope[Any]:
        if envelope.has_none_of(_WORKFLOW_STAMPS) or envelope.last(ReceivedStamp):
            return self._run_pipeline(envelope)
        if sent := self._send_if_routed(envelope):
            return sent
        if envelope.last(DispatchAfterCurrentBusStamp) and get_open_scope():
            return self._run_pipeline(envelope)  # It returns here when it is due.
        if tracing := get_tracing():
            return tracing.call_in_span("chain", assign_ids, envelope, self._run_chain)
        return assign_ids(envelope, self._run_chain)

    def create_encoder(self) -> StepEncoder:
        return StepEncoder(self._bus, self.resolver)

    def record_outcome(self, submission: SubmissionStamp, status: JobStatus, value: str, cause: Header) -> None:
        store, result_ttl = self.stores.require_store(submission.job_id), submission.result_ttl
        transition = get_final_transition(status, result_ttl)
        update = JobUpdate(store, submission.job_id, submission.member_index, transition, value)
        self.complete_groups(run_blocking(apply_updates, [update]), cause, result_ttl)

    def complete_groups(self, records: GroupRecords, cause: Header, result_ttl: float) -> None:
        if records:
            run_blocking(complete_groups, records, cause, result_ttl, self._dispatch_callback)

    def _dispatch_callback(self, callback: GroupCallback) -> None:
        if names := callback.step["transports"]:
            send_callback(callback, self.resolver.endpoints, self.resolver.endpoints[names[0]])
        else:
            self._run_pipeline(to_envelope(callback.frame, self.resolver.types))

    def _send_if_routed(self, envelope: Envelope[Any]) -> Envelope[Any] | None:
        encoder = self.create_encoder()
        if not (endpoint := encoder.find_endpoint(envelope)):
            return None
        workflow: Workflow = {}
        if submission := envelope.last(SubmissionStamp):
            workflow["job"] = submission.job_id
            if submission.member_index is not None:
                workflow["member"] = submission.member_index
        if not envelope.last(MessageIdStamp):
            envelope = envelope.with_stamps(MessageIdStamp(generate_id()))
        envelope = encoder.attach_workflow(envelope, workflow, endpoint)
        if submission:
            self.stores.validate_destination(submission.job_id, endpoint.name)
            for step in workflow.get("steps", ()):
                self.stores.validate_destination(submission.job_id, step["transports"][0])
        if encoder.uploads:
            envelope = envelope.with_stamps(StepUploadsStamp(encoder.uploads))
        return self._run_pipeline(envelope)

    def _run_chain(self, first: Envelope[Any]) -> Envelope[Any]:
        """Handle steps until one is routed, which takes the others with it. Return the first step's envelope."""
        steps, submission = get_chain_steps(first), first.last(SubmissionStamp)
        carried_stamps = [stamp for stamp in (submission, first.last(DispatchOnFailureStamp)) if stamp]
        envelope = remove_chain_stamps(first).without_all(SubmissionStamp)
        job_stamps = [JobStamp(submission.job_id, submission.member_index)] if submission else []
        results: list[Envelope[Any]] = []
        deferred_error, is_sent = None, False
        try:
            while not is_sent:
                try:
                    results.append(self._run_pipeline(envelope.with_stamps(*job_stamps)))
                except DeferredDispatchError as error:  # The step itself has succeeded.
                    results.append(error.envelope)
                    deferred_error = error
                if not steps:
                    break
                envelope = self._derive_envelope(steps.pop(0), envelope, "next")
                is_sent = bool(self._send_if_routed(envelope.with_stamps(ChainStamp(*steps), *carried_stamps)))
        except Exception as error:
            self._fail_chain(first, envelope, error)
            if not submission or not isinstance(error, HandlerFailedError):
                raise
            logger.error("The job %s failed: %s", submission.job_id, error, exc_info=error)
            return results[0] if results else error.envelope
        if submission and not is_sent:
            self.record_outcome(submission, *split_outcome(select_result(results[-1])), create_cause(first))
        if deferred_error:
            raise deferred_error
        return results[0]

    def _fail_chain(self, first: Envelope[Any], failed: Envelope[Any], error: Exception) -> None:
        record = create_error_record(error)
        try:
            if stamp := first.last(DispatchOnFailureStamp):
                wire_name = self.resolver.types.get_wire_name(type(failed.message))
                details = FailedMessageStamp(_get_id(failed), wire_name, record["type"], record["message"])
                self.dispatch(self._derive_envelope(Envelope.wrap(stamp.message, details), failed, "on_failure"))
        finally:
            if submission := first.last(SubmissionStamp):
                self.record_outcome(submission, JobStatus.FAILED, encode_error(record), create_cause(first))

    def _derive_envelope(self, step: Envelope[Any], cause: Envelope[Any], role: str) -> Envelope[Any]:
        classes = self.resolver.types.stamps.propagated_classes | {CorrelationStamp}
        stamps: list[Stamp] = [stamp for stamp in cause.all() if type(stamp) in classes and not step.last(type(stamp))]
        if not step.last(MessageIdStamp):
            stamps.append(MessageIdStamp(compute_digest(_get_id(cause), role)))
        return step.with_stamps(*stamps)


def create_cause(envelope: Envelope[Any]) -> Header:
    """Return a header with the correlation id of `envelope`, and the current trace."""
    header = create_header("")
    if stamp := envelope.last(CorrelationStamp):
        header["correlation_id"] = str(stamp.id)
    if tracing := get_tracing():
        tracing.inject_current_context(header)
    return header


def _get_id(envelope: Envelope[Any]) -> str:
    return str(envelope.all(MessageIdStamp)[-1].id)
