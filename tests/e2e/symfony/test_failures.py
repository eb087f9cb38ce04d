import json

import pytest

from stampbus.serialization.frame import Frame
from stampbus.serialization.symfony import codec as symfony
from stampbus.transports import Outgoing
from tests.e2e.symfony.python_side import Charge
from tests.support.polling import wait_until
from tests.support.transport_helpers import browse_all


@pytest.mark.parametrize("sides", [("python", "php", "python"), ("php", "python", "php")], ids="-".join)
def test_attempt_count_and_handled_stamps_are_shared(shared, sides):
    shared.run_php("send", "charge")
    for side in sides:
        shared.run_worker(side)
    assert shared.get_calls("charge") == [(side, retries) for retries, side in enumerate(sides)]
    assert [side for side, _ in shared.get_calls("audit")] == list(sides[:2])
    assert {entry["tenant"] for entry in shared.read_log("charge") if entry["side"] == "php"} == {"acme"}
    failure = shared.wait_for_failure()
    assert (failure.attempts, failure.transport) == (3, "async")
    assert failure.error_message.lower() == f"{sides[-1]} was declined"


def test_stampbus_lists_and_retries_php_failure(shared):
    shared.run_php("send", "charge")
    shared.run_worker("php", 3)
    first = shared.wait_for_failure()
    (record,) = json.loads(shared.run_stampbus("failed", "show", "--format=json"))
    assert (record["id"], record["type"], record["attempts"]) == (first.id, "App\\Message\\Charge", 3)
    assert record["error"] == "RuntimeException: PHP was declined"
    assert "App\\Handlers->charge" in first.traceback

    shared.run_stampbus("failed", "retry", first.id, "--force")
    assert shared.list_failures() == []
    # PHP would discard a message that still had a SentToFailureTransportStamp.
    shared.run_worker("php", 3)
    assert shared.get_calls("charge") == [("php", 0), ("php", 1), ("php", 2)] * 2
    assert shared.get_calls("audit") == [("php", 0)]
    assert (shared.wait_for_failure().attempts, shared.wait_for_failure().id != first.id) == (3, True)


def test_php_lists_and_retries_python_failure(shared):
    shared.app.dispatch(Charge(7))
    shared.run_worker("python", 3)
    failed_at = shared.wait_for_failure().failed_at
    shared.fix_charge_handler()
    output = " ".join(shared.run_php("messenger:failed:retry", "--force").split())
    for row in ("Error Python was declined", "Error Class RuntimeError", "Transport async"):
        assert row in output
    assert f"Failed at {failed_at:%Y-%m-%d %H:%M:%S}" in output
    assert shared.get_calls("charge")[3:] == [("php", 0)]
    assert shared.list_failures() == []


def test_php_serialized_message_fails_intact_with_serializer_hint(shared):
    shared.run_php("send", "order", "--to=php_serialized")
    queue = shared.app.reloader.endpoints["async"].transport
    (sent,) = wait_until(lambda: browse_all(queue))
    shared.run_worker("python")
    failure = shared.wait_for_failure()
    assert "serializer: messenger.transport.symfony_serializer" in failure.error_message
    assert json.loads(failure.payload) == json.loads(sent.payload)

    assert shared.app.failures.retry().skipped == {"PHP would delete them from 'async', as it cannot decode them": 1}
    shared.app.failures.retry(to="async")
    shared.run_php("messenger:consume", "php_serialized", "--limit=1", "--sleep=0.02")
    assert shared.read_log("order")[0]["fields"]["orderId"] == 7


def test_php_retry_preserves_undecodable_payload(shared):
    shared.app.reloader.endpoints["async"].send([Outgoing(b"\xff\x00 no message")])
    shared.run_worker("python")
    payload = shared.wait_for_failure().payload
    assert "Error Class DecodeError" in " ".join(shared.run_php("messenger:failed:retry", "--force").split())
    assert b"no message" in payload
    assert (shared.wait_for_failure().payload, shared.wait_for_failure().frame.header["raw"]) == (payload, True)


@pytest.mark.parametrize("shared", ["rabbitmq"], indirect=True)
def test_correlation_id_survives_php_retry_on_rabbitmq(shared):
    with shared.app.correlation("order-7"):
        shared.app.dispatch(Charge(7))
    shared.run_worker("php")
    shared.run_worker("python")
    assert shared.read_log("charge")[-1]["correlation_id"] == "order-7"


@pytest.mark.parametrize("shared", ["rabbitmq"], indirect=True)
def test_failure_over_rabbitmq_header_limit_survives_php_retry(shared):
    stamp = {"X-Message-Stamp-App\\Huge": json.dumps(["x" * 200_000]), "x" * 300: "a long name"}
    frame = symfony.decode(json.dumps({"body": "{}", "headers": {"type": "App\\Ping", **stamp}}).encode())
    failed = frame.replace_headers(failure={"id": "1", "transport": "async", "failed_at": 0})
    shared.app.reloader.endpoints["failed"].send([Outgoing(symfony.encode(failed))])
    shared.run_php("messenger:failed:retry", "--force")
    assert stamp.items() <= json.loads(shared.wait_for_failure().frame.header["php"]).items()


def test_retry_skips_failure_without_php_name(shared):
    record = {"id": "1", "transport": "async", "failed_at": 0}
    frames = [Frame({"v": 1, "type": name, "failure": record}, b"{}") for name in ("shop.Ping", "App\\Ping")]
    shared.app.reloader.endpoints["failed"].send([Outgoing(symfony.encode(frame)) for frame in frames])
    progress = shared.app.failures.retry()
    assert (progress.done, progress.skipped.total(), shared.wait_for_failure().type) == (1, 1, "shop.Ping")
