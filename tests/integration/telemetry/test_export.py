import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.apps.simple import Order, browse_frames, get_depth

CONSUME = ("consume", "async", "--app", "shop:app")


@pytest.fixture
def collector():
    """An OTLP receiver. `spans` holds each span with the name of its service."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for group in request.resource_spans:
                resource = {item.key: item.value.string_value for item in group.resource.attributes}
                server.spans += [
                    (resource["service.name"], span) for scope in group.scope_spans for span in scope.spans
                ]
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.spans = []
        server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def test_cli_and_a_worker_export_one_trace_and_flush_on_exit(project, collector):
    project.run("dispatch", "shop.Order", '{"number": 7}', env=collector.env | {"OTEL_SERVICE_NAME": "cli"})
    log = project.run(*CONSUME, "--limit=1", env=collector.env | {"OTEL_SERVICE_NAME": "worker"}).stderr
    names = [(service, span.name) for service, span in collector.spans]
    assert names == [("cli", "send async"), ("worker", "shop.place"), ("worker", "process async")]
    send, handler, process = (span for _, span in collector.spans)
    assert (process.parent_span_id, handler.parent_span_id) == (send.span_id, process.span_id)
    (record,) = (record for record in map(json.loads, log.splitlines()) if record["logger"] == "shop")
    assert (record["trace_id"], record["span_id"]) == (send.trace_id.hex(), handler.span_id.hex())


def test_app_tracer_provider_overrides_environment(project, collector):
    with (project.directory / "shop.py").open("a") as shop:
        shop.write("""
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
""")
    project.app.dispatch(Order())
    assert '"name": "process async"' in project.run(*CONSUME, "--limit=1", env=collector.env).stdout
    assert collector.spans == []


@pytest.mark.parametrize("variables", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}], ids=str)
def test_disabled_tracing_creates_no_span(project, collector, variables):
    project.run("dispatch", "shop.Order", env=collector.env | variables)
    assert collector.spans == []
    assert ["trace" in frame.header for frame in browse_frames(project.app)] == [False]


def get_attributes(span):
    return {attribute.key: attribute.value.string_value for attribute in span.attributes}


def count_process_spans(collector):
    return [span.name for _, span in collector.spans].count("process async")


@pytest.mark.parametrize(
    ("variables", "warnings"),
    [
        ({"OTEL_TRACES_EXPORTER": "zipkin, OTLP,otlp,"}, ["'zipkin'"]),
        (
            {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json", "OTEL_PROPAGATORS": "b3", "OTEL_TRACES_SAMPLER": "xray"},
            ["'http/json'", "OTEL_PROPAGATORS", "xray"],
        ),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}, []),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": "100", "OTEL_EXPORTER_OTLP_COMPRESSION": "none", "OTEL_TRACES_EXPORTER": ""}, []),
    ],
    ids=["exporter-list", "unsupported-values", "signal-protocol", "small-queue"],
)
def test_spans_are_exported_with_the_usable_part_of_the_variables(project, collector, variables, warnings):
    project.app.dispatch(Order())
    log = project.run(*CONSUME, "--limit=1", env=collector.env | variables).stderr
    assert count_process_spans(collector) == 1
    assert [text for text in warnings if text not in log] == []
    assert ('"warning"' in log) == bool(warnings)


def test_malformed_collector_header_is_masked_in_the_log(project, collector):
    project.app.dispatch(Order())
    variables = {"OTEL_EXPORTER_OTLP_HEADERS": "tenant=shop, Authorization: Bearer t0ken-of-the-collector"}
    log = project.run(*CONSUME, "--limit=1", env=collector.env | variables).stderr
    assert "Header format invalid" in log
    assert "t0ken" not in log


def test_each_exporter_of_a_list_gets_the_spans(project, collector):
    project.app.dispatch(Order())
    log = project.run(*CONSUME, "--limit=1", env=collector.env | {"OTEL_TRACES_EXPORTER": "otlp,console"}).stderr
    assert (count_process_spans(collector), log.count('"name": "process async"')) == (1, 1)


def test_exporter_is_loaded_from_its_entry_point(project, collector):
    metadata_directory = project.directory / "exporter-1.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: exporter\nVersion: 1\n")
    entry_point = "otlp_proto_grpc = opentelemetry.sdk.trace.export:ConsoleSpanExporter"
    (metadata_directory / "entry_points.txt").write_text(f"[opentelemetry_traces_exporter]\n{entry_point}\n")
    result = project.run("dispatch", "shop.Order", env=collector.env | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"})
    assert '"name": "send async"' in result.stdout
    assert collector.spans == []


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_BSP_SCHEDULE_DELAY", "-1"),
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many"),
        ("OTEL_PYTHON_TRACER_PROVIDER", "missing"),
    ],
)
def test_invalid_variable_logs_warning_and_worker_runs(project, collector, name, value):
    project.app.dispatch(Order(1))
    log = project.run(*CONSUME, "--limit=1", env=collector.env | {name: value}).stderr
    assert project.read_lines("started") == ["1"]
    warnings = [record["message"] for record in map(json.loads, log.splitlines()) if record["level"] == "warning"]
    assert any("Spans are not exported" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("propagators", "expected_keys"),
    [("b3,tracecontext", ["traceparent"]), ("xray", ["traceparent"]), ("b3,baggage", []), ("none", [])],
)
def test_producer_injects_with_the_installed_propagators(project, collector, propagators, expected_keys):
    project.run("dispatch", "shop.Order", env=collector.env | {"OTEL_PROPAGATORS": propagators})
    assert [list(frame.header.get("trace", {})) for frame in browse_frames(project.app)] == [expected_keys]


def test_span_attributes_name_the_queue_and_the_transport(project, collector):
    config_path = project.directory / "stampbus.yaml"
    config_path.write_text(
        config_path.read_text().replace("retry_strategy:", "options: {queue_name: q}, retry_strategy:")
    )
    project.run("dispatch", "shop.Order", '{"number": 1}', env=collector.env)
    project.run(*CONSUME, "--limit=1", env=collector.env)
    attributes = {span.name: get_attributes(span) for _, span in collector.spans}
    expected = {"messaging.system": "sqlite", "messaging.destination.name": "q", "stampbus.transport.name": "async"}
    for span_name in ("send async", "process async"):
        assert {key: attributes[span_name][key] for key in expected} == expected


def test_send_span_of_a_duplicate_names_the_original(project, collector):
    with (project.directory / "shop.py").open("a") as shop:
        shop.write("""
from stampbus import DeduplicateStamp, MessageIdStamp

@app.handler
def send_twice(message: Order):
    for message_id in ("first", "second"):
        app.dispatch(Order(2), DeduplicateStamp("key"), MessageIdStamp(message_id))
""")
    project.app.dispatch(Order(1))
    project.run(*CONSUME, "--limit=1", env=collector.env)
    sends = [get_attributes(span) for _, span in collector.spans if span.name == "send async"]
    ids = [(attributes["messaging.message.id"], attributes.get("stampbus.duplicate_of")) for attributes in sends]
    assert ids == [("first", None), ("second", "first")]


def test_unresponsive_collector_blocks_neither_messages_nor_exit(project):
    project.app.dispatch_many(map(Order, range(600)))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        # Anything that waited for one export would outlast the test.
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
        project.run(*CONSUME, "--limit=600", env=env)
    assert (len(project.read_lines("started")), get_depth(project.app)[:3]) == (600, (0, 0, 0))
