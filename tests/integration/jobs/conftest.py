import pytest

from tests.support.apps.calculations import Calculator


@pytest.fixture
def app(create_app):
    return create_app()


@pytest.fixture
def calculator(app):
    return Calculator(app)
