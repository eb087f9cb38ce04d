import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def scenarios():
    return run_scenarios()


def run_scenarios(**variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")} | variables
    command = [sys.executable, Path(__file__).with_name("traced.py")]
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


def get_trace_id(span):
    return span["context"]["trace_id"].removeprefix("0x")


def format_span_path(span, spans):
    parents = [other for other in spans if other["context"]["span_id"] == span["parent_id"]]
    return f"{format_span_path(parents[0], spans)} > {span['name']}" if parents else span["name"]


def test_baggage_and_correlation_propagate_without_provider(scenarios):
    baggage = {"tenant": "acme", "correlation_id": "from-baggage"}
    assert scenarios["tracing_off"]["seen"] == [{"name": "first", "baggage": baggage, "trace_id": ""}]


def test_unsampled_trace_propagates_without_spans(scenarios):
    assert scenarios["sampled_out"]["spans"] == []
    assert [seen["trace_id"] for seen in scenarios["sampled_out"]["seen"]] == [f"{7:032x}"] * 2


def test_always_on_sampler_overrides_unsampled_parent():
    spans = run_scenarios(OTEL_TRACES_SAMPLER="always_on")["sampled_out"]["spans"]
    assert [span["name"] for span in spans].count("process async") == 3


def test_request_deferred_message_and_retry_share_one_trace(scenarios):
    spans = scenarios["chain"]["spans"]
    assert len(spans) == 9
    assert len(set(map(get_trace_id, spans))) == 1
    handlers = [span for span in spans if span["name"] in ("place", "mail")]
    hop = "send async > process async"
    assert [format_span_path(span, spans) for span in handlers] == [
        f"request > {hop} > place",
        *[f"request > {hop} > place > {hop} > mail"] * 2,
    ]
    kinds = {span["name"]: span["kind"].removeprefix("SpanKind.") for span in spans}
    assert (kinds["send async"], kinds["process async"], kinds["mail"]) == ("PRODUCER", "CONSUMER", "INTERNAL")


def test_each_step_of_a_chain_is_a_child_of_the_previous_one(scenarios):
    spans = scenarios["steps"]["spans"]
    assert len(set(map(get_trace_id, spans))) == 1
    assert [format_span_path(span, spans) for span in spans if span["name"] == "mail"] == [
        f"send async{' > process async' * step_count} > mail" for step_count in range(1, 5)
    ]


def test_correlation_id_defaults_to_trace_id_in_spans_and_baggage(scenarios):
    spans = [span for span in scenarios["chain"]["spans"] if span["name"] != "request"]
    expected = get_trace_id(spans[0])
    assert {span["attributes"]["messaging.message.conversation_id"] for span in spans} == {expected}
    assert (
        scenarios["chain"]["seen"]
        == [{"name": "flaky", "baggage": {"correlation_id": expected}, "trace_id": expected}] * 2
    )


def test_failed_attempt_span_records_error(scenarios):
    _, failed, retry = (span for span in scenarios["chain"]["spans"] if span["name"] == "process async")
    assert failed["status"] == {"status_code": "ERROR", "description": "mailbox busy"}
    assert failed["attributes"]["error.type"] == "OSError"
    assert "in mail" in failed["events"][0]["attributes"]["exception.stacktrace"]
    assert (retry["status"]["status_code"], retry["attributes"]["stampbus.attempt"]) == ("UNSET", 2)


def test_dispatch_many_isolates_trace_context_per_message(scenarios):
    spans, seen = scenarios["batch"]["spans"], scenarios["batch"]["seen"]
    requests = {span["name"]: get_trace_id(span) for span in spans}
    assert sorted(seen, key=lambda entry: int(entry["name"])) == [
        {"name": str(n), "baggage": {"correlation_id": str(n)}, "trace_id": requests[f"request {n}"]} for n in range(12)
    ]


def test_manual_retry_starts_linked_trace(scenarios):
    first, second = (span for span in scenarios["manual_retry"]["spans"] if span["name"] == "process async")
    assert get_trace_id(first) != get_trace_id(second)
    assert [get_trace_id(link) for link in second["links"]] == [get_trace_id(first)]
    assert len({entry["baggage"]["correlation_id"] for entry in scenarios["manual_retry"]["seen"]}) == 1
