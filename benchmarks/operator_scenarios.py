"""Measures, on a cluster, how a target latency holds in a spike, and what a message that exhausts memory costs.

    STAMPBUS_TEST_KUBECONFIG=... python -m benchmarks.operator_scenarios

It needs what tests/e2e/kubernetes needs, and installs and removes the chart as those tests do.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from stampbus_operator.cluster.kinds import FAILED
from tests.e2e.kubernetes.cluster import OPERATOR_NAMESPACE, TEST_LABEL, Cluster, wait_for_cluster
from tests.e2e.kubernetes.namespace import NamespaceFixture, build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job
from tests.support.servers.redis import RedisServer

TIMEOUT_SECONDS = 300


def main():
    cluster = Cluster()
    with ExitStack() as cleanup:
        dsn = cleanup.enter_context(RedisServer(host=cluster.host_address)).dsn
        cleanup.callback(cluster.kubectl, "delete", "namespaces", "-l", TEST_LABEL, "--wait=false")
        cleanup.callback(cluster.uninstall)
        cluster.kubectl("delete", "namespace", OPERATOR_NAMESPACE, "--ignore-not-found")
        cluster.install()
        scenarios = (measure_spike, measure_out_of_memory)
        sandboxes = [cleanup.enter_context(closing(NamespaceFixture(cluster, dsn))) for _ in scenarios]
        with ThreadPoolExecutor() as executor:
            print(*executor.map(lambda scenario, sandbox: scenario(sandbox, dsn), scenarios, sandboxes), sep="\n")


def start_consumer(sandbox, dsn, **consumer):
    transport = build_transport(consumer={"minReplicas": 1, "maxReplicas": 10, "idleSeconds": 60, **consumer})
    sandbox.apply(build_secret(dsn=dsn), sandbox.build_app(), transport, build_route())
    sandbox.wait_for_status(readyReplicas=1)
    return sandbox.create_producer(dsn)


def measure_longest_wait(sandbox, sent_at_by_job):
    wait_for_cluster(
        lambda: sent_at_by_job.keys() <= {event["job"] for event in sandbox.get_events("finished")},
        "every job",
        TIMEOUT_SECONDS,
    )
    started_at_by_job = {event["job"]: event["at"] for event in sandbox.get_events("started")}
    return max(started_at_by_job[name] - sent_at for name, sent_at in sent_at_by_job.items())


def measure_spike(sandbox, dsn):
    producer = start_consumer(sandbox, dsn, targetLatencySeconds=60)
    sent_at_by_job = dict.fromkeys(map(str, range(150)), time.time())
    producer.dispatch_many([Job(name, seconds=1) for name in sent_at_by_job])
    longest_wait = measure_longest_wait(sandbox, sent_at_by_job)
    pod_count = len({event["pod"] for event in sandbox.get_events("started")})
    return f"Spike of 150 jobs of 1 s, target 60 s: {pod_count} pods, longest wait {longest_wait:.0f} s"


def measure_out_of_memory(sandbox, dsn):
    producer = start_consumer(sandbox, dsn, resources={"limits": {"memory": "256Mi"}})
    started_at, sent_at_by_job = time.time(), {}
    producer.dispatch(Job("oversized", allocated_mebibytes=1024))
    while not (failures := sandbox.list(FAILED)):
        assert time.time() - started_at < TIMEOUT_SECONDS
        sent_at_by_job[name := f"harmless-{len(sent_at_by_job)}"] = time.time()
        producer.dispatch(Job(name))
        time.sleep(2)
    return (
        f"1 GiB under a limit of 256 MiB: a FailedMessage after {time.time() - started_at:.0f} s, "
        f"longest wait of other jobs {measure_longest_wait(sandbox, sent_at_by_job):.0f} s, "
        f"{sum(sandbox.get_restart_counts().values())} container restart(s). {failures[0]['spec']['error']}"
    )


if __name__ == "__main__":
    main()
