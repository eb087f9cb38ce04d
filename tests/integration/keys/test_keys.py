"""Ordering keys and concurrency keys, with a worker in this process."""

import asyncio
import enum
import json
import threading
import urllib.request
from dataclasses import dataclass

import pytest
import redis
import sqlalchemy as sa
from typer.testing import CliRunner

from stampbus import (
    ConcurrencyKeyStamp,
    ConfigError,
    DeduplicateStamp,
    DelayStamp,
    Envelope,
    OrderingKeyStamp,
    RecoverableError,
    TransportError,
    TransportMessageIdStamp,
    UnrecoverableError,
)
from stampbus.admin.failures import MATCH_ALL
from stampbus.admin.keys import list_blocked_keys
from stampbus.admin.move import move_backlog
from stampbus.cli.command_group import cli
from stampbus.retry import get_retry_count
from stampbus.testing import Harness
from stampbus.transports import Depth, Outgoing
from stampbus.worker import keyed_source
from tests.support.apps.simple import run_worker, run_worker_thread
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.proxy import Proxy

on_redis = pytest.mark.parametrize("broker", ["redis"], indirect=True)


@dataclass(frozen=True)
class Step:
    """The first letter of `name` is the ordering key."""

    name: str
    retry_count: int = 0


def wrap_steps(*names):
    return [Envelope.wrap(Step(name), OrderingKeyStamp(name[0])) for name in names]


def add_handler(app, rejected_names=()):
    """Return the list of the names that are handled."""
    handled_names = []

    @app.handler
    def handle_step(step: Step, envelope: Envelope):
        if step.name in rejected_names:
            raise UnrecoverableError("rejected")
        if get_retry_count(envelope) < step.retry_count:
            raise RecoverableError("transient error")
        handled_names.append(step.name)

    return handled_names


def get_depth(app, transport="async"):
    return app.reloader.endpoints[transport].get_depth()


def filter_by_key(names, key):
    return [name for name in names if name[0] == key]


def test_retry_and_delay_hold_back_only_their_key(create_app):
    app = create_app()
    handled_names = add_handler(app)
    app.dispatch(Step("a1", retry_count=2), OrderingKeyStamp("a"))
    asyncio.run(app.adispatch(Step("a2"), OrderingKeyStamp("a"), DelayStamp(100)))
    app.dispatch_many([*wrap_steps("a3", "b1"), Step("plain"), *wrap_steps("b2")])
    app.dispatch(Step("c1"), OrderingKeyStamp("c"), DelayStamp(3_600_000))
    envelope = app.dispatch(Step("c2"), OrderingKeyStamp("c"))
    assert (get_depth(app).parked, bool(envelope.last(TransportMessageIdStamp))) == (4, True)

    run_worker(app, "async", concurrency=3, limit=8)
    assert [filter_by_key(handled_names, key) for key in "abcp"] == [["a1", "a2", "a3"], ["b1", "b2"], [], ["plain"]]


@pytest.mark.parametrize(("action", "expected"), [("retry", ["a1", "a2"]), ("remove", ["a2"])], ids=["retry", "remove"])
def test_failure_blocks_key_until_it_is_resolved(create_app, action, expected):
    app, rejected_names = create_app(), {"a1"}
    handled_names = add_handler(app, rejected_names)
    app.dispatch_many(wrap_steps("a1", "a2", "b1", "b2"))
    run_worker(app, "async", limit=3)
    depth, [failure] = get_depth(app), app.failures.find()
    assert (handled_names, depth.ready, depth.parked, depth.blocked_keys) == (["b1", "b2"], 0, 1, 1)
    [blocked] = list_blocked_keys(app.reloader.endpoints["async"])
    assert (blocked.key, blocked.message_id, failure.blocked_key) == ("a", failure.message_id, "a")

    rejected_names.clear()
    assert getattr(app.failures, action)(MATCH_ALL).done == 1
    run_worker(app, "async", limit=len(expected))
    depth = get_depth(app)
    assert (handled_names[2:], depth.ready, depth.parked, depth.blocked_keys) == (expected, 0, 0, 0)


@pytest.mark.parametrize("broker", ["redis", "sqlite"], indirect=True)
def test_retrying_two_failures_of_one_message_keeps_order(create_app, monkeypatch):
    """The first failure is stored, and its lease ends before the key is blocked, as when a worker is killed."""
    app, rejected_names = create_app(), {"a1"}
    handled_names = add_handler(app, rejected_names)
    app.dispatch_many(wrap_steps("a1", "a2"))
    with monkeypatch.context() as patch:
        patch.setattr(keyed_source, "complete_deliveries", lambda queue, held: queue.release([held[0].receipt]))
        run_worker(app, "async", limit=1)
    run_worker(app, "async", limit=1)

    rejected_names.clear()
    assert app.failures.retry().done == 2
    run_worker(app, "async", limit=2)
    assert (handled_names, get_depth(app)) == (["a1", "a2"], Depth(0, 0, 0))


def test_acl_user_without_hash_commands_can_use_only_plain_queue(make_app, redis_server, queue_name, caplog):
    commands = "+eval +evalsha +info +wait +time +exists +get +set +del +@stream +@sortedset"
    with redis.Redis.from_url(redis_server.dsn) as client:
        client.execute_command(f"ACL SETUSER {queue_name} on >secret ~{queue_name} ~{{{queue_name}}}:* {commands}")
    dsn = f"redis://{queue_name}:secret@{redis_server.address}/{queue_name}"
    app = make_app({"transports": {"async": dsn}, "routing": {"*": "async"}})
    handled_names = add_handler(app)
    app.dispatch(Step("plain"))
    run_worker(app, "async", limit=1)
    assert (handled_names, get_depth(app), "keyed" in caplog.text) == (["plain"], Depth(0, 0, 0), False)
    with pytest.raises(TransportError, match="no permissions to run the 'hset' command"):
        app.dispatch_many(wrap_steps("a1"))


@on_redis
def test_str_enum_key_equals_its_value(create_app, queue_name):
    """Another process, or the relay of an outbox, has only the value."""
    app, member = create_app(), enum.StrEnum("Tenant", {"FIRST": queue_name}).FIRST
    add_handler(app)
    for key in (member, member.value):
        app.dispatch(Step("a1"), OrderingKeyStamp(key), DeduplicateStamp(key))
        app.dispatch(Step("a2"), OrderingKeyStamp(key))
    assert (get_depth(app).ready, get_depth(app).parked) == (1, 2)


@pytest.mark.parametrize("broker", ["rabbitmq"], indirect=True)
def test_unresponsive_store_delays_no_plain_message(make_app, broker, redis_server, queue_name, caplog):
    with Proxy(redis_server) as proxy:
        work = {"dsn": broker.dsn, "options": {"queue_name": queue_name}, "store": "state"}
        state = {"dsn": proxy.dsn, "options": {"queue_name": queue_name, "timeout": 120}}
        app = make_app({"transports": {"async": work, "state": state}, "routing": {"*": "async"}})
        handled_names = add_handler(app)
        proxy.pause_forwarding()
        app.dispatch(Step("plain"))
        with run_worker_thread(app, "async"):
            wait_until(lambda: handled_names == ["plain"])
            proxy.recover()
            app.dispatch_many(wrap_steps("a1"))
            wait_until(lambda: handled_names == ["plain", "a1"])
    assert "keyed" not in caplog.text


@on_redis
def test_on_ordered_failure_continue_skips_failed_message(create_app, queue_name):
    app = create_app({"options": {"queue_name": queue_name, "on_ordered_failure": "continue"}})
    rejected_names = {"a1"}
    handled_names = add_handler(app, rejected_names)
    app.dispatch_many(wrap_steps("a1", "a2", "a3"))
    run_worker(app, "async", limit=2)
    assert [failure.blocked_key for failure in app.failures.find()] == [None]

    rejected_names.clear()
    app.failures.retry()
    run_worker(app, "async", limit=2)
    assert handled_names == ["a2", "a3", "a1"]


def test_concurrency_key_limits_running_handlers(create_app):
    app, started_names, may_finish = create_app(), [], threading.Event()

    @app.handler
    def handle_step(step: Step):
        started_names.append(step.name)
        assert step.name == "other" or may_finish.wait(30)

    app.dispatch_many([Step("tenant")] * 20, ConcurrencyKeyStamp("tenant", limit=2))
    with run_worker_thread(app, "async", concurrency=5):
        wait_until(lambda: len(started_names) == 2)
        app.dispatch(Step("other"), ConcurrencyKeyStamp("other"))
        wait_until(lambda: "other" in started_names)
        assert (len(started_names), get_depth(app).parked) == (3, 18)
        may_finish.set()
        wait_until(lambda: len(started_names) == 21)


@pytest.mark.parametrize("stamp", [OrderingKeyStamp("a"), ConcurrencyKeyStamp("a", limit=10**6)], ids=type)
@pytest.mark.parametrize("broker", ["redis", "postgres"], indirect=True)
def test_backlog_of_one_key_delays_no_other_message(create_app, stamp):
    app = create_app()
    handled_names = add_handler(app)
    app.dispatch_many([Step("a")] * 1500, stamp)
    app.dispatch_many([*wrap_steps("b"), Step("plain")])
    run_worker(app, "async", limit=10)
    assert {"b", "plain"} <= set(handled_names)


def test_move_keeps_order_and_leaves_blocked_keys(create_app):
    app = create_app()
    handled_names = add_handler(app, {"a1"})
    app.dispatch_many(wrap_steps("a1", "a2"))
    run_worker(app, "async", limit=1)
    names = [f"b{index}" for index in range(5)]
    app.dispatch_many(wrap_steps(*names))
    app.dispatch_many([Step("limited")] * 2, ConcurrencyKeyStamp("tenant"))

    assert move_backlog("async", "other", app.reloader.endpoints, app.reloader.config, lambda _: None) == 7
    assert [(depth.ready, depth.parked) for depth in (get_depth(app), get_depth(app, "other"))] == [(0, 1), (2, 5)]
    run_worker(app, "other", concurrency=3, limit=7)
    assert filter_by_key(handled_names, "b") == names


@on_redis
def test_handled_keys_leave_no_redis_keys(create_app, broker, queue_name):
    app = create_app()
    add_handler(app)
    keys = map(str, range(300))
    app.dispatch_many(Envelope.wrap(Step(key), OrderingKeyStamp(key), ConcurrencyKeyStamp(key)) for key in keys)
    with redis.Redis.from_url(broker.dsn) as client:
        assert client.keys(f"*{queue_name}*keyed*")
        run_worker(app, "async", limit=300)
        assert client.keys(f"*{queue_name}*keyed*") == []


@pytest.mark.parametrize("broker", ["sqlite", "postgres"], indirect=True)
@pytest.mark.parametrize("is_relayed", [False, True], ids=["direct", "relayed"])
def test_outbox_keeps_order_and_holds_no_lock(make_app, broker, redis_server, queue_name, is_relayed):
    database = {"dsn": broker.dsn, "options": {"queue_name": queue_name}}
    relayed = {"dsn": redis_server.dsn, "options": {"queue_name": queue_name}, "outbox": "outbox"}
    transports = {"async": relayed, "outbox": database} if is_relayed else {"async": database}
    app = make_app({"transports": transports, "routing": {"*": "async"}})
    handled_names, names = add_handler(app), [f"a{index}" for index in range(12)]
    engine = sa.create_engine(broker.dsn.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.begin() as connection, app.outbox(connection):
        app.dispatch_many(wrap_steps(*names))
    with run_worker_thread(app, concurrency=4), engine.connect() as connection, app.outbox(connection):
        if broker.name == "postgres":
            app.dispatch_many(wrap_steps("a-rolled-back"))
        wait_until(lambda: len(handled_names) == len(names))
    assert (handled_names, get_depth(app)) == (names, Depth(0, 0, 0))


@on_redis
def test_batch_has_one_message_of_each_ordering_key(create_app):
    app, batches = create_app({"batch": {"size": 10, "wait": 20}}), []

    @app.handler
    def handle_steps(steps: list[Step]):
        batches.append([step.name for step in steps])

    app.dispatch_many(wrap_steps("a1", "a2", "b1", "b2"))
    run_worker(app, "async", limit=4)
    assert all(len(filter_by_key(batch, key)) <= 1 for batch in batches for key in "ab")
    assert filter_by_key([name for batch in batches for name in batch], "a") == ["a1", "a2"]


@on_redis
def test_duplicate_of_parked_message_is_not_sent(create_app):
    app = create_app()
    handled_names = add_handler(app)
    app.dispatch_many(wrap_steps("a1"))
    app.dispatch_many(wrap_steps("a2", "a3"), DeduplicateStamp("unique"))
    run_worker(app, "async", limit=2)
    assert (handled_names, get_depth(app)) == (["a1", "a2"], Depth(0, 0, 0))


@on_redis
def test_keyed_message_in_plain_queue_waits_for_its_key(create_app):
    app = create_app()
    handled_names = add_handler(app, {"a1"})
    app.dispatch_many(wrap_steps("a1"))
    run_worker(app, "async", limit=1)
    header = {"v": 1, "type": f"{__name__}.Step", "keys": {"ordering": "a"}}
    app.reloader.endpoints["async"].send([Outgoing(json.dumps(header).encode() + b'\n{"name": "a2"}')])
    with run_worker_thread(app, "async"):
        wait_until(lambda: get_depth(app).parked)
        app.failures.remove(MATCH_ALL)
        wait_until(lambda: handled_names == ["a2"])


def test_blocked_key_is_reported_and_can_be_unblocked(make_app, redis_server, queue_name, tmp_path):
    work = {"dsn": redis_server.dsn, "options": {"queue_name": queue_name}, "failure_transport": "failed"}
    config = {"transports": {"async": work, "failed": f"sqlite:///{tmp_path}/failed.db"}, "routing": {"*": "async"}}
    (tmp_path / "stampbus.yaml").write_text(json.dumps(config))
    app, rejected_names, port = make_app(tmp_path / "stampbus.yaml"), {"a1"}, find_free_port()
    handled_names = add_handler(app, rejected_names)

    def run_command(*arguments):
        result = CliRunner().invoke(cli, [*arguments, "--config", str(tmp_path / "stampbus.yaml")])
        assert result.exit_code == 0, result.output
        return result.stdout

    app.dispatch_many(wrap_steps("a1", "a2"))
    with run_worker_thread(app, "async", status_port=port):
        wait_until(lambda: get_depth(app).blocked_keys)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=30) as response:
            assert b'stampbus_blocked_keys{transport="async"} 1.0' in response.read()
        counts = json.loads(run_command("stats", "--format", "json"))["async"]
        assert counts == {"ready": 0, "in_flight": 0, "delayed": 0, "parked": 1, "blocked_keys": 1}
        assert "Blocked key" in run_command("failed", "show")

        rejected_names.clear()
        assert "Step" in run_command("failed", "keys")
        run_command("failed", "keys", "--unblock", "a")
        wait_until(lambda: handled_names == ["a1", "a2"])


def test_harness_applies_keys(make_app):
    app = make_app({"transports": {"async": "redis://127.0.0.1:1"}, "routing": {"*": "async"}})
    rejected_names = {"b1"}
    handled_names = add_handler(app, rejected_names)
    with Harness(app) as harness:
        app.dispatch(Step("a1", retry_count=2), OrderingKeyStamp("a"), ConcurrencyKeyStamp("tenant", limit=3))
        app.dispatch_many(wrap_steps("a2", "b1", "b2", "c1"))
        assert harness.envelopes()[0].last(ConcurrencyKeyStamp) == ConcurrencyKeyStamp("tenant", limit=3)
        harness.drain(raise_failures=False)
        assert (handled_names, [failure.blocked_key for failure in harness.failures]) == (["c1", "a1", "a2"], ["b"])

        rejected_names.clear()
        app.failures.retry()
        harness.drain()
        assert handled_names[3:] == ["b1", "b2"]


@pytest.mark.parametrize(
    ("transports", "error"),
    [
        ({"async": "amqp://127.0.0.1:1"}, "name it in `store:`"),
        ({"async": {"dsn": "redis://127.0.0.1:1", "serializer": "symfony"}}, "shared with symfony"),
        (
            {
                "async": {"dsn": "amqp://127.0.0.1:1", "store": "state"},
                "other": {"dsn": "amqp://127.0.0.1:2?queue_name=async", "store": "state"},
                "state": "redis://127.0.0.1:1",
            },
            "its queue_name with 'other'",
        ),
    ],
)
def test_transport_without_keyed_queue_is_refused(make_app, transports, error):
    app = make_app({"transports": transports, "routing": {"*": "async"}})
    with Harness(app), pytest.raises(ConfigError, match=error):
        app.dispatch(Step("a1"), OrderingKeyStamp("a"))


@pytest.mark.parametrize(
    ("stamp_class", "arguments", "error"),
    [
        (OrderingKeyStamp, [""], "1 to 255 characters"),
        (OrderingKeyStamp, [7], "must be a str"),
        (ConcurrencyKeyStamp, ["x" * 256], "1 to 255 characters"),
        (ConcurrencyKeyStamp, ["tenant", 0], "limit must be an int >= 1, got 0"),
    ],
)
def test_invalid_stamp_is_refused(stamp_class, arguments, error):
    with pytest.raises(ValueError, match=error):
        stamp_class(*arguments)
