import re

import pytest
import trustme
import yaml

from stampbus_operator.cluster.kinds import APP, CONFIG_MAP, DEPLOYMENT, EVENT, ROUTE, SECRET, TRANSPORT
from tests.e2e.kubernetes.cluster import CommandError, wait_for_cluster
from tests.e2e.kubernetes.namespace import build_resource, build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job
from tests.support.servers.ports import find_free_port
from tests.support.servers.redis import RedisServer

PRODUCER_SCRIPT = """
import contextlib, itertools, time, sample, stampbus
for number in itertools.count():
    with contextlib.suppress(stampbus.TransportError):
        sample.app.dispatch(sample.Job(str(number)))
    time.sleep(0.3)
"""

# The kubelet's own refresh takes a minute or more.
REFRESH_TIMEOUT_SECONDS = 45


def get_applied_config(sandbox):
    config_map = sandbox.get(CONFIG_MAP, "sample-stampbus")
    return config_map and yaml.safe_load(config_map["data"]["stampbus.yaml"])


@pytest.mark.slow
def test_config_changes_reach_running_pods(sandbox):
    with RedisServer(host=sandbox.cluster.host_address) as broker:
        one_replica = {"minReplicas": 1, "maxReplicas": 1}
        sandbox.apply(
            build_secret(dsn=broker.dsn), sandbox.build_app(), build_transport(consumer=one_replica), build_route()
        )
        sandbox.wait_for_reason(ROUTE, "jobs", "Ready")
        sandbox.apply(sandbox.build_user_pod(PRODUCER_SCRIPT))
        wait_for_cluster(lambda: sandbox.get_events("finished"), "the first job")
        pods = sandbox.get_restart_counts()

        def build_handled_check(name):
            seen = len(sandbox.get_events("finished"))
            return lambda: [item for item in sandbox.get_events("finished")[seen + 3 :] if item["transport"] == name]

        sandbox.apply(build_transport("bulk"), build_route(transports=["bulk"]))
        wait_for_cluster(
            lambda: (
                sandbox.get_status(name="bulk").get("ready")
                or sandbox.get_events("finished")[-1]["transport"] == "bulk"
            ),
            "a job for bulk",
            REFRESH_TIMEOUT_SECONDS,
        )
        wait_for_cluster(build_handled_check("bulk"), "jobs on bulk")

        with broker.client() as client:
            client.config_set("requirepass", "rotated-password")
            client.client_kill_filter(_type="normal")
        sandbox.apply(build_secret(dsn=broker.dsn.replace(broker.password, "rotated-password")), build_route())
        wait_for_cluster(build_handled_check("async"), "jobs with the new password", REFRESH_TIMEOUT_SECONDS)

        assert sandbox.get_restart_counts() == pods
        public = sandbox.kubectl("get", "configmap/sample-stampbus", "-o", "yaml") + sandbox.kubectl(
            "get", "mt,events", "-o", "yaml"
        )
        assert "rotated-password" not in public


def test_private_ca_is_used_by_operator_and_consumers(sandbox, tmp_path):
    host, authority = sandbox.cluster.host_address, trustme.CA()
    port, certificate = find_free_port(host), tmp_path / "server.pem"
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(certificate)
    tls = {"tls-port": port, "tls-cert-file": certificate, "tls-key-file": certificate, "tls-auth-clients": "no"}
    with RedisServer(host=host, config=tls) as broker:
        sandbox.create_producer(broker.dsn).dispatch(Job("over TLS"))
        brokers = build_secret(dsn=f"rediss://:{broker.password}@{host}:{port}", ca=authority.cert_pem.bytes().decode())
        sandbox.apply(brokers, sandbox.build_app(), build_transport())
        assert "certificate" in sandbox.wait_for_reason(TRANSPORT, "async", "BrokerUnreachable")

        sandbox.apply(build_transport(caFrom={"secretKeyRef": {"name": "brokers", "key": "ca"}}))
        sandbox.wait_for_reason(TRANSPORT, "async", "Ready")
        sandbox.wait_for_job("over TLS")


def test_crd_schema_rejects_invalid_resources(sandbox):
    sandbox.apply(build_transport())
    invalid_documents = [
        (build_transport(consumer={"minReplicas": 5, "maxReplicas": 2}), "minReplicas must not exceed"),
        (build_transport(consumer={"memoryLimit": "lots"}), "memoryLimit"),
        (build_transport(consumer={"processes": "many"}), "1 to 1024, or auto"),
        (build_transport(consumer={"processes": 0}), "1 to 1024, or auto"),
        (build_transport(retryStrategy={"multiplier": 0.5}), "multiplier"),
        (build_transport(retryStrategy={"maxRetrys": 1}), "maxRetrys"),
        (build_transport(app="another"), "cannot be changed"),
        (build_transport("b", dsn="sqlite:///bus.db"), "must start with"),
        (build_transport("b", dsn="redis://:password@redis"), "put credentials in a Secret"),
        (build_transport("b", dsnFrom={"secretKeyRef": {"name": "a", "key": "b", "namespace": "other"}}), "namespace"),
        (
            build_transport("b", dsnFrom={"secretKeyRef": {"name": "../../other/secrets/a", "key": "b"}}),
            "secretKeyRef.name",
        ),
        (build_transport("b" * 64), "metadata.name"),
        (build_resource(TRANSPORT, "b", app="sample"), "give dsn or dsnFrom"),
        (build_route(messages=["sample.*.Job"]), "messages"),
        (build_route(transports=[]), "transports"),
        (sandbox.build_app(entrypoint="sample.py"), "entrypoint"),
        (sandbox.build_app(buses={"a": {}, "b": {}}), "need a defaultBus"),
    ]
    for document, expected_message in invalid_documents:
        with pytest.raises(CommandError, match=expected_message):
            sandbox.apply(document)


def test_crd_schema_accepts_plugin_dsn_schemes(sandbox):
    sandbox.apply(sandbox.build_app(), build_transport(dsn="nats+tls://broker"))
    assert "declare network_access" in sandbox.wait_for_reason(TRANSPORT, "async", "Invalid")
    for dsn in ("sqlite+pysqlite://bus.db", "in-memory://", "doctrine://default", "broker:6379"):
        with pytest.raises(CommandError, match="must start with"):
            sandbox.apply(build_transport(dsn=dsn))


def test_resources_apply_in_any_order(sandbox, dsns):
    sandbox.apply(build_route())
    sandbox.wait_for_reason(ROUTE, "jobs", "AppNotFound")
    sandbox.apply(sandbox.build_app())
    sandbox.wait_for_reason(ROUTE, "jobs", "TransportNotFound")
    sandbox.apply(build_transport())
    assert "brokers" in sandbox.wait_for_reason(TRANSPORT, "async", "SecretNotFound")
    sandbox.apply(build_secret(dsn="sqlite:///bus.db"))
    assert "SQLite" in sandbox.wait_for_reason(TRANSPORT, "async", "Invalid")
    sandbox.apply(build_secret(dsn=dsns["redis"]))
    sandbox.wait_for_reason(ROUTE, "jobs", "Ready")
    working = get_applied_config(sandbox)

    sandbox.apply(build_transport("twin", name="async"), build_route(transports=["asynk"]))
    sandbox.kubectl("delete", "secret/brokers")
    sandbox.wait_for_reason(TRANSPORT, "async", "SecretNotFound")
    sandbox.wait_for_reason(TRANSPORT, "twin", "NameConflict")
    sandbox.wait_for_reason(APP, "sample", "TransportNotReady")
    assert "Did you mean 'async'" in sandbox.wait_for_reason(ROUTE, "jobs", "TransportNotFound")

    assert get_applied_config(sandbox) == working
    sandbox.create_producer(dsns["redis"]).dispatch(Job("still handled"))
    sandbox.wait_for_job("still handled")
    reasons = [event["reason"] for event in sandbox.list(EVENT, fieldSelector="involvedObject.kind=MessageRoute")]
    assert sorted(reasons) == ["AppNotFound", "Ready", "TransportNotFound", "TransportNotFound"]


@pytest.mark.slow
def test_workers_validate_routes_and_buses_without_messages(sandbox, dsns):
    sandbox.apply(
        build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(), build_route(messages=["sample.Jop"])
    )
    assert "did you mean sample.Job" in sandbox.wait_for_reason(ROUTE, "jobs", "NoSuchMessage", type="Matched")
    assert "did you mean sample.Job" in sandbox.wait_for_reason(ROUTE, "jobs", "NoSuchMessage")
    sandbox.wait_for_status(APP, "sample", unroutedMessages=["sample.Job", "sample.Note"])
    sandbox.apply(build_route())
    sandbox.wait_until_scaled_to_zero()
    sandbox.wait_for_status(APP, "sample", unroutedMessages=["sample.Note"])

    for min_replicas, typo in enumerate(["starting", "running"]):
        sandbox.apply(sandbox.build_app(), build_transport(consumer={"minReplicas": min_replicas}))
        sandbox.wait_for_status(readyReplicas=min_replicas)
        sandbox.apply(sandbox.build_app(buses={"bus": {"middleware": [typo]}}))
        assert typo in sandbox.wait_for_reason(APP, "sample", "ConfigRejected")
        assert "buses" not in get_applied_config(sandbox)
        sandbox.create_producer(dsns["redis"]).dispatch(Job(typo))
        sandbox.wait_for_job(typo)


def test_pod_start_failure_is_reported(sandbox, dsns):
    sandbox.apply(build_secret(dsn=dsns["redis"]), build_transport())
    privileged = {"containers": [{"name": "consumer", "securityContext": {"allowPrivilegeEscalation": True}}]}
    for invalid_spec, reason, expected_message in [
        ({"podTemplate": {"spec": {"nodeSelecter": {}}}}, "DeploymentRefused", "nodeSelecter"),
        ({"podTemplate": {"spec": privileged}}, "PodsCannotStart", "PodSecurity"),
        ({"entrypoint": "nowhere:app"}, "PodsCannotStart", "nowhere"),
        ({"envFrom": [{"secretRef": {"name": "absent"}}]}, "PodsCannotStart", "absent"),
    ]:
        sandbox.apply(sandbox.build_app(**invalid_spec))
        wait_for_cluster(
            lambda: expected_message in sandbox.wait_for_reason(TRANSPORT, "async", reason),  # noqa: B023
            expected_message,
        )


def test_scaling_continues_while_pod_template_is_rejected(sandbox, dsns):
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(), build_route())
    sandbox.wait_until_scaled_to_zero()
    sandbox.apply(build_transport(consumer={"resources": {"limits": {"memory": "256MB"}}, "idleSeconds": 600}))
    sandbox.wait_for_reason(TRANSPORT, "async", "DeploymentRefused")

    sandbox.create_producer(dsns["redis"]).dispatch(Job("after rejection"))
    sandbox.wait_for_job("after rejection")
    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused=true")
    wait_for_cluster(lambda: sandbox.get_replica_count() == 0, "the pause")
    sandbox.wait_for_reason(TRANSPORT, "async", "DeploymentRefused")


@pytest.mark.slow
def test_drift_is_repaired_and_foreign_objects_are_kept(sandbox, dsns):
    foreign_config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "sample-stampbus"},
        "data": {"a": "b"},
    }
    sandbox.apply(
        foreign_config_map, build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(), build_route()
    )
    sandbox.wait_for_reason(APP, "sample", "NameConflict")
    assert sandbox.get(CONFIG_MAP, "sample-stampbus")["data"] == {"a": "b"}
    sandbox.kubectl("delete", "configmap/sample-stampbus")
    sandbox.wait_until_scaled_to_zero()

    def get_owned_objects():
        items = (
            sandbox.get(DEPLOYMENT, "sample-async"),
            sandbox.get(CONFIG_MAP, "sample-stampbus"),
            sandbox.get(SECRET, "sample-stampbus"),
        )
        return [item and (item.get("spec"), item.get("data"), item["metadata"].get("labels")) for item in items]

    before = get_owned_objects()
    for drift in [
        ("set", "env", "deployment/sample-async", "ADDED=1"),
        ("label", "deployment/sample-async", "stampbus.io/app-"),
        ("patch", "configmap/sample-stampbus", "-p", '{"data": {"stampbus.yaml": "{}"}}'),
        ("delete", "deployment/sample-async", "configmap/sample-stampbus", "secret/sample-stampbus"),
    ]:
        sandbox.kubectl(*drift)
        wait_for_cluster(lambda: get_owned_objects() == before, f"the repair of {drift}")


@pytest.mark.parametrize(("old", "new"), [("redis", "rabbitmq"), ("rabbitmq", "postgres")])
def test_stranded_messages_are_reported_with_move_command(sandbox, dsns, old, new):
    disabled = {"enabled": False}
    sandbox.apply(
        build_secret(dsn=dsns[old]),
        sandbox.build_app(),
        build_transport(consumer=disabled),
        build_transport("extra", consumer=disabled),
    )
    sandbox.create_producer(dsns[old]).dispatch_many([Job("a"), Job("b")])
    sandbox.create_producer(dsns[old], "extra").dispatch(Job("c"))
    sandbox.wait_for_status(name="extra", ready=1)

    sandbox.kubectl("delete", "messagetransport/extra")
    sandbox.apply(build_secret(dsn=dsns[new]))
    wait_for_cluster(
        lambda: [item.get("messages") for item in sandbox.get_status(APP, "sample").get("stranded", [])] == [2, 1]
    )
    sandbox.apply(build_transport(consumer={"minReplicas": 1}))
    sandbox.wait_for_status(readyReplicas=1)

    advice = sandbox.wait_for_reason(APP, "sample", "MessagesStranded", type="NothingStranded")
    for command in re.findall(r"stampbus move \S+ \w+", advice.replace("TRANSPORT", "async")):
        sandbox.kubectl("exec", "deployment/sample-async", "--", *command.split())
    for name in "abc":
        sandbox.wait_for_job(name)
    sandbox.wait_for_reason(APP, "sample", "NothingStranded", type="NothingStranded")


def test_unreachable_orphan_is_listed_until_forgotten(sandbox):
    with RedisServer(host=sandbox.cluster.host_address) as broker:
        sandbox.apply(build_secret(dsn=broker.dsn), sandbox.build_app(), build_transport(consumer={"enabled": False}))
        sandbox.wait_for_status(ready=0)
        sandbox.kubectl("delete", "messagetransport/async")

    def forget_stranded_queues():
        for item in sandbox.get_status(APP, "sample").get("stranded", []):
            sandbox.kubectl(*item["advice"].partition("run: kubectl ")[2].split())
        return get_applied_config(sandbox)["transports"] == {}

    assert "cannot be read" in sandbox.wait_for_reason(APP, "sample", "MessagesStranded", type="NothingStranded")
    wait_for_cluster(forget_stranded_queues, "the queue and its failure queue to be forgotten")
