import itertools
import threading
from dataclasses import make_dataclass

import pytest

from stampbus import App, SentStamp
from stampbus.transports import Driver
from tests.support.apps.simple import Order, create_queued_app, get_depth, run_worker_thread
from tests.support.polling import wait_until


def build_config(name):
    return f"transports: {{a: 'in-memory://', b: 'in-memory://'}}\nrouting: {{'*': {name}}}\n"


def dispatch_and_get_transport(app):
    return app.dispatch(Order()).last(SentStamp).transport_name


class Volume:
    """Updates its files atomically by replacing a symlink, as the kubelet does."""

    def __init__(self, directory):
        self.directory = directory
        self._versions = itertools.count()

    def write(self, **files):
        version = self.directory / f"..{next(self._versions)}"
        version.mkdir()
        for name, content in files.items():
            (version / name).write_text(content)
            if not (self.directory / name).is_symlink():
                (self.directory / name).symlink_to(f"..data/{name}")
        (self.directory / "..new").symlink_to(version.name)
        (self.directory / "..new").replace(self.directory / "..data")


@pytest.fixture
def volume(tmp_path):
    return Volume(tmp_path)


def test_symlink_swap_reloads_routes_and_reuses_unchanged_transports(volume):
    volume.write(config=build_config("a"))
    app = App(volume.directory / "config")
    assert dispatch_and_get_transport(app) == "a"
    volume.write(config=build_config("b"))
    wait_until(lambda: dispatch_and_get_transport(app) == "b")
    assert get_depth(app, "a").ready >= 1


@pytest.mark.parametrize(
    "invalid_config",
    [
        "routing: [",
        "",
        "revision: !!int ''",
        r'revision: "%file(\0)%"',
        "transports: {a: 'faulty://'}",
        None,
        build_config("c"),
        build_config("b") + "buses: {x: {middleware: [unknown]}}",
        "transports: {a: 'redis://127.0.0.1:1?ssl_ca_file=ca.pem'}",
    ],
)
def test_invalid_reload_is_logged_once_and_keeps_previous_config(tmp_path, caplog, invalid_config):
    file = tmp_path / "stampbus.yaml"
    file.write_text(build_config("a"))
    app = App(file, drivers={"faulty": Driver(create=lambda spec: 1 / 0)})
    assert dispatch_and_get_transport(app) == "a"
    file.unlink() if invalid_config is None else file.write_text(invalid_config)
    wait_until(lambda: dispatch_and_get_transport(app) != "a" or app.reloader.reload_error)
    assert dispatch_and_get_transport(app) == "a"
    file.write_text(build_config("b"))
    wait_until(lambda: dispatch_and_get_transport(app) == "b")
    assert app.reloader.reload_error is None
    assert sum("the previous one stays active" in message for message in caplog.messages) == 1


def test_reload_does_not_change_routes_of_previous_runtime(volume):
    volume.write(config=f"transports: {{a: 'in-memory://'}}\nrouting: {{{Order.__module__}.Order: a}}")
    app = App(volume.directory / "config")
    previous = app.reloader.get_runtime()
    assert previous.registry.types.find(f"{Order.__module__}.Order") is Order
    volume.write(config=build_config("b"))
    wait_until(lambda: app.reloader.get_runtime() is not previous)
    assert previous.router.find_unmatched_routes() == []
    assert previous.registry.types.find(f"{Order.__module__}.Order") is Order
    assert app.reloader.get_runtime().registry.types.find(f"{Order.__module__}.Order") is None


def test_handler_registered_after_a_dispatch_replaces_class_of_the_same_name():
    app = create_queued_app()
    for name in ("first", "second"):
        message_class = make_dataclass("Redefined", [], namespace={"__module__": __name__})
        app.handler(lambda message: None, handles=message_class, name=name)
        types = app.reloader.get_runtime().registry.types
        assert types.find(types.get_wire_name(message_class)) is message_class


def test_removed_endpoint_closes_after_its_last_user_releases_it(monkeypatch):
    endpoint, is_closed = create_queued_app().reloader.endpoints["async"], threading.Event()
    monkeypatch.setattr(endpoint.transport, "close", is_closed.set)
    endpoint.acquire()
    endpoint.acquire()
    endpoint.close_when_unused()
    endpoint.release()
    assert not is_closed.wait(0.05)
    endpoint.release()
    assert is_closed.wait(30)


def test_worker_reloads_rotated_secret_file(volume):
    config = "transports: {async: '%file(dsn)%'}"
    dsns = [f"sqlite:///{volume.directory}/{name}.db" for name in ("old", "new")]
    (volume.directory / "stampbus.yaml").write_text(config)
    volume.write(dsn=dsns[0])
    app, seen = App(volume.directory / "stampbus.yaml"), []
    app.handler(lambda message: seen.append(message.number), handles=Order)
    with run_worker_thread(app):
        for number, dsn in enumerate(dsns):
            volume.write(dsn=f"{dsn}\n")
            producer = create_queued_app(dsn)
            producer.dispatch(Order(number))
            producer.close()
            wait_until(lambda: number in seen)  # noqa: B023
    assert seen == [0, 1]
    app.close()
