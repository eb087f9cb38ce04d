"""A stored body lasts as long as a copy of its message needs it, and no longer."""

import multiprocessing
import signal
import tracemalloc

import pytest

from stampbus import (
    DeduplicateStamp,
    DispatchAfterCurrentBusStamp,
    DuplicateStamp,
    TransportError,
    TransportNamesStamp,
    UnrecoverableError,
)
from stampbus.admin.failures import FailureFilter
from stampbus.admin.move import move_backlog
from stampbus.serialization import native
from stampbus.testing import Harness
from stampbus.transports import Outgoing
from tests.support.apps.large_messages import Document, run_until_killed
from tests.support.apps.simple import Order, browse_frames, get_depth, run_worker, run_worker_thread, sync_and_async
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port

DOCUMENT = Document("x" * 2000)
both_storages = pytest.mark.parametrize("storage", ["file", "s3"], indirect=True)


def duplicate_messages(app, transport):
    app.get_transport(transport).send([Outgoing(native.encode(frame)) for frame in browse_frames(app, transport)])


@both_storages
@sync_and_async
def test_only_a_body_over_the_threshold_is_stored(make_app, storage, dispatch):
    app = make_app()
    messages = [Document("x" * size) for size in (1013, 1014, 9 << 20)]
    for message in messages:
        dispatch(app, message)
    assert sorted(path.stat().st_size for path in storage.list_objects()) == [1025, (9 << 20) + 11]
    assert ["claim" in frame.header for frame in browse_frames(app)] == [False, True, True]
    run_worker(app, "async", limit=3)
    assert (app.handled, storage.list_objects()) == (messages, [])


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_body_survives_retry_failure_resend_and_move(make_app, storage, broker):
    app = make_app(broker.dsn)
    app.errors += [ValueError(), ValueError()]
    app.dispatch(DOCUMENT)
    run_worker(app, "async", limit=2)
    (failure,), (path,) = app.failures.find(), storage.list_objects()
    assert failure.payload.decode() == f"(claim check: 2,011 bytes in the object {path.name})"
    assert app.failures.retry().done == 1
    assert move_backlog("async", "other", app.reloader.endpoints, app.reloader.config, int) == 1
    run_worker(app, "other", limit=1)
    assert (app.handled, storage.list_objects()) == ([DOCUMENT], [])


@pytest.mark.parametrize("claim_check", [None, "file://unused"])
def test_move_to_a_transport_with_another_storage(make_app, storage, claim_check):
    app = make_app(other={"claim_check": claim_check})
    app.dispatch(DOCUMENT)
    duplicate_messages(app, "async")
    move_backlog("async", "other", app.reloader.endpoints, app.reloader.config, int)
    run_worker(app, "other", limit=2)
    assert (app.handled, storage.list_objects(), list(app.failures.find())) == ([DOCUMENT], [], [])


def test_each_destination_has_its_own_object(make_app, storage):
    app = make_app(routes=["async", "other", "sql"])
    app.dispatch(DOCUMENT)
    for transport, object_count in [("sql", 2), ("async", 1), ("other", 0)]:
        run_worker(app, transport, limit=1)
        assert len(storage.list_objects()) == object_count
    assert app.handled == [DOCUMENT] * 3


@both_storages
def test_repeat_after_success_is_no_failure(make_app, storage):
    app = make_app()
    app.dispatch(DOCUMENT)
    duplicate_messages(app, "async")
    run_worker(app, "async", limit=2)
    assert (app.handled, list(app.failures.find()), get_depth(app)[:3]) == ([DOCUMENT], [], (0, 0, 0))


@both_storages
def test_remove_deletes_the_body_with_its_last_failure(make_app, storage):
    app = make_app(max_retries=0)
    app.errors += [ValueError(), ValueError()]
    app.dispatch(DOCUMENT)
    duplicate_messages(app, "async")
    run_worker(app, "async", limit=2)
    for failure, object_count in zip(list(app.failures.find()), [1, 0], strict=True):
        app.failures.remove(FailureFilter(ids=failure.id))
        assert len(storage.list_objects()) == object_count


def test_dropped_duplicate_leaves_no_object(make_app, storage):
    app = make_app()
    envelopes = app.dispatch_many([DOCUMENT] * 2, DeduplicateStamp("key"))
    assert envelopes[1].last(DuplicateStamp)
    assert [path.name for path in storage.list_objects()] == [browse_frames(app)[0].header["claim"]["key"]]


@pytest.mark.parametrize(("routes", "object_count"), [(["async", "other"], 1), (["other", "async"], 0)])
def test_failed_send_leaves_only_the_objects_of_sent_copies(make_app, storage, routes, object_count):
    app = make_app(routes=routes, other={"dsn": f"redis://127.0.0.1:{find_free_port()}?timeout=0.2"})
    with pytest.raises(TransportError):
        app.dispatch(DOCUMENT)
    assert len(storage.list_objects()) == len(browse_frames(app)) == object_count


def test_send_with_unknown_outcome_keeps_the_object(make_app, storage, monkeypatch):
    app = make_app()

    def lose_reply(messages):
        raise TransportError("The connection was closed", outcome_unknown=True)

    monkeypatch.setattr(app.get_transport("async"), "send", lose_reply)
    with pytest.raises(TransportError):
        app.dispatch(DOCUMENT)
    assert len(storage.list_objects()) == 1


def test_body_is_deleted_after_an_undelivered_deferred_message_is_queued(make_app, storage):
    app = make_app(other={"dsn": f"redis://127.0.0.1:{find_free_port()}?timeout=0.2"})

    @app.handler
    async def defer_order(message: Document):
        await app.adispatch(Order(), DispatchAfterCurrentBusStamp(), TransportNamesStamp("other"))

    app.dispatch(DOCUMENT)
    run_worker(app, "async", limit=1)
    assert ([frame.header["deferred"] for frame in browse_frames(app)], storage.list_objects()) == ([True], [])


def test_harness_stores_no_object(make_app, storage):
    app, document = make_app(), Document("x" * (9 << 20))
    app.handler(lambda message: app.dispatch(document, DispatchAfterCurrentBusStamp()), handles=Order)
    app.errors.append(UnrecoverableError())
    with Harness(app) as harness:
        app.dispatch(Order())
        harness.drain(raise_failures=False)
        app.failures.retry()
        harness.drain()
        assert harness.sent(Document) == app.handled == [document]
    assert storage.list_objects() == []


@pytest.mark.parametrize("is_batch", [False, True])
def test_worker_does_not_hold_the_bodies_of_prefetched_messages(make_app, is_batch):
    app, handled_counts = make_app(), []
    app.dispatch_many([Document("x" * (2 << 20))] * 40)
    app.handled = type("Discard", (), {"append": lambda self, message: None})()

    def handle_documents(messages: list[Document]):
        handled_counts.append(len(messages))

    if is_batch:
        app.handler(handle_documents)
    tracemalloc.start()
    try:
        run_worker(app, "async", limit=40)
        peak_size = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (get_depth(app).ready, sum(handled_counts)) == (0, 40 * is_batch)
    assert peak_size < 30 << 20


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize(
    ("storage", "step", "handled_count"),
    [
        ("file", "read", 1),
        ("file", "handler", 1),
        ("file", "retry", 1),
        ("file", "failure", 1),
        ("file", "tombstone", 1),
        ("s3", "delete", 0),
    ],
    indirect=["storage"],
)
def test_worker_is_killed_after_each_step(make_app, storage, redis_server, tmp_path, step, handled_count):
    app = make_app(redis_server.dsn, max_retries=int(step != "failure"), lease_seconds=1)
    app.dispatch(DOCUMENT)
    arguments = tmp_path / "stampbus.yaml", step
    worker = multiprocessing.get_context("fork").Process(target=run_until_killed, args=arguments)
    worker.start()
    worker.join(90)
    assert worker.exitcode == -signal.SIGKILL
    with run_worker_thread(app, "async"):
        wait_until(lambda: get_depth(app)[:3] == (0, 0, 0))
        assert app.failures.retry().done == (step == "failure")
        wait_until(lambda: get_depth(app)[:3] == (0, 0, 0))
    assert (app.handled, list(app.failures.find())) == ([DOCUMENT] * handled_count, [])
    assert storage.list_objects() == []
