from contextlib import ExitStack, closing

import pytest

from stampbus import App
from tests.faults.conftest import make_harness  # noqa: F401 (a fixture)


@pytest.fixture
def make_app():
    with ExitStack() as stack:
        yield lambda config, **options: stack.enter_context(closing(App(config, **options)))


@pytest.fixture
def store_dsn(broker, tmp_path):
    """The DSN of a separate store, or None if the broker has its own."""
    return f"sqlite:///{tmp_path}/state.db" if broker.name == "rabbitmq" else None


@pytest.fixture
def create_app(make_app, broker, store_dsn, queue_name):
    """A factory of apps that route to `async`, a transport with `settings`, and retry without delay."""

    def create_app(settings=None, *, session_factory=None, **config):
        def build_transport_config(name):
            options = {"queue_name": f"{queue_name}-{name}"}
            return {"dsn": broker.dsn, "options": options, "retry_strategy": {"delay": 0}}

        transports = {
            "async": build_transport_config("async") | (settings or {}),
            "other": build_transport_config("other"),
        }
        if store_dsn:
            transports["state"], config["store"] = store_dsn, "state"
        return make_app({"transports": transports, "routing": {"*": "async"}} | config, session_factory=session_factory)

    return create_app


@pytest.fixture
def create_harness(make_harness, broker, store_dsn):  # noqa: F811
    """A factory of harnesses whose transport `work` has `settings`."""

    def create_harness(settings=None, *, config=None, **options):
        harness = make_harness(broker.dsn, app="tests.support.apps.feature_workload:app", **options)
        harness.config["transports"]["work"] |= settings or {}
        harness.config |= config or {}
        if store_dsn:
            harness.config["transports"]["state"], harness.config["store"] = store_dsn, "state"
        return reload_config(harness)

    return create_harness


def reload_config(harness):
    harness.save_config()
    harness.app.close()
    harness.app = App(config=harness.directory / "stampbus.yaml")
    return harness
