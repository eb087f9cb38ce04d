"""What handlers and listeners receive, and the errors in a graph of providers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NewType, Protocol

import pytest
from pydantic_settings import BaseSettings

from stampbus import (
    App,
    Bus,
    ConfigError,
    Envelope,
    HandledStamp,
    HandlerSet,
    MessageFailedEvent,
    MessageHandledEvent,
    Stamp,
    UnrecoverableError,
    WorkerStartedEvent,
)
from stampbus.testing import Harness

QUEUED = {"transports": {"work": "in-memory://"}, "routing": {"*": "work"}}


@dataclass(frozen=True)
class Command:
    number: int = 0


@dataclass(frozen=True)
class TenantStamp(Stamp):
    name: str


class Pool:
    pass


@dataclass
class Repository:
    pool: Pool


def get_results(envelope):
    return [stamp.result for stamp in envelope.all(HandledStamp)]


def create_pool() -> Pool:
    return Pool()


async def create_pool_async() -> Pool:
    return Pool()


def open_pool() -> Iterator[Pool]:
    yield Pool()


async def open_pool_async() -> AsyncIterator[Pool]:
    yield Pool()


@contextmanager
def open_pool_decorated() -> Iterator[Pool]:
    yield Pool()


def return_pool(message: Command, repository: Repository):
    return repository.pool


async def return_pool_async(message: Command, pool: Pool):
    return pool


@pytest.mark.parametrize("is_async_caller", [False, True])
@pytest.mark.parametrize("scope", ["app", "message"])
@pytest.mark.parametrize(
    "factory", [Pool, create_pool, create_pool_async, open_pool, open_pool_async, open_pool_decorated]
)
def test_instances_are_shared_within_their_scope(factory, scope, is_async_caller):
    app = App({})
    app.handler(return_pool)
    app.handler(return_pool_async)
    app.register_provider(Repository, scope="message")
    app.register_provider(factory, scope=scope)

    async def dispatch_twice():
        return [await app.adispatch(Command()), await app.adispatch(Command())]

    envelopes = asyncio.run(dispatch_twice()) if is_async_caller else app.dispatch_many([Command(), Command()])
    app.close()
    first, second = map(get_results, envelopes)
    assert isinstance(first[0], Pool)
    assert first[0] is first[1]
    assert (first[0] is second[0]) == (scope == "app")


def test_types_are_distinguished_by_metadata_new_type_and_provides():
    app, replica, url = App({}), Annotated[Pool, "replica"], NewType("Url", str)

    class Storage(Protocol): ...

    app.register_provider(lambda: "primary", provides=Pool)
    app.register_provider(lambda: "replica", provides=replica)
    app.register_provider(lambda: "url", provides=url)
    app.register_provider(lambda: "storage", provides=Storage)

    @app.handler
    def handle(message: Command, first: Pool, second: replica, third: url, fourth: Storage | None, count: int = 3):
        return first, second, third, fourth, count

    app.handler(partial(return_pool_async, pool="bound"))
    assert get_results(app.dispatch(Command())) == [("primary", "replica", "url", "storage", 3), "bound"]


def test_settings_class_reads_the_environment(monkeypatch):
    monkeypatch.setenv("MAIL_HOST", "mail")
    app = App({})

    @app.register_provider
    class Settings(BaseSettings):
        mail_host: str

    @app.handler
    def handle(message: Command, settings: Settings):
        return settings.mail_host

    assert get_results(app.dispatch(Command())) == ["mail"]


def test_stamps_envelope_and_bus_are_injected_into_handlers_and_providers():
    app = App({})

    @app.register_provider(scope="message")
    def get_schema(tenant: TenantStamp | None) -> str:
        return tenant.name if tenant else "public"

    @app.handler
    def handle(message: Command, schema: str, envelope: Envelope[Command], bus: Bus):
        return schema, envelope.message, bus

    assert get_results(app.dispatch(Command(1), TenantStamp("acme"))) == [("acme", Command(1), app)]
    assert get_results(app.dispatch(Command(2))) == [("public", Command(2), app)]


def test_missing_required_stamp_fails_without_a_retry():
    app = App(QUEUED)

    @app.handler
    def handle(message: Command, tenant: TenantStamp): ...

    with Harness(app) as harness:
        app.dispatch(Command())
        with pytest.raises(UnrecoverableError, match="needs a TenantStamp for 'tenant'"):
            harness.drain(max_attempts=1)


def test_handler_class_is_constructed_for_each_message():
    app = App({})
    app.register_provider(Pool)

    @app.handler(method="handle_async")
    @app.handler
    class CommandHandler:
        def __init__(self, pool: Pool):
            self.pool = pool

        def __call__(self, command: Command):
            return self

        async def handle_async(self, command: Command, envelope: Envelope):
            return self.pool

    envelope = app.dispatch(Command())
    instance, pool = get_results(envelope)
    assert instance.pool is pool
    assert get_results(app.dispatch(Command()))[0] is not instance
    names = [stamp.handler_name.rpartition(">.")[2] for stamp in envelope.all(HandledStamp)]
    assert names == ["CommandHandler", "CommandHandler.handle_async"]


def test_listeners_are_injected_and_their_errors_change_nothing(caplog):
    app, calls = App(QUEUED), []
    app.register_provider(open_pool_async)
    app.handler(return_pool_async)

    @app.register_listener
    def raise_error(event: MessageHandledEvent, pool: Pool):
        raise ValueError("listener")

    @app.register_listener
    async def record(event: MessageHandledEvent, pool: Pool, tenant: TenantStamp):
        calls.append((pool in event.results.values(), tenant.name))

    with Harness(app) as harness, caplog.at_level(logging.ERROR):
        app.dispatch(Command(), TenantStamp("acme"))
        assert harness.drain() == 1
    assert calls == [(True, "acme")]
    assert "raise_error raised an exception on MessageHandledEvent" in caplog.text


def test_missing_provider_error_has_the_chain():
    app = App({})
    app.handler(return_pool)
    app.register_provider(Repository)
    with pytest.raises(ConfigError, match="return_pool needs Repository -> Pool, but Pool has no provider"):
        app.dispatch(Command())


def test_cycle_error_has_the_chain():
    app = App({})
    app.register_provider(Repository)

    @app.register_provider
    def create_pool(repository: Repository) -> Pool: ...

    with pytest.raises(ConfigError, match="cycle: Repository -> Pool -> Repository"):
        app.dispatch(Command())


@pytest.mark.parametrize(("scope", "chain"), [("message", "Repository -> Pool"), ("app", "Pool -> TenantStamp")])
def test_app_scope_cannot_depend_on_a_message(scope, chain):
    app = App({})
    app.register_provider(Repository)

    @app.register_provider(scope=scope)
    def create_pool(tenant: TenantStamp) -> Pool: ...

    with pytest.raises(ConfigError, match=f"scope='app'.*: {chain}"):
        app.dispatch(Command())


def test_batch_handler_and_worker_listener_cannot_depend_on_stamps():
    def handle_batch(messages: list[Command], pool: Pool): ...

    def record_start(event: WorkerStartedEvent, pool: Pool): ...

    def create_pool(tenant: TenantStamp) -> Pool: ...

    for register, function in [(App.handler, handle_batch), (App.register_listener, record_start)]:
        app = App({})
        app.register_provider(create_pool, scope="message")
        register(app, function)
        with pytest.raises(ConfigError, match=f"{function.__name__} needs Pool -> TenantStamp"):
            app.dispatch(Command())


def test_invalid_registrations_are_rejected():
    def yield_pool() -> Pool:
        yield Pool()

    app = App({})
    app.register_provider(Pool)
    for register, expected in [
        (lambda: app.register_provider(create_pool), "Both .*Pool and .*create_pool provide Pool"),
        (lambda: app.register_provider(lambda: 1), "needs a return hint"),
        (lambda: app.register_provider(yield_pool), r"Iterator\[T\]"),
        (lambda: app.register_provider(Repository, scope="request"), "scope='request'"),
        (lambda: app.register_provider(TenantStamp), "comes from the message"),
        (lambda: app.handler(Pool), "has no method __call__"),
        (lambda: app.handler(return_pool, method="run"), "is not a class"),
        (lambda: app.include_handlers(return_pool), "takes a HandlerSet"),
        (lambda: App({}, container={}), "must be a dishka Container"),
    ]:
        with pytest.raises(ConfigError, match=expected):
            register()


def test_handler_sets_nest_and_forward_later_registrations():
    app, shared, first, second, errors = App(QUEUED), HandlerSet(), HandlerSet(), HandlerSet(), []
    shared.register_provider(Pool)
    first.include_handlers(shared)
    second.include_handlers(shared)
    app.include_handlers(first, second, first)

    @first.handler
    def handle(message: Command, pool: Pool):
        raise UnrecoverableError(type(pool).__name__)

    @second.register_listener
    def record(event: MessageFailedEvent):
        errors.append(str(event.error))

    with Harness(app) as harness:
        app.dispatch(Command())
        harness.drain(raise_failures=False)
    assert errors == ["Pool"]


def test_overrides_reach_dependent_providers_and_end_with_the_harness():
    app, fake = App({}), object()
    app.handler(return_pool)
    app.register_provider(Repository)
    app.register_provider(Pool)
    [real] = get_results(app.dispatch(Command()))
    with Harness(app, overrides={Pool: fake}):
        assert get_results(app.dispatch(Command())) == [fake]
    assert get_results(app.dispatch(Command())) == [real]
    with pytest.raises(ConfigError, match="overrides has Command"), Harness(app, overrides={Command: fake}):
        pass
