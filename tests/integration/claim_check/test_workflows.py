"""The stored bodies of jobs, of a chain's later steps and of `on_complete`."""

import json
from contextlib import closing

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import Session, sessionmaker

from stampbus import (
    App,
    ChainStamp,
    DeduplicateStamp,
    DispatchAfterCurrentBusStamp,
    EncodeError,
    JobStatus,
    TransportError,
    UnrecoverableError,
)
from stampbus.serialization import native
from stampbus.transports import Outgoing
from tests.support.apps.large_messages import Document
from tests.support.apps.simple import Order, Receipt, browse_frames, run_worker

DOCUMENT = Document("x" * 2000)
LARGE_STEP = ChainStamp(DOCUMENT)


@pytest.fixture
def create_app_with_middleware(make_app, tmp_path):
    def create_app(*middleware, **options):
        make_app()
        config = json.loads((tmp_path / "stampbus.yaml").read_text())
        return closing(App(config | {"buses": {"main": {"middleware": list(middleware)}}}, **options))

    return create_app


def test_late_repeat_of_a_step_leaves_the_job_failed(make_app):
    app = make_app(max_retries=0)
    app.handler(lambda order: 1 / 0, handles=Order)
    job = app.submit_job(DOCUMENT, ChainStamp(Order()))
    [frame] = browse_frames(app)
    run_worker(app, "async", limit=2)
    app.get_transport("async").send([Outgoing(native.encode(frame))])
    run_worker(app, "async", limit=1)
    assert (job.get_status(), app.handled) == (JobStatus.FAILED, [DOCUMENT])


def test_steps_that_are_never_sent_leave_no_object(make_app, storage, tmp_path):
    app, engine = make_app(), create_engine(f"sqlite:///{tmp_path}/bus.db")
    app.get_transport("async").setup()
    with Session(engine) as session, app.outbox(session):
        app.dispatch(Order(), LARGE_STEP)
        assert len(storage.list_objects()) == 1
    engine.dispose()
    with pytest.raises(EncodeError):
        app.dispatch_many([Order(), object()], LARGE_STEP)
    with pytest.raises(EncodeError):
        app.submit_group([Order(), object()], on_complete=DOCUMENT)

    @app.handler
    def defer_chain_and_fail(order: Order):
        app.dispatch(Order(), LARGE_STEP, DispatchAfterCurrentBusStamp())
        raise UnrecoverableError

    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    assert storage.list_objects() == []
    app.dispatch_many([Order(), Order()], LARGE_STEP, DeduplicateStamp("key"))
    assert len(storage.list_objects()) == 1


def test_error_after_the_send_keeps_the_bodies_of_steps(create_app_with_middleware, storage):
    with create_app_with_middleware("raise_after_send") as app:

        @app.middleware
        def raise_after_send(envelope, call_next):
            call_next(envelope)
            raise KeyError

        with pytest.raises(KeyError):
            app.dispatch(Order(), LARGE_STEP)
        assert len(browse_frames(app)) == len(storage.list_objects()) == 1


@pytest.mark.parametrize("cause", ["outage", "inbox"])
def test_deferred_chain_that_is_requeued_keeps_its_bodies(create_app_with_middleware, storage, tmp_path, cause):
    middleware, handled = ["transaction", "inbox"] if cause == "inbox" else ["fail_once"], []
    engine, errors = create_engine(f"sqlite:///{tmp_path}/app.db"), [TransportError("The broker is down")]
    with create_app_with_middleware(*middleware, session_factory=sessionmaker(engine)) as app:

        @app.middleware
        def fail_once(envelope, call_next):
            if errors and isinstance(envelope.message, Receipt):
                raise errors.pop()
            return call_next(envelope)

        stamps = LARGE_STEP, DeduplicateStamp("key"), DispatchAfterCurrentBusStamp()
        app.handler(lambda order: app.dispatch(Receipt(), *stamps), handles=Order, name="defer_chain")
        app.handler(lambda message: handled.append(message), handles=Receipt | Document, name="record_message")
        app.dispatch(Order())
        run_worker(app, "async", limit=4)
    engine.dispose()
    assert (handled, storage.list_objects()) == ([Receipt(), DOCUMENT], [])
