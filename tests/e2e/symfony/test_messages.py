import time
from dataclasses import replace

import pytest

from stampbus import DelayStamp
from tests.e2e.symfony.python_side import ORDER, Charge, Ping


def test_python_handles_php_messages(shared):
    shared.run_php("send", "order")
    shared.run_php("send", "ping")
    shared.run_worker("python", 2)
    assert shared.list_failures() == []
    (entry,) = shared.read_log("order")
    assert entry["as_expected"], entry["got"]
    assert shared.get_calls("ping") == [("python", 0)]


def test_php_handles_python_messages(shared):
    shared.app.dispatch_many([replace(ORDER, placed_at=ORDER.placed_at.replace(microsecond=89)), Ping()])
    shared.run_worker("php", 2)
    assert [entry["fields"] for entry in shared.read_log("order")] == [
        {
            "orderId": 7,
            "customerNote": ORDER.customer_note,
            "totalPrice": "19.90",
            "placedAt": "2030-03-04T05:06:07.000089+02:00",
            "deliverOn": "2030-03-09",
            "shippingAddress": {"postalCode": "110 00"},
            "countsBySku": {"red_hat": 1, "blueHat": 2},
            "giftOptions": [],
            "couponCode": None,
        }
    ]
    assert shared.get_calls("ping") == [("php", 0)]


def test_python_worker_respects_php_delay(shared):
    sent_at = time.time()
    shared.run_php("send", "ping", "--delay=1500")
    shared.run_worker("python")
    assert shared.read_log("ping")[0]["at"] >= sent_at + 1.5


def test_php_worker_respects_python_delay(shared):
    sent_at = time.time()
    shared.app.dispatch(Ping(), DelayStamp(1000))
    shared.run_worker("php")
    assert shared.read_log("ping")[0]["at"] >= sent_at + 1


@pytest.mark.parametrize("shared", ["rabbitmq"], indirect=True)
def test_retries_are_not_published_to_other_bound_queues(shared, rabbitmq_server, queue_name):
    shared.run_php("messenger:setup-transports")
    with rabbitmq_server.client() as connection:
        channel = connection.channel()
        other = channel.queue_declare("", exclusive=True).method.queue
        channel.queue_bind(other, queue_name, "")
        shared.app.dispatch(Charge(7))
        shared.run_worker("python", 3)
        assert shared.app.failures.retry().done == 1
        assert channel.queue_declare(other, passive=True).method.message_count == 1
