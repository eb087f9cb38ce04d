import pytest

from tests.support.apps.simple import create_queued_app


@pytest.fixture(params=["memory", "sqlite"])
def dsn(request, tmp_path):
    return "in-memory://" if request.param == "memory" else f"sqlite:///{tmp_path}/bus.db"


@pytest.fixture
def app(dsn):
    app = create_queued_app(dsn)
    yield app
    app.close()
