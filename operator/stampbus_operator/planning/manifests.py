"""The objects that the operator owns, built from the resources. Pure."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import Json, MessageApp, MessageTransport, Resource
from stampbus_operator.planning.strategic_merge import merge_patch

RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"
CONFIG_MOUNT = {"name": "stampbus", "mountPath": names.CONFIG_DIRECTORY, "readOnly": True}


def build_config_map(app: MessageApp, config: str) -> Json:
    metadata = build_owned_metadata(app, names.get_config_name(app.name), {names.APP_LABEL: app.name})
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {names.CONFIG_FILE: config}}


def build_secret(app: MessageApp, files: Mapping[str, str]) -> Json:
    metadata = build_owned_metadata(app, names.get_config_name(app.name), {names.APP_LABEL: app.name})
    data = {name: b64encode(content.encode()).decode() for name, content in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}


def build_pod_template(app: MessageApp, transport: MessageTransport, name: str) -> Json:
    """`name` is the transport's name in the applied configuration. The transport's settings override the app's."""
    consumer = transport.spec.consumer
    template: Json = merge_patch({"spec": _build_pod_spec(app, transport, name)}, app.spec.pod_template or {})
    overrides = {key: value for key, value in consumer.to_json().items() if key in ("image", "env")}
    if consumer.env_from:
        container = next((item for item in list_containers(template) if item.get("name") == names.CONTAINER), {})
        overrides["envFrom"] = [*list_mappings(container, "envFrom"), *consumer.env_from]
    if overrides:
        template = merge_patch(template, {"spec": {"containers": [{"name": names.CONTAINER, **overrides}]}})
    return dict(merge_patch(template, consumer.pod_template or {}))


def list_containers(template: Json) -> list[Json]:
    spec = template.get("spec")
    return [*list_mappings(spec, "initContainers"), *list_mappings(spec, "containers")]


def list_mappings(parent: object, key: str) -> list[Json]:
    """Return the mappings in the list `parent[key]`. A podTemplate has any shape until the API server validates it."""
    items = parent.get(key) if isinstance(parent, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def build_deployment(
    app: MessageApp,
    transport: MessageTransport,
    name: str,
    replicas: int,
    restarted_at: str = "",
    consumer_digest: str = "",
) -> Json:
    labels = {names.APP_LABEL: app.name, names.CONSUMER_LABEL: transport.name}
    annotations = {
        names.APP_DIGEST: compute_app_digest(app),
        names.CONSUMER_DIGEST: consumer_digest or None,
        RESTARTED_AT: restarted_at or None,
    }
    template = build_pod_template(app, transport, name)
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": build_owned_metadata(transport, names.get_deployment_name(app.name, transport.name), labels),
        "spec": {
            "replicas": replicas,
            "revisionHistoryLimit": 2,
            "selector": {"matchLabels": labels},
            "template": merge_patch(template, {"metadata": {"labels": labels, "annotations": annotations}}),
        },
    }


def compute_app_digest(app: MessageApp) -> str:
    """Distinguishes the pods that run the app's current code from those that a rollout is replacing."""
    spec = app.spec.to_json()
    return names.compute_digest([spec.get(key) for key in ("image", "entrypoint", "env", "envFrom", "podTemplate")])


def compute_consumer_digest(transport: MessageTransport, environment_digest: str) -> str:
    """Like `compute_app_digest`, for a transport's overrides and its environment's sources. Empty without either."""
    consumer = transport.spec.consumer.to_json()
    overrides = [consumer.get(key) for key in ("image", "env", "envFrom", "podTemplate")]
    return f"{names.compute_digest(overrides)}.{environment_digest}" if environment_digest or any(overrides) else ""


def get_environment_digest(consumer_digest: str) -> str:
    return consumer_digest.partition(".")[2]


def build_owned_metadata(owner: Resource[Any], name: str, labels: Mapping[str, str]) -> Json:
    owner_reference = {
        "apiVersion": names.API_VERSION,
        "kind": type(owner).__name__,
        "name": owner.name,
        "uid": owner.metadata.uid,
        "controller": True,
    }
    return {
        "name": name,
        "namespace": owner.metadata.namespace,
        "labels": {**labels, names.MANAGED_BY_LABEL: names.MANAGER},
        "ownerReferences": [owner_reference],
    }


def _build_pod_spec(app: MessageApp, transport: MessageTransport, name: str) -> Json:
    consumer = transport.spec.consumer
    container = {
        "name": names.CONTAINER,
        "image": app.spec.image,
        "command": ["stampbus", "consume", name, *_build_worker_options(transport)],
        "env": _build_environment(app, transport),
        "envFrom": app.spec.env_from,
        "resources": consumer.resources or app.spec.resources or {},
        "ports": [{"name": "status", "containerPort": names.STATUS_PORT}],
        "startupProbe": _build_probe("/livez", period=1, failures=300),
        "readinessProbe": _build_probe("/readyz", period=5, failures=6),
        "livenessProbe": _build_probe("/livez", period=20, failures=6),
        "volumeMounts": [
            CONFIG_MOUNT,
            {"name": "tmp", "mountPath": "/tmp"},
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    return {
        "containers": [container],
        "volumes": [
            build_config_volume(app),
            {"name": "tmp", "emptyDir": {}},
        ],
        "terminationGracePeriodSeconds": consumer.grace_period_seconds,
        # As process 1, a worker that is still starting would never get SIGTERM, and would run on for the grace period.
        "shareProcessNamespace": True,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }


def build_config_volume(app: MessageApp) -> Json:
    """One volume, so that the configuration and the DSNs that it names change together."""
    source = {"name": names.get_config_name(app.name)}
    return {"name": CONFIG_MOUNT["name"], "projected": {"sources": [{"configMap": source}, {"secret": source}]}}


def _build_probe(path: str, period: int, failures: int) -> Json:
    request = {"path": path, "port": "status"}
    return {"httpGet": request, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures}


def _build_worker_options(transport: MessageTransport) -> list[str]:
    consumer = transport.spec.consumer
    options = {
        "status-port": names.STATUS_PORT,
        "concurrency": consumer.concurrency,
        "processes": consumer.processes,
        "limit": consumer.limit,
        "time-limit": consumer.time_limit,
        "memory-limit": consumer.memory_limit,
        "failure-limit": consumer.failure_limit,
    }
    # The kubelet restarts an exited container with backoff, even after exit code 0. --recycle re-executes instead.
    return ["--recycle", *(f"--{option}={value}" for option, value in options.items() if value is not None)]


def _build_environment(app: MessageApp, transport: MessageTransport) -> list[Json]:
    deployment = names.get_deployment_name(app.name, transport.name)
    defaults = build_default_environment(
        app, deployment, service_name=app.spec.tracing.service_name if app.spec.tracing else None
    )
    return list(
        {variable["name"]: variable for variable in (*defaults, *(entry.to_json() for entry in app.spec.env))}.values()
    )


def build_default_environment(app: MessageApp, deployment: str, service_name: str | None = None) -> list[Json]:
    return [
        {"name": "STAMPBUS_APP", "value": app.spec.entrypoint},
        {"name": "STAMPBUS_CONFIG", "value": f"{names.CONFIG_DIRECTORY}/{names.CONFIG_FILE}"},
        *_build_tracing_environment(app, deployment, service_name or deployment),
    ]


def _build_tracing_environment(app: MessageApp, deployment: str, service_name: str) -> list[Json]:
    tracing = app.spec.tracing
    if tracing is None:
        return []
    identity = {"POD_NAME": "metadata.name", "POD_UID": "metadata.uid", "NODE_NAME": "spec.nodeName"}
    attributes = {
        "service.namespace": app.metadata.namespace,
        "service.instance.id": "$(POD_NAME)",
        "k8s.namespace.name": app.metadata.namespace,
        "k8s.deployment.name": deployment,
        "k8s.pod.name": "$(POD_NAME)",
        "k8s.pod.uid": "$(POD_UID)",
        "k8s.node.name": "$(NODE_NAME)",
    }
    values = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": tracing.endpoint,
        "OTEL_SERVICE_NAME": service_name,
        "OTEL_RESOURCE_ATTRIBUTES": ",".join(f"{key}={value}" for key, value in attributes.items()),
    }
    if tracing.sample_ratio is not None:
        values["OTEL_TRACES_SAMPLER"] = "parentbased_traceidratio"
        values["OTEL_TRACES_SAMPLER_ARG"] = str(tracing.sample_ratio)
    headers = tracing.headers_from
    return [
        *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in identity.items()),
        *({"name": name, "value": value} for name, value in values.items()),
        *([{"name": "OTEL_EXPORTER_OTLP_HEADERS", "valueFrom": headers.to_json()}] if headers else []),
    ]
