"""The watched objects, in memory, grouped by the app that they belong to."""

import json
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from pydantic_core import from_json

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.kinds import FAILED, POD, Kind

_MAX_TOMBSTONES = 5000


class AppKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def get_resource_version(body: Json) -> int:
    return int(body["metadata"]["resourceVersion"])


def get_annotations(body: Json) -> dict[str, str]:
    return body["metadata"].get("annotations") or {}


class Cache:
    """Watch events and write responses arrive in any order, so the highest resourceVersion of an object wins."""

    def __init__(self) -> None:
        self.on_change: Callable[[AppKey, Kind, Json], None] | None = None
        self.newest: dict[Kind, int] = {}
        """The highest resourceVersion that each kind has had."""
        self._objects: dict[AppKey, dict[Kind, dict[str, Json]]] = {}
        self._app_by_object: dict[tuple[Kind, str, str], AppKey] = {}
        self._tombstones: OrderedDict[str, int] = OrderedDict()

    @property
    def apps(self) -> Collection[AppKey]:
        return self._objects.keys()

    def list_objects(self, app: AppKey, kind: Kind) -> Mapping[str, Json]:
        return dict(self._objects.get(app, {}).get(kind, {}))

    def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        app = self._app_by_object.get((kind, namespace, name))
        return self._objects[app][kind][name] if app else None

    def is_newer(self, kind: Kind, body: Json) -> bool:
        metadata = body["metadata"]
        cached = self.get(kind, metadata["namespace"], metadata["name"])
        return get_resource_version(body) > max(
            get_resource_version(cached) if cached else 0, self._tombstones.get(metadata["uid"], 0)
        )

    def put(self, kind: Kind, body: Json) -> None:
        if not self.is_newer(kind, body):
            return
        self.newest[kind] = max(self.newest.get(kind, 0), get_resource_version(body))
        namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
        app = AppKey(namespace, kind.get_app_name(body))
        if self._app_by_object.get((kind, namespace, name), app) != app:
            self._evict(kind, namespace, name)
        self._app_by_object[kind, namespace, name] = app
        self._objects.setdefault(app, {}).setdefault(kind, {})[name] = _share_strings(_strip_unused_fields(kind, body))
        if self.on_change:
            self.on_change(app, kind, body)

    def remove(self, kind: Kind, body: Json) -> None:
        metadata = body["metadata"]
        self._tombstones[metadata["uid"]] = get_resource_version(body)
        if len(self._tombstones) > _MAX_TOMBSTONES:
            self._tombstones.popitem(last=False)
        cached = self.get(kind, metadata["namespace"], metadata["name"])
        if cached and get_resource_version(cached) <= get_resource_version(body):
            self._evict(kind, metadata["namespace"], metadata["name"])

    def prune(self, kind: Kind, namespace: str | None, present: Collection[str], as_of: int) -> None:
        """Remove the objects that a list response lacks, unless they are newer than its version `as_of`."""
        for app, kinds in list(self._objects.items()):
            if namespace in (None, app.namespace):
                for body in list(kinds.get(kind, {}).values()):
                    if body["metadata"]["uid"] not in present and get_resource_version(body) <= as_of:
                        self.remove(kind, body)

    def _evict(self, kind: Kind, namespace: str, name: str) -> None:
        app = self._app_by_object.pop((kind, namespace, name))
        body = self._objects[app][kind].pop(name)
        if not any(self._objects[app].values()):
            del self._objects[app]
        if self.on_change:
            self.on_change(app, kind, body)


def _share_strings(body: Json) -> Json:
    """Return a copy. pydantic's parser caches short strings, so objects share their keys and common values."""
    try:
        return dict(from_json(json.dumps(body), cache_strings="all"))
    except (ValueError, RecursionError):  # A resource may be nested more deeply than the parser allows.
        return body


def _strip_unused_fields(kind: Kind, body: Json) -> Json:
    stripped = {**body, "apiVersion": kind.api_version, "kind": kind.name}
    if names.PAUSED not in get_annotations(body):
        stripped["metadata"] = {key: value for key, value in body["metadata"].items() if key != "managedFields"}
    if kind == POD:
        stripped["spec"], stripped["status"] = {}, body.get("status", {})
    elif kind == FAILED:
        stripped["spec"] = {key: value for key, value in body["spec"].items() if key not in ("traceback", "error")}
    return stripped
