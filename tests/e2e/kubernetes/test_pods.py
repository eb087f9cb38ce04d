"""Consumers' pod templates, rollouts, and injection into producers."""

import json

import pytest

from stampbus_operator.cluster.kinds import APP, DEPLOYMENT, EVENT, POD, TRANSPORT
from tests.e2e.kubernetes.cluster import EXAMPLE_IMAGE, wait_for_cluster
from tests.e2e.kubernetes.namespace import build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job


def build_settings_secret(release):
    return build_secret(RELEASE=release) | {"metadata": {"name": "settings"}}


@pytest.mark.slow
def test_overrides_apply_and_changed_secret_rolls_pods(sandbox, dsns):
    mounts = [{"name": "code", "mountPath": f"/etc/{name}", "subPath": "sample.py"} for name in ("one", "two")]
    container = {
        "name": "consumer",
        "volumeMounts": [*mounts, {"name": "tmp", "mountPath": "/scratch"}],
        "lifecycle": {"preStop": {"sleep": {"seconds": 4}}},
    }
    consumer = {
        "minReplicas": 1,
        "processes": 2,
        "image": EXAMPLE_IMAGE,
        "env": [{"name": "QUEUE_ROLE", "value": "reports"}],
        "envFrom": [{"secretRef": {"name": "settings"}}],
        "podTemplate": {"spec": {"containers": [container]}},
    }
    app = sandbox.build_app(image="absent:1")
    transport = build_transport(consumer=consumer, claimCheck={"url": "file:///tmp/bodies", "threshold": "1K"})
    sandbox.apply(build_secret(dsn=dsns["redis"]), build_settings_secret("1"), app, transport, build_route())
    producer = sandbox.create_producer(dsns["redis"])
    producer.dispatch(Job("first"))
    first = sandbox.wait_for_job("first")
    assert first["release"] == "1"
    script = "test -f /etc/one && test -f /etc/two && touch /tmp/a /scratch/b && echo $QUEUE_ROLE"
    assert sandbox.kubectl("exec", first["pod"], "--", "sh", "-c", script) == "reports\n"

    # Each job blocks its process, so both start only with two processes.
    producer.dispatch(Job("small", blocks=True))
    sandbox.wait_for_job("small", "started")
    large_name = "x" * 2000
    fields = json.dumps({"name": large_name, "blocks": True})
    sandbox.kubectl("exec", first["pod"], "--", "stampbus", "dispatch", "sample.Job", fields)
    assert sandbox.wait_for_job(large_name, "started")["pod"] == first["pod"]
    assert sandbox.kubectl("exec", first["pod"], "--", "find", "/tmp/bodies", "-type", "f")
    for name in ("small", large_name):
        sandbox.unblock_job(name)

    sandbox.apply(build_settings_secret("2"))
    sandbox.wait_for_reason(APP, "sample", "RollingOut", type="RolledOut")
    sandbox.wait_for_reason(APP, "sample", "RolledOut", type="RolledOut")
    old_pod = sandbox.get(POD, first["pod"])
    assert not old_pod or old_pod["status"]["phase"] in ("Succeeded", "Failed")
    sandbox.wait_for_reason(TRANSPORT, "async", "RolledOut", type="RolledOut")
    producer.dispatch(Job("second"))
    assert sandbox.wait_for_job("second")["release"] == "2"


@pytest.mark.slow
def test_producer_fails_without_config_until_it_is_injected(sandbox, dsns):
    spec = sandbox.build_user_pod("import sample, time; sample.app.dispatch(sample.Job('a')); time.sleep(600)")["spec"]
    (container,) = spec["containers"]
    del spec["volumes"][1], container["volumeMounts"][1]
    container["env"][-1] = {"name": "OTEL_SERVICE_NAME", "value": "storefront"}
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    labels = {"role": "web"}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "labels": {"stampbus.io/app": "sample"}},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    }

    def apply_annotations(**annotations):
        annotations = {f"stampbus.io/{name}": value for name, value in annotations.items()}
        sandbox.apply(deployment | {"metadata": deployment["metadata"] | {"annotations": annotations}})

    def get_environment():
        (live_container,) = sandbox.get(DEPLOYMENT, "web")["spec"]["template"]["spec"]["containers"]
        return {variable["name"]: variable.get("value") for variable in live_container["env"]}

    transport = build_transport(consumer={"enabled": False})
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), transport, build_route())
    apply_annotations(inject="typo")
    wait_for_cluster(lambda: "stampbus.io/inject: CONTAINER" in str(sandbox.list(POD)), "the ConfigError")
    wait_for_cluster(lambda: sandbox.list(EVENT, fieldSelector="reason=InjectionFailed"), "the event")

    apply_annotations(inject="user")
    sandbox.wait_for_status(ready=1)
    generation = sandbox.get(DEPLOYMENT, "web")["metadata"]["generation"]
    apply_annotations(inject="user")
    assert sandbox.get(DEPLOYMENT, "web")["metadata"]["generation"] == generation

    for endpoint in ("http://first:4318", "http://second:4318"):
        sandbox.apply(sandbox.build_app(tracing={"endpoint": endpoint}))
        wait_for_cluster(lambda: get_environment().get("OTEL_EXPORTER_OTLP_ENDPOINT") == endpoint)  # noqa: B023
    assert get_environment()["OTEL_SERVICE_NAME"] == "storefront"

    apply_annotations()
    wait_for_cluster(lambda: list(get_environment()) == [variable["name"] for variable in container["env"]])
