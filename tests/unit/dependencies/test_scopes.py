"""When dependencies open and close, and what their errors do."""

import asyncio
import os
import sqlite3
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import dishka
import pytest

from stampbus import (
    App,
    ConfigError,
    DispatchAfterCurrentBusStamp,
    HandledStamp,
    HandlerFailedError,
    MessageFailedEvent,
    StampbusError,
    Worker,
    WorkerStartedEvent,
    WorkerStoppedEvent,
)
from stampbus.testing import Harness
from tests.support.polling import wait_until


@dataclass(frozen=True)
class Command:
    number: int = 0


@dataclass(frozen=True)
class FollowUp:
    pass


class Pool: ...


class Client: ...


class Cache: ...


def create_queued_app(**options):
    transport = {"dsn": "in-memory://", "retry_strategy": {"delay": 0}, "options": options}
    return App({"transports": {"work": transport}, "routing": {"*": "work"}})


def register_resources(app, scope="app"):
    """Register sync, async and sync generators that each depend on the previous, and return their log."""
    log = []

    @app.register_provider(scope=scope)
    def open_pool() -> Iterator[Pool]:
        log.append("open pool")
        try:
            yield Pool()
        finally:
            log.append("close pool")

    @app.register_provider(scope=scope)
    async def open_client(pool: Pool) -> AsyncIterator[Client]:
        log.append("open client")
        try:
            async with asyncio.TaskGroup():
                task = asyncio.current_task()
                yield Client()
        finally:
            log.append("close client" if asyncio.current_task() is task else "close client in another task")

    @app.register_provider(scope=scope)
    def open_cache(client: Client) -> Iterator[Cache]:
        log.append("open cache")
        try:
            yield Cache()
        finally:
            log.append("close cache")

    return log


OPENED, CLOSED = ["open pool", "open client", "open cache"], ["close cache", "close client", "close pool"]


def return_cache(message: Command, cache: Cache):
    return cache


def test_worker_opens_before_it_is_ready_and_closes_in_reverse_order():
    app = create_queued_app()
    log = register_resources(app)
    app.handler(return_cache)

    @app.register_provider
    def record_readiness() -> str:
        log.append(f"ready: {worker.is_ready}")
        return ""

    @app.register_listener
    def record(event: WorkerStartedEvent | WorkerStoppedEvent, cache: Cache):
        log.append(type(event).__name__)

    app.dispatch_many([Command(), Command()])
    assert log == []
    (worker := Worker(app, limit=2, concurrency=2)).run()
    assert log == [*OPENED, "ready: False", "WorkerStartedEvent", "WorkerStoppedEvent", *CLOSED]


def test_provider_error_at_start_stops_the_worker_and_closes_the_others():
    app = create_queued_app()
    log = register_resources(app)
    app.handler(return_cache)

    @app.register_provider
    def connect() -> str:
        raise ConnectionError("refused")

    app.dispatch(Command())
    with pytest.raises(StampbusError, match="Cannot open str: ConnectionError: refused"):
        Worker(app).run()
    assert log == OPENED + CLOSED
    assert app.get_transport("work").depth().ready == 1


@pytest.mark.parametrize("scope", ["app", "message"])
@pytest.mark.parametrize("is_async_caller", [False, True])
def test_dependencies_open_on_first_use_and_again_after_closing(scope, is_async_caller):
    app = App({})
    log = register_resources(app, scope)
    app.handler(return_cache)

    async def dispatch_and_close():
        await app.adispatch(Command())
        await app.aclose()
        assert log[-3:] == CLOSED

    for _ in range(2):
        asyncio.run(dispatch_and_close()) if is_async_caller else (app.dispatch(Command()), app.close())
    assert log == (OPENED + CLOSED) * 2


def test_async_dependencies_end_with_their_event_loop():
    app = App({})
    log = register_resources(app)
    app.handler(return_cache)
    caches = [asyncio.run(app.adispatch(Command())).last(HandledStamp).result for _ in range(2)]
    app.close()
    assert caches[0] is not caches[1]
    assert log == ["open pool", *(OPENED[1:] + CLOSED[:2]) * 2, "close pool"]


def test_concurrent_first_use_opens_once():
    app = App({})
    log = register_resources(app)
    app.handler(return_cache)

    async def dispatch_concurrently():
        await asyncio.gather(*(app.adispatch(Command()) for _ in range(20)))
        await app.aclose()

    asyncio.run(dispatch_concurrently())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(app.dispatch, [Command()] * 20))
    app.close()
    assert log == (OPENED + CLOSED) * 2


def test_sync_dispatch_on_an_event_loop_does_not_deadlock():
    app = App({})
    register_resources(app)
    app.handler(return_cache)

    async def dispatch_synchronously():
        app.dispatch(Command())

    with pytest.raises(HandlerFailedError, match="await adispatch"):
        asyncio.run(dispatch_synchronously())
    app.close()


def test_provider_that_dispatches_to_its_own_dependent_does_not_deadlock():
    app = App({})
    app.handler(return_cache)

    @app.register_provider
    async def create_cache() -> Cache:
        await app.adispatch(Command())

    with pytest.raises(HandlerFailedError, match="dispatched a message whose handler depends on that provider"):
        app.dispatch(Command())


def test_forked_child_opens_its_own_and_leaves_its_parents_open():
    app = App({})
    log = register_resources(app)
    app.handler(return_cache)
    app.dispatch(Command())
    if not (pid := os.fork()):
        try:
            app.dispatch(Command())
            app.close()
        finally:
            os._exit(log != OPENED * 2 + CLOSED)
    assert os.waitpid(pid, 0)[1] == 0
    app.close()


def test_provider_error_costs_an_attempt():
    app, errors = create_queued_app(), [OSError("first"), OSError("second")]
    app.handler(return_cache)

    @app.register_provider(scope="message")
    def create_cache() -> Cache:
        if errors:
            raise errors.pop()
        return Cache()

    with Harness(app) as harness:
        app.dispatch(Command())
        assert harness.drain() == 3


@pytest.mark.parametrize("is_async_provider", [False, True])
def test_generator_sees_the_handlers_error_and_cannot_suppress_it(is_async_provider):
    app, seen, error = App({}), [], ValueError("handler")

    def open_pool() -> Iterator[Pool]:
        try:
            yield Pool()
        except ValueError as caught:
            seen.append(caught)

    async def open_pool_async() -> AsyncIterator[Pool]:
        try:
            yield Pool()
        except ValueError as caught:
            seen.append(caught)

    app.register_provider(open_pool_async if is_async_provider else open_pool, scope="message")

    @app.handler
    async def fail(message: Command, pool: Pool):
        raise error

    for dispatch in (app.dispatch, lambda message: asyncio.run(app.adispatch(message))):
        with pytest.raises(HandlerFailedError) as caught:
            dispatch(Command())
        assert caught.value.exceptions == [error]
    assert seen == [error, error]


@pytest.mark.parametrize("failing_step", ["commit", "other handler"])
def test_handler_whose_generator_did_not_commit_runs_again_and_defers_once(failing_step):
    app, log, errors = create_queued_app(), [], [OSError()]

    def fail_once(step):
        if step == failing_step and errors:
            raise errors.pop()

    @app.register_provider(scope="message")
    def open_unit_of_work() -> Iterator[list]:
        yield (writes := [])
        fail_once("commit")
        log.extend(writes)

    @app.handler
    def write(message: Command, writes: list):
        writes.append("write")
        app.dispatch(FollowUp(), DispatchAfterCurrentBusStamp())

    @app.handler
    def fail(message: Command):
        fail_once("other handler")

    @app.handler
    def record(message: FollowUp):
        log.append("follow-up")

    with Harness(app) as harness:
        app.dispatch(Command())
        assert harness.drain() == 3
    assert log == ["write", "follow-up"]


def test_handler_without_a_generator_is_not_repeated_for_one_that_has_failed():
    app, calls = create_queued_app(), []
    register_resources(app, "message")

    @app.handler
    def succeed(message: Command):
        calls.append("succeed")

    @app.handler
    def fail_once(message: Command, pool: Pool):
        calls.append("fail_once")
        assert len(calls) > 2

    with Harness(app) as harness:
        app.dispatch(Command())
        harness.drain()
    assert calls == ["succeed", "fail_once", "fail_once"]


def test_sync_generator_shares_the_thread_and_context_of_its_handler_under_adispatch():
    app, tenant = App({}), ContextVar("tenant")

    @app.register_provider(scope="message")
    def connect() -> Iterator[sqlite3.Connection]:
        connection, token = sqlite3.connect(":memory:"), tenant.set("acme")
        yield connection
        tenant.reset(token)
        connection.close()

    @app.handler
    def query(message: Command, connection: sqlite3.Connection):
        return connection.execute("SELECT ?", [tenant.get()]).fetchone(), threading.current_thread()

    row, thread = asyncio.run(app.adispatch(Command())).last(HandledStamp).result
    assert (row, thread is threading.current_thread()) == (("acme",), False)


def test_batch_has_one_message_scope():
    app, sizes = create_queued_app(), []
    log = register_resources(app, "message")

    @app.handler
    def handle(messages: list[Command], pool: Pool):
        sizes.append(len(messages))

    app.dispatch_many([Command()] * 5)
    Worker(app, limit=5).run()
    assert sum(sizes) == 5
    assert log == ["open pool", "close pool"] * len(sizes)


@pytest.mark.parametrize("dependency", [Pool, Client])
def test_timeout_closes_the_message_scope(dependency):
    app, errors = create_queued_app(handler_timeout=0.05), []
    log = register_resources(app, "message")

    @app.handler
    async def hang(message: Command, resource: dependency):
        await asyncio.Event().wait()

    @app.register_listener
    def record(event: MessageFailedEvent):
        errors.append(type(event.error).__name__)

    app.dispatch(Command())
    Worker(app, failure_limit=1, limit=1).run()
    assert errors == ["HandlerTimeoutError"]
    wait_until(lambda: log[-1] == "close pool")


@pytest.mark.parametrize("is_async", [False, True])
def test_dishka_container_provides_beside_registered_providers(is_async):
    log = []

    class Provider(dishka.Provider):
        @dishka.provide(scope=dishka.Scope.APP)
        def open_pool(self) -> Iterator[Pool]:
            log.append("open pool")
            yield Pool()
            log.append("close pool")

        @dishka.provide(scope=dishka.Scope.REQUEST)
        def open_client(self, pool: Pool) -> Iterator[Client]:
            error = yield Client()
            log.append(f"close client: {error!r}")

    container = (dishka.make_async_container if is_async else dishka.make_container)(Provider())
    app = App({}, container=container)

    @app.register_provider
    def create_cache(pool: Pool) -> Cache:
        return Cache()

    @app.handler
    def handle(message: Command, client: dishka.FromDishka[Client], same_client: Client, cache: Cache):
        assert client is same_client
        return 1 / message.number

    app.dispatch(Command(1))
    with pytest.raises(HandlerFailedError):
        app.dispatch(Command(0))
    app.close()
    assert log == [
        "open pool",
        "close client: None",
        "close client: ZeroDivisionError('division by zero')",
        "close pool",
    ]

    @app.handler
    def handle_other(message: FollowUp, missing: sqlite3.Connection): ...

    with pytest.raises(ConfigError, match="Connection has no provider"):
        app.dispatch(Command(1))
