"""The operator's API calls, on plain dicts. The result of each write is stored in the cache immediately."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
from kubernetes.aio.client import ApiClient, ApiException, Configuration
from kubernetes.aio.dynamic import DynamicClient, Resource

from stampbus._internal.redaction import redact
from stampbus_operator.api import formatting, names
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.cache import Cache
from stampbus_operator.cluster.kinds import EVENT, WATCHED, Kind

TIMEOUT_SECONDS = 20
PAGE_SIZE = 250
_MAX_RETRY_AFTER_SECONDS = 60
_METADATA_MEDIA_TYPE = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class ApiError(Exception):
    """`status` is 0 when the API server did not answer."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(redact(message))
        self.status = status
        self.retry_after = retry_after
        """The response's Retry-After header, in seconds."""

    @property
    def is_conflict(self) -> bool:
        """Whether the object was changed or deleted since it was read. A watch event will follow."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

    @property
    def is_rejection(self) -> bool:
        return self.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


def _build_object_reference(body: Json) -> Json:
    metadata = body["metadata"]
    return {"apiVersion": body["apiVersion"], "kind": body["kind"], "name": metadata["name"], "uid": metadata["uid"]}


class Api:
    def __init__(self, client: ApiClient, cache: Cache, is_leader: Callable[[], bool] = lambda: True) -> None:
        self.cache = cache
        self.is_leader = is_leader
        self.writes = 0
        # It is never awaited, so it runs no discovery.
        self._client: Any = DynamicClient(client)  # type: ignore[no-untyped-call]

    @property
    def connection(self) -> Configuration:
        configuration: Configuration = self._client.configuration
        return configuration

    async def list_plurals(self, api_version: str) -> set[str]:
        request = partial(self._client.request, "get", f"/apis/{api_version}")
        return {resource["name"] for resource in (await _send_request(request, f"get {api_version}"))["resources"]}

    async def get(self, kind: Kind, namespace: str, name: str) -> Json | None:
        try:
            return await self._call("get", kind.resource, namespace=namespace, name=name)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def list_pages(
        self, kind: Kind, namespace: str | None, *, only_metadata: bool = False
    ) -> AsyncIterator[Json]:
        headers, token = {"Accept": _METADATA_MEDIA_TYPE if only_metadata else "application/json"}, None
        while True:
            page = await self._call(
                "get",
                kind.resource,
                namespace=namespace,
                label_selector=kind.selector,
                limit=PAGE_SIZE,
                _continue=token,
                header_params=headers,
            )
            yield page
            if not (token := page["metadata"].get("continue")):
                return

    async def create(self, kind: Kind, body: Json) -> Json:
        return await self._write("create", kind, body=body)

    async def replace(self, kind: Kind, body: Json) -> Json:
        return await self._write("replace", kind, body=body)

    async def apply(self, kind: Kind, body: Json, fields: Json) -> None:
        """Set `fields` with server-side apply, unless the object has changed since `body` was read."""
        metadata = {key: body["metadata"][key] for key in ("name", "namespace", "uid", "resourceVersion")}
        patch = {"apiVersion": kind.api_version, "kind": kind.name, **fields}
        patch["metadata"] = fields.get("metadata", {}) | metadata
        await self._write("server_side_apply", kind, body=patch, field_manager=names.MANAGER, force_conflicts=True)

    async def annotate(self, kind: Kind, body: Json, annotations: dict[str, str | None]) -> bool:
        """Return False if the object no longer exists."""
        patch = {"metadata": {"uid": body["metadata"]["uid"], "annotations": annotations}}
        try:
            await self._write(
                "patch", kind, body=patch, content_type="application/merge-patch+json", **_get_object_key(body)
            )
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    async def set_status(self, kind: Kind, body: Json, status: Json) -> None:
        patch = [
            # The API server rejects a changed uid, so a recreated object never gets this object's status.
            {"op": "add", "path": "/metadata/uid", "value": body["metadata"]["uid"]},
            {"op": "add", "path": "/status", "value": status},
        ]
        await self._write(
            "patch", kind, "status", body=patch, content_type="application/json-patch+json", **_get_object_key(body)
        )

    async def delete(self, kind: Kind, body: Json) -> None:
        """Delete an object, unless it has changed since it was read."""
        options = {"preconditions": {"resourceVersion": body["metadata"]["resourceVersion"]}}
        try:
            await self._call("delete", kind.resource, body=options, **_get_object_key(body))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self.cache.remove(kind, body)

    async def post_event(self, involved_object: Json, reason: str, message: str, *, warning: bool = False) -> None:
        namespace, now = involved_object["metadata"]["namespace"], formatting.format_timestamp()
        event = {
            "metadata": {"generateName": f"{involved_object['metadata']['name'][:50]}-", "namespace": namespace},
            "involvedObject": {**_build_object_reference(involved_object), "namespace": namespace},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1000],
            "source": {"component": names.MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        # Events are best effort, and a namespace that is being deleted rejects them.
        with suppress(ApiError):
            await self.create(EVENT, event)

    async def _write(self, verb: str, kind: Kind, subresource: str | None = None, **arguments: object) -> Json:
        resource = kind.resource.subresources[subresource] if subresource else kind.resource
        # With strict validation, a misspelled podTemplate field is rejected instead of dropped.
        written = await self._call(verb, resource, query_params=[("fieldValidation", "Strict")], **arguments)
        if kind in WATCHED:
            self.cache.put(kind, written)
        return written

    async def _call(self, verb: str, resource: Resource, **arguments: object) -> Json:
        """`verb` is the name of a DynamicClient method."""
        if verb != "get":
            if not self.is_leader():
                raise ApiError(0, f"{verb} {resource.name} was not sent, because this operator is not the leader")
            self.writes += 1
        request = partial(getattr(self._client, verb), resource, **arguments)
        return await _send_request(request, f"{verb} {resource.name}")


async def _send_request(request: Callable[..., Awaitable[aiohttp.ClientResponse]], description: str) -> Json:
    try:
        response = await request(serialize=False, _request_timeout=TIMEOUT_SECONDS)
        response_body: Json = await response.json()
    except ApiException as error:
        raise _convert_error(error, description) from None
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise ApiError(0, f"the API server did not answer {description}: {type(error).__name__}") from error
    return response_body


def _convert_error(error: Any, description: str) -> ApiError:
    # Throttling, a missing CRD and a proxy's errors come as plain text rather than as a Status.
    message = f"{description} was answered with {error.status}: {formatting.format_line(error.body or error.reason)}"
    with suppress(ValueError, TypeError, KeyError):
        message = str(json.loads(error.body)["message"])
    retry_after = (error.headers or {}).get("Retry-After", "")
    return ApiError(
        error.status, message, min(int(retry_after), _MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0
    )


def _get_object_key(body: Json) -> Json:
    return {"namespace": body["metadata"]["namespace"], "name": body["metadata"]["name"]}
