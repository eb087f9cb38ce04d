"""The fields that give a user's Deployment an app's configuration, DSNs and tracing settings."""

from stampbus_operator.api import names
from stampbus_operator.api.conditions import ConditionError
from stampbus_operator.api.v1alpha1 import Json, MessageApp
from stampbus_operator.planning import manifests


def build_injected_fields(app: MessageApp, deployment: Json) -> Json:
    """Return the fields for server-side apply. There are none without the INJECT annotation, which removes them."""
    annotations = deployment["metadata"].get("annotations", {})
    if names.INJECT not in annotations:
        return {}
    containers = {item["name"]: item for item in deployment["spec"]["template"]["spec"]["containers"]}
    injected_digests = annotations.get(names.INJECTED, "").split(",")
    defaults = manifests.build_default_environment(app, deployment["metadata"]["name"])

    patches: list[Json] = []
    for name in dict.fromkeys(map(str.strip, annotations[names.INJECT].split(","))):
        if name not in containers:
            message = f"{names.INJECT} names the container {name!r}, but there are only: {', '.join(containers)}"
            raise ConditionError("ContainerNotFound", message)
        user_variables = {
            variable["name"]
            for variable in containers[name].get("env", ())
            if _compute_variable_digest(variable) not in injected_digests
        }
        env = [variable for variable in defaults if variable["name"] not in user_variables]
        patches.append({"name": name, "env": env, "volumeMounts": [manifests.CONFIG_MOUNT]})

    digests = {_compute_variable_digest(variable) for patch in patches for variable in patch["env"]}
    template = {
        "metadata": {"labels": {names.APP_LABEL: app.name}},
        "spec": {"containers": patches, "volumes": [manifests.build_config_volume(app)]},
    }
    return {"metadata": {"annotations": {names.INJECTED: ",".join(sorted(digests))}}, "spec": {"template": template}}


def _compute_variable_digest(variable: Json) -> str:
    """The API server adds `apiVersion` to a fieldRef, so only its path counts."""
    source = variable.get("valueFrom", {})
    field_path = source.get("fieldRef", {}).get("fieldPath")
    return names.compute_digest(variable["name"], variable.get("value"), field_path or source, length=6)
