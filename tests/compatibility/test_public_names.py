"""Every public name of the released commit exists. Adding a name or an optional parameter fails none of these tests."""

import inspect
import json
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import pytest
from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

import stampbus
from stampbus.testing import Harness
from tests.compatibility.adapter import find_free_port, wait_until
from tests.compatibility.assertions import assert_contains
from tests.compatibility.public_api import COMMAND_FLAGS, ERROR_NAMES, FAILURES_SIGNATURES, SIGNATURES, STAMP_FIELDS
from tests.compatibility.versions import CURRENT, PROGRAM_DIRECTORY, STAMPBUS_COMMAND, run_command


def assert_accepts_parameters(function, specification, *, is_method=False):
    """Every call that `specification` allows binds to `function`."""
    signature = inspect.signature(function)
    if is_method:
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])
    positional_text, has_star, keyword_text = re.fullmatch(r"([^*]*)(\*\w*)?(.*)", specification).groups()
    positional, keyword_only = positional_text.split(), keyword_text.split()
    names = [parameter.rstrip("=") for parameter in positional]
    keywords = {parameter.rstrip("="): None for parameter in keyword_only}
    variadic = [None] * 3 if has_star and has_star != "*" else []

    signature.bind(*names, *variadic, **keywords)
    for name, actual_name in zip(names, signature.parameters, strict=False):
        assert name in ("_", actual_name), f"{function}: the parameter {name} is named {actual_name}"
    required_keywords = {name: None for name in keyword_only if not name.endswith("=")}
    signature.bind(*(name for name in positional if not name.endswith("=")), **required_keywords)


@pytest.mark.parametrize(
    ("module_name", "path"), [(module, path) for module in SIGNATURES for path in SIGNATURES[module]]
)
def test_name_is_exported_with_its_parameters(module_name, path):
    module = import_module(module_name)
    assert path.partition(".")[0] in module.__all__
    value = attrgetter(path)(module)
    if (specification := SIGNATURES[module_name][path]) is not None:
        is_method = "." in path and next(iter(inspect.signature(value).parameters), None) == "self"
        assert_accepts_parameters(value, specification, is_method=is_method)


@pytest.mark.parametrize("class_name", STAMP_FIELDS)
def test_stamp_has_its_fields(class_name):
    field_names = STAMP_FIELDS[class_name].replace("=", "").split()
    values = {"ttl": 5, "delay": 5, "groups": ("value",), "transport_names": ("value",)}
    arguments = {name: values.get(name, "value") for name in field_names}
    stamp = getattr(stampbus, class_name)(**arguments)
    assert isinstance(stamp, stampbus.Stamp)
    assert {name: getattr(stamp, name) for name in field_names} == arguments


def test_errors_keep_their_class_names_and_base_class():
    for name in ERROR_NAMES:
        assert getattr(stampbus, name).__name__ == name
        assert issubclass(getattr(stampbus, name), stampbus.StampbusError)


def test_failures_have_their_methods_and_result_attributes():
    app = stampbus.App({"transports": {"async": "in-memory://"}, "routing": {"*": "async"}})

    @app.message(name="order")
    @dataclass
    class Order:
        order_id: int

    @app.handler
    def reject_order(message: Order) -> None:
        raise stampbus.UnrecoverableError("rejected")

    for method_name, specification in FAILURES_SIGNATURES.items():
        assert_accepts_parameters(getattr(app.failures, method_name), specification)
    with Harness(app) as harness:
        app.dispatch(Order(7), stampbus.MessageIdStamp("id-7"), stampbus.CorrelationStamp("order-7"))
        harness.drain(raise_failures=False)
        [failure] = app.failures.find()
        progress = app.failures.retry()
    expected = {
        "message_id": "id-7",
        "type": "order",
        "transport": "async",
        "error": "UnrecoverableError: rejected",
        "error_class": "UnrecoverableError",
        "error_message": "rejected",
        "attempts": 1,
        "correlation_id": "order-7",
        "payload": b'{"order_id":7}',
    }
    assert {name: getattr(failure, name) for name in expected} == expected
    assert [name for name in ("id", "traceback", "failed_at", "trace_id") if not hasattr(failure, name)] == []
    assert (progress.done, dict(progress.skipped)) == (1, {})


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_its_flags(command):
    help_text = run_command(CURRENT, [*STAMPBUS_COMMAND, *command.split(), "--help"])
    assert {"--app", "--config", *COMMAND_FLAGS[command].split()} <= set(re.findall(r"(?<![\w-])-[\w-]+", help_text))


def test_configuration_keys_are_accepted():
    app = stampbus.App(PROGRAM_DIRECTORY / "every_key.yaml", session_factory=sessionmaker(create_engine("sqlite://")))
    app.retry_strategy("timeouts", SimpleNamespace(is_retryable=lambda *_: False, waiting_time=lambda *_: 0))

    @dataclass
    class Ping:
        pass

    @app.handler
    def answer_ping(message: Ping) -> str:
        return "pong"

    with closing(app):
        assert app.bus("manual").dispatch(Ping()).last(stampbus.HandledStamp).result == "pong"


def test_configuration_error_exits_with_78(tmp_path):
    (tmp_path / "stampbus.yaml").write_text("unknown_key: 1")
    run_command(CURRENT, [*STAMPBUS_COMMAND, "stats"], cwd=tmp_path, exit_code=78)


@pytest.mark.parametrize("broker", ["sqlite"], indirect=True)
def test_worker_reports_its_status_keys_and_metrics(deployment):
    port = find_free_port()

    def fetch_text(path):
        with (
            suppress(OSError),
            build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", timeout=10) as reply,
        ):
            return reply.read().decode() or "empty"
        return ""

    for label in ("ready", "retried", "failed"):
        deployment.dispatch_message(CURRENT, label)
    deployment.start_cli(CURRENT, "consume", "orders", "--status-port", str(port), inject_faults=True)
    for name in (
        "stampbus_messages_handled_total",
        "stampbus_messages_retried_total",
        "stampbus_messages_failed_total",
        "stampbus_handler_duration_seconds_count",
        "stampbus_queue_wait_seconds_count",
    ):
        sample = f'{name}{{transport="orders",type="shop.order"}}'
        wait_until(lambda sample=sample: sample in fetch_text("/metrics"), sample)
    assert fetch_text("/livez")
    assert fetch_text("/readyz")
    status = json.loads(fetch_text("/status"))
    assert {"in_flight", "handled", "unmatched_routes", "unrouted_messages"} <= set(status)
    assert_contains(status, {"config": {"revision": None, "error": None}})
    records = [json.loads(line) for line in deployment.read_log().splitlines() if '"id-failed"' in line]
    assert_contains(records[0], {"correlation_id": "correlation-failed", "message_id": "id-failed"})
