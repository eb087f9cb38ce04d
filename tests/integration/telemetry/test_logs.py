import json
import logging
import re
import subprocess
import sys

import pytest

from stampbus import App, CorrelationStamp, LogContextFilter, MessageIdStamp
from stampbus._internal.redaction import register_secret
from stampbus.telemetry.logs import JsonFormatter, TextFormatter
from stampbus.testing import Harness
from tests.support.apps.simple import Order, Receipt, create_queued_app, sync_and_async


def test_correlation_id_is_generated_or_explicit_and_inherited():
    app = create_queued_app()
    app.handler(lambda message: app.dispatch(Receipt()), handles=Order, name="place")
    app.handler(lambda message: None, handles=Receipt, name="mail")
    with Harness(app) as bus:
        with app.correlation("order-7"):
            app.dispatch(Order())
            app.dispatch(Order(), CorrelationStamp("own"))
        app.dispatch_many([Order(), Order()])
        bus.drain()
        ids = [envelope.last(CorrelationStamp).id for envelope in bus.envelopes()]
    assert ids[:2] == ["order-7", "own"]
    assert ids[:4] == ids[4:]
    assert len(set(ids)) == 4


@sync_and_async
def test_filter_adds_ids_in_handlers_and_middleware(dispatch, caplog):
    app = App({"buses": {"bus": {"middleware": ["audit"]}}})
    app.handler(lambda message: logging.warning("handling"), handles=Order)
    app.middleware(lambda envelope, call_next: (call_next(envelope), logging.warning("after"))[0], name="audit")
    with caplog.filtering(LogContextFilter()):
        message_id = dispatch(app, Order(), CorrelationStamp("c")).last(MessageIdStamp).id
        logging.warning("outside")
    actual = [(record.correlation_id, record.message_id, record.trace_id) for record in caplog.records]
    assert actual == [("c", message_id, ""), ("c", message_id, ""), ("", "", "")]


def test_worker_logs_json_to_pipe_and_nothing_on_success(project):
    for number in (1, 7, -1):
        project.app.dispatch(Order(number), CorrelationStamp(f"order{number}"))
    log = project.run("consume", "async", "-a", "shop", "--limit=4", env={"STAMPBUS_LOG_LEVEL": "INFO"}).stderr
    records = [json.loads(line) for line in log.splitlines()]
    message_records = [
        (record["level"], record["logger"], record["correlation_id"]) for record in records if "message_id" in record
    ]
    assert message_records == [
        ("info", "shop", "order7"),
        ("warning", "stampbus", "order-1"),
        ("error", "stampbus", "order-1"),
    ]
    assert len(records) == 5


def test_worker_logs_text_on_a_terminal(project):
    project.app.dispatch(Order(7), CorrelationStamp("order-7"))
    output = project.run_on_terminal("consume", "async", "-a", "shop", "--limit=1")
    assert re.search(r"(?m)^\d\d:\d\d:\d\d INFO +Lucky order  \[order-7\]$", output)


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()], ids=["text", "json"])
def test_formatter_escapes_control_characters_and_masks_passwords(formatter):
    register_secret("battery-staple")
    line = formatter.format(
        logging.makeLogRecord({"name": "battery-staple", "msg": "battery-staple\x1b[2J\n12:00:00 ERROR forged"})
    )
    assert not re.search("battery|\x1b|\n12:00", line)


def test_extra_fields_are_valid_json_and_override_no_standard_field():
    record = logging.makeLogRecord({"msg": "hi", "levelname": "INFO", "level": 3, "ratio": float("nan"), "n": 2})
    fields = json.loads(JsonFormatter().format(record))
    assert (fields["level"], fields["ratio"], fields["n"]) == ("info", "nan", 2)


LOG_FORMAT = "custom %(levelname)s [%(correlation_id)s] %(message)s"
DICT_CONFIG = {
    "version": 1,
    "formatters": {"custom": {"format": LOG_FORMAT}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "custom"}},
    "root": {"handlers": ["stderr"]},
}
FILE_CONFIG = f"""
[loggers]
keys = root
[handlers]
keys = stderr
[formatters]
keys = custom
[logger_root]
handlers = stderr
[handler_stderr]
class = StreamHandler
formatter = custom
[formatter_custom]
format = {LOG_FORMAT}
"""


@pytest.mark.parametrize("call", [f"dictConfig({DICT_CONFIG})", "fileConfig('logging.ini')"], ids=["dict", "file"])
@pytest.mark.parametrize(
    "statement",
    [
        "logging.config.{}",
        "app.handler(lambda message: logging.config.{}, handles=Order, name='configure', priority=1)",
    ],
    ids=["at-import", "in-handler"],
)
def test_logging_config_at_any_time_receives_retries_and_failures(project, call, statement):
    (project.directory / "logging.ini").write_text(FILE_CONFIG)
    with (project.directory / "shop.py").open("a") as shop:
        shop.write(f"import logging.config\n{statement.format(call)}\n")
    project.app.dispatch(Order(-1), CorrelationStamp("order-7"))
    log = project.run("consume", "async", "-a", "shop", "--limit=2").stderr
    assert re.findall(r"(?m)^custom (\w+) \[order-7\] .*mailbox full", log) == ["WARNING", "ERROR"]
    assert "Logging error" not in log


def test_logging_config_disables_no_descendant_logger_but_sets_its_level():
    program = """
import logging.config, stampbus
loggers = [logging.getLogger(name) for name in ("stampbus", "stampbus.a.b", "stampbus.quiet", "stampbus_other")]
logging.config.dictConfig({"version": 1, "loggers": {"stampbus.quiet": {"level": "CRITICAL"}}})
for logger in loggers:
    logger.error(logger.name)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stderr.split() == ["stampbus", "stampbus.a.b"]
