"""Reads the Secrets that transports name. They are polled, because a watch needs permission to read them all."""

import asyncio
from base64 import b64decode
from collections.abc import Collection

from stampbus_operator.api.conditions import ConditionFailure
from stampbus_operator.api.v1alpha1 import Json
from stampbus_operator.api.v1alpha1.base import SecretKeyRef
from stampbus_operator.cluster.client import Api, ApiError
from stampbus_operator.cluster.kinds import SECRET
from stampbus_operator.config.conversion import Secrets


async def read_secrets(api: Api, namespace: str, refs: Collection[SecretKeyRef]) -> Secrets:
    secret_names = list({ref.name for ref in refs})
    secrets = dict(
        zip(
            secret_names,
            await asyncio.gather(*(_get_secret(api, namespace, name) for name in secret_names)),
            strict=True,
        )
    )
    return {ref: _decode_value(secrets[ref.name], ref) for ref in refs}


def _decode_value(secret: Json | ConditionFailure, ref: SecretKeyRef) -> str | ConditionFailure:
    if isinstance(secret, ConditionFailure):
        return secret
    if not (encoded := (secret.get("data") or {}).get(ref.key)):
        return ConditionFailure("SecretNotFound", f"the Secret {ref.name} has no value for {ref.key}")
    return b64decode(encoded).decode(errors="replace")


async def _get_secret(api: Api, namespace: str, name: str) -> Json | ConditionFailure:
    try:
        return await api.get(SECRET, namespace, name) or ConditionFailure(
            "SecretNotFound", f"there is no Secret {name}"
        )
    except ApiError as error:
        if not error.is_rejection:
            raise
        return ConditionFailure("SecretUnreadable", str(error))
