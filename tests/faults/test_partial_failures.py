"""Which handlers rerun after one of two fails, and delivery of the messages that they deferred."""

import pytest

from tests.support.apps.ordering import FOLLOW_UP_OFFSET, Order
from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS
from tests.support.servers.sqlite import SqliteServer
from tests.support.worker_harness import DeliveryCounts

APP_PATH = "tests.support.apps.ordering:app"


def send_order(harness, **fields):
    (number,) = harness.send(1, Order, **fields)
    harness.sent.add(number + FOLLOW_UP_OFFSET)


def count_handler_runs(harness):
    return [harness.event_log.get_counts(handler).total() for handler in ("first", "second")]


@pytest.mark.parametrize(
    ("broker", "middleware", "expected"),
    [("sqlite", [], [1, 2]), *((name, ["transaction"], [2, 2]) for name in BROKERS)],
    indirect=["broker"],
)
def test_successful_handler_reruns_only_after_transaction_rollback(make_harness, broker, middleware, expected):
    harness = make_harness(broker.dsn, app=APP_PATH)
    send_order(harness)
    harness.config["buses"] = {"messenger.bus.default": {"middleware": middleware}}
    harness.save_config()
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=2)
    assert count_handler_runs(harness) == expected
    assert harness.get_transport().depth().ready == 0


@pytest.mark.parametrize(
    ("broker", "outage"), [*((name, "short") for name in BROKERS), ("redis", "long")], indirect=["broker"]
)
def test_deferred_message_survives_send_failure(make_harness, broker, outage):
    retry = {"max_retries": 1000, "multiplier": 1} if outage == "short" else {"max_retries": 1}
    harness = make_harness(broker.dsn, app=APP_PATH, retry=retry)
    with SqliteServer() as other_server:
        harness.config["transports"]["other"] = {"dsn": f"{other_server.dsn}?timeout=0.2"}
        harness.save_config()
        other_server.stop()
        send_order(harness, follow_up_transport="other")
        worker = harness.start_worker().wait_for_log("Quick failed on attempt 2")
        if outage == "long":
            wait_until(harness.list_failures, interval=0.2)
        other_server.start()
        if outage == "long":
            assert harness.app.failures.retry().done == 1
        harness.start_worker("other")
        harness.wait_for_event("done", harness.sent)
        assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=2)
    assert count_handler_runs(harness) == [1, 2]
    assert "Sending to 'other' failed" in worker.log
