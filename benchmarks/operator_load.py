"""Measures the operator's resource usage and reaction latencies with many transports.

    STAMPBUS_TEST_KUBECONFIG=... python -m benchmarks.operator_load

It needs what tests/e2e/kubernetes needs, and installs and removes the chart as those tests do.
"""

import json
import os
import random
import time
import uuid
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import cycle
from statistics import median
from typing import Annotated

import typer
import yaml

from stampbus_operator.cluster.kinds import APP, CONFIG_MAP, DEPLOYMENT, FAILED, POD, ROUTE, TRANSPORT
from tests.e2e.kubernetes.cluster import EXAMPLE_IMAGE, TEST_LABEL, Cluster, build_path, wait_for_cluster
from tests.e2e.kubernetes.namespace import (
    NamespaceFixture,
    build_resource,
    build_route,
    build_secret,
    build_transport,
    get_condition,
)
from tests.e2e.kubernetes.sample_app import Job
from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS, NETWORKED

# The user's own pod records when it loads each revision.
REVISION_RECORDER_SCRIPT = """
import os, time, sample, redis
event_store = redis.Redis.from_url(os.environ["SAMPLE_REDIS"])
while True:
    revision = sample.app.reloader.get_runtime().config.revision
    event_store.hsetnx(os.environ["SAMPLE_NAMESPACE"] + ":revisions", revision, time.time())
    time.sleep(0.02)
"""


def main(
    namespaces: Annotated[int, typer.Option(help="Each has one app.")] = 100,
    transports: Annotated[int, typer.Option(help="The transports of each app.")] = 5,
    seconds: Annotated[int, typer.Option(help="The duration of the idle measurement.")] = 60,
    repeats: Annotated[int, typer.Option(help="The number of samples of each latency on each broker.")] = 4,
) -> None:
    cluster = Cluster()
    with ExitStack() as cleanup:
        servers = {name: cleanup.enter_context(BROKERS[name](host=cluster.host_address)) for name in NETWORKED}
        dsns = {name: server.dsn for name, server in servers.items()}
        cleanup.callback(cluster.kubectl, "delete", "namespaces", "-l", TEST_LABEL, "--wait=false")
        cleanup.callback(cluster.uninstall)
        cluster.kubectl("delete", "namespaces", "-l", TEST_LABEL)
        cluster.install()

        def create_sandbox():
            return cleanup.enter_context(closing(NamespaceFixture(cluster, dsns["redis"])))

        create_idle_transports(cluster, dsns, namespaces, transports)
        print(f"{namespaces * transports} transports in {namespaces} namespaces, idle for {seconds} s")
        measure_idle_usage(cluster, seconds)

        timings = defaultdict(list)
        for dsn in dsns.values():
            measure_message_latencies(create_sandbox(), dsn, repeats, timings)
        measure_config_latencies(create_sandbox(), servers["redis"], repeats, timings)
        for description, values in timings.items():
            print(f"  {description:<46} median {median(values):.2f} s, worst {max(values):.2f} s of {len(values)}")
        print(f"Load average at the end: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


def create_idle_transports(cluster, dsns, app_count, transport_count):
    """The transports are paused, so that no pod starts to validate each app. Their queues are polled all the same."""
    brokers, names = cycle(dsns), ["async", *(f"queue-{number}" for number in range(1, transport_count))]
    documents = []
    for namespace in (f"idle-{uuid.uuid4().hex[:8]}" for _ in range(app_count)):
        transports = [build_transport(name, key=next(brokers)) for name in names]
        for transport in transports:
            transport["metadata"]["annotations"] = {"stampbus.io/paused": "true"}
        app = build_resource(APP, "sample", image=EXAMPLE_IMAGE, entrypoint="sample:app")
        metadata = {"name": namespace, "labels": {TEST_LABEL: "true"}}
        documents.append({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        for document in (build_secret(**dsns), *transports, build_route(), app):
            documents.append(document | {"metadata": document["metadata"] | {"namespace": namespace}})
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin="\n".join(map(json.dumps, documents)))

    def count_ready_transports():
        return sum(get_condition(item).get("status") == "True" for item in cluster.list(TRANSPORT, None))

    wait_until(lambda: count_ready_transports() == app_count * transport_count, 300, interval=5)
    time.sleep(15)


def measure_idle_usage(cluster, seconds):
    def list_versions():
        # Unchanged resourceVersions confirm the operator's own write counter.
        items = (item for kind in (TRANSPORT, ROUTE, DEPLOYMENT, CONFIG_MAP) for item in cluster.list(kind, None))
        return {(item["metadata"]["uid"], item["metadata"]["resourceVersion"]) for item in items}

    objects, before = list_versions(), cluster.read_operator_metrics()
    time.sleep(seconds)
    after = cluster.read_operator_metrics()
    deltas = {name: after[name] - before[name] for name in after.keys() & before.keys()}
    print(f"  memory      {after['process_resident_memory_bytes'] / 1e6:.0f} MB")
    print(f"  load        {os.getloadavg()[0]:.1f}")
    print(f"  CPU         {deltas['process_cpu_seconds_total'] / seconds:.2f} cores")
    changed_count = len(list_versions() - objects)
    print(f"  API writes  {deltas['stampbus_operator_api_writes_total']:.0f}; changed: {changed_count} objects")


def measure_seconds_until(condition, started_at):
    wait_until(condition, 120, interval=0.03)
    return time.time() - started_at


def sleep_random_interval():
    time.sleep(random.uniform(0, 1.5))
    return time.time()


def measure_message_latencies(sandbox, dsn, repeats, timings):
    queue = build_transport(retryStrategy={"maxRetries": 0}, consumer={"idleSeconds": 4})
    sandbox.apply(build_secret(dsn=dsn), sandbox.build_app(), queue, build_route())
    producer = sandbox.create_producer(dsn)
    for number in range(repeats):
        sandbox.wait_until_scaled_to_zero()
        started_at = sleep_random_interval()
        producer.dispatch(Job(str(number)))
        timings["a message, until the Deployment is scaled"].append(
            measure_seconds_until(sandbox.get_replica_count, started_at)
        )
        timings["a message, until it is handled"].append(sandbox.wait_for_job(str(number))["at"] - started_at)

        started_at = sleep_random_interval()
        producer.dispatch(Job("failing", fails_with="error"))
        seconds = measure_seconds_until(lambda number=number: len(sandbox.list(FAILED)) > number, started_at)
        timings["a failure, until kubectl shows it"].append(seconds)


def measure_config_latencies(sandbox, broker, repeats, timings):
    sandbox.apply(
        build_secret(dsn=broker.dsn), sandbox.build_app(), build_transport(consumer={"minReplicas": 1}), build_route()
    )
    sandbox.wait_for_status(readyReplicas=1)
    sandbox.apply(sandbox.build_user_pod(REVISION_RECORDER_SCRIPT))
    (pod,) = sandbox.get_restart_counts()
    revisions = f"{sandbox.namespace}:revisions"
    wait_for_cluster(lambda: sandbox.event_store.exists(revisions), "the user's pod to start")

    def get_published_revision():
        return yaml.safe_load(sandbox.get(CONFIG_MAP, "sample-stampbus")["data"]["stampbus.yaml"])["revision"]

    def get_consumer_revision():
        status = sandbox.cluster.read(build_path(POD, sandbox.namespace, f"{pod}:9464", "proxy", "status"))
        return json.loads(status)["config"]["revision"]

    for number in range(repeats):
        with broker.client() as client:
            client.execute_command("ACL", "SETUSER", "default", f">password-{number}")
        changes = {
            "a route": build_route(messages=["sample.Job", f"sample.Other{number}"]),
            "a retry setting": build_transport(consumer={"minReplicas": 1}, retryStrategy={"maxRetries": number + 5}),
            "a new transport": build_transport(f"new-{number}"),
            "a password": build_secret(dsn=broker.dsn.replace(broker.password, f"password-{number}")),
        }
        for description, document in changes.items():
            before, started_at = get_published_revision(), sleep_random_interval()
            sandbox.apply(document)
            in_consumer = measure_seconds_until(lambda before=before: get_consumer_revision() != before, started_at)
            in_own_pod = (
                float(wait_for_cluster(lambda: sandbox.event_store.hget(revisions, get_published_revision())))
                - started_at
            )
            timings[f"{description}, until both pods use it"].append(max(in_consumer, in_own_pod))


if __name__ == "__main__":
    typer.run(main)
