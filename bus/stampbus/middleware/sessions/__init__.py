"""Adapters that give SQLAlchemy's sessions and Django's connections one interface."""

from collections.abc import Callable
from functools import cache
from typing import Any

from stampbus.concurrency.django_connections import is_django_configured
from stampbus.errors import ConfigError
from stampbus.middleware.sessions.base import SessionAdapter, SessionFactory


def adapt_session(session: Any) -> SessionAdapter:
    """`session` is a SQLAlchemy session or connection, sync or async, or a Django connection."""
    if hasattr(session, "session_factory"):
        # On the thread that does the insert, a scoped session would resolve to another, which is never committed.
        return adapt_session(session())
    if hasattr(session, "begin_nested") and hasattr(session, "in_transaction"):
        return _load_sqlalchemy_adapter()(session)
    if hasattr(session, "in_atomic_block"):
        from stampbus.middleware.sessions.django import DjangoAdapter

        return DjangoAdapter(session)
    raise ConfigError(
        f"Expected a Django connection, or a SQLAlchemy session or connection, not {type(session).__name__}"
    )


def resolve_session_factory(session_factory: SessionFactory | None) -> SessionFactory:
    """The default is the default database of the process's Django project."""
    if session_factory:
        return session_factory
    if not is_django_configured():
        raise ConfigError(
            "`transaction` requires a session_factory. Create the app with App(session_factory=sessionmaker(...)), "
            "or call django.setup() before the first dispatch to use Django's default database."
        )
    from django.db.transaction import get_connection

    django_factory: SessionFactory = get_connection
    return django_factory


@cache
def _load_sqlalchemy_adapter() -> Callable[[Any], SessionAdapter]:
    from stampbus.middleware.sessions.sqlalchemy import SqlAlchemyAdapter

    return SqlAlchemyAdapter
