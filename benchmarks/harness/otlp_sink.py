"""An OTLP endpoint that stores request bodies, and parses them only after the measurement."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class OtlpSink(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.bodies: list[bytes] = []

    def build_environment(self, trace_ratio: float) -> dict[str, str]:
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": str(trace_ratio),
        }

    def count_traces(self) -> int:
        requests = map(ExportTraceServiceRequest.FromString, self.bodies)
        scopes = (
            scope for request in requests for resource in request.resource_spans for scope in resource.scope_spans
        )
        return len({span.trace_id for scope in scopes for span in scope.spans})


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: OtlpSink

    def do_POST(self) -> None:
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def run_otlp_sink() -> Iterator[OtlpSink]:
    with OtlpSink() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        try:
            yield sink
        finally:
            sink.shutdown()
