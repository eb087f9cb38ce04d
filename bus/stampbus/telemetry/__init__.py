"""Tracing and logging. OpenTelemetry is imported only when it is used."""

from __future__ import annotations

import logging
import os
import sys
from functools import cache
from typing import TYPE_CHECKING

from stampbus._internal.formatting import format_error
from stampbus.telemetry.loggers import keep_logger_enabled

if TYPE_CHECKING:
    from stampbus.telemetry.tracing import Tracing

__all__ = ["configure_logging", "configure_tracing", "get_tracing"]

logger = logging.getLogger("stampbus")
keep_logger_enabled(logger)


def get_tracing() -> Tracing | None:
    """Return None until this process imports the SDK or baggage, as every propagator and instrumentation does."""
    return (
        _load_tracing() if "opentelemetry.sdk.trace" in sys.modules or "opentelemetry.baggage" in sys.modules else None
    )


@cache
def _load_tracing() -> Tracing | None:
    try:
        from stampbus.telemetry.tracing import Tracing

        return Tracing()
    except Exception as error:
        logger.warning("Tracing is off, because OpenTelemetry failed to load. Check OTEL_*. %s", format_error(error))
        return None


def configure_tracing() -> None:
    """Export spans as the standard OTEL_* variables say, unless the program has a TracerProvider of its own.

    A value that cannot be used is logged as a warning, and never raised.
    """
    variable_names = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_TRACES_EXPORTER")
    if any(os.environ.get(name) for name in variable_names):
        try:
            from stampbus.telemetry.sdk import start_sdk

            start_sdk()
        except Exception as error:
            logger.warning(
                "Spans are not exported, because the SDK failed to start. Check OTEL_*. %s", format_error(error)
            )


def configure_logging() -> None:
    """Log to stderr, as text on a terminal and as JSON elsewhere, unless the program has set up its own logging."""
    from stampbus.telemetry.logs import install_handler

    install_handler()
