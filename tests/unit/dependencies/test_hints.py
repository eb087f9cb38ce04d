"""Injection with postponed annotations, decorators, inheritance and generic classes."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Iterator
from dataclasses import InitVar, dataclass
from typing import TYPE_CHECKING, Annotated, Self, TypeVar

import dishka
import pytest

import stampbus
from stampbus import App, ConfigError, HandledStamp, HandlerSet
from stampbus.testing import Harness
from tests.support.apps import handler_bases

if TYPE_CHECKING:
    from decimal import Decimal

    from stampbus import DelayStamp
    from tests.support.apps.handler_bases import Pool

T = TypeVar("T")

early_handlers = HandlerSet()


@dataclass(frozen=True)
class Command:
    pass


@early_handlers.handler
def use_later_class(message: Command, required: Client, optional: Client | None = None, price: Decimal | None = None):
    return required, optional, price


class Client:
    @classmethod
    def create_default(cls) -> Self:
        return cls()


def create_app():
    app = App({})
    app.register_provider(handler_bases.Pool)
    return app


def get_result(app):
    return app.dispatch(Command()).last(HandledStamp).result


def test_hint_may_name_a_class_that_is_defined_after_the_handler():
    app = create_app()
    app.include_handlers(early_handlers)
    app.register_provider(Client.create_default)
    required, optional, price = get_result(app)
    assert (type(required), optional, price) == (Client, required, None)


def use_required_type(message: Command, price: Decimal): ...
def use_optional_dependency(message: Command, pool: Pool | None = None): ...
def use_optional_stamp(message: Command, stamp: DelayStamp | None = None): ...


@pytest.mark.parametrize("handler", [use_required_type, use_optional_dependency, use_optional_stamp])
def test_injected_type_under_type_checking_is_rejected(handler):
    app = create_app()
    app.handler(handler)
    with pytest.raises(ConfigError, match=r"is not defined\. Import it at run time"):
        get_result(app)


def test_dataclass_inherits_fields_from_another_module():
    app = create_app()
    app.register_provider(Client)

    @app.handler
    @dataclass(kw_only=True)
    class Handler(handler_bases.PoolUser):
        client: InitVar[Client]

        def __post_init__(self, client):
            self.arguments = self.pool, self.replica, client

        def __call__(self, message: Command):
            return [*map(type, self.arguments)]

    assert get_result(app) == [handler_bases.Pool, handler_bases.Pool, Client]


class ClientHandler(handler_bases.GenericHandler[T, Client]): ...


@dataclass
class CommandHandler(ClientHandler[Command]): ...


@pytest.mark.parametrize("handler", [CommandHandler, ClientHandler[Command], CommandHandler(None)])
def test_type_arguments_replace_the_type_variables_of_a_base_class(handler):
    app = create_app()
    app.register_provider(handler_bases.Repository[Client])
    app.handler(handler)
    attribute, argument = get_result(app)
    assert type(argument.pool) is handler_bases.Pool
    assert attribute is (None if isinstance(handler, CommandHandler) else argument)


async def create_client() -> Client:
    return Client()


def open_client() -> Iterator[Client]:
    yield Client()


async def open_async_client() -> AsyncIterator[Client]:
    yield Client()


@pytest.mark.parametrize("scope", ["app", "message"])
@pytest.mark.parametrize("factory", [create_client, open_client, open_async_client])
def test_provider_may_have_a_plain_decorator(factory, scope):
    app = create_app()
    app.register_provider(functools.wraps(factory)(lambda: factory()), scope=scope)

    @app.handler
    def get_client_class(message: Command, client: Client):
        return type(client)

    assert get_result(app) is Client
    app.close()


def test_annotated_hint_may_allow_none():
    app = create_app()

    @app.handler
    def get_stamps(message: Command, stamp: Annotated[stampbus.DelayStamp | None, "documentation"]):
        return [stamp]

    assert get_result(app) == [None]
    assert app.dispatch(Command(), stamp := stampbus.DelayStamp(0)).last(HandledStamp).result == [stamp]


def test_override_replaces_a_from_dishka_hint():
    provider = dishka.Provider(scope=dishka.Scope.REQUEST)
    provider.provide(Client)
    app = App({}, container=dishka.make_container(provider))

    @app.handler
    def get_client(message: Command, client: dishka.FromDishka[Client]):
        return client

    with Harness(app, overrides={Client: "fake"}):
        assert get_result(app) == "fake"
    assert type(get_result(app)) is Client
