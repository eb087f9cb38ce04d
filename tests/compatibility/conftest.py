import pytest

from tests.compatibility.adapter import get_broker_name
from tests.compatibility.deployment import Deployment
from tests.compatibility.storage import get_storage_module


@pytest.fixture
def deployment(broker, tmp_path):
    """A deployment in an empty database or vhost of each broker."""
    broker_name = get_broker_name(broker)
    with (
        get_storage_module(broker_name).create_namespace(broker, tmp_path) as dsn,
        Deployment(broker_name, dsn, tmp_path) as deployment,
    ):
        deployment.write_config()
        yield deployment
