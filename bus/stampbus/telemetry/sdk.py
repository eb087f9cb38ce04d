"""Sets up the OpenTelemetry SDK for stampbus's own programs."""

import atexit
import logging
import os
import sys
import threading
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from stampbus._internal.formatting import format_error
from stampbus._internal.redaction import register_secret

logger = logging.getLogger("stampbus")

_FLUSH_SECONDS = 3
_DEFAULT_EXPORT_BATCH_SIZE = 512


def start_sdk() -> None:
    """Raises whatever the SDK raises for a variable that it rejects."""
    is_disabled = _read_variable("OTEL_SDK_DISABLED") == "true"
    if is_disabled or not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return
    # The SDK's own exit hook would wait half a minute for an unreachable collector.
    provider = TracerProvider(shutdown_on_exit=False)
    if exporters := _create_exporters():
        for exporter in exporters:
            provider.add_span_processor(BatchSpanProcessor(exporter, max_export_batch_size=_get_export_batch_size()))
        trace.set_tracer_provider(provider)
        atexit.register(flush)


def flush() -> None:
    if isinstance(provider := trace.get_tracer_provider(), TracerProvider):
        flush_thread = threading.Thread(target=provider.force_flush, name="stampbus-flush", daemon=True)
        flush_thread.start()
        flush_thread.join(_FLUSH_SECONDS)


def _read_variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


def _get_export_batch_size() -> int | None:
    """The SDK rejects a queue that is smaller than its default batch. None leaves the size to the SDK."""
    queue_size = _read_variable("OTEL_BSP_MAX_QUEUE_SIZE")
    if queue_size.isdecimal() and not _read_variable("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"):
        return min(int(queue_size), _DEFAULT_EXPORT_BATCH_SIZE)
    return None


def _create_exporters() -> list[SpanExporter]:
    names = {name.strip() for name in (_read_variable("OTEL_TRACES_EXPORTER") or "otlp").split(",")} - {"", "none"}
    exporters = []
    # Exporters are flushed sequentially. In this order, an unreachable collector cannot delay the console.
    for name in sorted(names):
        try:
            exporters.append(_create_exporter(name))
        except Exception as error:
            logger.warning("Spans are not exported to %r (OTEL_TRACES_EXPORTER): %s", name, format_error(error))
    return exporters


def _create_exporter(name: str) -> SpanExporter:
    if name in ("console", "logging"):
        return ConsoleSpanExporter(out=sys.stderr)
    if name != "otlp":
        return _load_exporter(name)
    # The exporter logs an entry that it cannot parse, such as `Authorization: Bearer TOKEN`.
    for variable in ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"):
        for entry in os.environ.get(variable, "").split(","):
            register_secret(entry.strip())
    protocol = _read_variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _read_variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        return _load_exporter("otlp_proto_grpc")
    if protocol not in ("", "http/protobuf"):
        logger.warning("The OTLP protocol %r is not supported. Spans are exported over http/protobuf.", protocol)
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()


def _load_exporter(entry_point_name: str) -> SpanExporter:
    installed = entry_points(group="opentelemetry_traces_exporter")
    if entry_point_name not in installed.names:
        raise LookupError(f"no installed package provides the exporter {entry_point_name!r}")
    exporter: SpanExporter = installed[entry_point_name].load()()
    return exporter
