"""What an attempt means for its job, group and chain: whether it starts, and what precedes its settlement."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stampbus._internal.identifiers import compute_digest
from stampbus.concurrency.attempt_state import suspend_timeout
from stampbus.envelope import Envelope
from stampbus.errors import DecodeError, EncodeError, RecoverableError, TransportError
from stampbus.jobs.results import encode_error, encode_outcome, get_result_error, select_result
from stampbus.jobs.steps import (
    build_step_frame,
    decode_step,
    iterate_claim_keys,
    list_unsent_steps,
    select_endpoints,
)
from stampbus.jobs.stores import REQUEUE, JobUpdate, get_final_transition
from stampbus.serialization.frame import ErrorRecord, Frame, Header, Step, Workflow
from stampbus.stamps import FailedMessageStamp, HandledStamp, JobStamp, Stamp, WorkflowStamp
from stampbus.telemetry import get_tracing
from stampbus.transports.jobs.base import JobStatus, Transition
from stampbus.worker.attempt import Attempt, Republish
from stampbus.worker.claimed_bodies import is_body_released
from stampbus.worker.jobs.tracker import WorkflowRun

logger = logging.getLogger("stampbus")

_OUTAGE_DELAY_MILLISECONDS = 1000


@dataclass(slots=True)
class WorkflowOutcome:
    """In this order: `republishes` are sent, `updates` are stored, and the delivery is settled."""

    attempt: Attempt
    republishes: list[Republish]
    updates: list[JobUpdate] = field(default_factory=list)
    unused_claim_keys: Sequence[str] = ()


def begin_workflow(attempt: Attempt, run: WorkflowRun) -> list[Stamp] | None:
    """Return the stamps for the envelope, or None if the message must not be handled."""
    header = attempt.frame.header
    workflow = header["workflow"]
    if "deferred" in header:
        return [WorkflowStamp(workflow)]
    if steps := workflow.get("steps"):
        decode_step(steps[0])
    if tracing := get_tracing():
        run.cause = header.copy()
        tracing.inject_current_context(run.cause)
    if "job" not in workflow:
        return []
    job_id, index = workflow["job"], workflow.get("member")
    if "claim" in header and index is None and is_body_released(attempt):
        return None  # Starting would make a FAILED job RUNNING, and no outcome would follow.
    store = attempt.runtime.job_stores.require_store(job_id)
    run.store, run.job_id = store, job_id
    try:
        with suspend_timeout():
            if index is None:
                may_start = run.tracker.start_job(run, store, workflow)
            else:
                may_start = run.tracker.may_start_member(store, job_id)
    except TransportError as error:
        raise RecoverableError(error.reason, delay=_OUTAGE_DELAY_MILLISECONDS) from error
    run.is_skipped = not may_start
    return [JobStamp(job_id, index)] if may_start else None


def keep_results(header: Header, envelope: Envelope[Any]) -> None:
    """A retry skips the handlers that have succeeded, so the header carries their results."""
    workflow = header["workflow"]
    if "job" in workflow and not workflow.get("steps"):
        stamps = [stamp for stamp in envelope.all(HandledStamp) if stamp.result is not None]
        results = workflow.get("results", {}) | {stamp.handler_name: encode_outcome(stamp.result) for stamp in stamps}
        header["workflow"] = {**workflow, "results": results}


def has_workflow(republishes: Sequence[Republish]) -> bool:
    return any("workflow" in republish.frame.header for republish in republishes)


def plan_workflow(attempt: Attempt, republishes: Sequence[Republish]) -> WorkflowOutcome:
    """`republishes` are the error policy's copies, of this message or of those that its handlers deferred."""
    outcome, header, run = WorkflowOutcome(attempt, list(republishes)), attempt.frame.header, attempt.workflow_run
    is_finished = "deferred" not in header
    for republish in republishes:
        copy_header = republish.frame.header
        is_finished &= copy_header["id"] != header["id"]
        if "workflow" in copy_header and republish.is_failure:
            _plan_failure(outcome, copy_header, copy_header["error"], copy_header["failure"]["id"])
        elif "workflow" in copy_header and "member" not in copy_header["workflow"] and "relay_to" not in header:
            _add_update(outcome, copy_header["workflow"], REQUEUE)
    if not run:
        return outcome
    run.tracker.end_job(run)
    if is_finished and run.is_skipped:
        _add_final_update(outcome, header["workflow"], JobStatus.CANCELLED, "")
        outcome.unused_claim_keys = [*iterate_claim_keys(list_unsent_steps(header["workflow"]))]
    elif is_finished and attempt.handled_envelope:
        _plan_success(outcome, attempt.handled_envelope)
    return outcome


def plan_step(attempt: Attempt, step: Step, frame: Frame) -> list[Republish]:
    """Return the copies that send `step` as `frame`, with the stamps that it inherits from the attempt's message."""
    stamp_types, header = attempt.runtime.registry.types.stamps, frame.header
    if stamp_types.propagated_classes:
        own_names = {wire_stamp["type"] for wire_stamp in header.get("stamps", ())}
        for wire_stamp in attempt.frame.header.get("stamps", ()):
            with suppress(DecodeError):
                is_propagated = type(stamp_types.decode(wire_stamp)) in stamp_types.propagated_classes
                if is_propagated and wire_stamp["type"] not in own_names:
                    header.setdefault("stamps", []).append(wire_stamp)
    endpoints = select_endpoints(step, attempt.runtime.endpoints, attempt.endpoint)
    return [Republish(endpoint, frame, step["delay"]) for endpoint in endpoints]


def get_cause(attempt: Attempt) -> Header:
    return (attempt.workflow_run and attempt.workflow_run.cause) or attempt.frame.header


def _plan_success(outcome: WorkflowOutcome, envelope: Envelope[Any]) -> None:
    attempt = outcome.attempt
    header = attempt.frame.header
    workflow = header["workflow"]
    if steps := workflow.get("steps"):
        frame = build_step_frame(steps[0], compute_digest(header["id"], "next"), get_cause(attempt))
        frame.header["workflow"] = {**workflow, "steps": steps[1:]}
        outcome.republishes += plan_step(attempt, steps[0], frame)
        return
    if "job" in workflow:
        value = _select_kept_result(attempt, envelope) if "results" in workflow else select_result(envelope)
        if error := get_result_error(value):
            logger.error("The job %s failed: %s", workflow["job"], error["message"])
            _plan_failure(outcome, header, error, None)
            return
        _add_final_update(outcome, workflow, JobStatus.SUCCEEDED, value)
    if "on_failure" in workflow:
        outcome.unused_claim_keys = [*iterate_claim_keys(list_unsent_steps(workflow))]


def _select_kept_result(attempt: Attempt, envelope: Envelope[Any]) -> str:
    header = attempt.frame.header.copy()
    keep_results(header, envelope)
    results = header["workflow"]["results"]
    handlers = attempt.runtime.registry.handlers.find(type(envelope.message), attempt.bus_name, attempt.endpoint.name)
    return next((results[handler.name] for handler in handlers if handler.name in results), "")


def _plan_failure(outcome: WorkflowOutcome, header: Header, error: ErrorRecord, failure_id: str | None) -> None:
    attempt, workflow = outcome.attempt, header["workflow"]
    _add_final_update(outcome, workflow, JobStatus.FAILED, encode_error(error))
    if not (step := workflow.get("on_failure")):
        return
    header["workflow"] = {**workflow, "has_failed": True}
    stamp = FailedMessageStamp(
        header["id"], header["type"], error["type"], error["message"], attempt.endpoint.name, failure_id
    )
    try:
        frame = build_step_frame(step, compute_digest(header["id"], "on_failure"), get_cause(attempt))
        frame.header.setdefault("stamps", []).append(attempt.runtime.registry.types.stamps.encode(stamp))
    except (DecodeError, EncodeError) as step_error:
        logger.error("The failure message of %.80r is not valid, and is not sent: %s", header["id"], step_error)
    else:
        outcome.republishes += plan_step(attempt, step, frame)


def _add_final_update(outcome: WorkflowOutcome, workflow: Workflow, status: JobStatus, value: str) -> None:
    result_ttl = outcome.attempt.endpoint.spec.options.result_ttl
    _add_update(outcome, workflow, get_final_transition(status, result_ttl), value)


def _add_update(outcome: WorkflowOutcome, workflow: Workflow, transition: Transition, value: str = "") -> None:
    if "job" in workflow and (store := outcome.attempt.runtime.job_stores.find_store(workflow["job"])):
        outcome.updates.append(JobUpdate(store, workflow["job"], workflow.get("member"), transition, value))
