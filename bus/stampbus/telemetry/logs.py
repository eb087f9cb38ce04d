"""Log lines that carry the ids of the message that they are about."""

import json
import logging
import math
import sys
import textwrap
from datetime import UTC, datetime
from functools import cache
from typing import Any

from stampbus._internal.redaction import redact, redact_field
from stampbus.concurrency.context import current_ids
from stampbus.config.settings import read_environment
from stampbus.serialization.error_records import escape_control_characters
from stampbus.telemetry.span_ids import get_current_span_ids

_ID_FIELDS = ("correlation_id", "message_id", "trace_id", "span_id")
_STANDARD_FIELDS = {*logging.makeLogRecord({}).__dict__, "message", "asctime"}


class LogContextFilter(logging.Filter):
    """Add it to a log handler, and each record gets `correlation_id`, `message_id`, `trace_id` and `span_id`.

    Outside a message they are empty.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        values = (*current_ids.get(), *get_current_span_ids())
        for name, value in zip(_ID_FIELDS, values, strict=True):
            record.__dict__.setdefault(name, value or "")
        return True


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname:<7} {record.getMessage()}"
        if correlation_id := getattr(record, "correlation_id", None):
            line += f"  [{correlation_id}]"
        if record.exc_info:
            line += f"\n{record.exc_text or self.formatException(record.exc_info)}"
        # Further lines are indented, so that a message cannot forge another record.
        first, newline, rest = escape_control_characters(redact(line)).partition("\n")
        return first + newline + textwrap.indent(rest, "    ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": redact(str(record.name)),
            "message": redact(record.getMessage()),
        }
        if record.exc_info:
            fields["exception"] = redact(record.exc_text or self.formatException(record.exc_info))
        if record.stack_info:
            fields["stack"] = redact(record.stack_info)
        for name, value in record.__dict__.items():
            if name not in _STANDARD_FIELDS and value is not None and (name not in _ID_FIELDS or value != ""):
                fields.setdefault(name, _serialize_field(name, value))
        return json.dumps(fields)


def _serialize_field(name: str, value: object) -> object:
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number else redact_field(name, str(value))


def install_handler() -> None:
    root = logging.getLogger()
    if not root.handlers:
        environment = read_environment()
        is_text_format = environment.log_format == "text" if environment.log_format else sys.stderr.isatty()
        handler = logging.StreamHandler()
        handler.setFormatter(TextFormatter() if is_text_format else JsonFormatter())
        logging.basicConfig(level=environment.log_level.upper(), handlers=[handler])
        logging.captureWarnings(True)
    _install_context_filter()
    # pika logs every step of every connection. The transport logs the relevant errors itself.
    logging.getLogger("pika").setLevel(logging.CRITICAL)


@cache
def _install_context_filter() -> None:
    """Add the filter to the root handlers before each record, because the application may replace them at any time."""
    context_filter, create_record = LogContextFilter(), logging.getLogRecordFactory()

    def create_filtered_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        for handler in logging.root.handlers:
            handler.addFilter(context_filter)
        return create_record(*args, **kwargs)

    logging.setLogRecordFactory(create_filtered_record)
