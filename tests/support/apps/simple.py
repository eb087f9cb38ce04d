"""Small apps, and helpers that run workers for them."""

import asyncio
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from stampbus import App, Worker
from stampbus.serialization import native


@dataclass(frozen=True)
class Order:
    number: int = 1


@dataclass(frozen=True)
class Receipt:
    number: int = 1


def create_queued_app(dsn="in-memory://", *, retry=None, options=None, session_factory=None, **config):
    """Create an app that routes every message to `async` and retries without delay."""
    transport = {"dsn": dsn, "retry_strategy": {"delay": 0, **(retry or {})}, "options": options}
    return App(
        {"transports": {"async": transport}, "routing": {"*": "async"}, **config}, session_factory=session_factory
    )


def browse_frames(app, transport="async"):
    with app.reloader.endpoints[transport].transport.browse() as browser:
        return [native.decode(stored.payload) for page in browser.pages() for stored in page]


def get_depth(app, transport="async"):
    return app.reloader.endpoints[transport].transport.depth()


def run_worker(app, *transports, **options):
    """Run a worker until it reaches a limit in `options`. The default `time_limit` only prevents a hang."""
    return Worker(app, transports, **{"time_limit": 30, "sleep": 0.01, **options}).run()


@contextmanager
def run_worker_thread(app, *transports, **options):
    worker = Worker(app, transports, **{"sleep": 0.01, **options})
    thread = threading.Thread(target=worker.run, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.stop()
        thread.join(30)
    assert not thread.is_alive()


def _dispatch(bus, *args):
    return bus.dispatch(*args)


def _adispatch(bus, *args):
    return asyncio.run(bus.adispatch(*args))


sync_and_async = pytest.mark.parametrize("dispatch", [_dispatch, _adispatch], ids=["dispatch", "adispatch"])
