import json
import re
from datetime import UTC, datetime, timedelta

from stampbus._internal.redaction import register_secret
from stampbus.admin.failures import Failure
from stampbus.serialization.frame import wrap_raw_payload
from stampbus_operator.planning.failed_messages import (
    build_failed_message,
    rank_errors,
    select_failures,
    summarize_failures,
)
from tests.support.operator.builders import PASSWORD, build_app


def build_failure(number=0, body=b'{"card": "4242"}', **changes):
    fields = {
        "id": f"failure-{number}",
        "message_id": "message",
        "type": "shop.Order",
        "transport": "async",
        "error_class": "ValueError",
        "error_message": "no stock",
        "traceback": "Traceback\nValueError: no stock",
        "attempts": 4,
        "failed_at": datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=number),
        "correlation_id": "order-7",
        "trace_id": "a" * 32,
    }
    return Failure(**fields | changes, frame=wrap_raw_payload(body))


def build_resource(found, **settings):
    (kept,) = summarize_failures([found]).newest
    return build_failed_message(build_app(failedMessages=settings), "failed", kept)


def test_summary_counts_all_failures_and_keeps_newest():
    found = summarize_failures(build_failure(n, error_class="KeyError" if n % 3 else "OSError") for n in range(900))
    assert (found.total, len(found.newest), found.newest[-1].id) == (900, 500, "failure-899")
    assert [(entry.error_class, entry.count) for entry in rank_errors([found, found])] == [
        ("KeyError", 1200),
        ("OSError", 600),
    ]


def test_payload_requires_include_payload():
    assert "4242" not in json.dumps(build_resource(build_failure()))
    assert build_resource(build_failure(), includePayload=True)["spec"]["payload"] == '{"card": "4242"}'


def test_resource_is_bounded_and_escaped():
    unprintable = "\x1b[2J\\ü/ \r\0\ud800" * 50_000
    texts = dict.fromkeys(("type", "error_class", "error_message", "traceback", "correlation_id", "id"), unprintable)
    resource = build_resource(build_failure(body=b"\xff\x1b" * 100_000, **texts), includePayload=True)

    assert len(json.dumps(resource, ensure_ascii=False).encode()) < 10_000
    assert all(str(value).isprintable() for value in resource["spec"].values())
    assert all(
        re.fullmatch(r"(\w([\w.-]{0,61}\w)?)?", value, re.ASCII) for value in resource["metadata"]["labels"].values()
    )


def test_transport_name_is_not_redacted():
    register_secret("postgres-as-ever")
    assert build_resource(build_failure(transport="postgres-as-ever"))["spec"]["transport"] == "postgres-as-ever"


def test_truncation_exposes_no_partial_credential():
    register_secret(PASSWORD)
    for padding in range(2480, 2500):
        text = f"{'x' * (padding - 2310)}{PASSWORD}{'y' * padding}"
        resource = json.dumps(build_resource(build_failure(error_message=text, traceback=text)))
        assert PASSWORD[:4] not in resource
        assert PASSWORD[-4:] not in resource


def test_newest_failure_of_each_kind_is_selected_first():
    rare = [build_failure(0, type="A"), build_failure(1, type="A"), build_failure(2, error_class="OSError")]
    summaries = {
        "failed": summarize_failures([*rare, *map(build_failure, range(10, 610))]),
        "mail_failed": summarize_failures([build_failure(3, transport="mail")]),
    }
    numbers = [int(failure.id.removeprefix("failure-")) for _, failure in select_failures(summaries)]
    assert numbers[:6] == [609, 3, 2, 1, 608, 607]


def test_resource_name_is_failure_id_if_valid():
    assert build_resource(build_failure(id="5c1d0e7a94b2"))["metadata"]["name"] == "5c1d0e7a94b2"
    assert re.fullmatch("shop-[0-9a-f]{12}", build_resource(build_failure(id="../A"))["metadata"]["name"])
