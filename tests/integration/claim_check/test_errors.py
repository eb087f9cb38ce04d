"""Missing and corrupt objects, invalid references, storage outages, limits and configuration errors."""

import hashlib
import shutil

import pytest

from stampbus import App, ConfigError, EncodeError, MessageFailedEvent, TransportError
from stampbus.admin.failures import MATCH_ALL
from stampbus.serialization import native
from stampbus.transports import Outgoing
from tests.support.apps.large_messages import Document
from tests.support.apps.simple import browse_frames, run_worker
from tests.support.project import Project
from tests.support.servers.ports import find_free_port

DOCUMENT = Document("x" * 2000)


@pytest.mark.parametrize("storage", ["file", "s3"], indirect=True)
@pytest.mark.parametrize(("content", "expected"), [(None, "The body is missing"), (b"{}", "SHA-256")])
def test_missing_or_corrupt_object_fails_until_it_is_restored(make_app, storage, content, expected):
    app = make_app()
    app.dispatch(DOCUMENT)
    (path,) = storage.list_objects()
    body = path.read_bytes()
    path.unlink()
    if content:
        path.write_bytes(content)
    run_worker(app, "async", limit=1)
    (failure,) = app.failures.find()
    assert failure.error_class == "ClaimCheckError"
    assert all(text in failure.error_message for text in (expected, path.name, storage.config["url"]))
    path.write_bytes(body)
    app.failures.retry()
    run_worker(app, "async", limit=1)
    assert app.handled == [DOCUMENT]


@pytest.mark.parametrize("storage", ["file", "s3"], indirect=True)
def test_reference_cannot_name_an_object_outside_the_prefix(make_app, storage):
    app, body = make_app(), b'{"text":"private"}'
    storage.directory.mkdir()
    outside_path = storage.directory.parent / ("a" * 32)
    outside_path.write_bytes(body)
    keys = [f"../{outside_path.name}", str(outside_path), f"file://{outside_path}", "*", "", "a" * 32 + "\n"]
    for key in keys:
        claim = {"key": key, "size": len(body), "sha256": hashlib.sha256(body).hexdigest()}
        frame = native.Frame({"v": 1, "type": "document", "claim": claim}, b"")
        app.get_transport("async").send([Outgoing(native.encode(frame))])
    run_worker(app, "async", limit=len(keys))
    assert ["32 hexadecimal digits" in failure.error for failure in app.failures.find()] == [True] * len(keys)
    app.failures.remove(MATCH_ALL)
    assert (app.handled, outside_path.read_bytes()) == ([], body)


def test_max_size_applies_to_producer_and_worker(make_app, storage):
    make_app().dispatch(DOCUMENT)
    storage.config["max_size"] = 2000
    app = make_app()
    with pytest.raises(EncodeError, match="2,011 bytes, over the limit"):
        app.dispatch_many([Document("x" * 1500), DOCUMENT])
    assert len(storage.list_objects()) == 1
    run_worker(app, "async", limit=1)
    assert "over claim_check.max_size" in next(app.failures.find()).error


def test_transport_without_claim_check_keeps_the_message_limit(make_app, storage):
    with pytest.raises(EncodeError, match="over the limit of 8 MiB"):
        make_app(routes=["async", "sql"]).dispatch(Document("x" * (9 << 20)))
    assert storage.list_objects() == []


def test_worker_without_claim_check_names_the_setting(make_app):
    make_app().dispatch(DOCUMENT)
    app = make_app(**{name: {"claim_check": None} for name in ("async", "other")})
    run_worker(app, "async", limit=1)
    assert "transports.async has no claim_check" in next(app.failures.find()).error


@pytest.mark.parametrize("storage", ["s3"], indirect=True)
def test_outage_fails_a_dispatch_and_postpones_an_attempt(make_app, storage):
    make_app().dispatch(DOCUMENT)
    storage.config["options"] |= {
        "endpoint_url": f"http://127.0.0.1:{find_free_port()}",
        "config_kwargs": {"retries": {"max_attempts": 0}},
    }
    app, retry_delays = make_app(max_retries=0), []

    @app.register_listener
    def record_delay(event: MessageFailedEvent):
        retry_delays.append(event.retry_delay)

    with pytest.raises(TransportError, match=r"Storing a body in s3://.*Nothing was sent"):
        app.dispatch(DOCUMENT)
    run_worker(app, "async", limit=1)
    assert (retry_delays, len(browse_frames(app)), len(storage.list_objects())) == ([5], 1, 1)


def test_command_line_lists_failures_without_their_bodies(make_app, storage, tmp_path):
    project, app = Project(tmp_path), make_app(max_retries=0)
    app.errors.append(ValueError("unreadable"))
    app.dispatch(DOCUMENT)
    run_worker(app, "async", limit=1)
    shutil.rmtree(storage.directory)
    output = project.run("failed", "show", next(app.failures.find()).id, "-v").stdout
    assert all(text in output for text in ("(claim check: 2,011 bytes", "ValueError: unreadable"))


@pytest.mark.parametrize(
    ("transport", "expected"),
    [
        ({"claim_check": "/bodies"}, "expected file://DIRECTORY or s3://"),
        ({"claim_check": "s3://user:secret@bucket/prefix"}, "go in options"),
        ({"claim_check": {"url": "file:///bodies", "threshold": "9M"}}, "threshold"),
        ({"claim_check": {"url": "file:///bodies", "threshold": True}}, "threshold"),
        ({"claim_check": {"url": "file:///bodies", "max_size": "1K"}}, "less than threshold"),
        ({"claim_check": {"url": "file:///bodies", "options": {"key": "a"}}}, "only to s3://"),
        ({"claim_check": "file:///bodies", "serializer": "symfony"}, "symfony consumer"),
        ({"claim_check": "file:///bodies", "dsn": "amqp://127.0.0.1:1"}, "name it in `store:`"),
    ],
)
def test_invalid_configuration_is_rejected(transport, expected):
    with pytest.raises(ConfigError, match=expected):
        App({"transports": {"async": {"dsn": "redis://127.0.0.1:1", **transport}}})


def test_relative_directory_is_resolved_against_the_configuration_file(tmp_path):
    (tmp_path / "stampbus.yaml").write_text("transports: {async: {dsn: 'in-memory://', claim_check: 'file://bodies'}}")
    claim_check = App(tmp_path / "stampbus.yaml").reloader.config.transports["async"].claim_check
    assert (claim_check.prefix, claim_check.threshold) == (f"{tmp_path}/bodies", 256 * 1024)
