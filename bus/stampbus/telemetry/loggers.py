"""Keeps the application's logging configuration from disabling stampbus's loggers, or from stopping a worker.

By default `dictConfig` and `fileConfig` disable every existing logger that they do not name, whenever they are called.
That would hide retries, failures and broker outages. Levels, filters, handlers and `propagate` apply as usual.
"""

import logging
import traceback
from contextlib import suppress


def keep_logger_enabled(logger: logging.Logger) -> None:
    """Fix `disabled` at False, for `logger` and for the descendants that it has when it is assigned."""
    logger_class = type(logger)
    if not isinstance(getattr(logger_class, "disabled", None), property):
        # The application may have created this logger already, and may have set its own logger class.
        disabled = property(lambda _: False, _keep_descendants_enabled)

        def handle(self: logging.Logger, record: logging.LogRecord) -> None:
            try:
                logger_class.handle(self, record)
            except Exception:  # From a filter or a handler. `logging` prints a formatter's error in the same way.
                with suppress(OSError, ValueError):
                    traceback.print_exc(chain=False)

        logger.__class__ = type(logger_class.__name__, (logger_class,), {"disabled": disabled, "handle": handle})


def _keep_descendants_enabled(logger: logging.Logger, _is_disabled: bool) -> None:
    # A configuration that disables a logger's descendants always disables that logger too.
    for name, other in list(logger.manager.loggerDict.items()):
        if name.startswith(f"{logger.name}.") and isinstance(other, logging.Logger):
            keep_logger_enabled(other)
