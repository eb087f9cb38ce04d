import signal
import time
from datetime import timedelta

import pytest

from stampbus import DelayStamp
from stampbus_operator.cluster.kinds import DEPLOYMENT, POD, TRANSPORT
from tests.e2e.kubernetes.cluster import wait_for_cluster
from tests.e2e.kubernetes.namespace import build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job
from tests.support.servers.brokers import BROKERS


@pytest.mark.slow
def test_scales_from_zero_to_zero_and_stops_idle_pods_first(sandbox, dsn):
    # With a grace period of a second, a busy pod that was stopped would lose its handler.
    consumer = {"messagesPerReplica": 1, "maxReplicas": 2, "gracePeriodSeconds": 1}
    sandbox.apply(build_secret(dsn=dsn), sandbox.build_app(), build_transport(consumer=consumer), build_route())
    sandbox.wait_until_scaled_to_zero()
    producer = sandbox.create_producer(dsn)

    producer.dispatch(Job("first", blocks=True))
    sandbox.wait_for_job("first", "started")
    assert sandbox.get_replica_count() == 1
    producer.dispatch_many([Job("second", blocks=True), Job("third"), Job("fourth")])
    newer_pod = sandbox.wait_for_job("second", "started")["pod"]
    sandbox.wait_for_status(replicas=2, readyReplicas=2, ready=2, inFlight=2)

    # Without a deletion cost, Kubernetes stops the newer pod.
    sandbox.unblock_job("first")
    wait_for_cluster(lambda: len(sandbox.get_restart_counts()) == 1, "the idle pod to be deleted")
    assert sandbox.get_restart_counts() == {newer_pod: 0}
    sandbox.wait_for_status(replicas=1, readyReplicas=1, ready=0, inFlight=1)

    sandbox.unblock_job("second")
    sandbox.wait_until_scaled_to_zero()
    assert sorted(entry["job"] for entry in sandbox.get_events("started")) == ["first", "fourth", "second", "third"]
    assert len(sandbox.get_events("finished")) == 4


@pytest.mark.slow
@pytest.mark.parametrize("dsn", ["redis", "rabbitmq"], indirect=True)
def test_delayed_retry_scales_up_when_due(sandbox, dsn):
    retries = {"delay": 25_000, "jitter": 0}
    producer = sandbox.create_producer(dsn)
    producer.dispatch(Job("next week"), DelayStamp(timedelta(days=7)))
    producer.dispatch(Job("retried", fails_with="not yet"))
    sandbox.apply(
        build_secret(dsn=dsn),
        sandbox.build_app(),
        build_transport(retryStrategy=retries, consumer={"idleSeconds": 1}),
        build_route(),
    )
    failed_at = sandbox.wait_for_job("retried", "started")["at"]

    wait_for_cluster(lambda: sandbox.get_replica_count() == 0, "the consumer to be deleted")
    sandbox.stop_failing()
    assert len(sandbox.get_events("started")) == 1
    assert sandbox.wait_for_job("retried")["at"] >= failed_at + 25
    sandbox.wait_for_status(replicas=0)
    assert sandbox.get_status().get("delayed") == (None if dsn.startswith("amqp") else 1)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "is_frozen"), [("redis", True), ("rabbitmq", False)])
def test_broker_outage_holds_replicas_and_blocks_no_other_transport(sandbox, dsns, kind, is_frozen):
    with BROKERS[kind](host=sandbox.cluster.host_address) as unstable_broker:
        brokers = build_secret(dsn=unstable_broker.dsn, other=dsns["postgres"])
        sandbox.apply(
            brokers, sandbox.build_app(), build_transport(), build_transport("other", key="other"), build_route()
        )
        sandbox.create_producer(unstable_broker.dsn).dispatch(Job("before", blocks=True))
        sandbox.wait_for_job("before", "started")
        sandbox.wait_for_status(inFlight=1, readyReplicas=1)
        pods = sandbox.get_restart_counts()

        if is_frozen:
            unstable_broker.process.send_signal(signal.SIGSTOP)
        else:
            unstable_broker.stop()
        sandbox.unblock_job("before")
        sandbox.create_producer(dsns["postgres"], "other").dispatch(Job("elsewhere"))
        sandbox.wait_for_job("elsewhere")
        sandbox.wait_for_status(name="other", replicas=0)
        message = sandbox.wait_for_reason(TRANSPORT, "async", "BrokerUnreachable", type="BrokerReachable")

        assert (
            unstable_broker.password
            not in message + sandbox.kubectl("get", "events") + sandbox.cluster.read_operator_log()
        )
        assert sandbox.get_restart_counts() == pods
        labels = f'{{app="sample",namespace="{sandbox.namespace}",transport="async"}}'
        assert sandbox.cluster.read_operator_metrics()[f"stampbus_broker_up{labels}"] == 0

        unstable_broker.start()
        unstable_broker.process.send_signal(signal.SIGCONT)
        sandbox.wait_for_reason(TRANSPORT, "async", "Ready")
        sandbox.create_producer(unstable_broker.dsn).dispatch(Job("after"))
        sandbox.wait_for_job("after")


def test_pause_manual_scaling_and_disable(sandbox, dsns):
    sandbox.apply(
        build_secret(dsn=dsns["redis"]),
        sandbox.build_app(),
        build_transport(consumer={"autoscale": False}),
        build_transport("failed"),
    )
    sandbox.wait_for_reason(TRANSPORT, "failed", "FailureTransport", type="Consumed")
    sandbox.wait_for_status(replicas=1)
    sandbox.kubectl("scale", "deployment/sample-async", "--replicas=2")
    sandbox.wait_for_status(replicas=2, readyReplicas=2)

    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused=true")
    wait_for_cluster(lambda: not sandbox.get_restart_counts(), "the consumers to stop")
    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused-")
    sandbox.wait_for_status(replicas=2)

    sandbox.apply(build_transport(consumer={"enabled": False}))
    wait_for_cluster(
        lambda: not sandbox.list(DEPLOYMENT) and not sandbox.list(POD), "the Deployment and its pods to be deleted"
    )

    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused=true")
    sandbox.apply(build_transport(consumer={"minReplicas": 1}))
    sandbox.create_producer(dsns["redis"]).dispatch(Job("waits"))
    sandbox.wait_for_reason(TRANSPORT, "async", "Paused")
    sandbox.wait_for_status(ready=1, replicas=0)
    resumed_at = time.time()
    sandbox.kubectl("annotate", "--overwrite", "messagetransport/async", "stampbus.io/paused=false")
    assert sandbox.wait_for_job("waits")["at"] > resumed_at


def test_starting_consumer_stops_on_sigterm(sandbox, dsns):
    code = {"sample.py": "import time; print('importing'); time.sleep(600)"}
    sandbox.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": code})
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport())
    wait_for_cluster(lambda: any(pod["status"]["phase"] == "Running" for pod in sandbox.list(POD)), "the pod to run")
    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused=true")
    wait_for_cluster(lambda: not sandbox.list(POD), "the pod to be deleted")


def test_worker_limit_recycles_without_container_restart(sandbox, dsns):
    sandbox.create_producer(dsns["redis"]).dispatch_many([Job(str(number)) for number in range(7)])
    sandbox.apply(
        build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(consumer={"limit": 2, "minReplicas": 1})
    )
    wait_for_cluster(lambda: len(sandbox.get_events("finished")) == 7, "all to be handled")
    assert sandbox.get_restart_counts() == {sandbox.get_events("finished")[0]["pod"]: 0}


def test_target_latency_sizes_deployment_from_handling_rate(sandbox, dsns):
    consumer = {"targetLatencySeconds": 30, "minReplicas": 1, "messagesPerReplica": 1000}
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(consumer=consumer))
    sandbox.wait_for_status(readyReplicas=1)
    # One pod would need 40 s.
    sandbox.create_producer(dsns["redis"]).dispatch_many([Job(str(number), seconds=1) for number in range(40)])
    wait_for_cluster(lambda: sandbox.get_replica_count() > 1, "more replicas")
