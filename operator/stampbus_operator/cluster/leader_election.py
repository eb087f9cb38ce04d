"""Elects one operator with a Lease.

The kubernetes package has an elector, but it never releases its Lease, and cannot tell a process that was frozen
that its term has expired.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from datetime import UTC, datetime

from stampbus.concurrency.backoff import Backoff
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import LEASE

logger = logging.getLogger(__name__)

LEASE_SECONDS = 15
"""A standby takes a Lease that it has seen unchanged for this long. No two clocks are compared."""
TERM_SECONDS = 10
"""A leader acts for this long after it began its last successful renewal."""
_RENEW_SECONDS = 2
_POLL_SECONDS = 0.5
_REQUEST_TIMEOUT_SECONDS = 4


class LeaderElector:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._backoff = Backoff(f"update the Lease {namespace}/{name}", ApiError)
        self._term_ends_at = -math.inf
        self._observed_spec: Json = {}
        self._observed_version: str | None = None
        self._observed_at = 0.0

    def is_leader(self) -> bool:
        """Thread-safe. It turns false by the clock alone, before any other operator can take the Lease."""
        return time.monotonic() < self._term_ends_at

    async def acquire(self) -> None:
        while not self.is_leader():
            await self._try_update()
            await asyncio.sleep(0 if self.is_leader() else _POLL_SECONDS)
        logger.info("%s is the leader", self._identity)

    async def renew_until_lost(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS if self._backoff else _RENEW_SECONDS)
            if not self.is_leader():
                logger.warning("%s is no longer the leader", self._identity)
                return
            await self._try_update()

    async def release(self) -> None:
        """End the term, and let a standby take the Lease without waiting for its expiry."""
        self._term_ends_at = -math.inf
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                lease = await self._api.get(LEASE, self._namespace, self._name)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._api.replace(LEASE, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    async def _try_update(self) -> None:
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                await self._update()
        except TimeoutError:
            self._backoff.record_failure(ApiError(0, f"no response within {_REQUEST_TIMEOUT_SECONDS} s"))
        except ApiError as error:
            if not error.is_conflict:
                self._backoff.record_failure(error)
        else:
            self._backoff.reset()

    async def _update(self) -> None:
        started_at = time.monotonic()
        lease = await self._api.get(LEASE, self._namespace, self._name)
        # A deleted Lease keeps its last holder, which may still be acting.
        if lease and lease["metadata"]["resourceVersion"] != self._observed_version:
            self._observed_spec, self._observed_version = lease.get("spec", {}), lease["metadata"]["resourceVersion"]
            self._observed_at = time.monotonic()
        spec, holder = self._observed_spec, self._observed_spec.get("holderIdentity")
        if holder and holder != self._identity and started_at - self._observed_at < LEASE_SECONDS:
            self._term_ends_at = -math.inf
            return

        now = datetime.now(UTC).isoformat(timespec="microseconds")
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now}
        if holder != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            await self._api.replace(LEASE, lease | {"spec": spec})
        else:
            metadata = {"namespace": self._namespace, "name": self._name}
            body = {"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": metadata, "spec": spec}
            await self._api.create(LEASE, body)
        self._term_ends_at = started_at + TERM_SECONDS
