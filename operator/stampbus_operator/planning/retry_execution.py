"""The record that makes a FailedMessageRetry run once.

It is stored in an annotation, because a restore drops `status` and resets `creationTimestamp`.
"""

from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json


class Result(BaseModel):
    phase: Literal["Succeeded", "Failed"]
    matched: int | None = None
    processed: int = 0
    error: str | None = None


class Execution(BaseModel):
    name: str
    """The resource's name. A copy under another name is a new action."""
    cutoff: AwareDatetime
    """Later failures are never selected."""
    result: Result | None = None


def load_execution(body: Json) -> Execution:
    """Return the recorded execution or a new one. A final status takes precedence over the recorded result."""
    metadata, status = body["metadata"], body.get("status", {})
    # A creationTimestamp is truncated to seconds.
    created_at = datetime.fromisoformat(metadata["creationTimestamp"]) + timedelta(seconds=1)
    execution = Execution(name=metadata["name"], cutoff=created_at)
    if (annotation := _get_annotation(body)) is not None:
        try:
            recorded = Execution.model_validate_json(annotation)
        except ValidationError:
            execution.result = Result(phase="Failed", error=f"the annotation {names.EXECUTION} is invalid")
        else:
            if recorded.name == execution.name:
                execution = recorded.model_copy(update={"cutoff": min(recorded.cutoff, created_at)})
    if _has_final_status(body):
        errors = (entry.get("message") for entry in status.get("conditions", ()) if entry["status"] == "False")
        execution.result = Result.model_validate({**status, "error": next(errors, None)})
    return execution


def is_recorded(body: Json, execution: Execution) -> bool:
    return _get_annotation(body) == execution.model_dump_json()


def is_finished(body: Json) -> bool:
    """Whether both the status and the annotation have the result."""
    return _has_final_status(body) and is_recorded(body, load_execution(body))


def _has_final_status(body: Json) -> bool:
    return body.get("status", {}).get("phase") in ("Succeeded", "Failed")


def _get_annotation(body: Json) -> str | None:
    annotations: dict[str, str] = body["metadata"].get("annotations") or {}
    return annotations.get(names.EXECUTION)
