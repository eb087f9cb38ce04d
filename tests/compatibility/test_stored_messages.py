"""The working tree reads what the released commit left in each broker, with no manual step."""

import json
import time
from operator import itemgetter

from tests.compatibility.adapter import wait_until
from tests.compatibility.assertions import assert_contains, assert_event_is_intact
from tests.compatibility.deployment import LOCAL_DATABASE
from tests.compatibility.storage import get_storage_module
from tests.compatibility.storage.clock import compute_time_offset
from tests.compatibility.storage.encoding import read_json
from tests.compatibility.storage.sqlite import restore_file
from tests.compatibility.versions import CURRENT, FIXTURES_DIRECTORY, get_version

LABELS = ["ready", "event", "unique", "delayed", "retried", "failed", "suspect", "outbox"]
DEFERRED_LABELS = ["deferred", "deferred-rerouted"]
SYMFONY_LABELS = ["symfony-ready", "symfony-delayed", "symfony-retried", "symfony-failed"]


def restore_fixture(server, deployment):
    """Return the content of `recording.json`."""
    fixture_directory = FIXTURES_DIRECTORY / deployment.broker_name
    recording = read_json(fixture_directory / "recording.json")
    time_offset = compute_time_offset(recording["recorded_at"])
    get_storage_module(deployment.broker_name).restore_namespace(server, deployment.dsn, fixture_directory, time_offset)
    restore_file(fixture_directory / LOCAL_DATABASE, deployment.directory / LOCAL_DATABASE, time_offset)
    return recording


def list_ticks(deployment):
    events = [event for event in deployment.read_events() if event["label"] == "scheduled"]
    for event in events:
        assert (event["changed_fields"], event["stamps"]["ScheduledStamp"][0]) == ({}, "every-second")
    return [event["stamps"]["ScheduledStamp"][1] for event in events]


def test_every_recorded_message_is_read_intact(broker, deployment):
    recording = restore_fixture(broker, deployment)
    recorded_failures = recording["failures"]
    labels = LABELS + DEFERRED_LABELS + (SYMFONY_LABELS if deployment.supports_symfony else [])
    deployment.write_config(has_schedule=True)

    failures = deployment.list_failures(CURRENT)
    assert_contains(sorted(failures, key=itemgetter("id")), sorted(recorded_failures, key=itemgetter("id")))
    duplicate = deployment.dispatch_message(CURRENT, "duplicate", unique_key="order-7")
    assert duplicate.get("DuplicateStamp") == ["id-unique"]

    [undecodable] = [failure for failure in recorded_failures if failure["type"] == "(undecodable)"]
    failure_ids = [failure["id"] for failure in recorded_failures if failure is not undecodable]
    deployment.run_cli(CURRENT, "failed", "retry", "--force", *failure_ids)
    started_at = time.time()
    with deployment.run_worker(CURRENT):
        deployment.wait_for_labels(labels)
        wait_until(
            lambda: any(0 <= recording["recorded_at"] - tick < 60 for tick in list_ticks(deployment)), "a recorded tick"
        )
        # A schedule whose stored state was not read would start at `started_at`, and send no earlier tick.
        wait_until(
            lambda: any(started_at - 600 < tick < started_at - 10 for tick in list_ticks(deployment)),
            "a tick that was missed since the recording",
        )

    events = [event for event in deployment.read_events() if event["label"] != "scheduled"]
    assert sorted(event["label"] for event in events) == sorted(labels)
    for event in events:
        assert get_version(event["package_path"]) == CURRENT
        assert_event_is_intact(event)
    first_handler_labels = {event["label"] for event in deployment.read_events("reserve_stock")}
    assert first_handler_labels == {"scheduled", *labels} - {"retried", "failed", "symfony-retried", "symfony-failed"}

    assert deployment.dispatch_message(CURRENT, "successor", unique_key="order-7").get("SentStamp") == ["orders"]
    assert_contains(deployment.list_failures(CURRENT), [undecodable])
    if deployment.broker_name != "rabbitmq":  # RabbitMQ cannot count the delayed messages of one queue.
        counts = json.loads(deployment.run_cli(CURRENT, "stats", "orders", "--format", "json"))
        assert_contains(counts, {"orders": {"ready": 1, "in_flight": 0, "delayed": 1}})
