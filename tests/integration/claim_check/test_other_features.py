"""The claim check together with keys and the inbox."""

from contextlib import closing

from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from stampbus import App, OrderingKeyStamp
from tests.support.apps.large_messages import Document
from tests.support.apps.simple import Order, browse_frames, run_worker
from tests.support.polling import wait_until

DOCUMENTS = [Document(letter * 2000) for letter in "ab"]


def test_ordered_messages_keep_their_bodies_while_their_key_is_blocked(make_app, storage):
    app = make_app()
    app.errors += [ValueError(), ValueError()]
    app.dispatch_many(DOCUMENTS, OrderingKeyStamp("key"))
    run_worker(app, "async", limit=2)
    assert len(storage.list_objects()) == 2
    app.failures.retry()
    run_worker(app, "async", limit=2)
    assert (app.handled, storage.list_objects()) == (DOCUMENTS, [])


def test_inbox_keeps_only_the_follow_up_body_of_the_attempt_that_commits(storage, tmp_path):
    transports = {
        "async": {"dsn": f"sqlite:///{tmp_path}/bus.db", "retry_strategy": {"delay": 0}},
        "other": {"dsn": f"sqlite:///{tmp_path}/bus.db", "claim_check": storage.config},
    }
    config = {
        "buses": {"main": {"middleware": ["transaction", "inbox"]}},
        "transports": transports,
        "routing": {Order: "async", "document": "other"},
    }
    engine, divisors = create_engine(f"sqlite:///{tmp_path}/app.db"), [1, 0]
    with closing(App(config, session_factory=sessionmaker(engine))) as app:
        app.handler(lambda message: (app.dispatch(DOCUMENTS[0]), 1 / divisors.pop()), handles=Order)
        app.dispatch(Order())
        run_worker(app, "async", limit=2)
        (frame,) = browse_frames(app, "other")
    engine.dispose()
    wait_until(lambda: storage.list_objects() == [storage.directory / frame.header["claim"]["key"]], 10)
