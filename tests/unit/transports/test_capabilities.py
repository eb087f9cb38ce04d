"""A transport that implements only the core protocol, and the limits that its driver declares."""

import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from stampbus import App, ConfigError, DeduplicateStamp, DelayStamp, EncodeError, RecoverableError
from stampbus.admin.move import move_backlog
from stampbus.cli.command_group import cli
from stampbus.testing import Harness
from stampbus.transports import BATCH_BYTES, Outgoing, split_into_batches
from tests.support.apps.simple import Order, run_worker
from tests.support.extensions import CORE_DRIVER, write_distribution


def create_app(driver=CORE_DRIVER, **settings):
    transports = {"async": {"dsn": "core://", **settings}, "other": "in-memory://", "inline": "sync://"}
    return App({"transports": transports, "routing": {"*": "async"}}, drivers={"core": driver})


def move_messages(app, source, destination):
    return move_backlog(source, destination, app.reloader.endpoints, app.reloader.config, lambda count: None)


def test_worker_shortens_retry_delay_to_max_delay():
    app, received = create_app(replace(CORE_DRIVER, max_delay=0.01), retry_strategy={"delay": 0}), []

    @app.handler
    def handle_order(message: Order):
        received.append(message)
        if len(received) == 1:
            raise RecoverableError(delay=3_600_000)

    app.dispatch(Order())
    run_worker(app, "async", limit=2)
    assert received == [Order()] * 2
    assert [batch[0].delay for batch in app.get_transport("async").batches] == [0, 0.01]


def test_worker_settles_and_releases_without_renew_or_pause(caplog):
    app = create_app(options={"redeliver_timeout": 1})
    # The last handler outlasts the renewal interval, a third of `redeliver_timeout`.
    app.handler(lambda message: time.sleep(0.4 * (message.number == 4)), handles=Order)
    app.dispatch_many(map(Order, range(20)))
    run_worker(app, "async", limit=5)
    assert len(app.get_transport("async").fetch(100, 0)) == 15
    assert [record.message for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []


def test_missing_capability_error_names_protocol():
    app = create_app()
    with pytest.raises(ConfigError, match=r"'async_failed' \(core://\) does not implement SupportsBrowse"):
        list(app.failures.find())
    with pytest.raises(ConfigError, match=r"'async' \(core://\) does not implement SupportsBrowse"):
        move_messages(app, "async", "other")
    with pytest.raises(ConfigError, match="SupportsStore"):
        app.dispatch(Order(), DeduplicateStamp("key"))
    with pytest.raises(ConfigError, match="does not implement SupportsStore"):
        create_app(replace(CORE_DRIVER, has_store=True)).dispatch(Order(), DeduplicateStamp("key"))


def test_stats_reports_missing_depth_and_setup_succeeds(tmp_path, monkeypatch):
    write_distribution(tmp_path, "core", "stampbus.transports", core="tests.support.extensions:CORE_DRIVER")
    monkeypatch.syspath_prepend(tmp_path)
    (config_path := tmp_path / "stampbus.yaml").write_text("transports: {async: 'core://', other: 'in-memory://'}")
    monkeypatch.setenv("STAMPBUS_CONFIG", str(config_path))
    result = CliRunner().invoke(cli, ["stats"])
    assert result.exit_code == 1
    assert "other" in result.stdout
    assert "does not implement SupportsDepth" in result.stderr
    assert CliRunner().invoke(cli, ["setup"]).exit_code == 0


def test_send_respects_max_batch_size():
    app = create_app()
    app.dispatch_many(map(Order, range(25)))
    assert list(map(len, app.get_transport("async").batches)) == [10, 10, 5]


def test_delay_above_max_delay_is_rejected():
    app = create_app()
    app.dispatch(Order(), DelayStamp(900_000))
    with pytest.raises(EncodeError, match="901 s, exceeds the max_delay of 'async', 900 s"):
        app.dispatch(Order(), DelayStamp(901_000))
    with Harness(app), pytest.raises(EncodeError, match="max_delay"):
        app.dispatch(Order(), DelayStamp(901_000))
    app.get_transport("other").send([Outgoing(b"delayed", 5000)])
    with pytest.raises(EncodeError, match="max_delay"):
        move_messages(app, "other", "async")
    assert len(app.get_transport("async").batches) == app.get_transport("other").depth().delayed == 1


def test_retry_strategy_above_max_delay_is_rejected():
    create_app(retry_strategy={"max_retries": 10})
    create_app(retry_strategy={"max_retries": 10**9, "max_delay": 900_000})
    create_app(replace(CORE_DRIVER, max_delay=0), retry_strategy={"delay": 0})
    with pytest.raises(ConfigError, match=r"async\.retry_strategy: .* 900 s\. Set max_delay: 900000"):
        create_app(retry_strategy={"max_retries": 11})
    with pytest.raises(ConfigError, match="Set delay: 0"):
        create_app(replace(CORE_DRIVER, max_delay=0))


@pytest.mark.parametrize("limit", [{"max_delay": -1}, {"max_batch_size": 0}, {"max_batch_size": 1001}])
def test_driver_rejects_invalid_limit(limit):
    with pytest.raises(ValueError, match=f"{next(iter(limit))} must be between"):
        replace(CORE_DRIVER, **limit)


@pytest.mark.parametrize(("name", "expected_error"), [("asink", "Did you mean 'async'"), ("inline", "is sync://")])
def test_get_transport_rejects_name_without_queue(name, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        create_app().get_transport(name)


def test_split_into_batches_limits_count_and_bytes_without_reading_ahead():
    messages = iter([Outgoing(bytes(size)) for size in (BATCH_BYTES, 1, 0, 0, 0, 7)])
    batches = split_into_batches(messages, 3)
    assert [len(next(batches)), len(next(batches))] == [2, 3]
    assert list(messages) == [Outgoing(bytes(7))]
