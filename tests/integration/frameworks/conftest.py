from contextlib import closing

import pytest

from tests.support.databases import FRAMEWORKS, Database, create_postgres_database


@pytest.fixture(scope="session")
def postgres_dsn(postgres_server):
    return create_postgres_database(postgres_server)


@pytest.fixture(params=["sqlite", "postgres"])
def database_dsn(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/shop.db"
    dsn = request.getfixturevalue("postgres_dsn")
    Database(dsn).execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    return dsn


@pytest.fixture(params=list(FRAMEWORKS))
def database(request, database_dsn):
    with closing(FRAMEWORKS[request.param](database_dsn)) as database:
        database.create_schema()
        yield database
