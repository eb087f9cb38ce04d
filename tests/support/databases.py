"""An application's database, through SQLAlchemy or Django, with a table in which handlers record their effects."""

import uuid
from collections import Counter
from functools import cache

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from stampbus import wait_for
from stampbus.middleware.session_scope import get_current_session

_INSERT_EFFECT = sa.text("INSERT INTO effects (kind, number) VALUES (:kind, :number)")


def create_postgres_database(server):
    """Return the DSN of a new, empty database."""
    name = f"database_{uuid.uuid4().hex[:16]}"
    with server.client() as admin:
        admin.execute(f"CREATE DATABASE {name}")
    return sa.make_url(server.dsn).set(database=name).render_as_string(hide_password=False)


class Database:
    """`execute` has a connection of its own, so it sees only what has committed."""

    def __init__(self, dsn):
        self.dsn = dsn
        self.url = sa.make_url(dsn.replace("postgresql:", "postgresql+psycopg:"))
        self._engine = sa.create_engine(self.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")

    def create_schema(self):
        is_sqlite = self.url.drivername == "sqlite"
        if is_sqlite:
            self.execute("PRAGMA journal_mode = WAL")
        self.execute(
            f"CREATE TABLE effects (id {'INTEGER' if is_sqlite else 'SERIAL'} PRIMARY KEY, kind TEXT, number INT)"
        )

    def execute(self, statement):
        with self._engine.connect() as connection:
            result = connection.exec_driver_sql(statement)
            return [*map(tuple, result)] if result.returns_rows else []

    def count_effects(self):
        return Counter(self.execute("SELECT kind, number FROM effects"))

    def count_rows(self, table_name):
        return self.execute(f"SELECT count(*) FROM {table_name}")[0][0]


class SqlAlchemyDatabase(Database):
    def __init__(self, dsn, **engine_options):
        super().__init__(dsn)
        self._application_engine = sa.create_engine(self.url, **engine_options)
        self.session_factory = sessionmaker(self._application_engine)

    def record_effect(self, kind, number):
        get_current_session().execute(_INSERT_EFFECT, {"kind": kind, "number": number})

    def open_savepoint(self):
        return get_current_session().begin_nested()

    def close(self):
        self._application_engine.dispose()


class AsyncSqlAlchemyDatabase(Database):
    def __init__(self, dsn):
        super().__init__(dsn)
        url = self.url.set(drivername="sqlite+aiosqlite") if self.url.drivername == "sqlite" else self.url
        self.session_factory = async_sessionmaker(create_async_engine(url, poolclass=sa.NullPool))

    def record_effect(self, kind, number):
        wait_for(get_current_session().execute(_INSERT_EFFECT, {"kind": kind, "number": number}))

    def close(self):
        """There is no pool."""


class DjangoDatabase(Database):
    """A process configures Django once, so each instance has an alias of its own."""

    def __init__(self, dsn, **settings):
        from django.db import connections

        super().__init__(dsn)
        self.alias, url = uuid.uuid4().hex, self.url
        self.effects = _set_up_django().objects.using(self.alias)
        engine = "sqlite3" if url.drivername == "sqlite" else "postgresql"
        settings |= {"ENGINE": f"django.db.backends.{engine}", "NAME": url.database}
        settings |= {"HOST": url.host, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
        connections.settings[self.alias] = connections.configure_settings({"default": settings})["default"]
        self.session_factory = lambda: connections[self.alias]

    def record_effect(self, kind, number):
        self.effects.create(kind=kind, number=number)

    def open_savepoint(self):
        from django.db import transaction

        return transaction.atomic(self.alias)

    def close(self):
        self.session_factory().close()


FRAMEWORKS = {"sqlalchemy": SqlAlchemyDatabase, "async sqlalchemy": AsyncSqlAlchemyDatabase, "django": DjangoDatabase}


@cache
def _set_up_django():
    """Return the model of the table `effects`."""
    import django
    from django.conf import settings
    from django.db import models

    settings.configure(LOGGING_CONFIG=None, DEFAULT_AUTO_FIELD="django.db.models.AutoField")
    django.setup()

    class Effect(models.Model):
        kind = models.TextField()
        number = models.IntegerField()

        class Meta:
            app_label = "ledger"
            db_table = "effects"

    return Effect
