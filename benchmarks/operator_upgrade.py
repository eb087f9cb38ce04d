"""Upgrades the chart and an app from the released commit under load, and then measures failover.

    STAMPBUS_TEST_KUBECONFIG=... python -m benchmarks.operator_upgrade

It needs what tests/e2e/kubernetes needs, and the released commit's images with the tag `released`. It deletes the
cluster's stampbus CRDs.
"""

import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from stampbus_operator.cluster.kinds import APP, FAILED, RETRY
from tests.compatibility.versions import RELEASED_COMMIT
from tests.e2e.kubernetes.cluster import OPERATOR_NAMESPACE, ROOT, TEST_LABEL, Cluster, wait_for_cluster
from tests.e2e.kubernetes.namespace import (
    NamespaceFixture,
    add_failures,
    build_resource,
    build_route,
    build_secret,
    build_transport,
)
from tests.e2e.kubernetes.sample_app import Job
from tests.support.servers.redis import RedisServer


def main():
    cluster = Cluster()
    with ExitStack() as cleanup:
        dsn = cleanup.enter_context(RedisServer(host=cluster.host_address)).dsn
        cleanup.callback(cluster.kubectl, "delete", "namespaces", "-l", TEST_LABEL, "--wait=false")
        cleanup.callback(cluster.uninstall)
        cluster.kubectl("delete", "namespace", OPERATOR_NAMESPACE, "--ignore-not-found")
        cluster.kubectl("delete", "-f", ROOT / "charts/stampbus/files/crds.yaml", "--ignore-not-found")
        chart = extract_released_chart(Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        cluster.install(chart=chart, image="stampbus-operator:released")
        sandbox = cleanup.enter_context(closing(NamespaceFixture(cluster, dsn)))
        upgrade_under_load(sandbox, dsn)
        measure_failover(sandbox, dsn)


def extract_released_chart(directory):
    archive = directory / "chart.tar"
    subprocess.run(["git", "archive", "-o", archive, RELEASED_COMMIT, "charts/stampbus"], cwd=ROOT, check=True)
    shutil.unpack_archive(archive, directory)
    return directory / "charts/stampbus"


def dispatch_until_stopped(producer, stopped):
    """Return the names of the dispatched jobs."""
    names = set()
    while not stopped.wait(0.05):
        producer.dispatch(job := Job(f"load-{len(names)}"))
        names.add(job.name)
    return names


def upgrade_under_load(sandbox, dsn):
    endpoints, failures = sandbox.open_queues(dsn)
    add_failures(endpoints["async_failed"], 3)
    app, discard = (
        sandbox.build_app(image="stampbus-example:released"),
        build_resource(RETRY, "old", app="sample", action="discard"),
    )
    sandbox.apply(build_secret(dsn=dsn), app, build_transport(), build_route(), discard)
    sandbox.wait_for_status(RETRY, "old", phase="Succeeded", processed=3)
    add_failures(endpoints["async_failed"], 4)
    wait_for_cluster(lambda: len(sandbox.list(FAILED)) == 4, "four FailedMessages")
    resource_uids = {item["metadata"]["uid"] for item in sandbox.list(FAILED)}

    stopped = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        dispatched = executor.submit(dispatch_until_stopped, sandbox.create_producer(dsn), stopped)
        try:
            sandbox.wait_for_job("load-50")
            deployment_template = sandbox.kubectl("get", "deployment/sample-async", "-o", "jsonpath={.spec.template}")
            sandbox.cluster.install()
            wait_for_cluster(lambda: "annotations" in sandbox.get(RETRY, "old")["metadata"], "the recorded result")
            wait_for_cluster(lambda: sandbox.get_status(APP, "sample").get("observedAt"), "the new status")
            assert (
                sandbox.kubectl("get", "deployment/sample-async", "-o", "jsonpath={.spec.template}")
                == deployment_template
            )
            sandbox.apply(sandbox.build_app())
            sandbox.wait_for_reason(APP, "sample", "RolledOut", type="RolledOut")
            sandbox.cluster.install("logLevel=warning")
        finally:
            stopped.set()
    names = dispatched.result()
    wait_for_cluster(lambda: names <= {event["job"] for event in sandbox.get_events("finished")}, "every message")
    assert len(list(failures.find())) == 4
    assert {item["metadata"]["uid"] for item in sandbox.list(FAILED)} == resource_uids
    print(f"Upgrade: {len(names)} messages, none lost, {len(sandbox.get_events('finished')) - len(names)} duplicates")


def measure_failover(sandbox, dsn):
    cluster, producer = sandbox.cluster, sandbox.create_producer(dsn)
    delete = ("delete", "pod", "-n", OPERATOR_NAMESPACE, "--wait=false")
    faults = {
        "deleted": lambda pod: cluster.kubectl(*delete, pod),
        "force-deleted": lambda pod: cluster.kubectl(*delete, "--force", "--grace-period=0", pod),
        "frozen": lambda pod: cluster.signal_operator(pod, signal.SIGSTOP),
    }
    for description, inject_fault in faults.items():
        sandbox.wait_until_scaled_to_zero()
        cluster.kubectl("rollout", "status", "deployment/stampbus-operator", "-n", OPERATOR_NAMESPACE)
        leader = cluster.get_leader()
        inject_fault(leader)
        started_at = time.monotonic()
        cluster.wait_for_new_leader(leader)
        producer.dispatch(Job(description))
        wait_for_cluster(sandbox.get_replica_count, "a replica")
        print(
            f"Leader {description}: a queue at zero replicas is scaled up after {time.monotonic() - started_at:.1f} s"
        )
        sandbox.wait_for_job(description)
    cluster.signal_operator(leader, signal.SIGCONT)


if __name__ == "__main__":
    main()
