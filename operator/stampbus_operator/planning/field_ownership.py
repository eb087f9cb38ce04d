"""Interprets an object's managedFields."""

from stampbus_operator.api.v1alpha1 import Json


def is_owned_only_by_kubectl(body: Json, annotation: str) -> bool:
    """Whether `annotation` was set by a command such as `kubectl annotate`, and is in no applied manifest."""
    owners = [
        entry
        for entry in body["metadata"].get("managedFields", ())
        if f"f:{annotation}" in entry.get("fieldsV1", {}).get("f:metadata", {}).get("f:annotations", {})
    ]
    return bool(owners) and all(
        entry["operation"] == "Update"
        and entry.get("manager", "").startswith("kubectl")
        and entry["manager"] != "kubectl-client-side-apply"
        for entry in owners
    )
