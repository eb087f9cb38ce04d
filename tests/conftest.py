"""Fixtures for real brokers, each started on first use.

To select brokers for a test: `@pytest.mark.parametrize("broker", ["redis"], indirect=True)`.
"""

import os
import uuid

import pytest

from tests.support.servers.brokers import BROKERS, create_durable_server
from tests.support.servers.s3 import S3Server

# In a pod, App() without a configuration is an error, and the tests may run in one.
os.environ.pop("KUBERNETES_SERVICE_HOST", None)


@pytest.fixture(scope="session")
def sqlite_server():
    with BROKERS["sqlite"]() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_server():
    with BROKERS["postgres"]() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with BROKERS["redis"]() as server:
        yield server


@pytest.fixture(scope="session")
def rabbitmq_server():
    with BROKERS["rabbitmq"]() as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with S3Server() as server:
        yield server


@pytest.fixture(params=list(BROKERS))
def broker(request):
    """A broker shared by all tests. Use only `queue_name`, and do not stop the broker."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture(params=list(BROKERS))
def dedicated_broker(request):
    """A broker for one test, which may restart or kill it."""
    with create_durable_server(request.param) as server:
        yield server


@pytest.fixture
def queue_name():
    return f"queue-{uuid.uuid4().hex[:16]}"
