"""The informer: lists the watched objects into the cache, watches them, and resyncs periodically."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from http import HTTPStatus
from itertools import product

import kopf

from stampbus_operator.cluster.cache import get_resource_version
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import APP, WATCHED, Kind
from stampbus_operator.cluster.kopf_watch import run_watches

logger = logging.getLogger(__name__)


class Informer:
    def __init__(self, api: Api, namespaces: Sequence[str], restart: Callable[[], object]) -> None:
        """With no namespaces, the whole cluster is watched."""
        self._api = api
        self._requested_namespaces: Sequence[str | None] = namespaces or [None]
        self._served_namespaces: Sequence[str | None] = []
        self._restart = restart

    async def fill_cache(self) -> None:
        """List all watched objects. No controller may start earlier: a partial cache would drop routes."""
        self._served_namespaces = await self._find_accessible_namespaces()
        if not self._served_namespaces:
            raise ApiError(HTTPStatus.FORBIDDEN, "the operator may not list MessageApps anywhere")
        for namespace in self._requested_namespaces:
            if namespace not in self._served_namespaces:
                logger.warning(
                    "The namespace %s is not served: it is missing, or the operator has no Role there", namespace
                )
        for namespace, kind in product(self._served_namespaces, WATCHED):
            await self._list_into_cache(kind, namespace)

    async def resync(self) -> None:
        """Apply the changes that the watches missed. kopf reports no deletion from while a watch was down."""
        if await self._find_accessible_namespaces() != self._served_namespaces:
            logger.warning("Restarting, because the set of accessible namespaces changed")
            self._restart()
            return
        cache = self._api.cache
        for namespace, kind in product(self._served_namespaces, WATCHED):
            cached_version = cache.newest.get(kind, 0)
            pages = [page async for page in self._api.list_pages(kind, namespace, only_metadata=True)]
            if get_resource_version(pages[0]) < cached_version:
                logger.warning("Restarting, because the cluster was restored to an earlier resourceVersion")
                self._restart()
                return
            items = [item for page in pages for item in page["items"] or ()]
            cache.prune(
                kind, namespace, {item["metadata"]["uid"] for item in items}, as_of=get_resource_version(pages[0])
            )
            if any(cache.is_newer(kind, item) for item in items):
                await self._list_into_cache(kind, namespace)

    async def watch(self, on_gap: Callable[[], None]) -> None:
        """Run until cancelled. `on_gap` is called when a deletion may have been missed."""

        def apply_event(kind: Kind, event: kopf.RawEvent) -> None:
            apply = self._api.cache.remove if event["type"] == "DELETED" else self._api.cache.put
            apply(kind, dict(event["object"]))
            if event["type"] is None:  # The event comes from a list, as after an expired watch.
                on_gap()

        while True:
            try:
                await self._check_discovery()
            except ApiError as error:
                logger.warning("Waiting for the API server: %s", error)
            else:
                on_gap()
                await run_watches(self._api.connection, self._served_namespaces, apply_event)
            await asyncio.sleep(1)

    async def _check_discovery(self) -> None:
        """kopf runs discovery once, and a new CRD can be listed some seconds before discovery reports it."""
        plurals = await self._api.list_plurals(APP.api_version)
        if missing := [kind.plural for kind in WATCHED if kind.group == APP.group and kind.plural not in plurals]:
            raise ApiError(HTTPStatus.NOT_FOUND, f"discovery does not list {', '.join(missing)}")

    async def _list_into_cache(self, kind: Kind, namespace: str | None) -> None:
        async for page in self._api.list_pages(kind, namespace):
            for body in page["items"]:
                self._api.cache.put(kind, body)

    async def _find_accessible_namespaces(self) -> list[str | None]:
        """Return the accessible namespaces. Deleting one deletes the operator's Role, and must not stop the others."""
        accessible = []
        for namespace in self._requested_namespaces:
            try:
                await anext(self._api.list_pages(APP, namespace, only_metadata=True))
                accessible.append(namespace)
            except ApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
        return accessible
