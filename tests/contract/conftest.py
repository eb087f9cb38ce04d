"""The broker variants that the contract tests run on."""

from contextlib import closing
from dataclasses import dataclass, field

import pytest

from stampbus.transports import Dsn, TransportSpec, get_driver
from stampbus.transports.testing import BrokerTraits, QueueUnderTest
from tests.support.servers.pgbouncer import PgBouncerServer
from tests.support.servers.proxy import Proxy
from tests.support.servers.redis_topologies import RedisCluster


@dataclass(frozen=True)
class Variant:
    name: str
    server: str | None
    """The name of the server fixture."""
    options: dict = field(default_factory=dict)
    traits: BrokerTraits = field(default_factory=BrokerTraits)
    durable: bool = True
    supports_proxy: bool = True
    """Whether all traffic goes to the single address in the DSN."""


_RABBITMQ_TRAITS = BrokerTraits(
    leases_expire=False, reports_full_depth=False, browses_delayed=False, browse_marks_redelivered=True
)

VARIANTS = [
    Variant("memory", None, durable=False, supports_proxy=False),
    Variant("sqlite", "sqlite_server", supports_proxy=False),
    Variant("postgres", "postgres_server"),
    Variant("pgbouncer", "pgbouncer_server", supports_proxy=False),
    Variant("redis", "redis_server"),
    Variant("redis-cluster", "redis_cluster", supports_proxy=False),
    Variant("rabbitmq-quorum", "rabbitmq_server", traits=_RABBITMQ_TRAITS),
    Variant("rabbitmq-classic", "rabbitmq_server", {"queue_type": "classic"}, traits=_RABBITMQ_TRAITS),
]


def pytest_configure(config):
    config.addinivalue_line("markers", "requires(attribute): run on the variants whose attribute is true")


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        attributes = [mark.args[0] for mark in metafunc.definition.iter_markers("requires")]
        variants = [variant for variant in VARIANTS if all(getattr(variant, name) for name in attributes)]
        metafunc.parametrize("variant", variants, ids=lambda variant: variant.name)


@pytest.fixture(scope="session")
def pgbouncer_server(postgres_server):
    with PgBouncerServer(postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def open_transport(queue_name):
    """A function that creates a transport from a DSN and options. The transports are closed after the test."""
    transports = []

    def open_transport(dsn, *, holds_failures=False, **options):
        dsn = Dsn.parse(dsn)
        driver = get_driver(dsn.scheme)
        options = driver.options(**{"queue_name": queue_name, **driver.read_dsn(dsn), **dsn.query, **options})
        transports.append(driver.create(TransportSpec(dsn, options, holds_failures=holds_failures)))
        return transports[-1]

    yield open_transport
    for transport in transports:
        transport.close()


class VariantQueue(QueueUnderTest):
    def __init__(self, variant, server):
        super().__init__(server.dsn if server else "in-memory://", options=variant.options, traits=variant.traits)
        self.variant = variant
        self.server = server


@pytest.fixture
def queue(request, variant):
    server = request.getfixturevalue(variant.server) if variant.server else None
    with closing(VariantQueue(variant, server)) as queue:
        yield queue


@pytest.fixture
def proxy(queue):
    with Proxy(queue.server) as proxy:
        yield proxy
