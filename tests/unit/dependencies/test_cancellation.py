"""What happens to dependencies when their task is cancelled, or their event loop has stopped."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator

import pytest

from stampbus import App, HandlerFailedError, Worker
from stampbus.asgi import create_lifespan
from tests.support.apps.simple import Order
from tests.support.polling import wait_until


class Connection: ...


def create_queued_app(**options):
    return App({"transports": {"work": {"dsn": "in-memory://", "options": options}}, "routing": {"*": "work"}})


def register_connection(app):
    """Register an app-scoped async generator and a handler that uses it. Return the generator's log."""
    log = []

    @app.register_provider
    async def open_connection() -> AsyncIterator[Connection]:
        log.append("open")
        yield Connection()
        log.append("close")

    @app.handler
    async def place_order(order: Order, connection: Connection): ...

    return log


def test_handler_does_not_start_after_a_timeout_in_its_provider():
    app, log, is_available = create_queued_app(handler_timeout=0.05), [], threading.Event()

    @app.register_provider(scope="message")
    def open_connection() -> Iterator[Connection]:
        is_available.wait(30)
        try:
            yield Connection()
            log.append("commit")
        finally:
            log.append("close")

    @app.handler
    async def place_order(order: Order, connection: Connection):
        log.append("handle")

    app.dispatch(Order())
    Worker(app, failure_limit=1).run()
    is_available.set()
    wait_until(lambda: "close" in log)
    assert log == ["close"]


@pytest.mark.parametrize("timeout", [0, None])
def test_cancelled_async_generator_does_not_commit_and_fails_its_def_handler(timeout):
    app, log = App({}), []

    @app.register_provider(scope="message")
    async def open_connection() -> AsyncIterator[Connection]:
        try:
            async with asyncio.timeout(timeout):
                if timeout is None:
                    asyncio.current_task().cancel()
                yield Connection()
                log.append("commit")
        finally:
            log.append("close")

    @app.handler
    def place_order(order: Order, connection: Connection):
        wait_until(lambda: "close" in log)

    with pytest.raises(HandlerFailedError, match="cancelled" if timeout is None else "TimeoutError"):
        app.dispatch(Order())
    assert log == ["close"]


@pytest.mark.parametrize("is_on_other_loop", [False, True])
def test_close_resumes_a_stopped_event_loop(is_on_other_loop):
    log = register_connection(app := App({}))

    async def close_on_loop():
        app.close()

    with asyncio.Runner() as runner:
        runner.run(app.adispatch(Order()))
        asyncio.run(close_on_loop()) if is_on_other_loop else app.close()
        assert log == ["open", "close"]


def test_embedded_worker_does_not_close_dependencies_before_the_lifespan_ends():
    log = register_connection(app := create_queued_app())

    async def serve():
        async with create_lifespan(app, configure_telemetry=False)(None):
            await app.adispatch(Order())
            await asyncio.to_thread(Worker(app, limit=1).run, handle_signals=False)
            assert log == ["open"]
        assert log == ["open", "close"]

    asyncio.run(serve())
