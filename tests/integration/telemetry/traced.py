"""A program with a TracerProvider of its own. It runs each scenario, and prints the spans of all as JSON.

A process has one global provider for life, so this cannot run inside pytest.
"""

import asyncio
import json
import logging
import re
from dataclasses import dataclass

from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stampbus import (
    App,
    ChainStamp,
    DispatchAfterCurrentBusStamp,
    DispatchOnFailureStamp,
    Envelope,
    LogContextFilter,
    RedeliveryStamp,
    UnrecoverableError,
    Worker,
)
from stampbus.admin.failures import MATCH_ALL
from stampbus.transports import Outgoing

tracer = trace.get_tracer("shop")
app = App({"transports": {"async": {"dsn": "in-memory://", "retry_strategy": {"delay": 0}}}, "routing": {"*": "async"}})
seen = []


@dataclass
class Order:
    name: str


@dataclass
class Receipt:
    name: str


@app.handler(name="place")
def place(message: Order):
    app.dispatch(Receipt("flaky"), DispatchAfterCurrentBusStamp())


@app.handler(name="mail")
async def mail(message: Receipt, envelope: Envelope):
    await asyncio.sleep(0.001)
    LogContextFilter().filter(record := logging.makeLogRecord({}))
    seen.append({"name": message.name, "baggage": dict(baggage.get_all()), "trace_id": record.trace_id})
    context.attach(baggage.set_baggage("leak", message.name))
    if message.name == "flaky" and not envelope.last(RedeliveryStamp):
        raise OSError("mailbox busy")
    if message.name == "unrecoverable":
        raise UnrecoverableError


def run_worker(limit, concurrency=1):
    Worker(app, limit=limit, concurrency=concurrency, time_limit=30).run()


def run_tracing_off():
    token = context.attach(baggage.set_baggage("tenant", "acme", baggage.set_baggage("correlation_id", "from-baggage")))
    app.dispatch(Receipt("first"))
    context.detach(token)
    run_worker(1)


def run_chain():
    with tracer.start_as_current_span("request"):
        app.dispatch(Order("order"))
    run_worker(3)


def run_steps():
    steps = ChainStamp(Receipt("second"), Receipt("unrecoverable"))
    app.dispatch(Receipt("first"), steps, DispatchOnFailureStamp(Receipt("apology")))
    run_worker(4)
    app.failures.remove(MATCH_ALL)


def run_batch():
    def generate_messages():
        for number in range(12):
            with tracer.start_as_current_span(f"request {number}"), app.correlation(number):
                yield Receipt(str(number))

    asyncio.run(app.adispatch_many(generate_messages()))
    with tracer.start_as_current_span("worker"):
        run_worker(12, concurrency=4)


def run_manual_retry():
    app.dispatch(Receipt("unrecoverable"))
    run_worker(1)
    app.failures.retry()
    run_worker(1)


def run_sampled_out():
    parent = trace.NonRecordingSpan(trace.SpanContext(trace_id=7, span_id=8, is_remote=True))
    with trace.use_span(parent):
        app.dispatch(Order("order"))
    for delivery in (transport := app.reloader.endpoints["async"].transport).fetch(1, 0):
        # As a producer with a sampler of its own would have sent it.
        transport.send([Outgoing(re.sub(rb'(traceparent":"00-\w+-\w+)-\w+', rb"\1-00", delivery.payload))])
        transport.settle([delivery])
    run_worker(3)


def record_scenario(scenario):
    scenario()
    result = {"spans": [json.loads(span.to_json()) for span in exporter.get_finished_spans()], "seen": seen.copy()}
    exporter.clear()
    seen.clear()
    return result


exporter = InMemorySpanExporter()
results = {"tracing_off": record_scenario(run_tracing_off)}
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
print(
    json.dumps(
        results
        | {
            scenario.__name__.removeprefix("run_"): record_scenario(scenario)
            for scenario in (run_chain, run_steps, run_batch, run_manual_retry, run_sampled_out)
        }
    )
)
