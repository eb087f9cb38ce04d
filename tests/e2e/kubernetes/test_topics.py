"""Two apps in one namespace, connected by a topic on RabbitMQ whose store is on Redis."""

import pytest

from stampbus_operator.cluster.kinds import DEPLOYMENT, POD, TOPIC, TRANSPORT
from tests.e2e.kubernetes.namespace import build_resource, build_route, build_secret, build_transport


def build_topic_resources(app):
    source = {"secretKeyRef": {"name": "brokers", "key": "dsn"}}
    store = {"key": "redis", "name": "state", "sendOnly": True, "options": {"queue_name": "state"}}
    return (
        build_resource(TOPIC, f"{app}-events", app=app, name="events", dsnFrom=source, store="state"),
        build_transport(f"{app}-state", app=app, **store),
    )


@pytest.mark.slow
def test_subscriber_at_zero_replicas_receives_publications_until_deleted(sandbox, dsns):
    subscriber = build_transport(store="state", subscriptions={"events": ["sample.Job"]})
    subscriber["metadata"]["annotations"] = {"stampbus.io/paused": "true"}
    route = build_route(messages=["sample.*"], transports=["events"])
    route["spec"]["app"] = "shop"
    sandbox.apply(
        build_secret(dsn=dsns["rabbitmq"], redis=dsns["redis"]),
        *(sandbox.build_app(), subscriber, *build_topic_resources("sample")),
        *(sandbox.build_app() | {"metadata": {"name": "shop"}}, route, *build_topic_resources("shop")),
    )
    sandbox.wait_for_reason(TRANSPORT, "async", "Subscribed", type="Subscribed")
    sandbox.wait_for_reason(TRANSPORT, "shop-state", "SendOnly", type="Consumed")
    assert [item["metadata"]["name"] for item in sandbox.list(DEPLOYMENT)] == ["sample-async"]
    assert not sandbox.list(POD)

    script = "import sample; sample.app.dispatch_many([sample.Job('published'), sample.Note('unmatched')])"
    publisher = sandbox.build_user_pod(script, app="shop")
    publisher["spec"]["restartPolicy"] = "Never"
    sandbox.apply(publisher)
    sandbox.wait_for_status(ready=1, replicas=0)
    sandbox.kubectl("annotate", "messagetransport/async", "stampbus.io/paused-")
    assert sandbox.wait_for_job("published")["transport"] == "async"
    sandbox.wait_for_status(TOPIC, "shop-events", queues=[f"{sandbox.namespace}.async"], unmatched=1)
    row = sandbox.kubectl("get", "mtopic/shop-events", "--no-headers").split()
    assert row[1:6] == ["shop", "Ready", f"{sandbox.namespace}.events", "1", "1"]

    sandbox.kubectl("delete", "messagetopic/sample-events", "messagetransport/async", "messagetransport/sample-state")
    sandbox.wait_for_status(TOPIC, "shop-events", subscribers=0)
