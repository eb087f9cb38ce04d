"""Reconciles an object that the operator owns.

It is replaced as a whole, because server-side apply would keep fields that other managers added.
"""

import time
from collections.abc import Mapping

from stampbus_operator.api import names
from stampbus_operator.api.conditions import ConditionError
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.cache import get_annotations
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import Kind

_REJECTION_RETRY_SECONDS = 30


class OwnedObject:
    def __init__(self, api: Api, kind: Kind) -> None:
        self._api = api
        self._kind = kind
        self.version = ""
        """The resourceVersion after the last write."""
        self._last_write_digest = ""
        self._last_rejection: tuple[Json, float, str] | None = None

    async def reconcile(self, desired: Json, live: Json | None) -> Json:
        """Return the resulting object. Write only if `desired` or the object changed since the last write."""
        if live and self._last_write_digest == _compute_write_digest(desired, live):
            return live
        metadata = desired["metadata"]
        description = f"{self._kind.name} {metadata['name']}"
        if self._last_rejection and self._last_rejection[0] == desired and time.monotonic() < self._last_rejection[1]:
            raise ConditionError(f"{self._kind.name}Refused", self._last_rejection[2])

        live = live or await self._api.get(self._kind, metadata["namespace"], metadata["name"])
        if live and _get_owners(live) != _get_owners(desired) and not is_adoptable(live, metadata["labels"]):
            raise ConditionError("NameConflict", f"{description} exists, and has another owner")
        try:
            if live:
                written = await self._api.replace(self._kind, _merge_metadata(live, desired))
            else:
                written = await self._api.create(self._kind, desired)
        except ApiError as error:
            if not error.is_rejection:
                raise
            self._last_rejection = (
                desired,
                time.monotonic() + _REJECTION_RETRY_SECONDS,
                f"{description} was rejected: {error}",
            )
            raise ConditionError(f"{self._kind.name}Refused", self._last_rejection[2]) from None
        self._last_write_digest = _compute_write_digest(desired, written)
        self.version = written["metadata"]["resourceVersion"]
        return written


def is_adoptable(body: Json, labels: Mapping[str, str]) -> bool:
    """Whether the operator generated `body` with `labels`, and a restore then dropped its owner references."""
    metadata = body["metadata"]
    expected_labels = {**labels, names.MANAGED_BY_LABEL: names.MANAGER}
    return not metadata.get("ownerReferences") and expected_labels.items() <= metadata.get("labels", {}).items()


def is_owned_by(body: Json, owner_uid: str) -> bool:
    return any(owner["uid"] == owner_uid for owner in body["metadata"].get("ownerReferences", ()))


def _get_owners(body: Json) -> set[tuple[str, str]]:
    # Compared by name instead of uid, so that a recreated or restored owner adopts the object again.
    return {(owner["kind"], owner["name"]) for owner in body["metadata"].get("ownerReferences", ())}


def _compute_write_digest(desired: Json, live: Json) -> str:
    """A digest is kept instead of the objects, which would triple the memory for each Deployment."""
    metadata = [live["metadata"].get(key) for key in ("uid", "labels", "ownerReferences")]
    return names.compute_digest(desired, live.get("spec"), live.get("data"), metadata, length=32)


def _merge_metadata(live: Json, desired: Json) -> Json:
    """Return `desired` with the labels, annotations and finalizers that other tools added to `live`."""
    foreign_annotations = {
        key: value for key, value in get_annotations(live).items() if not key.startswith(f"{names.GROUP}/")
    }
    metadata = live["metadata"] | desired["metadata"]
    metadata["labels"] = live["metadata"].get("labels", {}) | desired["metadata"]["labels"]
    metadata["annotations"] = foreign_annotations | get_annotations(desired)
    return desired | {"metadata": metadata}
