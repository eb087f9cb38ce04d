import time
from contextlib import ExitStack, closing

import pytest

from stampbus_operator.cluster.kinds import APP, FAILED, RETRY
from tests.e2e.kubernetes.cluster import CommandError, wait_for_cluster
from tests.e2e.kubernetes.namespace import (
    NamespaceFixture,
    add_failures,
    build_resource,
    build_secret,
    build_transport,
    get_condition,
)
from tests.e2e.kubernetes.sample_app import Job


def get_failed_messages(sandbox, **query):
    return {item["spec"]["error"].rpartition(" ")[2]: item for item in sandbox.list(FAILED, **query)}


@pytest.mark.parametrize("dsn", ["redis", "rabbitmq"], indirect=True)
def test_failed_message_resources_support_retry_and_discard(sandbox, dsn):
    sandbox.apply(
        build_secret(dsn=dsn), sandbox.build_app(), build_transport(retryStrategy={"maxRetries": 1, "delay": 1})
    )
    producer = sandbox.create_producer(dsn)
    with producer.correlation("order-7"):
        producer.dispatch_many([Job(f"private-{name}", fails_with=name) for name in ("one", "two", "three")])
    items = wait_for_cluster(
        lambda: len(get_failed_messages(sandbox)) == 3 and get_failed_messages(sandbox), "three FailedMessages"
    )
    one, two, three = (items[name]["metadata"]["name"] for name in ("one", "two", "three"))

    assert one == items["one"]["spec"]["id"] in {failure.id for failure in sandbox.open_queues(dsn)[1].find()}
    header, row = (line.split() for line in sandbox.kubectl("get", "failedmessage", one).splitlines())
    assert header == ["NAME", "TYPE", "TRANSPORT", "ERROR", "ATTEMPTS", "AGE"]
    assert row[1:3] + row[4:6] == ["sample.Job", "async", "one", "2"]
    described = sandbox.kubectl("describe", "failedmessage", one)
    assert "order-7" in described
    assert "raise InjectedError" in described
    assert "private-one" not in described
    error_class = items["one"]["spec"]["errorClass"]
    label_values = {"app": "sample", "transport": "async", "type": "sample.Job", "error": error_class}
    labels = ",".join(f"stampbus.io/{name}={value}" for name, value in label_values.items())
    fields = f"spec.app=sample,spec.transport=async,spec.type=sample.Job,spec.errorClass={error_class}"
    assert len(get_failed_messages(sandbox, labelSelector=labels, fieldSelector=fields)) == 3
    assert not get_failed_messages(sandbox, fieldSelector="spec.type=sample.Note")
    sandbox.wait_for_status(failed=3)

    sandbox.kubectl("delete", "failedmessages", "--all")
    sandbox.apply(sandbox.build_app(failedMessages={"includePayload": True}))
    wait_for_cluster(
        lambda: sum("private" in item["spec"].get("payload", "") for item in get_failed_messages(sandbox).values()) == 3
    )

    sandbox.stop_failing()
    sandbox.kubectl("annotate", "failedmessage", three, "stampbus.io/action=rerty")
    wait_for_cluster(
        lambda: "stampbus.io/refused" in sandbox.get(FAILED, three)["metadata"]["annotations"], "the rejection"
    )
    sandbox.kubectl("annotate", "failedmessage", two, "stampbus.io/action=discard")
    wait_for_cluster(lambda: not sandbox.get(FAILED, two), "the discarded one to be deleted")
    sandbox.kubectl("annotate", "failedmessages", "--all", "stampbus.io/action=retry")
    sandbox.wait_for_status(APP, "sample", failed=0)
    wait_for_cluster(
        lambda: len(sandbox.get_events("finished")) == 2 and not get_failed_messages(sandbox),
        "the others to be handled",
    )
    assert {item["job"] for item in sandbox.get_events("finished")} == {"private-one", "private-three"}


def test_bulk_retry_honors_filter_rate_and_dry_run(sandbox, dsns):
    endpoints, failures = sandbox.open_queues(dsns["postgres"])
    add_failures(endpoints["async_failed"], 40)
    sandbox.apply(build_resource(RETRY, "dry", app="sample", dryRun=True, filter={"error": "KeyError"}))
    sandbox.wait_for_reason(RETRY, "dry", "AppNotFound")
    sandbox.apply(sandbox.build_app())
    sandbox.wait_for_reason(RETRY, "dry", "AppNotReady")
    sandbox.apply(build_transport(consumer={"enabled": False}))
    wait_for_cluster(
        lambda: "async to be ready" in get_condition(sandbox.get(RETRY, "dry")).get("message", ""), "the job to wait"
    )
    sandbox.apply(build_secret(dsn=dsns["postgres"]))
    sandbox.wait_for_status(RETRY, "dry", phase="Succeeded", matched=10, processed=0)
    with pytest.raises(CommandError, match="cannot be changed"):
        sandbox.apply(build_resource(RETRY, "dry", app="sample", dryRun=False))

    started_at = time.monotonic()
    sandbox.apply(build_resource(RETRY, "slow", app="sample", rate=2, filter={"error": "KeyError"}))
    sandbox.wait_for_status(RETRY, "slow", phase="Succeeded", matched=10, processed=10)
    assert time.monotonic() - started_at > 9 / 2
    assert {failure.error_class for failure in failures.find()} == {"OSError"}

    sandbox.apply(build_resource(RETRY, "lost", app="sample", to="nowhere"))
    assert "nowhere" in sandbox.wait_for_reason(RETRY, "lost", "Failed")
    sandbox.apply(build_resource(RETRY, "rest", app="sample", action="discard"))
    sandbox.kubectl("wait", "--for=condition=Complete", "failedmessageretry/rest", "--timeout=120s")
    sandbox.wait_for_status(ready=10, failed=0)


@pytest.mark.exclusive
def test_large_bulk_retry_survives_operator_kill(cluster, dsns):
    with ExitStack() as cleanup:
        sandboxes = {
            dsn: cleanup.enter_context(closing(NamespaceFixture(cluster, dsns["redis"]))) for dsn in dsns.values()
        }
        for dsn, sandbox in sandboxes.items():
            failure_queue = sandbox.open_queues(dsn)[0]["async_failed"]
            add_failures(failure_queue, 1, age_seconds=120, message_type="sample.Rare")
            add_failures(failure_queue, 1000)
            app = sandbox.build_app(failedMessages={"limit": 60})
            sandbox.apply(build_secret(dsn=dsn), app, build_transport(consumer={"enabled": False}))

        counts = [("sample.Job", "OSError", 750), ("sample.Job", "KeyError", 250), ("sample.Rare", "KeyError", 1)]
        top = [dict(zip(("type", "errorClass", "count"), row, strict=True)) for row in counts]
        for sandbox in sandboxes.values():
            sandbox.wait_for_status(APP, "sample", failed=1001, topErrors=top)
            wait_for_cluster(lambda sandbox=sandbox: len(sandbox.list(FAILED)) == 60, "60 resources")
            assert set(get_failed_messages(sandbox)) == {"0", *map(str, range(941, 1000))}

        for sandbox in sandboxes.values():
            sandbox.apply(build_resource(RETRY, "all", app="sample", rate=125))
        wait_for_cluster(
            lambda: any(sandbox.get_status(RETRY, "all").get("processed") for sandbox in sandboxes.values()), "progress"
        )
        cluster.kill_operator()
        assert all(sandbox.get_status(RETRY, "all")["phase"] != "Succeeded" for sandbox in sandboxes.values())

        for dsn, sandbox in sandboxes.items():
            sandbox.wait_for_status(RETRY, "all", phase="Succeeded", matched=1001, processed=1001)
            sandbox.wait_for_status(APP, "sample", failed=0)
            queue = sandbox.open_queues(dsn)[0]["async"]
            with queue.transport.browse() as browser:
                ids = {queue.codec.decode(item.payload).header["id"] for page in browser.pages() for item in page}
            assert ids == {f"message-{number}" for number in range(1000)}
            wait_for_cluster(
                lambda sandbox=sandbox: not sandbox.list(FAILED, limit=1), "the FailedMessages to be deleted"
            )
