"""Kubernetes' strategic merge for pod templates. Only the API server has it, and it cannot merge unsaved objects."""

from typing import Any

from stampbus_operator.api.v1alpha1 import Json

_NAMED_LISTS = (
    "containers",
    "initContainers",
    "volumes",
    "env",
    "imagePullSecrets",
    "resourceClaims",
    "schedulingGates",
)
_MERGE_KEYS: dict[str, Json] = {
    **{field: {"name": None} for field in _NAMED_LISTS},
    "volumeMounts": {"mountPath": None},
    "volumeDevices": {"devicePath": None},
    "hostAliases": {"ip": None},
    # Kubernetes merges these two by their first key alone, which loses items that differ in the second.
    "ports": {"containerPort": None, "protocol": "TCP"},
    "topologySpreadConstraints": {"topologyKey": None, "whenUnsatisfiable": None},
}
"""For each list that is merged, the keys that identify an item, with their defaults. Other lists are replaced."""

_UNION_LISTS = ("volumes", "env")
"""An item of these has a name and one source, so a patch with another source removes the previous one."""


def merge_patch(base: Any, patch: Any, field: str = "") -> Any:
    """A null value or `$patch: delete` removes a key or an item, and `$patch: replace` discards `base`."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) and not _has_directive(patch, "replace") else {}
        for key, value in patch.items():
            if value is None or _has_directive(value, "delete"):
                merged.pop(key, None)
            elif not (key == "$patch" and value in ("replace", "merge")):
                merged[key] = merge_patch(merged.get(key), value, key)
        return merged
    if isinstance(patch, list) and field in _MERGE_KEYS and all(isinstance(item, dict) for item in patch):
        is_mergeable = isinstance(base, list) and all(isinstance(item, dict) for item in base)
        return _merge_items(base if is_mergeable else [], patch, field)
    return patch


def _merge_items(base: list[Json], patch: list[Json], field: str) -> list[Json]:
    """New items are appended, so that an environment variable can refer to the earlier ones."""
    replace_directive = {"$patch": "replace"}
    merged: list[Json | None] = [] if replace_directive in patch else [*base]
    base_count = len(merged)
    for item in (item for item in patch if item != replace_directive):
        index = next((index for index in range(base_count) if _is_same_item(base[index], item, field)), len(merged))
        if index == len(merged):
            merged.append(None)
        previous = merged[index] or {}
        if field in _UNION_LISTS and len(item) > 1:
            previous = {key: value for key, value in previous.items() if key in item}
        merged[index] = None if _has_directive(item, "delete") else merge_patch(previous, item)
    return [item for item in merged if item is not None]


def _is_same_item(base_item: Json, patch_item: Json, field: str) -> bool:
    """A patch item without its merge key is matched by name."""
    keys = _MERGE_KEYS[field] if next(iter(_MERGE_KEYS[field])) in patch_item else {"name": None}
    return all(base_item.get(key, default) == patch_item.get(key, default) for key, default in keys.items())


def _has_directive(value: object, directive: str) -> bool:
    return isinstance(value, dict) and value.get("$patch") == directive
