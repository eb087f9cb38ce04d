import json
import subprocess
import sys

import pytest

# A process has one global TracerProvider for life, so this cannot run inside pytest.
PROGRAM = """
import json, sys
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from tests.support.apps.simple import Order, create_queued_app, run_worker

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
app = create_queued_app(retry={"max_retries": 0})

@app.handler
def index_orders(orders: list[Order]):
    outcomes = [KeyError("unknown") if order.number == 2 else None for order in orders]
    if sys.argv[1] == "raises" and any(outcomes):
        raise KeyError("unknown")
    return outcomes

for number in (1, 2, 3):
    with app.correlation(number):
        app.dispatch(Order(number))
run_worker(app, limit=3)
spans = [span for span in exporter.get_finished_spans() if span.name == "process async"]
print(json.dumps([[span.attributes["messaging.message.conversation_id"], span.status.is_ok] for span in spans]))
"""


@pytest.mark.parametrize("failure_mode", ["returns", "raises"])
def test_process_span_has_the_outcome_of_its_message_in_the_batch(failure_mode, pytestconfig):
    command = [sys.executable, "-c", PROGRAM, failure_mode]
    output = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    assert json.loads(output) == [["1", True], ["2", False], ["3", True]]
