import time

import pytest

from stampbus import App, ConfigError, TransportError, UnrecoverableError
from stampbus.admin import queue_lock
from stampbus.admin.failures import FailureFilter
from stampbus.serialization.frame import Frame
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, create_queued_app, get_depth, run_worker


@pytest.fixture
def app(tmp_path):
    """An app with one failure in SQLite."""
    database = f"sqlite:///{tmp_path}/bus.db"
    app = App({"transports": {"async": database, "memory": "in-memory://"}, "routing": {"*": "async"}})

    @app.handler
    def place(order: Order):
        raise UnrecoverableError

    app.dispatch(Order())
    run_worker(app, "async", limit=1)
    yield app
    app.close()


@pytest.mark.parametrize(("to", "reason"), [("asnyc", "Did you mean 'async'"), ("async_failed", "failure transport")])
def test_retry_to_unknown_or_failure_transport_is_rejected(app, to, reason):
    with pytest.raises(ConfigError, match=reason):
        app.failures.retry(to=to)
    assert get_depth(app, "async_failed").ready == 1


def test_durable_failure_is_not_retried_to_in_memory_transport(app):
    progress = app.failures.retry(to="memory")
    assert (progress.done, list(progress.skipped)) == (
        0,
        ["'memory' is in memory, so they would be lost when this process exits"],
    )
    assert app.failures.retry().done == 1


TYPE_NAMES = [
    *("shop.Order", "billing.Order", "legacy.billing.Order", "shop.Page[int]", "shop.Pagei", "shop.Page[shop.Item]"),
    *("App\\Message\\Refund", "Receipt", "shop.Receipt", "what?", "whats"),
]


@pytest.fixture
def app_with_types():
    app = create_queued_app()
    endpoint = app.reloader.endpoints["async_failed"]
    for name in TYPE_NAMES:
        header = {"v": 1, "type": name, "failure": {"id": name, "transport": "async", "failed_at": 0}}
        endpoint.send([Outgoing(endpoint.codec.encode(Frame(header, b"{}")))])
    return app


@pytest.mark.parametrize(
    ("type_filter", "expected_names"),
    [
        ("shop.Page[int]", {"shop.Page[int]"}),
        ("Page[int]", {"shop.Page[int]"}),
        ("*.Page[int]", {"shop.Page[int]"}),
        ("Page[shop.Item]", {"shop.Page[shop.Item]"}),
        ("shop.Page[*]", {"shop.Page[int]", "shop.Page[shop.Item]"}),
        ("Item]", set()),
        ("billing.Order", {"billing.Order"}),
        ("*.Order", {"shop.Order", "billing.Order", "legacy.billing.Order"}),
        ("Receipt", {"Receipt"}),
        ("Refund", {"App\\Message\\Refund"}),
        ("App\\Message\\*", {"App\\Message\\Refund"}),
        ("what?", {"what?"}),
        ("*t?", {"what?"}),
    ],
)
def test_type_filter_removes_only_matching_type(app_with_types, type_filter, expected_names):
    app_with_types.failures.remove(FailureFilter(type=type_filter))
    assert set(TYPE_NAMES) - {failure.type for failure in app_with_types.failures.find()} == expected_names


@pytest.mark.parametrize("action", ["retry", "remove"])
def test_ambiguous_type_filter_changes_nothing(app_with_types, action):
    with pytest.raises(ConfigError, match=r"'Order' is ambiguous: billing\.Order, legacy\.billing\.Order, shop\.Order"):
        getattr(app_with_types.failures, action)(FailureFilter(type="Order"))
    assert get_depth(app_with_types, "async_failed").ready == len(TYPE_NAMES)


@pytest.mark.parametrize("name", ["type", "error", "transport"])
@pytest.mark.parametrize("value", ["", " "])
def test_empty_filter_is_rejected(name, value):
    with pytest.raises(ConfigError, match=f"`{name}` is empty"):
        FailureFilter(**{name: value})


def test_lock_is_renewed_past_ttl_and_excludes_second_command(monkeypatch):
    monkeypatch.setattr(queue_lock, "_TTL_SECONDS", 0.5)
    monkeypatch.setattr(queue_lock, "_RENEW_INTERVAL_SECONDS", 0.02)
    app = create_queued_app(options={"timeout": 0.1})
    with queue_lock.lock_queue(app.reloader.endpoints["async_failed"]), pytest.raises(TransportError, match="another"):
        app.failures.retry()
    assert app.failures.retry().done == 0


def test_retry_stops_after_lock_expires(app_with_types, monkeypatch):
    monkeypatch.setattr(queue_lock, "_TTL_SECONDS", 0.3)
    monkeypatch.setattr(queue_lock, "_RENEW_INTERVAL_SECONDS", 60)
    with pytest.raises(TransportError, match="expired"):
        app_with_types.failures.retry(rate=10, on_progress=lambda _: time.sleep(0.35))
    assert (get_depth(app_with_types).ready, get_depth(app_with_types, "async_failed").ready) == (
        1,
        len(TYPE_NAMES) - 1,
    )
