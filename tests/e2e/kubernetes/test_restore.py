"""Backups and GitOps tools."""

import json

import pytest
import yaml

from stampbus_operator.cluster.kinds import APP, CONFIG_MAP, DEPLOYMENT, RETRY, ROUTE, SECRET, TRANSPORT
from tests.e2e.kubernetes.cluster import wait_for_cluster
from tests.e2e.kubernetes.namespace import add_failures, build_resource, build_route, build_secret, build_transport
from tests.e2e.kubernetes.sample_app import Job

DROPPED_METADATA = ("uid", "resourceVersion", "creationTimestamp", "ownerReferences", "managedFields")


def back_up(sandbox, kind, name):
    """Return the object as Velero restores it."""
    body = sandbox.get(kind, name)
    metadata = {key: value for key, value in body["metadata"].items() if key not in DROPPED_METADATA}
    return {key: value for key, value in body.items() if key != "status"} | {"metadata": metadata}


def restore(sandbox, *documents):
    sandbox.cluster.kubectl("create", "-f", "-", stdin=yaml.safe_dump_all(documents))


@pytest.mark.slow
def test_restore_repeats_no_action_and_adopts_children(sandbox, dsns):
    endpoints, failures = sandbox.open_queues(dsns["redis"])
    add_failures(endpoints["async_failed"], 3)
    discard = build_resource(RETRY, "cleanup", app="sample", action="discard")
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), build_transport(), build_route(), discard)
    sandbox.wait_for_status(RETRY, "cleanup", phase="Succeeded", processed=3)
    sandbox.wait_for_reason(ROUTE, "jobs", "Matched", type="Matched")
    children = {CONFIG_MAP: "sample-stampbus", SECRET: "sample-stampbus", DEPLOYMENT: "sample-async"}
    resources = {APP: "sample", TRANSPORT: "async", ROUTE: "jobs", RETRY: "cleanup"}
    backup = {kind: back_up(sandbox, kind, name) for kind, name in (children | resources).items()}

    sandbox.kubectl("delete", "messageapps,messagetransports,messageroutes,failedmessageretries", "--all")
    wait_for_cluster(lambda: not any(sandbox.get(*item) for item in children.items()), "garbage collection")
    add_failures(endpoints["async_failed"], 4, age_seconds=0)
    restore(sandbox, *(backup[kind] for kind in (*children, RETRY, APP)))
    uids = {kind: sandbox.get(kind, name)["metadata"]["uid"] for kind, name in children.items()}
    sandbox.wait_for_status(APP, "sample", failed=4)
    # Without its route, a producer would handle the messages itself.
    assert sandbox.get(CONFIG_MAP, "sample-stampbus")["data"] == backup[CONFIG_MAP]["data"]

    restore(sandbox, backup[ROUTE], backup[TRANSPORT])
    sandbox.wait_for_reason(TRANSPORT, "async", "Ready")
    sandbox.create_producer(dsns["redis"]).dispatch(Job("after restore"))
    sandbox.wait_for_job("after restore")
    for kind, name in children.items():
        metadata = sandbox.get(kind, name)["metadata"]
        assert (metadata["uid"], len(metadata["ownerReferences"])) == (uids[kind], 1)
    sandbox.apply(discard)
    sandbox.wait_for_status(RETRY, "cleanup", phase="Succeeded", processed=3)
    assert len(list(failures.find())) == 4


def test_pause_survives_apply_and_flux_field_takeover(sandbox, dsns):
    transport = build_transport(consumer={"autoscale": False})
    sandbox.apply(build_secret(dsn=dsns["redis"]), sandbox.build_app(), transport)
    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused=true")
    sandbox.wait_for_reason(TRANSPORT, "async", "Paused")

    # Flux assigns kubectl's fields to its own manager, so that its next apply removes them.
    entries = sandbox.get(TRANSPORT, "async")["metadata"]["managedFields"]
    (index,) = (index for index, entry in enumerate(entries) if entry["manager"] == "kubectl-annotate")
    path = f"/metadata/managedFields/{index}"
    patch = [
        {"op": "test", "path": f"{path}/manager", "value": "kubectl-annotate"},
        {"op": "replace", "path": f"{path}/manager", "value": "kustomize-controller"},
        {"op": "replace", "path": f"{path}/operation", "value": "Apply"},
    ]
    sandbox.kubectl("patch", "messagetransport/async", "--type=json", "-p", json.dumps(patch))
    for options in (["--server-side", "--force-conflicts", "--field-manager=kustomize-controller"], []):
        sandbox.cluster.kubectl("apply", "-n", sandbox.namespace, *options, "-f", "-", stdin=json.dumps(transport))
        assert sandbox.get(TRANSPORT, "async")["metadata"]["annotations"]["stampbus.io/paused"] == "true"

    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused-")
    sandbox.wait_for_reason(TRANSPORT, "async", "ScaledElsewhere", type="Consumed")
