"""Spans and context propagation, by OpenTelemetry's conventions for messaging."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from opentelemetry import baggage, context, trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stampbus.concurrency.context import current_ids
from stampbus.serialization.error_records import create_error_record, format_traceback
from stampbus.serialization.frame import Header
from stampbus.telemetry.propagation import load_propagator_getter
from stampbus.telemetry.span_ids import get_current_span_ids
from stampbus.transports import TransportOptions, TransportSpec

T = TypeVar("T")
EndSpan = Callable[[BaseException | None], None]

_BAGGAGE_KEY = "correlation_id"
_CONVERSATION_ID_ATTRIBUTE = "messaging.message.conversation_id"
_SYSTEM_BY_SCHEME = {"amqp": "rabbitmq", "amqps": "rabbitmq", "rediss": "redis", "postgres": "postgresql"}
_PLACEHOLDER_PROVIDERS = (trace.ProxyTracerProvider, trace.NoOpTracerProvider)


class NamedTransport(Protocol):
    name: str
    spec: TransportSpec[TransportOptions]


class Tracing:
    """Context is always propagated. Spans are created only if the program has a TracerProvider."""

    def __init__(self) -> None:
        self._tracer: Tracer | None = None
        self._get_propagator = load_propagator_getter()
        _ = self.tracer  # Raises here, and not in a dispatch, if OTEL_PYTHON_*_PROVIDER cannot be loaded.

    @property
    def tracer(self) -> Tracer | None:
        if not self._tracer and not isinstance(trace.get_tracer_provider(), _PLACEHOLDER_PROVIDERS):
            self._tracer = trace.get_tracer("stampbus")
        return self._tracer

    def get_ambient_correlation_id(self) -> str | None:
        return str(baggage.get_baggage(_BAGGAGE_KEY) or "") or get_current_span_ids()[0]

    def call_with_correlation(self, correlation_id: str, function: Callable[[Any], T], argument: object) -> T:
        token = context.attach(baggage.set_baggage(_BAGGAGE_KEY, correlation_id))
        try:
            return function(argument)
        finally:
            context.detach(token)

    def start_send(self, transport: NamedTransport, header: Header) -> Span | None:
        """Inject the trace context into `header`. The caller ends the span."""
        span = self._start_span("send", SpanKind.PRODUCER, transport, header, None, [])
        # The correlation id has its own key in the header, and the worker sets the baggage from that.
        self._inject_context(
            header, baggage.remove_baggage(_BAGGAGE_KEY, trace.set_span_in_context(span) if span else None)
        )
        return span

    def inject_current_context(self, header: Header) -> None:
        self._inject_context(header, baggage.remove_baggage(_BAGGAGE_KEY))

    def trace_attempt(self, transport: NamedTransport, header: Header, function: Callable[[], bool]) -> EndSpan | None:
        """Call `function` in the trace context of `header`, isolated from the worker's own context.

        If it returns True, the outcome is pending: the span stays open, and the caller ends it with the result.
        """
        parent = self._get_propagator().extract(header["trace"], Context()) if "trace" in header else Context()
        links = [_create_link(header["trace_link"])] if "trace_link" in header else []
        span = self._start_span("process", SpanKind.CONSUMER, transport, header, parent, links)
        token = context.attach(trace.set_span_in_context(span, parent) if span else parent)
        try:
            is_pending = function()
        except BaseException as error:
            if span:
                self._end_process_span(span, parent, header, error)
            raise
        finally:
            context.detach(token)
        if span and is_pending:
            return partial(self._end_process_span, span, parent, header)
        if span:
            span.end()
        return None

    def _end_process_span(self, span: Span, parent: Context, header: Header, error: BaseException | None) -> None:
        if error is None:
            span.end()
            return
        self.end_with_error(span, error)
        if not trace.get_current_span(parent).get_span_context().is_valid:
            # This attempt began the trace. Its retries belong there too.
            header.pop("trace_link", None)
            self._inject_context(header, trace.set_span_in_context(span, parent))

    def call_in_span(self, name: str, function: Callable[..., T], *args: object) -> T:
        # The child of an unsampled span would not be exported.
        if _is_current_span_unsampled() or not self.tracer:
            return function(*args)
        correlation_id = current_ids.get()[0]
        span = self.tracer.start_span(
            name, attributes={_CONVERSATION_ID_ATTRIBUTE: correlation_id} if correlation_id else None
        )
        return self._run_in_span(span, lambda: function(*args))

    def end_with_error(self, span: Span, error: BaseException) -> None:
        if span.is_recording():
            record = create_error_record(error)
            span.set_status(StatusCode.ERROR, record["message"])
            span.set_attribute("error.type", record["type"])
            details = {"type": record["type"], "message": record["message"], "stacktrace": format_traceback(error)}
            span.add_event("exception", {f"exception.{key}": value for key, value in details.items()})
        span.end()

    def _run_in_span(self, span: Span, function: Callable[[], T]) -> T:
        token = context.attach(trace.set_span_in_context(span))
        try:
            result = function()
        except BaseException as error:
            self.end_with_error(span, error)
            raise
        finally:
            context.detach(token)
        span.end()
        return result

    def _start_span(
        self,
        operation: str,
        kind: SpanKind,
        transport: NamedTransport,
        header: Header,
        parent: Context | None,
        links: list[Link],
    ) -> Span | None:
        if not self.tracer:
            return None
        span = self.tracer.start_span(f"{operation} {transport.name}", parent, kind, links=links)
        if span.is_recording():
            attributes = {
                **_get_transport_attributes(transport),
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                "messaging.message.id": header.get("id"),
                _CONVERSATION_ID_ATTRIBUTE: header.get("correlation_id") or header.get("id"),
                "stampbus.message.type": header["type"],
                "stampbus.attempt": header.get("attempts", 0) + 1 if kind is SpanKind.CONSUMER else None,
            }
            span.set_attributes({key: value for key, value in attributes.items() if value is not None})
        return span

    def _inject_context(self, header: Header, trace_context: Context) -> None:
        carrier: dict[str, str] = {}
        self._get_propagator().inject(carrier, trace_context)
        if carrier:
            header["trace"] = carrier


def _get_transport_attributes(transport: NamedTransport) -> dict[str, str | int | None]:
    dsn, options = transport.spec.dsn, transport.spec.options
    scheme = dsn.scheme.partition("+")[0]
    # With several hosts or with sentinels, the DSN does not say which server has the message.
    has_one_server = len(dsn.hosts) == 1 and not getattr(options, "sentinel_master", None)
    return {
        "messaging.system": _SYSTEM_BY_SCHEME.get(scheme, scheme),
        "messaging.destination.name": options.queue_name,
        "server.address": dsn.hosts[0].name if has_one_server else None,
        "server.port": dsn.hosts[0].port if has_one_server else None,
        "stampbus.transport.name": transport.name,
    }


def _is_current_span_unsampled() -> bool:
    span = trace.get_current_span().get_span_context()
    return not span.trace_flags.sampled and span.is_valid


def _create_link(traceparent: str) -> Link:
    linked_context = TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())
    return Link(trace.get_current_span(linked_context).get_span_context())
