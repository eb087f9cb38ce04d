"""Pure functions that interpret a pod's status."""

import json
import os
from contextlib import suppress

from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json

_STARTING = {"ContainerCreating", "PodInitializing"}


def is_running(pod: Json) -> bool:
    return bool(pod["status"].get("phase") == "Running")


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def is_ready(pod: Json) -> bool:
    return any(
        (condition["type"], condition["status"]) == ("Ready", "True")
        for condition in pod["status"].get("conditions", ())
    )


def is_terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def get_worker_address(pod: Json) -> str | None:
    """Return the pod's IP once the worker's container runs. A worker can be busy before it is ready."""
    is_worker_running = any(
        container["name"] == names.CONTAINER and "running" in container["state"]
        for container in _get_container_statuses(pod)
    )
    return pod["status"].get("podIP") if is_worker_running else None


def get_start_failure(pod: Json) -> ConditionFailure | None:
    name = pod["metadata"]["name"]
    for condition in pod["status"].get("conditions", ()):
        if condition.get("reason") == "Unschedulable":
            return ConditionFailure("PodsCannotStart", f"{name} cannot be scheduled: {condition.get('message', '')}")
    for container in _get_container_statuses(pod):
        waiting = container["state"].get("waiting")
        if termination := _get_failed_termination(container):
            if termination.get("reason") == "OOMKilled":
                return ConditionFailure("OutOfMemory", f"{name}: {container['name']} exceeded its memory limit")
            message = _get_termination_message(termination)
            cause = f"exited with code {termination['exitCode']} ({termination.get('reason', 'Error')}): {message}"
            return ConditionFailure("PodsCannotStart", f"{name} {cause}")
        if waiting and waiting.get("reason") not in _STARTING:
            return ConditionFailure("PodsCannotStart", f"{name}: {waiting.get('reason')}: {waiting.get('message', '')}")
    return None


def get_config_error(pod: Json, started_after: str) -> str | None:
    """Return the message of a worker that exited with EX_CONFIG and started after `started_after`."""
    for termination in filter(None, map(_get_failed_termination, _get_container_statuses(pod))):
        if termination["exitCode"] == os.EX_CONFIG and (termination.get("startedAt") or "") > started_after:
            return _get_termination_message(termination)
    return None


def _get_container_statuses(pod: Json) -> list[Json]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _get_failed_termination(container: Json) -> Json | None:
    """Return the last failed termination of a container that has not started."""
    termination = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
    return termination if termination and termination["exitCode"] and not container.get("started") else None


def _get_termination_message(termination: Json) -> str:
    last_line = termination.get("message", "").strip().rpartition("\n")[2]
    with suppress(ValueError, TypeError, KeyError):
        last_line = str(json.loads(last_line)["message"])
    return formatting.format_line(last_line, 500)
