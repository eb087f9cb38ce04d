"""Undecodable payloads, messages that exceed limits, and errors that are difficult to serialize."""

import json
import sys

import psutil
import pytest

from stampbus import EncodeError
from stampbus._internal.constants import MAX_MESSAGE_BYTES, MAX_RECEIVED_BYTES
from stampbus.transports import Outgoing
from tests.support.apps.unusual_errors import ERRORS, Raise
from tests.support.apps.workload import Flaky, Quick
from tests.support.polling import wait_until
from tests.support.servers.base import PASSWORD
from tests.support.servers.brokers import BROKERS
from tests.support.worker_harness import DeliveryCounts

QUICK_TYPE_NAME = "tests.support.apps.workload.Quick"
MAX_NESTING_DEPTH = 200  # The message itself is the first level.


def build_payload(body, **header):
    return json.dumps({"v": 1, "type": QUICK_TYPE_NAME} | header).encode() + b"\n" + body


def send_raw_payloads(harness, *payloads):
    harness.app.reloader.endpoints["work"].send([Outgoing(payload) for payload in payloads])


def wait_for_failures(harness, count):
    wait_until(
        lambda: harness.get_transport("failed").depth().ready == count,
        90,
        interval=0.1,
        description=f"{count} failures",
    )
    return harness.list_failures()


def build_nested_list(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


def test_undecodable_payloads_are_stored_intact_and_do_not_block_queue(make_harness, broker):
    harness = make_harness(broker.dsn, unknown_type_grace=0.5)
    newer_format_payload, deeply_nested_body = build_payload(b'{"number":-1}', v=2), b'{"content":' + b"[" * 100_000
    invalid_payloads = {
        b"not json": "header is not valid",
        b"\xff\xfe\x00\x80\n\xc3": "header is not valid",
        b"": "header is not valid",
        newer_format_payload: "format version 2",
    }
    invalid_bodies = {
        b"{not json": "Invalid JSON",
        b'{"content":"\xff"}': "Invalid JSON",
        b" ": "Invalid JSON",
        b'{"content":1}': "number: Field required",
        deeply_nested_body: "recursion limit",
    }
    send_raw_payloads(
        harness, *invalid_payloads, *map(build_payload, invalid_bodies), build_payload(b"{}", type="shop.Unknown")
    )
    expected = invalid_payloads | invalid_bodies | {b"{}": "shop.Unknown"}
    harness.send(20)
    harness.start_worker()

    failures = wait_for_failures(harness, len(expected))
    assert {failure.payload for failure in failures} == set(expected)
    for failure in failures:
        assert expected[failure.payload] in failure.error
        assert failure.attempts == 1
    assert harness.drain_and_count() == DeliveryCounts(sent=20, handled=20)

    assert harness.app.failures.retry().done == len(expected)
    harness.start_worker()
    assert {failure.payload for failure in wait_for_failures(harness, len(expected))} == set(expected)


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_unknown_stamp_and_field_are_ignored(harness):
    harness.sent.add(7)
    send_raw_payloads(
        harness, build_payload(b'{"number":7,"added_later":1}', stamps=[{"type": "shop.NewStamp", "fields": {"a": 1}}])
    )
    harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=1, handled=1)


@pytest.mark.parametrize(
    ("broker", "grace_seconds"), [("sqlite", 0), *((name, 300) for name in BROKERS)], indirect=["broker"]
)
def test_unknown_type_is_handled_by_worker_that_registers_it(make_harness, broker, grace_seconds):
    harness = make_harness(broker.dsn, unknown_type_grace=grace_seconds)
    harness.send(1, Raise, None)
    harness.start_worker().wait_for_log("Raise")
    harness.stop_workers()
    assert harness.app.failures.retry().done == (0 if grace_seconds else 1)
    harness.start_worker("--app=tests.support.apps.unusual_errors:app")
    assert harness.drain_and_count() == DeliveryCounts(sent=1, handled=1)


def test_size_and_depth_limits_are_enforced_at_boundary(harness):
    harness.send(1, Flaky, error_text="x" * (MAX_MESSAGE_BYTES - 1000))
    harness.send(1, Quick, build_nested_list(MAX_NESTING_DEPTH - 1))
    with pytest.raises(EncodeError, match="over the limit of 8 MiB"):
        harness.send(1, Quick, "x" * MAX_MESSAGE_BYTES)
    for depth in (MAX_NESTING_DEPTH, sys.getrecursionlimit() * 10):
        with pytest.raises(EncodeError, match=r"recursion limit|depth exceeded"):
            harness.send(1, Quick, build_nested_list(depth))
    oversized = build_payload(b'{"number":-1,"content":"%b"}' % (b"x" * MAX_RECEIVED_BYTES))
    send_raw_payloads(harness, oversized)
    harness.start_worker()

    (failure,) = wait_for_failures(harness, 1)
    assert "over the limit of 8 MiB" in failure.error
    assert failure.payload == oversized
    assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=2)


def test_many_retries_do_not_grow_envelope_or_worker_resources(make_harness, broker):
    harness = make_harness(broker.dsn, app="tests.support.apps.unusual_errors:app", retry={"delay": 0})
    worker = psutil.Process(harness.start_worker("--sleep=0.005").pid)
    frame_sizes, resource_counts = [], []
    for count, retries in enumerate((20, 200), 1):
        harness.send(1, Raise, "oversized", retries)
        failure = wait_for_failures(harness, count)[-1]
        assert failure.attempts == retries + 3  # The strategy's two retries follow the forced ones.
        frame_sizes.append(len(harness.app.reloader.endpoints["failed"].codec.encode(failure.frame)))
        resource_counts.append(worker.num_fds() + worker.num_threads())
    assert frame_sizes[1] < frame_sizes[0] + 20 < 16_000
    assert resource_counts[1] <= resource_counts[0] + 4
    assert harness.drain_and_count() == DeliveryCounts(sent=2, handled=0, failed=2)


def test_unusual_errors_produce_readable_failures(make_harness, broker):
    harness = make_harness(broker.dsn, app="tests.support.apps.unusual_errors:app")
    for name in ERRORS:
        harness.send(1, Raise, name)
    worker = harness.start_worker()
    assert harness.drain_and_count() == DeliveryCounts(sent=len(ERRORS), handled=0, failed=len(ERRORS))
    assert harness.workers == [worker]

    show_output = harness.run_cli("failed", "show", "-vv")
    for text in (show_output, worker.log):
        assert not {"\x1b", "\x00", "\r"} & set(text)
        assert PASSWORD not in text
        assert len(text) < 16_000 * len(ERRORS)
    for failure in harness.list_failures():
        assert ERRORS[json.loads(failure.payload)["error"]][1] in failure.error
        assert PASSWORD not in str(failure.frame.header)
        assert "unusual_errors.py" in failure.traceback
