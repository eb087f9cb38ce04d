"""Detects changes to the Secrets and ConfigMaps that consumers take as environment, by polling them."""

import time
from collections.abc import Sequence

from stampbus_operator.api import names
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import CONFIG_MAP, SECRET
from stampbus_operator.planning.environment_sources import SourceReference

_MAX_AGE_SECONDS = 10


class EnvironmentDigests:
    """The transports of an app share one instance, and so one request for each source."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._namespace = namespace
        self._digests: dict[SourceReference, str | None] = {}
        self._expires_at = 0.0

    async def compute_digest(self, references: Sequence[SourceReference]) -> str | None:
        """Return None if a required source is unavailable, because new pods could not start."""
        if time.monotonic() > self._expires_at:
            self._digests, self._expires_at = {}, time.monotonic() + _MAX_AGE_SECONDS
        digests = self._digests
        for reference in references:
            if reference not in digests:
                digests[reference] = await self._read_digest(reference)
        values = [digests[reference] for reference in references]
        if None in values:
            return None
        return names.compute_digest(values) if values else ""

    async def _read_digest(self, reference: SourceReference) -> str | None:
        try:
            body = await self._api.get(SECRET if reference.is_secret else CONFIG_MAP, self._namespace, reference.name)
        except ApiError as error:
            if not error.is_rejection:
                raise
            return None
        data = (body or {}).get("data") or {}
        if not body or (reference.key and reference.key not in data):
            return "" if reference.is_optional else None
        # The uid is a salt: a user who may read pods but not Secrets cannot test guesses against the digest.
        salt = body["metadata"]["uid"] if reference.is_secret else ""
        return names.compute_digest(salt, data[reference.key] if reference.key else data)
