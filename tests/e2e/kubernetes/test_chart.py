import json
import re
from contextlib import closing

import pytest
import yaml

from stampbus_operator.cluster.kinds import APP, POD, ROUTE, TRANSPORT
from tests.e2e.kubernetes.cluster import OPERATOR_NAMESPACE, ROOT, CommandError, wait_for_cluster
from tests.e2e.kubernetes.namespace import NamespaceFixture, build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job

OPERATOR_USER = f"system:serviceaccount:{OPERATOR_NAMESPACE}:stampbus-operator"


def is_allowed(sandbox, user, verb, resource_type):
    try:
        return sandbox.kubectl("auth", "can-i", verb, resource_type, "--as", user).strip() == "yes"
    except CommandError as error:
        if not str(error).startswith("no"):
            raise
        return False


def test_rbac_roles_have_least_privilege(sandbox):
    for role in ("viewer", "retrier", "editor"):
        sandbox.kubectl("create", "rolebinding", role, f"--clusterrole=stampbus-{role}", f"--user={role}")
    permissions = {
        (OPERATOR_USER, "get", "secrets"): True,
        (OPERATOR_USER, "list", "secrets"): False,
        (OPERATOR_USER, "watch", "secrets"): False,
        ("viewer", "list", "failedmessages"): True,
        ("viewer", "patch", "failedmessages"): False,
        ("retrier", "patch", "failedmessages"): True,
        ("retrier", "create", "failedmessageretries"): True,
        ("retrier", "patch", "messageapps"): False,
        ("viewer", "list", "messagetopics"): True,
        ("retrier", "create", "messagetopics"): False,
        ("editor", "create", "messagetopics"): True,
    }
    assert {request: is_allowed(sandbox, *request) for request in permissions} == permissions
    assert "stabilization window" in sandbox.kubectl("explain", "mt.spec.consumer.idleSeconds")


def test_values_are_validated_and_alert_metrics_exist(sandbox, dsns):
    chart = ("template", "--kube-version=1.34.0", ROOT / "charts/stampbus")
    with pytest.raises(CommandError, match="namespace"):
        sandbox.cluster.helm(*chart, "--set=namespace=typo")
    rendered = sandbox.cluster.helm(*chart, "--set=metrics.podMonitor.enabled=true,metrics.alerts.enabled=true")
    documents = {document["kind"]: document for document in yaml.safe_load_all(rendered) if document}
    alerts = documents["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert documents["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"] == "status"

    sandbox.create_producer(dsns["rabbitmq"]).dispatch(Job("waits"))
    sandbox.apply(build_secret(dsn=dsns["rabbitmq"]), sandbox.build_app(), build_transport(consumer={"enabled": False}))
    labels = f'{{app="sample",namespace="{sandbox.namespace}",transport="async"}}'
    metric_names = [re.search(r"stampbus_\w+", alert["expr"])[0] for alert in alerts]
    assert metric_names.pop() in sandbox.cluster.read_operator_metrics()
    assert metric_names.pop() == "stampbus_transport_degraded"  # test_features.py reads it.

    def read_values():
        metrics = sandbox.cluster.read_operator_metrics()
        return [metrics.get(name + labels) for name in metric_names]

    sandbox.wait_for_status(ready=1, failed=0)
    wait_for_cluster(
        lambda: read_values()[0::2] == [0, 1] and read_values()[1] > 0, "no failures, a reachable broker, and a wait"
    )


def test_api_server_accepts_common_chart_values(sandbox):
    values = {
        "replicaCount": 3,
        "nameOverride": "bus",
        "fullnameOverride": "bus-operator",
        "commonLabels": {"team": "platform"},
        "commonAnnotations": {"owner": "platform"},
        "serviceAccount": {"name": "bus", "annotations": {"role": "operator"}},
        "extraEnv": [{"name": "TZ", "value": "UTC"}],
        "extraVolumes": [{"name": "extra", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
        "securityContext": {"readOnlyRootFilesystem": False},
        "topologySpreadConstraints": [{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}],
        "crds": {"install": False},
    }
    options = ("--kube-version=1.34.0", "-n", sandbox.namespace, "--set-json", json.dumps(values))
    rendered = sandbox.cluster.helm("template", ROOT / "charts/stampbus", *options)
    sandbox.cluster.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", "-", stdin=rendered)

    documents = [document for document in yaml.safe_load_all(rendered) if document]
    assert {(item["metadata"]["labels"]["team"], item["metadata"]["annotations"]["owner"]) for item in documents} == {
        ("platform", "platform")
    }
    by_kind = {document["kind"]: document for document in documents}
    deployment, pod = by_kind["Deployment"], by_kind["Deployment"]["spec"]["template"]["spec"]
    assert (deployment["metadata"]["name"], deployment["spec"]["replicas"]) == ("bus-operator", 3)
    assert pod["serviceAccountName"] == by_kind["ClusterRoleBinding"]["subjects"][0]["name"] == "bus"
    (constraint,) = pod["topologySpreadConstraints"]
    assert constraint["labelSelector"] == by_kind["PodDisruptionBudget"]["spec"]["selector"]
    assert pod["containers"][0]["env"][-1] == values["extraEnv"][0]
    assert pod["containers"][0]["securityContext"]["readOnlyRootFilesystem"] is False


def test_early_sigterm_stops_container(sandbox):
    pod = sandbox.build_user_pod("import time; print('importing'); time.sleep(3600)")
    pod["spec"]["terminationGracePeriodSeconds"] = 3600
    sandbox.apply(sandbox.build_app(), pod)
    sandbox.wait_for_status(POD, "user", phase="Running")
    wait_for_cluster(lambda: "importing" in sandbox.kubectl("logs", "user"), "Python to start")
    sandbox.kubectl("delete", "pod", "user", "--wait=false")
    wait_for_cluster(lambda: not sandbox.get(POD, "user"), "the pod to be deleted")


@pytest.mark.exclusive
def test_consumers_survive_operator_upgrade_and_uninstall(cluster, sandbox, dsns):
    sandbox.apply(
        build_secret(dsn=dsns["redis"]),
        sandbox.build_app(),
        build_transport(consumer={"minReplicas": 1}),
        build_transport("deleted", consumer={"enabled": False}),
        build_route(),
    )
    stranded_producer = sandbox.create_producer(dsns["redis"], "deleted")
    stranded_producer.dispatch(Job("before"))
    sandbox.wait_for_status(name="deleted", ready=1)
    sandbox.kubectl("delete", "messagetransport/deleted")
    sandbox.wait_for_reason(APP, "sample", "MessagesStranded", type="NothingStranded")
    sandbox.wait_for_reason(ROUTE, "jobs", "Matched", type="Matched")
    sandbox.apply(build_route(transports=["typo"]))
    sandbox.wait_for_reason(ROUTE, "jobs", "TransportNotFound")
    pods, config = (
        sandbox.get_restart_counts(),
        sandbox.kubectl("get", "configmap/sample-stampbus", "-o", "jsonpath={.data}"),
    )
    columns = sandbox.kubectl("get", "stampbus")
    assert "READY   IN-FLIGHT   DELAYED   FAILED   REPLICAS" in columns

    try:
        with (
            closing(NamespaceFixture(cluster, dsns["redis"])) as deleted,
            closing(NamespaceFixture(cluster, dsns["redis"])) as other,
        ):
            cluster.install(f"namespaces={{{sandbox.namespace},{deleted.namespace}}}")
            assert not is_allowed(other, OPERATOR_USER, "get", "secrets")
        wait_for_cluster(
            lambda: not is_allowed(deleted, OPERATOR_USER, "list", "messageapps"), "the Role to go with its namespace"
        )
        cluster.replace_operator()
        sandbox.apply(build_transport("new", consumer={"enabled": False}))
        sandbox.wait_for_reason(TRANSPORT, "new", "Ready")
        stranded_producer.dispatch(Job("after"))
        wait_for_cluster(
            lambda: [item.get("messages") for item in sandbox.get_status(APP, "sample").get("stranded", [])] == [2]
        )
        routing = sandbox.kubectl("get", "configmap/sample-stampbus", "-o", "jsonpath={.data}")
        assert [yaml.safe_load(json.loads(text)["stampbus.yaml"])["routing"] for text in (config, routing)] == [
            {"sample.Job": ["async"]}
        ] * 2
        assert '"error"' not in cluster.read_operator_log().lower()

        cluster.uninstall()
        sandbox.create_producer(dsns["redis"]).dispatch(Job("without an operator"))
        sandbox.wait_for_job("without an operator")
        assert sandbox.get_restart_counts() == pods
        assert sandbox.get(TRANSPORT, "async")
        # With a pod still stopping, Kubernetes may recheck a namespace only after five minutes.
        sandbox.kubectl("delete", "messageapps,messagetransports", "--all", "--cascade=foreground", "--timeout=120s")
        sandbox.kubectl("delete", "namespace", sandbox.namespace, "--timeout=120s")
    finally:
        cluster.install()
