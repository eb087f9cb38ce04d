import signal

import pytest

from stampbus_operator.cluster.kinds import RETRY
from tests.e2e.kubernetes.cluster import OPERATOR_NAMESPACE, wait_for_cluster
from tests.e2e.kubernetes.namespace import add_failures, build_resource, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job


@pytest.mark.exclusive
def test_standby_replaces_frozen_and_deleted_leaders(cluster, sandbox, dsns):
    endpoints, _ = sandbox.open_queues(dsns["redis"])
    add_failures(endpoints["async_failed"], 100)
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(consumer={"enabled": False}))
    sandbox.apply(build_resource(RETRY, "all", app="sample", rate=19))
    wait_for_cluster(lambda: sandbox.get_status(RETRY, "all").get("processed"), "progress")

    frozen_leader = cluster.get_leader()
    cluster.signal_operator(frozen_leader, signal.SIGSTOP)
    try:
        cluster.wait_for_new_leader(frozen_leader)
    finally:
        cluster.signal_operator(frozen_leader, signal.SIGCONT)
    wait_for_cluster(lambda: "no longer the leader" in cluster.read_operator_log(frozen_leader), "the term to end")
    assert cluster.read_operator_metrics(frozen_leader)["stampbus_operator_leader"] == 0
    sandbox.wait_for_status(RETRY, "all", phase="Succeeded", matched=100, processed=100)
    # The leader may have been frozen between sending one message and removing its failure.
    assert endpoints["async"].get_depth().ready in (100, 101)

    sandbox.apply(build_transport("other"))
    cluster.kubectl("delete", "pod", "-n", OPERATOR_NAMESPACE, cluster.get_leader(), "--wait=false")
    sandbox.create_producer(dsns["redis"], "other").dispatch(Job("after failover"))
    sandbox.wait_for_job("after failover")
    cluster.kubectl("rollout", "status", "deployment/stampbus-operator", "-n", OPERATOR_NAMESPACE, "--timeout=120s")
    assert cluster.read_operator_metrics()["stampbus_operator_leader"] == 1
