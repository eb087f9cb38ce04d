"""Writes an app's ConfigMap and Secret, and makes the kubelet refresh them in its pods immediately."""

import asyncio
import logging
import time
from base64 import b64decode

from stampbus.errors import ConfigError
from stampbus_operator.api import names
from stampbus_operator.api.formatting import format_timestamp
from stampbus_operator.api.v1alpha1 import Json, MessageApp
from stampbus_operator.cluster.cache import get_annotations
from stampbus_operator.cluster.kinds import CONFIG_MAP, POD, SECRET
from stampbus_operator.cluster.owned_object import OwnedObject, is_adoptable, is_owned_by
from stampbus_operator.config.applied import AppliedConfig, to_yaml
from stampbus_operator.controllers.state import AppState
from stampbus_operator.planning import manifests, pod_status

logger = logging.getLogger(__name__)

_CHECK_SECRET_SECONDS = 5


class ConfigWriter:
    def __init__(self, app_state: AppState) -> None:
        self.changed_at = (time.monotonic(), format_timestamp())
        self.is_restored = False
        self._app_state = app_state
        self._name = names.get_config_name(app_state.key.name)
        self._secret = OwnedObject(app_state.api, SECRET)
        self._config_map = OwnedObject(app_state.api, CONFIG_MAP)
        self._rendered: tuple[AppliedConfig, str, Json, Json] | None = None
        self._secret_checked_at = 0.0

    async def load_applied_config(self, app: MessageApp) -> AppliedConfig:
        """Load the configuration that an earlier operator process applied for `app`, or that a backup restored."""
        secret = await self._app_state.api.get(SECRET, app.metadata.namespace, self._name)
        self.is_restored = secret is not None and is_adoptable(secret, {names.APP_LABEL: app.name})
        if not secret or not (self.is_restored or is_owned_by(secret, app.metadata.uid)):
            return AppliedConfig()
        try:
            applied = AppliedConfig.model_validate_json(b64decode(secret["data"][names.ACCEPTED_FILE]))
            applied.resolve()
            applied.render_mounted_files()
        except (KeyError, TypeError, ValueError, ConfigError):
            logger.warning("The Secret %s/%s is invalid and will be regenerated", app.metadata.namespace, self._name)
            return AppliedConfig()
        return applied

    async def write_config(self, app: MessageApp, applied: AppliedConfig) -> str:
        """Return the revision. Raises ConditionError if the objects cannot be written."""
        api, namespace = self._app_state.api, app.metadata.namespace
        if not self._rendered or self._rendered[0] is not applied:
            self._rendered, self._secret_checked_at = (applied, *_render_objects(app, applied)), 0.0
        _, revision, secret, config_map = self._rendered

        # The Secret is written first, so that the configuration never refers to a missing file.
        if time.monotonic() - self._secret_checked_at > _CHECK_SECRET_SECONDS:
            await self._secret.reconcile(secret, await api.get(SECRET, namespace, self._name))
            self._secret_checked_at = time.monotonic()
        await self._config_map.reconcile(config_map, api.cache.get(CONFIG_MAP, namespace, self._name))
        if revision != self._app_state.revision:
            self.changed_at = (time.monotonic(), format_timestamp())
        return revision

    async def refresh_pods(self) -> None:
        """The kubelet refreshes mounted files every minute or so, and at once when their pod changes."""
        app_state = self._app_state
        # Repairing an owned object changes the files but not the revision.
        annotation_value = f"{app_state.revision}.{self._secret.version}.{self._config_map.version}"
        running = [
            pod for pod in app_state.api.cache.list_objects(app_state.key, POD).values() if pod_status.is_running(pod)
        ]
        outdated = [pod for pod in running if get_annotations(pod).get(names.REVISION) != annotation_value]
        await asyncio.gather(
            *(app_state.api.annotate(POD, pod, {names.REVISION: annotation_value}) for pod in outdated)
        )


def _render_objects(app: MessageApp, applied: AppliedConfig) -> tuple[str, Json, Json]:
    document, files = applied.render_mounted_files()
    revision = f"{applied.serial}-{names.compute_digest(document, length=6)}"
    secret = manifests.build_secret(app, files | {names.ACCEPTED_FILE: applied.model_dump_json()})
    return revision, secret, manifests.build_config_map(app, to_yaml({"revision": revision, **document}))
