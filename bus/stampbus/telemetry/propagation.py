"""The propagator that writes trace context into a message header and reads it back."""

import logging
import os
from collections.abc import Callable
from importlib.metadata import entry_points

from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.propagators.composite import CompositePropagator
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stampbus._internal.formatting import format_error

logger = logging.getLogger("stampbus")


def load_propagator_getter() -> Callable[[], TextMapPropagator]:
    """Return a function that gives the global propagator, which the application may replace at any time.

    OpenTelemetry has none if OTEL_PROPAGATORS names one that is not installed. The installed ones are then used.
    """
    try:
        from opentelemetry.propagate import get_global_textmap
    except Exception as error:
        logger.warning("Ignoring the entries of OTEL_PROPAGATORS that cannot be loaded: %s", format_error(error))
        propagator = _load_installed_propagators()
        return lambda: propagator
    return get_global_textmap


def _load_installed_propagators() -> TextMapPropagator:
    names = [name.strip().lower() for name in os.environ.get("OTEL_PROPAGATORS", "").split(",")]
    if "none" in names:
        return CompositePropagator([])
    installed = entry_points(group="opentelemetry_propagator")
    propagators = [installed[name].load()() for name in names if name in installed.names]
    return CompositePropagator(propagators or [TraceContextTextMapPropagator(), W3CBaggagePropagator()])
