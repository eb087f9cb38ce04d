"""Producers, workers and commands of the released commit and of the working tree share queues."""

import time
from operator import itemgetter

from tests.compatibility.assertions import assert_contains, assert_event_is_intact
from tests.compatibility.versions import CURRENT, RELEASED, get_version

DELAY_SECONDS = 0.5


def test_released_and_current_processes_share_queues(deployment):
    """The phases are one test because they share their two producers, which outlive `stampbus setup`."""
    deployment.dispatch_message(RELEASED, "before-upgrade")
    deployment.run_cli(CURRENT, "setup")
    check_concurrent_workers(deployment)
    check_handover(deployment, writer=RELEASED, reader=CURRENT)
    check_handover(deployment, writer=CURRENT, reader=RELEASED)


def check_concurrent_workers(deployment):
    """With a worker of each version running, each message is handled once, and all four version pairs occur."""
    labels, version_pairs = ["before-upgrade"], set()
    deadline = time.monotonic() + 60
    with deployment.run_worker(RELEASED), deployment.run_worker(CURRENT):
        while len(version_pairs) < 4:
            assert time.monotonic() < deadline, f"Only these (producer, worker) pairs occurred: {version_pairs}"
            for version in (RELEASED, RELEASED, CURRENT, CURRENT, CURRENT):
                labels.append(f"{version}-{len(labels)}")
                deployment.dispatch_message(version, labels[-1])
            deployment.wait_for_labels(labels)
            version_pairs = {
                (event["label"].partition("-")[0], get_version(event["package_path"]))
                for event in deployment.read_events()
                if event["label"] != "before-upgrade"
            }
    assert_handled_once(deployment, labels)


def check_handover(deployment, *, writer, reader):
    """What `writer` sends, retries, defers and fails is listed, retried and handled by `reader`."""
    deployment.clear_events()
    label_prefixes = {"orders": ""} | ({"invoices": "symfony-"} if deployment.supports_symfony else {})
    deployment.dispatch_message(writer, "parent")
    for prefix in label_prefixes.values():
        deployment.dispatch_message(writer, f"{prefix}failed")
        deployment.dispatch_message(writer, f"{prefix}retried")
    for transport in label_prefixes:
        deployment.run_faulty_worker(writer, transport, 3 if transport == "orders" else 2)

    # A RabbitMQ queue cannot change its type, so a later version may keep failures in a queue with another name.
    cli_version = CURRENT if deployment.broker_name == "rabbitmq" else reader
    failures = sorted(deployment.list_failures(cli_version), key=itemgetter("message_id"))
    expected_failures = [
        {
            "message_id": f"id-{prefix}failed",
            "correlation_id": f"correlation-{prefix}failed",
            "transport": transport,
            "attempts": 1,
            "error": "UnrecoverableError: injected final error",
        }
        for transport, prefix in label_prefixes.items()
    ]
    assert_contains(failures, expected_failures)
    assert all("in charge_card" in failure["traceback"] for failure in failures)
    deployment.run_cli(cli_version, "failed", "retry", "--all", "--force")

    assert deployment.dispatch_message(writer, "unique", unique_key="order-7").get("SentStamp") == ["orders"]
    assert deployment.dispatch_message(reader, "duplicate", unique_key="order-7").get("DuplicateStamp") == ["id-unique"]
    deployment.dispatch_message(writer, "event", bus="events")
    deployment.dispatch_message(writer, "outbox", transport="relayed", outbox_url=deployment.outbox_url)
    labels = ["parent", "deferred", "deferred-rerouted", "unique", "event", "outbox"]
    labels += [prefix + suffix for prefix in label_prefixes.values() for suffix in ("failed", "retried")]

    with deployment.run_worker(reader):
        deployment.wait_for_labels(["event"])
        delayed_labels = [f"{prefix}delayed" for prefix in label_prefixes.values()]
        sent_at = time.time()
        for label in delayed_labels:
            deployment.dispatch_message(writer, label, delay_seconds=DELAY_SECONDS)
        deployment.wait_for_labels(labels + delayed_labels)

    assert_handled_once(deployment, labels + delayed_labels)
    for event in deployment.read_events():
        assert get_version(event["package_path"]) == (writer if event["label"] == "parent" else reader)
        if event["label"] in delayed_labels:
            assert event["timestamp"] >= sent_at + DELAY_SECONDS
    # The worker of `reader` has released the key that `writer` reserved.
    result = deployment.dispatch_message(writer, "successor", unique_key="order-7")
    assert result.get("SentStamp") == ["orders"]
    deployment.run_faulty_worker(writer, "orders", 1)


def assert_handled_once(deployment, labels):
    for handler_name in ("reserve_stock", "charge_card"):
        assert sorted(event["label"] for event in deployment.read_events(handler_name)) == sorted(labels)
    for event in deployment.read_events():
        assert_event_is_intact(event)
