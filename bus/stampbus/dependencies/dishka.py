"""Presents the contents of an application's dishka container as providers."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, NewType

from dishka import DEFAULT_COMPONENT, AsyncContainer, Container
from dishka.entities.key import hint_to_dependency_key

from stampbus.dependencies.injector import Dependencies
from stampbus.dependencies.providers import Provider
from stampbus.errors import ConfigError
from stampbus.handlers.signature import Parameter

DishkaAppScope = NewType("DishkaAppScope", object)
DishkaRequestScope = NewType("DishkaRequestScope", object)


def add_container(dependencies: Dependencies, container: object) -> None:
    """The container closes with the app scope. Each attempt enters its next scope, which is normally REQUEST."""
    if not isinstance(container, Container | AsyncContainer):
        raise ConfigError(f"container must be a dishka Container or AsyncContainer, got {type(container).__name__}")
    is_async = isinstance(container, AsyncContainer)
    root_factory = _close_async_container if is_async else _close_container
    dependencies.add_provider(
        Provider("dishka", DishkaAppScope, lambda: root_factory(container), "app", (), is_async, has_teardown=True)
    )
    parameters = (Parameter("parent", DishkaAppScope),)
    dependencies.add_provider(
        Provider("dishka", DishkaRequestScope, lambda parent: parent(), "message", parameters, is_async, True)
    )

    def find_provider(hint: Any) -> Provider | None:
        key = hint_to_dependency_key(hint).with_component(DEFAULT_COMPONENT)
        registry: Any = container.registry
        while registry and not registry.get_factory(key):
            registry = registry.child_registry
        if not registry:
            return None
        is_app_scoped = registry is container.registry
        return Provider(
            "dishka",
            key.type_hint if key.component == DEFAULT_COMPONENT else hint,
            lambda source: source.get(key.type_hint, key.component),
            "app" if is_app_scoped else "message",
            (Parameter("source", DishkaAppScope if is_app_scoped else DishkaRequestScope),),
            is_async,
        )

    dependencies.find_external = cache(find_provider)


@contextmanager
def _close_container(container: Any) -> Iterator[Any]:
    yield container
    container.close()


@asynccontextmanager
async def _close_async_container(container: Any) -> AsyncIterator[Any]:
    yield container
    await container.close()
