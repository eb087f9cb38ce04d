"""Finds the Secrets and ConfigMaps from which a pod template takes environment variables."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.planning.manifests import list_containers, list_mappings


class SourceReference(NamedTuple):
    is_secret: bool
    name: str
    key: str
    """Empty for envFrom, which takes all keys."""
    is_optional: bool


def list_source_references(template: Json) -> list[SourceReference]:
    references: set[SourceReference] = set()
    for container in list_containers(template):
        for source in list_mappings(container, "envFrom"):
            references.update(_parse_references(source, "secretRef", "configMapRef"))
        for variable in list_mappings(container, "env"):
            references.update(_parse_references(variable.get("valueFrom"), "secretKeyRef", "configMapKeyRef"))
    return sorted(references)


def _parse_references(source: object, secret_field: str, config_map_field: str) -> Iterator[SourceReference]:
    for field in (secret_field, config_map_field):
        selector = source.get(field) if isinstance(source, dict) else None
        # The name becomes part of a request's path, and the API server has not validated it yet.
        if isinstance(selector, dict) and re.fullmatch(r"[a-z0-9][-a-z0-9.]{0,252}", str(selector.get("name", ""))):
            name, key = str(selector["name"]), str(selector.get("key", ""))
            yield SourceReference(field == secret_field, name, key, bool(selector.get("optional")))
