"""Library features that are set by resources."""

from contextlib import closing

import pytest

from stampbus import OrderingKeyStamp
from stampbus_operator.cluster.kinds import EVENT, FAILED, TRANSPORT
from tests.e2e.kubernetes.cluster import wait_for_cluster
from tests.e2e.kubernetes.namespace import build_route, build_secret, build_transport, get_condition
from tests.e2e.kubernetes.sample_app import Job, create_app


def test_schedule_sends_while_transport_is_paused(sandbox, dsns):
    schedules = {"tick": {"message": "sample.Job", "fields": {"name": "tick"}, "every": 1}}
    paused = build_transport(schedules=schedules)
    paused["metadata"]["annotations"] = {"stampbus.io/paused": "true"}
    sandbox.apply(build_secret(dsn=dsns["rabbitmq"], redis=dsns["redis"]), sandbox.build_app(), paused)
    assert "store" in sandbox.wait_for_reason(TRANSPORT, "async", "Invalid")

    sandbox.apply(sandbox.build_app(store="state"), build_transport("state", key="redis", consumer={"enabled": False}))
    wait_for_cluster(lambda: sandbox.get_status().get("ready", 0) >= 3, "three ticks")
    assert not sandbox.get_restart_counts()
    sandbox.apply(build_transport(schedules=schedules))
    wait_for_cluster(lambda: len(sandbox.get_events("finished")) >= 3, "the ticks to be handled")


def test_outbox_scales_from_zero_and_rate_limit_caps_replicas(sandbox, dsns):
    limited = build_transport(
        outbox="outbox", rateLimit={"limit": 2}, consumer={"messagesPerReplica": 1, "idleSeconds": 30}
    )
    brokers = build_secret(dsn=dsns["redis"], database=dsns["postgres"])
    sandbox.apply(
        brokers,
        sandbox.build_app(),
        limited,
        build_transport("outbox", key="database", consumer={"maxReplicas": 1}),
        build_route(),
    )
    sandbox.wait_for_status(name="outbox", replicas=0)

    config = sandbox.build_config(dsns["redis"])
    config["transports"] |= sandbox.build_config(dsns["postgres"], "outbox")["transports"]
    config["transports"]["async"]["outbox"] = "outbox"
    with closing(create_app(config)) as producer:
        producer.dispatch_many([Job(str(number)) for number in range(100)])

    wait_for_cluster(lambda: len(sandbox.get_events("started")) >= 11, "some of the backlog")
    started = sandbox.get_events("started")
    assert started[10]["at"] - started[0]["at"] > 4
    assert sandbox.get_status()["ready"] > 50
    assert sandbox.get_replica_count() == 1


@pytest.mark.slow
def test_failing_release_is_degraded_and_circuit_breaker_keeps_backlog(sandbox, dsns):
    settings = {"retryStrategy": {"maxRetries": 0}, "consumer": {"minReplicas": 1, "messagesPerReplica": 20}}
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(**settings), build_route())
    producer = sandbox.create_producer(dsns["redis"])
    producer.dispatch_many([Job(str(number), fails_with="bad release") for number in range(6)])
    assert "InjectedError: bad release" in sandbox.wait_for_reason(TRANSPORT, "async", "AttemptsFailing", "Degraded")
    labels = f'{{app="sample",namespace="{sandbox.namespace}",transport="async"}}'
    wait_for_cluster(lambda: sandbox.cluster.read_operator_metrics()[f"stampbus_transport_degraded{labels}"])
    wait_for_cluster(lambda: sandbox.list(EVENT, fieldSelector="reason=AttemptsFailing,type=Warning"), "the event")

    sandbox.apply(build_transport(**settings, circuitBreaker={"minimumAttempts": 3, "pauseSeconds": 1}))

    def fail_until_open():
        producer.dispatch(Job("trigger", fails_with="bad release"))
        return get_condition(sandbox.get(TRANSPORT, "async"), "Degraded").get("reason") == "CircuitOpen"

    wait_for_cluster(fail_until_open, "the circuit breaker to open")
    producer.dispatch_many([Job("queued", fails_with="bad release")] * 200)
    wait_for_cluster(lambda: sandbox.get_status()["ready"] > 190, "the backlog")
    assert sandbox.get_replica_count() == 1
    sandbox.stop_failing()
    wait_for_cluster(lambda: [item["job"] for item in sandbox.get_events("finished")].count("queued") == 200)
    sandbox.wait_for_reason(TRANSPORT, "async", "NotDegraded", "Degraded")


def test_blocked_key_is_reported_until_its_failure_is_retried(sandbox, dsns):
    transport = build_transport(retryStrategy={"maxRetries": 0}, options={"on_ordered_failure": "block"})
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), transport)
    producer = sandbox.create_producer(dsns["redis"])
    for job in (Job("first", fails_with="error"), Job("second")):
        producer.dispatch(job, OrderingKeyStamp("customer-7"))
    sandbox.wait_for_reason(TRANSPORT, "async", "OrderedMessageFailed", "KeysBlocked")
    sandbox.wait_for_status(parked=1, blockedKeys=1)
    (failure,) = wait_for_cluster(lambda: sandbox.list(FAILED), "the failure")
    assert failure["spec"]["blockedKey"] == "customer-7"

    sandbox.stop_failing()
    sandbox.kubectl("annotate", "failedmessage", failure["spec"]["id"], "stampbus.io/action=retry")
    sandbox.wait_for_job("second")
    assert [event["job"] for event in sandbox.get_events("finished")] == ["first", "second"]
    sandbox.wait_for_reason(TRANSPORT, "async", "NoKeyBlocked", "KeysBlocked")
