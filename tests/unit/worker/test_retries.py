import json
import logging
from dataclasses import dataclass
from datetime import timedelta

import pytest

from stampbus import (
    ConfigError,
    CorrelationStamp,
    Envelope,
    ErrorDetailsStamp,
    MessageIdStamp,
    RecoverableError,
    RedeliveryStamp,
    SentToFailureTransportStamp,
    UnrecoverableError,
    Worker,
)
from stampbus.config.models import RetryConfig
from stampbus.retry import MultiplierRetryStrategy, get_retry_count, get_retry_delay
from stampbus.serialization.frame import Frame
from stampbus.serialization.symfony import codec as symfony
from stampbus.serialization.symfony.stamps import read_stamps
from stampbus.telemetry.logs import JsonFormatter, TextFormatter
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, browse_frames, create_queued_app, get_depth, run_worker


def create_raising_handler(error):
    def handle(message: Order):
        raise error

    return handle


def compute_retry_delay(retries, error=None, **config):
    strategy = MultiplierRetryStrategy(RetryConfig(**{"jitter": 0, **config}))
    return get_retry_delay(strategy, Envelope(Order(), [RedeliveryStamp(retries)]), error or OSError())


def test_retry_delay_grows_by_multiplier_up_to_max_delay():
    assert [compute_retry_delay(n) for n in range(4)] == [1, 2, 4, None]
    assert [compute_retry_delay(n, multiplier=3, max_delay=5000) for n in range(3)] == [1, 3, 5]
    assert compute_retry_delay(10**6, RecoverableError()) == timedelta(days=366).total_seconds()


def test_jitter_is_applied_before_max_delay():
    delays = [compute_retry_delay(0, jitter=0.5) for _ in range(500)]
    assert 0.5 <= min(delays) < 0.75
    assert 1.25 < max(delays) <= 1.5
    assert {compute_retry_delay(2, jitter=0.5, max_delay=1500) for _ in range(50)} == {1.5}


@pytest.mark.parametrize(
    ("errors", "retries", "expected"),
    [
        ([UnrecoverableError()], 0, None),
        ([UnrecoverableError(), OSError()], 0, 1),
        ([OSError(), RecoverableError()], 3, 8),
        ([RecoverableError(delay=9000), RecoverableError(delay=timedelta(seconds=5))], 99, 5),
        ([RecoverableError(delay=0)], 0, 0),
    ],
)
def test_most_retryable_error_takes_precedence(errors, retries, expected):
    assert compute_retry_delay(retries, ExceptionGroup("handlers", errors)) == expected


def test_retries_preserve_ids_and_failure_has_traceback(app):
    recorded = []

    @app.handler
    def mail(message: Order, envelope: Envelope):
        recorded.append(envelope)
        raise OSError(f"mailbox full {len(recorded)}")

    sent = app.dispatch(Order(7))
    run_worker(app, limit=4)
    assert [entry.last(RedeliveryStamp) for entry in recorded] == [None, *map(RedeliveryStamp, (1, 2, 3))]
    assert recorded[-1].last(ErrorDetailsStamp) == ErrorDetailsStamp("OSError", "mailbox full 3")
    for kind in (MessageIdStamp, CorrelationStamp):
        assert {entry.last(kind) for entry in recorded} == {sent.last(kind)}
    (failure,) = app.failures.find()
    assert (failure.attempts, failure.transport, failure.payload) == (4, "async", b'{"number":7}')
    assert failure.traceback.splitlines()[1].endswith("in mail")
    assert failure.traceback.endswith("OSError: mailbox full 4\n")
    assert get_depth(app)[:3] == (0, 0, 0)

    app.failures.retry()
    run_worker(app, limit=1)
    assert (recorded[-1].last(RedeliveryStamp), recorded[-1].last(MessageIdStamp)) == (None, sent.last(MessageIdStamp))
    assert recorded[-1].last(SentToFailureTransportStamp).original_receiver_name == "async"


def test_retry_skips_succeeded_handlers(app):
    calls = []
    app.handler(lambda message: calls.append("fine"), handles=Order, name="fine")
    app.handler(lambda message: (calls.append("flaky"), 1 / (len(calls) // 4)), handles=Order, name="flaky")
    app.dispatch(Order())
    run_worker(app, limit=3)
    assert calls == ["fine", "flaky", "flaky", "flaky"]
    assert list(app.failures.find()) == []


def test_unrecoverable_error_skips_retries_and_recoverable_error_exceeds_max_retries(app):
    class CardDeclinedError(UnrecoverableError):
        pass

    @app.handler
    def charge_card(message: Order):
        raise CardDeclinedError if message.number else RecoverableError

    app.dispatch_many([Order(1), Order(0)])
    run_worker(app, limit=9)
    assert [(entry.error, entry.attempts) for entry in app.failures.find()] == [("CardDeclinedError", 1)]
    assert [frame.header["attempts"] for frame in browse_frames(app)] == [8]


def test_retry_is_delayed_in_broker(dsn):
    app = create_queued_app(dsn, retry={"delay": 600_000})
    app.handler(create_raising_handler(SystemExit(3)))
    app.dispatch(Order())
    run_worker(app, limit=1)
    assert get_depth(app)[:3] == (0, 0, 1)
    assert 500 < get_depth(app).next_due <= 660


def test_custom_retry_strategy_and_failure_transport_per_transport():
    class RetryTwiceStrategy:
        def is_retryable(self, envelope, error):
            return isinstance(error, OSError) and not envelope.last(RedeliveryStamp)

        def waiting_time(self, envelope, error):
            return timedelta(milliseconds=1)

    own = {"dsn": "in-memory://", "retry_strategy": {"service": "twice"}, "failure_transport": "own"}
    app = create_queued_app(transports={"async": own, "own": "in-memory://", "failed": "in-memory://"})
    app.handler(create_raising_handler(OSError()))
    with pytest.raises(ConfigError, match="unknown retry strategy 'twice'"):
        app.dispatch(Order())
    app.retry_strategy("twice", RetryTwiceStrategy())
    app.dispatch(Order())
    run_worker(app, limit=2)
    assert ([frame.header["attempts"] for frame in browse_frames(app, "own")], browse_frames(app, "failed")) == (
        [2],
        [],
    )


def send_payload(app, payload):
    app.reloader.endpoints["async"].send([Outgoing(payload)])


def test_retry_preserves_unknown_fields_stamps_and_header_keys(app):
    app.message(Order, name="order", aliases=["old.Order"])
    app.handler(create_raising_handler(OSError()))
    body = b'{"number": 1,\n "new": true}'
    send_payload(app, b'{"v":1,"type":"old.Order","later":[1],"stamps":[{"type":"x.Y","fields":{}}]}\n' + body)
    run_worker(app, limit=2)
    (frame,) = browse_frames(app)
    assert (frame.body, frame.header["later"], len(frame.header["stamps"])) == (body, [1], 1)
    assert frame.header["error"]["type"] == "OSError"


def test_loaded_subclass_of_known_type_is_decoded(app):
    recorded = []
    app.handler(lambda message: recorded.append(message), handles=Order)

    @dataclass(frozen=True)
    class Late(Order):
        reason: str = "rain"

    app.dispatch(Late())
    run_worker(app, limit=1)
    assert recorded == [Late()]


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"\x80\x04cos\nsystem", "header is not valid"),
        (b'{"v":2,"type":"order"}\n{}', "format version 2"),
        (b'{"v":1,"type":"order"}\n{"number":"seven"}', "number: Input should be a valid integer"),
    ],
)
def test_undecodable_message_fails_without_retry_and_keeps_payload(app, payload, reason):
    app.message(Order, name="order")
    send_payload(app, payload)
    run_worker(app, limit=1)
    (failure,) = app.failures.find()
    assert reason in failure.error
    assert failure.payload in (payload, payload.partition(b"\n")[2])


def test_unknown_type_is_requeued_until_grace_expires_without_import(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("import pathlib; pathlib.Path(__file__ + '.ran').touch()")
    monkeypatch.syspath_prepend(tmp_path)
    app = create_queued_app(options={"unknown_type_grace": 0.3})
    send_payload(app, b'{"v":1,"type":"unloaded.Order"}\n{}')
    worker = Worker(app, limit=1, time_limit=30)
    worker.run()
    assert worker.counts.requeued >= 1
    assert [(failure.error_class, failure.attempts) for failure in app.failures.find()] == [("UnknownTypeError", 1)]
    assert not (tmp_path / "unloaded.py.ran").exists()


def test_failure_record_is_truncated_and_redacted(caplog):
    app = create_queued_app(transports={"async": "in-memory://", "unused": "sync://user:correct-horse@localhost"})
    app.handler(create_raising_handler(UnrecoverableError("correct-horse \ud800" + "x" * 1_000_000)))
    app.dispatch(Order())
    run_worker(app, limit=1)
    (failure,) = app.failures.find()
    assert failure.error_message.startswith("*** \\ud800xxx")
    assert len(failure.traceback) < 13_000
    assert "correct-horse" not in failure.traceback + caplog.text


def test_exception_group_traceback_has_handler_frames_and_members():
    app = create_queued_app(retry={"max_retries": 0})
    app.handler(create_raising_handler(ExceptionGroup("several", [KeyError("first"), KeyError("second")])))
    app.dispatch(Order())
    run_worker(app, limit=1)
    (failure,) = app.failures.find()
    assert all(part in failure.traceback for part in ("in handle", "KeyError: 'first'", "KeyError: 'second'"))


class RecordingStrategy:
    """Allows two retries, and records the retry count that each backoff is based on."""

    def __init__(self):
        self.backoff_counts = []

    def is_retryable(self, envelope, error):
        return get_retry_count(envelope) < 2

    def waiting_time(self, envelope, error):
        self.backoff_counts.append(get_retry_count(envelope))
        return 0


@pytest.mark.parametrize("serializer", ["native", "symfony"])
def test_recoverable_errors_do_not_count_toward_retries_or_backoff(serializer):
    transport = {"dsn": "in-memory://", "serializer": serializer, "retry_strategy": {"service": "recording"}}
    app, strategy, handler_counts = create_queued_app(transports={"async": transport}), RecordingStrategy(), []
    app.retry_strategy("recording", strategy)
    app.message(Order, name="App\\Order")
    recoverable = RecoverableError(delay=0)
    errors = [recoverable, ExceptionGroup("", [OSError(), recoverable]), OSError(), recoverable, OSError(), OSError()]

    @app.handler
    def handle_order(message: Order, envelope: Envelope):
        handler_counts.append(get_retry_count(envelope))
        raise errors[get_retry_count(envelope)]

    for send_message in (lambda: app.dispatch(Order()), app.failures.retry):
        send_message()
        run_worker(app, limit=6)
        assert [failure.attempts for failure in app.failures.find()] == [6]
    assert (strategy.backoff_counts, handler_counts) == ([0, 1] * 2, [*range(6)] * 2)


def test_php_retry_count_excludes_recoverable_errors():
    header = {"v": 1, "type": "App\\Order", "attempts": 5, "recoverable_attempts": 4}
    payload = symfony.encode(Frame(header, b"{}"))
    assert read_stamps(json.loads(payload)["headers"], "")["attempts"] == 1
    assert header.items() <= symfony.decode(payload).header.items()


def test_failure_log_record_has_exc_info_and_redacted_text(caplog):
    app = create_queued_app(transports={"async": "in-memory://", "unused": "sync://user:correct-horse@localhost"})
    error = UnrecoverableError("correct-horse" + "x" * 100_000)
    app.handler(create_raising_handler(error))
    app.dispatch(Order())
    run_worker(app, limit=1)
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert record.exc_info[1] is error
    for formatter in (TextFormatter(), JsonFormatter(), logging.Formatter()):
        text = formatter.format(record)
        assert "in handle" in text
        assert "correct-horse" not in text
        assert len(text) < 20_000
