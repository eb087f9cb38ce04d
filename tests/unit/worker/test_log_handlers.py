import logging

from tests.support.apps.simple import Order, create_queued_app, run_worker


def test_log_filter_that_raises_does_not_stop_the_worker(monkeypatch, capsys):
    app = create_queued_app(retry={"max_retries": 1})
    app.handler(lambda order: 1 / 0, handles=Order)
    app.dispatch(Order())
    monkeypatch.setattr(logging.getLogger("stampbus"), "filters", [lambda record: record.tenant])
    run_worker(app, limit=2)
    assert [failure.attempts for failure in app.failures.find()] == [2]
    assert "no attribute 'tenant'" in capsys.readouterr().err
