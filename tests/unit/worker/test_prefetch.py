"""How many messages a worker leases ahead of its executors."""

import threading

from stampbus.worker import receiver
from tests.support.apps.simple import Order, Receipt, create_queued_app, get_depth, run_worker_thread
from tests.support.polling import wait_until


def create_app():
    """Return an app with fast Receipts, Orders that block until the event is set, and a list of its fetch sizes."""
    app, unblocked, fetch_sizes = create_queued_app(), threading.Event(), []
    app.handler(lambda message: None, handles=Receipt, name="fast")
    app.handler(lambda message: unblocked.wait(30), handles=Order, name="slow")
    transport = app.reloader.endpoints["async"].transport
    original_fetch = transport.fetch

    def record_fetch(limit, wait):
        deliveries = original_fetch(limit, wait)
        fetch_sizes.append(len(deliveries))
        return deliveries

    transport.fetch = record_fetch
    return app, unblocked, fetch_sizes


def test_idle_queue_disables_prefetch():
    app, unblocked, fetch_sizes = create_app()
    app.dispatch_many([Receipt()] * 3000)
    with run_worker_thread(app, concurrency=4) as worker:
        wait_until(lambda: worker.counts.finished == 3000 and fetch_sizes[-2:] == [0, 0])
        assert max(fetch_sizes) > 50
        app.dispatch_many([Order()] * 100)
        wait_until(lambda: get_depth(app)[:2] == (96, 4))
        assert sum(fetch_sizes) == 3004
        unblocked.set()


def test_stalled_executors_release_prefetched_messages_before_timeout(monkeypatch):
    monkeypatch.setattr(receiver, "_PREFETCH_TIMEOUT_SECONDS", 600)
    app, unblocked, fetch_sizes = create_app()
    app.dispatch_many([*[Receipt()] * 1000, *[Order()] * 2000])
    with run_worker_thread(app, concurrency=4):
        wait_until(lambda: get_depth(app)[:2] == (1996, 4))
        assert sum(fetch_sizes) > 1004
        unblocked.set()
