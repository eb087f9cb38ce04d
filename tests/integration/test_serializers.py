"""A third-party serializer, from dispatch through retries to the failure transport and back."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from stampbus import App, ConfigError, EncodeError
from stampbus.admin.move import move_backlog
from stampbus.serialization import Serializer, get_serializer
from stampbus.testing import Harness
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, run_worker
from tests.support.extensions import ZLIB_SERIALIZER, write_distribution
from tests.support.project import Project
from tests.support.transport_helpers import browse_all


@dataclass
class Document:
    text: str


def create_memory_app(serializer=ZLIB_SERIALIZER):
    transports = {"async": {"dsn": "in-memory://", "serializer": "custom"}, "plain": "in-memory://"}
    return App({"transports": transports, "routing": {"*": "async"}}, serializers={"custom": serializer})


def read_compressed_bodies(app, transport_name):
    payloads = [zlib.decompress(stored.payload) for stored in browse_all(app.get_transport(transport_name))]
    return [get_serializer("native").decode(payload).body for payload in payloads]


def test_retries_and_failures_use_serializer(make_app, broker, queue_name):
    transport = {"dsn": broker.dsn, "options": {"queue_name": queue_name}, "retry_strategy": {"delay": 0}}
    config = {"transports": {"async": transport}, "routing": {"*": "async"}, "serializer": {"default_serializer": "z"}}
    app, received = make_app(config, serializers={"z": ZLIB_SERIALIZER}), []

    @app.handler
    def handle_order(message: Order):
        received.append(message)
        if len(received) <= 4:
            raise OSError("unavailable")

    app.dispatch(Order(7))
    run_worker(app, limit=4)
    assert read_compressed_bodies(app, "async_failed") == [b'{"number":7}']
    assert [(failure.error_class, failure.attempts) for failure in app.failures.find()] == [("OSError", 4)]
    assert app.failures.retry().done == 1
    run_worker(app, limit=1)
    assert received == [Order(7)] * 5
    assert list(app.failures.find()) == []


def decode_without_frame(payload):
    return payload if payload == b"not compressed" else ZLIB_SERIALIZER.decode(payload)


@pytest.mark.parametrize(
    ("decode", "expected_error"),
    [(ZLIB_SERIALIZER.decode, "raised error"), (decode_without_frame, "must return a Frame, got bytes")],
)
def test_decode_defect_moves_payload_to_failures(decode, expected_error):
    app = create_memory_app(Serializer(ZLIB_SERIALIZER.encode, decode))
    app.handler(lambda message: None, handles=Order)
    app.get_transport("async").send([Outgoing(b"not compressed")])
    run_worker(app, "async", limit=1)
    (failure,) = app.failures.find()
    assert (failure.error_class, failure.payload) == ("DecodeError", b"not compressed")
    assert f"The serializer 'custom' {expected_error}" in failure.error_message


@pytest.mark.parametrize(
    ("encode", "expected_error"),
    [(lambda frame: 1 / 0, "raised ZeroDivisionError"), (repr, "must return bytes, got str")],
)
def test_encode_defect_raises_encode_error(encode, expected_error):
    with pytest.raises(EncodeError, match=f"'custom' {expected_error}"):
        create_memory_app(Serializer(encode, ZLIB_SERIALIZER.decode)).dispatch(Order())


def test_size_limit_applies_before_compression():
    with pytest.raises(EncodeError, match="8 MiB"):
        create_memory_app().dispatch(Document("x" * 9_000_000))


def test_move_converts_between_serializers():
    app = create_memory_app()
    app.dispatch(Order(7))
    move_backlog("async", "plain", app.reloader.endpoints, app.reloader.config, lambda count: None)
    assert browse_all(app.get_transport("plain"))[0].payload.endswith(b'\n{"number":7}')
    move_backlog("plain", "async", app.reloader.endpoints, app.reloader.config, lambda count: None)
    assert read_compressed_bodies(app, "async") == [b'{"number":7}']


def test_harness_uses_serializer():
    app = create_memory_app()
    with Harness(app) as harness:
        app.dispatch(Order(7))
        assert harness.sent() == [Order(7)]
        assert read_compressed_bodies(app, "async") == [b'{"number":7}']


def test_unknown_serializer_error_lists_known_names():
    with pytest.raises(
        ConfigError, match=r"default_serializer: unknown serializer 'zlib'. Write 'native' or 'symfony'"
    ):
        App({"transports": {"async": "in-memory://"}, "serializer": {"default_serializer": "zlib"}})


def test_cli_without_app_loads_serializer_entry_point(tmp_path, monkeypatch, make_app):
    project = Project(tmp_path)
    transport = {"dsn": f"sqlite:///{tmp_path}/bus.db", "serializer": "zlib", "retry_strategy": {"max_retries": 0}}
    (tmp_path / "stampbus.yaml").write_text(yaml.safe_dump({"transports": {"async": transport}}))
    write_distribution(tmp_path, "vendor", "stampbus.serializers", zlib="tests.support.extensions:ZLIB_SERIALIZER")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[2]}")
    project.run("dispatch", "shop.Order", '{"number": -1}', "--transport", "async")
    project.run("consume", "async", "--app", "shop:app", "--limit", "1")
    assert "mailbox full" in project.run("failed", "show").stdout
    app = make_app(tmp_path / "stampbus.yaml", serializers={"zlib": ZLIB_SERIALIZER})
    assert list(map(json.loads, read_compressed_bodies(app, "async_failed"))) == [{"number": -1}]
