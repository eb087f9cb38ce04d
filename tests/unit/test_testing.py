"""Harness: the order of handling, the simulated clock, several apps and the pytest fixture."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from stampbus import App, ConfigError, DeduplicateStamp, DelayStamp, RecoverableError, TransportNamesStamp
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, create_queued_app


def test_drain_orders_by_due_time_across_transports():
    app, numbers = create_queued_app(transports={"async": "in-memory://", "later": "in-memory://"}), []

    @app.handler
    def handle_order(message: Order):
        numbers.append(message.number)
        if message.number == 3:
            app.dispatch(Order(5), DelayStamp(30_000))

    with Harness(app) as harness:
        app.dispatch(Order(6), DelayStamp(3_600_000))
        app.dispatch(Order(4), DelayStamp(80_000))
        app.dispatch(Order(3), DelayStamp(60_000), TransportNamesStamp("later"))
        app.dispatch(Order(2), TransportNamesStamp("later"))
        app.dispatch(Order(1))
        assert harness.drain() == 6
    assert numbers == [1, 2, 3, 4, 5, 6]


def test_retries_have_no_jitter():
    app, numbers = create_queued_app(retry={"delay": 1000, "max_retries": 1, "jitter": 0.5}), []
    app.handler(lambda message: numbers.append(message.number) or 1 / 0, handles=Order)
    with Harness(app) as harness:
        app.dispatch_many(map(Order, range(20)))
        harness.drain(raise_failures=False)
    assert numbers == [*range(20)] * 2


def test_drain_stops_at_max_attempts_and_keeps_remaining_messages():
    app, errors = create_queued_app(), [RecoverableError()] * 5

    @app.handler
    def handle_order(message: Order):
        if errors:
            raise errors.pop()

    with Harness(app) as harness:
        app.dispatch(Order())
        with pytest.raises(AssertionError, match="after 3 attempts"):
            harness.drain(max_attempts=3)
        assert harness.drain(max_attempts=3) == 3


START_TIME = datetime(2030, 1, 1, tzinfo=UTC)
ORDER_NAME = "tests.support.apps.simple.Order"


def test_advance_time_interleaves_delays_retries_and_schedules():
    schedules = {
        "interval": {"every": 60, "message": ORDER_NAME, "fields": {"number": 1}},
        "cron": {"cron": "2 0 * * *", "message": ORDER_NAME, "fields": {"number": 2}},
    }
    app, attempts = create_queued_app(retry={"delay": 50_000, "multiplier": 2}, schedules=schedules), []

    @app.handler
    def handle_order(message: Order):
        attempts.append(((harness.now - START_TIME).total_seconds(), message.number))
        if message.number == 3:
            raise ValueError

    with Harness(app, start_time=START_TIME) as harness:
        app.dispatch(Order(3))
        app.dispatch(Order(4), DelayStamp(90_000))
        assert harness.advance_time(timedelta(minutes=2)) == 6
        assert attempts == [(0, 3), (50, 3), (60, 1), (90, 4), (120, 1), (120, 2)]
        assert harness.advance_time(29) == 0
        assert harness.advance_time(31) == 2
        assert attempts[6:] == [(150, 3), (180, 1)]
        with pytest.raises(ValueError, match=r"^$"):
            harness.advance_time(timedelta(hours=1))
        assert harness.now == START_TIME + timedelta(seconds=350)
        assert [failure.failed_at.date() for failure in harness.failures] == [START_TIME.date()]


def test_fractional_delays_are_due_at_their_sum():
    app = create_queued_app()
    app.handler(lambda message: app.dispatch(message, DelayStamp(100)), handles=Order)
    with Harness(app, start_time=START_TIME) as harness:
        app.dispatch(Order(), DelayStamp(100))
        assert [harness.advance_time(0.7, max_attempts=2) for _ in range(10)] == [7] * 10


def test_advance_time_stops_a_loop_without_delay():
    app = create_queued_app()
    app.handler(lambda message: app.dispatch(message), handles=Order)
    with Harness(app) as harness:
        app.dispatch(Order())
        with pytest.raises(AssertionError, match="after 5 attempts"):
            harness.advance_time(1, max_attempts=5)


def test_unique_key_expires_on_the_simulated_clock():
    app = create_queued_app()
    with Harness(app) as harness:
        app.dispatch(Order(1), DeduplicateStamp("key", ttl=60))
        queue = app.get_transport("async")
        queue.settle(queue.fetch(1, 0))  # As a purge does, this leaves the key.
        harness.advance_time(59)
        app.dispatch(Order(2), DeduplicateStamp("key"))
        harness.advance_time(1)
        app.dispatch(Order(3), DeduplicateStamp("key"))
        assert harness.sent() == [Order(1), Order(3)]


def test_aadvance_time_runs_handlers_on_the_running_loop():
    app, loops = create_queued_app(), []

    @app.handler
    async def handle_order(message: Order):
        loops.append(asyncio.get_running_loop())

    async def run_test():
        with Harness(app) as harness:
            await app.adispatch(Order(), DelayStamp(1000))
            await harness.aadvance_time(1)
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(run_test())


def test_invalid_arguments_are_rejected():
    app = create_queued_app()
    with pytest.raises(ValueError, match="start_time must have a time zone"):
        Harness(app, start_time=datetime(2030, 1, 1))
    with Harness(app) as harness:
        for duration in (-1, float("inf"), float("nan")):
            with pytest.raises(ValueError, match="duration must be"):
                harness.advance_time(duration)
        with pytest.raises(ConfigError, match="asnyc"):
            harness.drain("asnyc")
    with pytest.raises(RuntimeError, match="inside its `with`"):
        harness.drain()


def test_apps_share_a_queue_under_different_transport_names():
    orders = App({"transports": {"outgoing": "redis://127.0.0.1:1?queue_name=billing"}, "routing": {"*": "outgoing"}})
    billing = App({"transports": {"billing": "redis://localhost:1"}})
    billing.handler(lambda message: 1 / message.number, handles=Receipt)
    with Harness(orders, billing) as harness:
        orders.dispatch_many([Receipt(1), Receipt(0)])
        assert harness.sent(transport="outgoing") == harness.sent(transport="billing") == [Receipt(1), Receipt(0)]
        assert harness.drain("outgoing", raise_failures=False) == 5
        assert [failure.error_class for failure in harness.failures] == ["ZeroDivisionError"]


@pytest.mark.parametrize(
    ("dsns", "expected"),
    [
        (["redis://127.0.0.1:1", "redis://127.0.0.1:1"], [0, 0]),
        (["redis://127.0.0.1:1", "redis://127.0.0.1:2"], [1, 0, 1]),
        (["in-memory://", "in-memory://"], [1, 0, 1]),
    ],
)
def test_queues_and_schedules_are_shared_only_on_one_broker(dsns, expected):
    schedules = {"interval": {"every": 60, "message": ORDER_NAME}}
    apps, app_indexes = [create_queued_app(dsn, schedules=schedules) for dsn in dsns], []
    for index, app in enumerate(apps):
        app.handler(lambda message, index=index: app_indexes.append(index), handles=Order)
    with Harness(*apps, start_time=START_TIME) as harness:
        apps[1].dispatch(Order())
        harness.advance_time(60)
    assert app_indexes == expected
