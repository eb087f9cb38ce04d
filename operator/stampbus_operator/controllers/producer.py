"""Injects an app's configuration into the Deployments that request it with an annotation."""

from stampbus_operator.api import formatting, names
from stampbus_operator.api.conditions import ConditionError
from stampbus_operator.api.v1alpha1 import Json, MessageApp
from stampbus_operator.cluster import status
from stampbus_operator.cluster.cache import get_annotations
from stampbus_operator.cluster.client import ApiError
from stampbus_operator.cluster.kinds import DEPLOYMENT
from stampbus_operator.controllers.state import AppState
from stampbus_operator.planning.injection import build_injected_fields


class ProducerController:
    def __init__(self, app_state: AppState) -> None:
        self._app_state = app_state
        self._reconciled_inputs: dict[str, object] = {}
        """By Deployment name."""

    async def reconcile(self) -> None:
        app = self._app_state.app
        if not app or not self._app_state.applied:
            return
        deployments = {
            name: body
            for name, body in self._app_state.list_objects(DEPLOYMENT).items()
            if get_annotations(body).keys() & {names.INJECT, names.INJECTED}
            if names.CONSUMER_LABEL not in body["metadata"]["labels"]
        }
        self._reconciled_inputs = {name: self._reconciled_inputs.get(name) for name in deployments}
        for name, body in deployments.items():
            inputs = (app.spec, body["metadata"]["uid"], body["metadata"]["generation"])
            if inputs != self._reconciled_inputs[name]:
                await self._inject_config(app, body)
                self._reconciled_inputs[name] = inputs

    async def _inject_config(self, app: MessageApp, deployment: Json) -> None:
        api = self._app_state.api
        try:
            await api.apply(DEPLOYMENT, deployment, build_injected_fields(app, deployment))
        except (ConditionError, ApiError) as error:
            if isinstance(error, ApiError) and not error.is_rejection:
                raise
            message = formatting.format_line(str(error), 1000)
            await status.record_event(api, deployment, "InjectionFailed", message, warning=True)
