"""The rules of jobs, chains and groups that do not depend on a broker, under a Harness or without a route."""

import asyncio
import weakref
from dataclasses import dataclass

import pydantic
import pytest
import sqlalchemy as sa
from sqlalchemy.orm import sessionmaker

from stampbus import (
    App,
    ChainStamp,
    ConfigError,
    DeduplicateStamp,
    DelayStamp,
    DispatchAfterCurrentBusStamp,
    DispatchOnFailureStamp,
    EncodeError,
    Envelope,
    FailedMessageStamp,
    GroupCompletedStamp,
    GroupProgress,
    HandlerFailedError,
    JobCancelledError,
    JobFailedError,
    JobStamp,
    JobStatus,
    ReceivedStamp,
    Stamp,
    TransportError,
    TransportNamesStamp,
    UnknownJobError,
)
from stampbus.admin.failures import MATCH_ALL
from stampbus.testing import Harness
from tests.support.apps.calculations import Area, Calculator, Finished, Square
from tests.support.apps.simple import Order, create_queued_app, run_worker
from tests.support.polling import wait_until


@dataclass(frozen=True)
class TenantStamp(Stamp):
    name: str


class Thumbnail(pydantic.BaseModel):
    content: bytes


@pytest.fixture
def app():
    return create_queued_app("redis://localhost")


@pytest.fixture
def harness(app, calculator):
    with Harness(app) as harness:
        yield harness


def test_result_expires_and_an_unknown_id_raises_at_once(app, harness):
    job = app.submit_job(Square(2), DelayStamp(2 * 86_400_000), result_type=Area)
    harness.advance_time(86_401)
    assert job.get_status() is JobStatus.QUEUED
    harness.advance_time(86_400)
    assert job.get_result() == Area(4)
    harness.advance_time(86_400)
    for job_id in (job.id, "", "job-\0", app.submit_group([]).id):
        assert (app.get_job(job_id).get_status(), app.get_job(job_id).cancel()) == (JobStatus.UNKNOWN, False)
        with pytest.raises(UnknownJobError):
            app.get_job(job_id).get_result(timeout=None)


def test_cancellation_outlasts_result_ttl(app, harness, calculator):
    assert app.submit_job(Square(2), DelayStamp(40 * 86_400_000)).cancel()
    assert (harness.drain(), calculator.numbers) == (1, [])


def test_cancellation_outlasts_the_delay_of_a_later_step(app, harness, calculator):
    job = app.submit_job(Square(1), ChainStamp(Envelope.wrap(Square(2), DelayStamp(40 * 86_400_000))))
    harness.advance_time(1)
    assert job.cancel()
    assert (harness.drain(), calculator.numbers) == (1, [1])


@pytest.mark.parametrize(
    ("result", "reason"),
    [(object(), "of type object, cannot be encoded"), ("x" * 2**20, "over the limit of 1 MiB")],
    ids=["type", "size"],
)
def test_invalid_result_fails_the_job_without_a_retry(app, harness, calculator, result, reason):
    app.handler(lambda order: result, handles=Order, name="return_result")
    job = app.submit_job(Order(), DispatchOnFailureStamp(Finished()))
    assert (harness.drain(), len(calculator.finished), harness.failures) == (2, 1, [])
    with pytest.raises(JobFailedError, match=f"EncodeError: The result.*{reason}"):
        job.get_result()


def test_result_is_the_first_that_is_not_none_also_across_a_retry(app, harness):
    errors = [ValueError("transient error")]

    def fail_once(order):
        if errors:
            raise errors.pop()
        return "last"

    expected = {"small": [Thumbnail(content=b"\xff")]}
    for priority, function in enumerate([fail_once, lambda order: expected, lambda order: None]):
        app.handler(function, handles=Order, name=f"handler-{priority}", priority=priority)
    jobs = [app.submit_job(Order(), result_type=dict[str, list[Thumbnail]]) for _ in range(2)]
    assert harness.drain() == 3
    assert [job.get_result() for job in jobs] == [expected] * 2


def test_duplicate_follows_the_original_job_or_is_cancelled(app, harness):
    original = app.submit_job(Square(1), DeduplicateStamp("a"))
    assert app.submit_job(Square(2), DeduplicateStamp("a")) == original
    app.dispatch(Square(3), DeduplicateStamp("b"))
    with pytest.raises(JobCancelledError, match="dropped as a duplicate of the message"):
        app.submit_job(Square(4), DeduplicateStamp("b")).get_result()
    group = app.submit_group([Square(5), Square(6)], DeduplicateStamp("c"))
    harness.drain()
    assert group.get_progress() == GroupProgress(2, 1, 0, 1)


def test_batch_handler_returns_results_to_jobs(make_app):
    app = create_queued_app()

    @app.handler
    def double_numbers(orders: list[Order]) -> list[int]:
        return [order.number * 2 for order in orders]

    group = app.submit_group(map(Order, range(3)))
    job = app.submit_job(Order(5))
    run_worker(app, limit=4)
    assert (list(group.iterate_results()), job.get_result()) == ([0, 2, 4], 10)


def test_unrouted_job_chain_and_group_are_done_at_once():
    app = App({})
    calculator = Calculator(app)
    calculator.rejected_numbers.add(5)
    job = app.submit_job(Square(1), ChainStamp(Square(2)), result_type=Area)
    assert app.get_job(job.id, result_type=Area).get_result(timeout=0) == Area(4)
    assert app.submit_job(Square(5)).get_status() is JobStatus.FAILED
    with pytest.raises(HandlerFailedError):
        app.dispatch(Square(4), ChainStamp(Square(5), Square(6)), DispatchOnFailureStamp(Finished()))
    assert calculator.finished[0].last(FailedMessageStamp).error_message == "rejected 5"
    assert calculator.numbers == [1, 2, 5, 4, 5]
    asyncio.run(app.asubmit_group(map(Square, [4, 5, 6]), on_complete=Finished()))
    app.submit_group([], on_complete=Finished())
    assert calculator.results == [[16, 36], []]


def test_steps_keep_delays_and_inherit_stamps_across_local_and_queued_steps(app, harness, calculator):
    app.register_stamp(TenantStamp, propagate=True)

    @app.handler
    def start_chain(order: Order) -> None:
        steps = ChainStamp(Square(2), Envelope.wrap(Finished(), DelayStamp(60_000)))
        app.dispatch(Square(1), TransportNamesStamp([]), steps, DispatchAfterCurrentBusStamp())

    app.dispatch(Order(), TenantStamp("acme"))
    harness.advance_time(59)
    assert (calculator.numbers, calculator.finished) == ([1, 2], [])
    harness.advance_time(1)
    assert calculator.finished[0].all(TenantStamp) == [TenantStamp("acme")]


def test_group_does_not_complete_before_it_is_sealed(app, harness, calculator):
    async def generate_members():
        for number in range(1002):
            if number == 1001:
                assert (await harness.adrain(), calculator.finished) == (1000, [])
            yield Square(number)

    async def submit_and_read_results():
        group = await app.asubmit_group(
            generate_members(), on_complete=Envelope.wrap(Finished(), ChainStamp(Square(-1)))
        )
        await harness.adrain()
        return [area["value"] async for area in group.aiterate_results()]

    assert [asyncio.run(submit_and_read_results())] == calculator.results == [[number**2 for number in range(1002)]]
    assert calculator.numbers[-1] == -1


def test_empty_group_completes(app, harness, calculator):
    group = app.submit_group([], on_complete=Finished())
    harness.drain()
    assert calculator.finished[0].last(GroupCompletedStamp) == GroupCompletedStamp(group.id, 0, 0, 0, 0)


def test_group_whose_submission_fails_is_cancelled(app, harness, calculator):
    with pytest.raises(ZeroDivisionError):
        app.submit_group((Square(1 // (600 - number)) for number in range(700)), on_complete=Finished())
    assert (harness.drain(), calculator.numbers, calculator.finished) == (500, [], [])


def test_group_whose_last_send_has_an_unknown_outcome_does_not_complete(app, harness, calculator, monkeypatch):
    send = app.get_transport("async").send

    def lose_reply(messages):
        send(messages)
        raise TransportError("The connection was closed", outcome_unknown=True)

    with monkeypatch.context() as patch:
        patch.setattr(app.get_transport("async"), "send", lose_reply)
        with pytest.raises(TransportError):
            app.submit_group([Square(1)], on_complete=Finished())
    assert (harness.drain(), calculator.numbers, calculator.finished) == (1, [], [])


def test_member_of_a_cancelled_group_does_not_start_when_redelivered_after_completion(app, harness, calculator):
    group = app.submit_group([Square(1)], on_complete=Finished())
    [[message]] = app.get_transport("async").pages()
    assert group.cancel()
    harness.drain()
    app.get_transport("async").send([(message.payload, 0)])
    harness.drain()
    assert (calculator.numbers, len(calculator.finished), group.get_progress()) == ([], 1, GroupProgress(1, 0, 0, 1))


def test_submit_group_retains_a_bounded_number_of_members(app, harness):
    live_members, live_counts = weakref.WeakSet(), []

    def create_member(number):
        live_members.add(member := Square(number))
        live_counts.append(len(live_members))
        return member

    assert app.submit_group(map(create_member, range(3000))).get_progress().total == 3000
    assert max(live_counts) < 1100


def test_job_uses_a_store_that_the_workers_of_its_steps_can_reach(make_app, tmp_path):
    config = {"transports": {"memory": "in-memory://", "async": f"sqlite:///{tmp_path}/bus.db"}}
    app, worker_app = make_app(config), make_app(config)
    Calculator(app), Calculator(worker_app)
    routed = Envelope.wrap(Square(3), TransportNamesStamp("async"))
    job = app.submit_job(Square(2), ChainStamp(routed), result_type=Area)
    run_worker(worker_app, "async", limit=1)
    assert job.get_result(timeout=0) == Area(9)
    with pytest.raises(ConfigError, match="the workers of 'async' cannot update"):
        app.submit_job(Square(2), TransportNamesStamp("memory"), ChainStamp(routed))
    with pytest.raises(ConfigError, match="the workers of 'async' cannot update"):
        app.submit_group([Square(2), routed])


def test_unsupported_combinations_are_rejected_by_name():
    transports = {"one": "in-memory://", "two": "in-memory://", "rabbitmq": "amqp://localhost"}
    app = App({"transports": transports, "routing": {"*": "one"}})
    for stamp, reason in [
        (TransportNamesStamp(["one", "two"]), "several transports"),
        (TransportNamesStamp("rabbitmq"), "name it in `store:`"),
        (ReceivedStamp("one"), "cannot have a ReceivedStamp"),
        (DispatchAfterCurrentBusStamp(), "cannot have a DispatchAfterCurrentBusStamp"),
        (ChainStamp(Envelope.wrap(Order(), DeduplicateStamp("a"))), "cannot have a DeduplicateStamp"),
        (ChainStamp(Envelope.wrap(Order(), ChainStamp(Order()))), "A step cannot have a ChainStamp"),
        (ChainStamp(*[Order()] * 1001), "at most 1000"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            app.submit_job(Order(), stamp)
    with pytest.raises(EncodeError, match="object cannot be sent"):
        app.dispatch(Order(), ChainStamp(object()))
    assert app.get_transport("one").depth().ready == 0


def test_claim_check_stores_large_steps_and_deletes_unused_ones(tmp_path):
    settings = {"dsn": "in-memory://", "claim_check": {"url": tmp_path.as_uri(), "threshold": 1000}}
    app = App({"transports": {"async": settings}, "routing": {"*": "async"}})
    calculator = Calculator(app)
    calculator.rejected_numbers.add(5)
    on_failure = DispatchOnFailureStamp(Finished("x" * 2000))
    app.dispatch(Square(1), ChainStamp(Square(2, padding="x" * 9_000_000)), on_failure)
    app.submit_job(Square(3), ChainStamp(Square(4, padding="x" * 2000)), on_failure).cancel()
    app.dispatch(Square(5), ChainStamp(Square(6, padding="x" * 2000)), on_failure)

    def count_objects():
        return sum(path.is_file() for path in tmp_path.rglob("*"))

    assert count_objects() == 6
    run_worker(app, limit=5)
    assert (sorted(calculator.numbers), len(calculator.finished), count_objects()) == ([1, 2, 5], 1, 1)
    app.failures.remove(MATCH_ALL)
    assert count_objects() == 0


def test_outbox_sends_a_job_at_the_commit_and_cancels_it_at_a_rollback(make_app, tmp_path):
    database_url = f"sqlite:///{tmp_path}/shop.db"
    transports = {"async": {"dsn": f"sqlite:///{tmp_path}/bus.db", "outbox": "outbox"}, "outbox": database_url}
    app, engine = make_app({"transports": transports, "routing": {"*": "async"}}), sa.create_engine(database_url)
    Calculator(app)
    with engine.connect() as connection, app.outbox(connection):
        committed = app.submit_job(Square(2), ChainStamp(Square(3)), result_type=Area)
        connection.commit()
        rolled_back = app.submit_job(Square(4))
        with pytest.raises(ConfigError, match="admits one writer"):
            app.submit_job(Square(5), TransportNamesStamp("outbox"))
        connection.rollback()
    engine.dispose()
    run_worker(app, limit=3)
    assert committed.get_result(timeout=0) == Area(9)
    wait_until(lambda: rolled_back.get_status() is JobStatus.CANCELLED)


def test_inbox_keeps_the_result_for_a_repeat(tmp_path, monkeypatch):
    engine, stamps = sa.create_engine(f"sqlite:///{tmp_path}/shop.db"), []
    buses = {"command.bus": {"middleware": ["transaction", "inbox"]}}
    app = create_queued_app(session_factory=sessionmaker(engine), buses=buses)

    @app.handler
    def place_order(order: Order, envelope: Envelope) -> int:
        stamps.append(envelope.last(JobStamp))
        return 7

    with Harness(app) as harness:
        job = app.submit_job(Order())
        [[message]] = app.get_transport("async").pages()
        with monkeypatch.context() as patch:
            patch.setattr("stampbus.testing.worker.write_now", lambda *_: None)  # As if the worker had died.
            harness.drain()
        assert job.get_status() is JobStatus.RUNNING
        app.get_transport("async").send([(message.payload, 0)])
        harness.drain()
        assert (job.get_result(timeout=0), stamps) == (7, [JobStamp(job.id)])
    engine.dispose()


def test_topic_takes_a_last_step_and_on_complete_but_no_job():
    transports = {
        "async": "redis://localhost",
        "audit": {"dsn": "redis://localhost", "subscriptions": {"events": ["*"]}},
        "shipping": {"dsn": "redis://localhost", "send_only": True},
    }
    app = App({"topics": {"events": "redis://localhost"}, "transports": transports, "routing": {"*": "async"}})
    calculator, published = Calculator(app), Envelope.wrap(Finished(), TransportNamesStamp("events"))
    with Harness(app) as harness:
        app.dispatch(Square(1), ChainStamp(published))
        app.submit_group([Square(2)], on_complete=published)
        harness.drain()
        assert (len(calculator.finished), calculator.results) == (2, [[4]])
        with pytest.raises(ConfigError, match="topic 'events'"):
            app.submit_job(Square(3), ChainStamp(published))
        with pytest.raises(ConfigError, match="cannot send on_complete"):
            app.submit_group([Square(4)], TransportNamesStamp("shipping"), on_complete=Finished())
