"""manifests/example, as the quick start runs it."""

import json
import os

import httpx
import pytest
import yaml

from stampbus_operator.cluster.kinds import DEPLOYMENT, FAILED, ROUTE, TRANSPORT, Kind
from tests.e2e.kubernetes.cluster import EXAMPLE_IMAGE, ROOT, build_path, wait_for_cluster
from tests.e2e.kubernetes.namespace import build_secret
from tests.integration.test_docs import PAGES, extract_blocks

PLACE_ORDER_SCRIPT = """
import socket, sys, time, urllib.request
for _ in range(300):  # A Service gets its endpoint shortly after the pod is ready.
    with socket.socket() as probe:
        if probe.connect_ex(("shop-web", 80)) == 0:
            break
    time.sleep(0.2)
request = urllib.request.Request("http://shop-web/orders", sys.argv[1].encode(), {"Content-Type": "application/json"})
print(urllib.request.urlopen(request, timeout=30).read().decode())
"""
POD_NAME_SCRIPT = (
    "from opentelemetry.sdk.resources import Resource; print(Resource.create().attributes['k8s.pod.name'])"
)


def load_example():
    texts = (file.read_text() for file in sorted((ROOT / "manifests/example").glob("*.yaml")))
    documents = yaml.safe_load_all("\n---\n".join(texts).replace("stampbus-example:dev", EXAMPLE_IMAGE))
    return {(document["kind"], document["metadata"]["name"]): document for document in documents}


def place_order(sandbox, order_id, email):
    sandbox.wait_for_reason(TRANSPORT, "async", "Ready")
    sandbox.wait_for_reason(ROUTE, "orders", "Matched", type="Matched")
    sandbox.wait_for_status(DEPLOYMENT, "shop-web", readyReplicas=1, replicas=1)
    order = json.dumps({"order_id": order_id, "email": email, "total": "19.90"})
    return json.loads(sandbox.kubectl("exec", "deployment/shop-web", "--", "python", "-c", PLACE_ORDER_SCRIPT, order))


@pytest.fixture
def jaeger(sandbox):
    """Yield the OTLP endpoint and a function that reads Jaeger's API. By default, deploy the example's Jaeger."""
    if url := os.environ.get("STAMPBUS_TEST_JAEGER_URL"):
        with httpx.Client(base_url=url, trust_env=False) as client:
            yield os.environ["STAMPBUS_TEST_OTLP_ENDPOINT"], lambda path: client.get(path).text
    else:
        sandbox.kubectl("apply", "-f", ROOT / "manifests/tracing")
        sandbox.kubectl("rollout", "status", "deployment/jaeger", "--timeout=300s")
        proxy = build_path(Kind("Service", "services"), sandbox.namespace, "jaeger:ui", "proxy")
        yield "http://jaeger:4318", lambda path: sandbox.cluster.read(proxy + path) or "{}"


def test_api_server_accepts_documented_resources(sandbox):
    manifests = [
        block for page in PAGES for block in extract_blocks(page, "yaml") if "apiVersion: stampbus.io/" in block
    ]
    command = ("apply", "-n", sandbox.namespace, "--dry-run=server", "--warnings-as-errors", "-f", "-")
    assert "messageapp.stampbus.io/billing" in sandbox.cluster.kubectl(*command, stdin="---\n".join(manifests))


def test_example_handles_order_and_retries_failure(sandbox):
    sandbox.kubectl("apply", "--dry-run=server", "--warnings-as-errors", "-f", ROOT / "manifests/tracing")
    sandbox.apply(*load_example().values())
    place_order(sandbox, 7, "ada@example.com")
    wait_for_cluster(
        lambda: "Closed order 7" in sandbox.kubectl("logs", "deployment/shop-async"), "the order to be closed"
    )
    assert "order 7" not in sandbox.kubectl("logs", "deployment/shop-web")

    reply = place_order(sandbox, 8, "full@example.com")
    (failure,) = wait_for_cluster(lambda: sandbox.list(FAILED), "the failure")
    assert (failure["spec"]["type"], failure["spec"]["failureTransport"]) == ("shop.messages.SendReceipt", "failed")
    assert failure["spec"]["correlationId"] == reply["correlation_id"]

    patch = {"spec": {"env": [{"name": "SHOP_MAILBOX_EMPTIED", "value": "/"}]}}
    sandbox.kubectl("patch", "messageapp/shop", "--type=merge", "-p", json.dumps(patch))
    sandbox.kubectl("wait", "--for=condition=RolledOut", "messageapp/shop", "--timeout=120s")
    sandbox.kubectl("annotate", "failedmessages", "--all", "stampbus.io/action=retry")
    logs = ("logs", "-l", "stampbus.io/consumer=async", "--ignore-errors", "--tail=-1")
    wait_for_cluster(lambda: "Mailed full@example.com" in sandbox.kubectl(*logs), "the receipt")


@pytest.mark.slow
def test_trace_spans_request_retries_and_follow_up_messages(sandbox, dsns, jaeger):
    endpoint, read_jaeger = jaeger
    documents = {key: document for key, document in load_example().items() if key[1] != "redis"}
    documents["Secret", "brokers"] = build_secret(dsn=dsns["rabbitmq"])
    documents["MessageApp", "shop"]["spec"]["tracing"] = {"endpoint": endpoint}
    sandbox.apply(*documents.values())

    reply = place_order(sandbox, 7, "busy@example.com")

    def get_complete_trace():
        (trace,) = json.loads(read_jaeger(f"/api/traces/{reply['trace_id']}")).get("data") or [{"spans": []}]
        operations = [span["operationName"] for span in trace["spans"]]
        return operations.count("process async") == 5 and "POST /orders" in operations and trace

    trace = wait_for_cluster(get_complete_trace, "an order, three attempts at its receipt, and an event")
    ids = {span["spanID"] for span in trace["spans"]}
    roots = [span for span in trace["spans"] if not any(reference["spanID"] in ids for reference in span["references"])]
    assert [span["operationName"] for span in roots] == ["POST /orders"]
    assert {process["serviceName"] for process in trace["processes"].values()} == {"shop-web", "shop-async"}

    processed = [
        {tag["key"]: tag["value"] for tag in span["tags"]}
        for span in trace["spans"]
        if span["operationName"] == "process async"
    ]
    assert sum("MailServerBusy" in tags.get("error.type", "") for tags in processed) == 2
    assert {tags["messaging.message.conversation_id"] for tags in processed} == {reply["correlation_id"]}
    assert (
        sandbox.kubectl("exec", "deployment/shop-async", "--", "python", "-c", POD_NAME_SCRIPT).strip()
        in sandbox.get_restart_counts()
    )

    place_order(sandbox, 8, "full@example.com")
    (failure,) = wait_for_cluster(lambda: sandbox.list(FAILED), "the failure")
    wait_for_cluster(
        lambda: "mailbox of full@" in read_jaeger(f"/api/traces/{failure['spec']['traceId']}"), "the failure's trace"
    )
