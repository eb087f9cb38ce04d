"""Writes a status only when it differs, and posts an event only when a condition's reason changes."""

import logging

from stampbus_operator.api import formatting
from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.api.v1alpha1.base import Condition, Status
from stampbus_operator.cluster.client import Api
from stampbus_operator.cluster.kinds import Kind

logger = logging.getLogger(__name__)

_INFORMATIONAL_CONDITIONS = {"Consumed", "RolledOut"}
_ABNORMAL_CONDITIONS = {"Degraded", "KeysBlocked"}
"""These report a problem when they are True."""


def build_condition(
    type: str, condition_failure: ConditionFailure | None, reason: str = "", message: str = ""
) -> Condition:
    """Build a False condition from `failure`, or, if that is None, a True one from `reason` and `message`."""
    if condition_failure:
        return Condition(
            type=type,
            status="False",
            reason=condition_failure.reason,
            message=formatting.format_line(condition_failure.message, 1000),
        )
    return Condition(type=type, status="True", reason=reason or type, message=message)


def get_conditions(body: Json) -> dict[str, Json]:
    return {entry["type"]: entry for entry in body.get("status", {}).get("conditions", ())}


async def write_status(api: Api, kind: Kind, body: Json, status: Status) -> bool:
    """`body` is the version of the resource that `status` describes. Returns whether anything was written."""
    metadata = body["metadata"]
    latest = api.cache.get(kind, metadata["namespace"], metadata["name"])
    if not latest or latest["metadata"]["uid"] != metadata["uid"]:
        return False

    previous_conditions = get_conditions(latest)
    desired = status.to_json() | {"observedGeneration": metadata["generation"]}
    for entry in desired["conditions"]:
        previous = previous_conditions.get(entry["type"], {})
        entry["observedGeneration"] = metadata["generation"]
        entry["lastTransitionTime"] = (
            previous["lastTransitionTime"]
            if previous.get("status") == entry["status"]
            else formatting.format_timestamp()
        )
    if desired == latest.get("status"):
        return False

    await api.set_status(kind, latest, desired)
    recorded_reasons = set()
    for entry in status.conditions:
        previous = previous_conditions.get(entry.type, {})
        warning = (
            entry.status == ("True" if entry.type in _ABNORMAL_CONDITIONS else "False")
            and entry.type not in _INFORMATIONAL_CONDITIONS
        )
        if entry.reason != previous.get("reason") and (previous or warning) and entry.reason not in recorded_reasons:
            recorded_reasons.add(entry.reason)
            await record_event(
                api, latest, entry.reason, entry.message or f"{previous.get('reason')} is resolved", warning=warning
            )
    return True


async def record_event(api: Api, involved_object: Json, reason: str, message: str, *, warning: bool = False) -> None:
    metadata, level = involved_object["metadata"], logging.WARNING if warning else logging.INFO
    logger.log(
        level, "%s %s/%s: %s: %s", involved_object["kind"], metadata["namespace"], metadata["name"], reason, message
    )
    await api.post_event(involved_object, reason, message, warning=warning)
