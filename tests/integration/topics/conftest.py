from dataclasses import dataclass, field, make_dataclass

import pytest

from stampbus import App, Envelope, UnrecoverableError
from stampbus.topics.subscriptions import sync_subscriptions
from tests.contract.conftest import redis_cluster  # noqa: F401 (a fixture)


@dataclass(frozen=True)
class OrderPlaced:
    __message_name__ = "orders.placed"
    text: str


@dataclass(frozen=True)
class OrderRefunded:
    __message_name__ = "orders.refund.issued"
    text: str


@dataclass
class Service:
    """A subscriber, whose transport is `async`."""

    app: App
    queue_name: str
    envelopes: list = field(default_factory=list)
    rejected_texts: set = field(default_factory=set)

    @property
    def texts(self):
        return [envelope.message.text for envelope in self.envelopes]

    def get_depth(self):
        return self.app.reloader.endpoints["async"].get_depth()


class Services:
    """Creates the apps that share the topic `events`."""

    def __init__(self, make_app, dsn, store_dsn, prefix):
        self.dsn = dsn
        self.prefix = prefix
        self.topic = {"dsn": dsn, "options": {"topic_name": prefix}} | ({"store": "state"} if store_dsn else {})
        self._make_app = make_app
        self._store_dsn = store_dsn

    def build_config(self, name, transports):
        config = {"topics": {"events": self.topic}, "transports": transports}
        if self._store_dsn:
            transports["state"] = {"dsn": self._store_dsn, "options": {"queue_name": f"{self.prefix}-{name}-state"}}
            config["store"] = "state"
        return config

    def create_publisher(self, transports=None, *, session_factory=None, **config):
        config = self.build_config("publisher", transports or {}) | {"routing": {"orders.*": "events"}} | config
        return self._make_app(config, session_factory=session_factory)

    def create_subscriber(self, name, patterns="orders.*", *, is_synced=True, **settings):
        queue_name = f"{self.prefix}-{name}"
        transport = {"dsn": self.dsn, "options": {"queue_name": queue_name}, "retry_strategy": {"delay": 0}}
        transport |= {"subscriptions": {"events": patterns}} if patterns else {}
        transport["options"] |= settings.pop("options", {})
        service = Service(self._make_app(self.build_config(name, {"async": transport | settings})), queue_name)
        own_class = make_dataclass("OwnOrder", [("text", str)], frozen=True)
        service.app.message(own_class, name="orders.placed")

        @service.app.handler
        def handle_order(order: own_class, envelope: Envelope):
            if order.text in service.rejected_texts:
                raise UnrecoverableError("rejected")
            service.envelopes.append(envelope)

        if is_synced:
            sync_subscriptions(service.app.reloader.config)
        return service


@pytest.fixture
def services(make_app, broker, store_dsn, queue_name):
    return Services(make_app, broker.dsn, store_dsn, queue_name)
