import pytest

from stampbus_operator.planning import manifests
from stampbus_operator.planning.environment_sources import list_source_references
from tests.support.operator.builders import build_app, build_secret_source, build_transport


def build_pod_template(shop=None, consumer=None):
    queue = build_transport(consumer=consumer or {})
    return manifests.build_deployment(shop or build_app(), queue, "async", replicas=2)["spec"]["template"]


def get_environment(shop):
    variables = build_pod_template(shop)["spec"]["containers"][0]["env"]
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in variables}


def test_consumer_spec_becomes_worker_options():
    pod = build_pod_template(consumer={"concurrency": 4, "memoryLimit": "256M", "gracePeriodSeconds": 90})["spec"]
    command = " ".join(pod["containers"][0]["command"])
    assert command == "stampbus consume async --recycle --status-port=9464 --concurrency=4 --memory-limit=256M"
    assert pod["terminationGracePeriodSeconds"] == 90


def test_reloadable_settings_do_not_change_pod_template():
    changed = build_app(buses={"bus": {}}, failureTransport="dead", failedMessages={"limit": 1})
    assert build_pod_template(changed, {"maxReplicas": 50, "idleSeconds": 5}) == build_pod_template()


def test_pod_template_merges_by_name_and_keeps_selector_labels():
    overlay = {
        "metadata": {"labels": {"team": "a", "stampbus.io/consumer": "other"}},
        "spec": {
            "containers": [{"name": "consumer", "volumeMounts": [{"name": "data", "mountPath": "/d"}]}, {"name": "b"}],
            "securityContext": {"runAsUser": 7},
            "tolerations": [{"key": "spot"}],
        },
    }
    merged = build_pod_template(build_app(podTemplate=overlay))
    consumer, sidecar = merged["spec"]["containers"]
    assert merged["metadata"]["labels"] == {"team": "a", "stampbus.io/app": "shop", "stampbus.io/consumer": "async"}
    assert [mount["mountPath"] for mount in consumer["volumeMounts"]] == ["/etc/stampbus", "/tmp", "/d"]
    assert (consumer["image"], sidecar, merged["spec"]["tolerations"]) == ("shop:1", {"name": "b"}, [{"key": "spot"}])
    assert merged["spec"]["securityContext"].keys() == {"runAsNonRoot", "seccompProfile", "runAsUser"}


def test_tracing_sets_service_name_and_resource_attributes():
    tracing = {"endpoint": "http://jaeger:4318", "sampleRatio": 0, "headersFrom": build_secret_source("otlp")}
    variables = get_environment(build_app(tracing=tracing))
    assert variables["OTEL_EXPORTER_OTLP_ENDPOINT"] == "http://jaeger:4318"
    assert variables["OTEL_SERVICE_NAME"] == "shop-async"
    assert variables["OTEL_TRACES_SAMPLER_ARG"] == "0.0"
    assert variables["OTEL_EXPORTER_OTLP_HEADERS"] == build_secret_source("otlp")
    assert "k8s.pod.name=$(POD_NAME)" in variables["OTEL_RESOURCE_ATTRIBUTES"]
    assert list(variables).index("POD_NAME") < list(variables).index("OTEL_RESOURCE_ATTRIBUTES")


def test_app_env_overrides_default_variables():
    variables = get_environment(build_app(env=[{"name": "STAMPBUS_APP", "value": "other:app"}]))
    assert variables == {"STAMPBUS_APP": "other:app", "STAMPBUS_CONFIG": "/etc/stampbus/stampbus.yaml"}


def test_transport_overrides_take_precedence_over_app_pod_template():
    sources = [{"secretRef": {"name": "shared"}}, {"configMapRef": {"name": "gpu", "optional": True}}]
    container = {"name": "consumer", "image": "shop:2", "env": [{"name": "A", "value": "app"}]}
    app = build_app(envFrom=sources[:1], podTemplate={"spec": {"containers": [container], "nodeSelector": {"a": "1"}}})
    variable = {"name": "A", "valueFrom": build_secret_source("token")}
    patch = {"spec": {"nodeSelector": {"b": "2"}}}
    template = build_pod_template(
        app, {"image": "gpu:1", "env": [variable], "envFrom": sources[1:], "podTemplate": patch}
    )

    (merged,) = template["spec"]["containers"]
    assert (merged["image"], merged["env"][-1], merged["envFrom"]) == ("gpu:1", variable, sources)
    assert template["spec"]["nodeSelector"] == {"a": "1", "b": "2"}
    assert list_source_references(template) == [
        (False, "gpu", "", True),
        (True, "brokers", "token", False),
        (True, "shared", "", False),
    ]


@pytest.mark.parametrize(
    "spec", [1, {"containers": 1}, {"containers": [{"name": "consumer", "envFrom": [{"secretRef": 1}]}]}]
)
def test_malformed_pod_template_is_left_to_api_server(spec):
    template = build_pod_template(build_app(podTemplate={"spec": spec}), {"envFrom": [{"secretRef": {"name": "../a"}}]})
    assert list_source_references(template) == []
