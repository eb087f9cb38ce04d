"""`adispatch` on every broker: it does not block the event loop, and one task's cancellation affects no other."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest

from stampbus import App, SentStamp, TransportError
from stampbus.serialization import native
from tests.support.transport_helpers import fetch_exactly

LARGE_TEXT = "x" * 3_000_000


@dataclass
class Note:
    text: str


@pytest.fixture
def create_app(queue):
    apps = []

    def create_app(dsn=None, **options):
        options = {"queue_name": queue.name, "timeout": 30, **queue.variant.options, **options}
        apps.append(App({"transports": {"t": {"dsn": dsn or queue.server.dsn, "options": options}}}))
        apps[-1].message(Note, transport="t")
        return apps[-1]

    yield create_app
    for app in apps:
        app.close()


def fetch_texts(queue, count):
    bodies = [native.decode(delivery.payload).body for delivery in fetch_exactly(queue.open(), count)]
    return sorted(body.decode().split('"')[3] for body in bodies)


async def start_dispatch_tasks(app, *texts):
    tasks = [asyncio.create_task(app.adispatch(Note(text))) for text in texts]
    await asyncio.sleep(0)
    return tasks


@pytest.mark.requires("supports_proxy")
@pytest.mark.parametrize(
    ("connected", "text"), [(False, "small"), (True, "small"), (True, LARGE_TEXT)], ids=lambda _: ""
)
def test_unresponsive_broker_does_not_block_event_loop(queue, proxy, create_app, connected, text):
    app = create_app(proxy.dsn)

    async def main():
        if connected:
            await app.adispatch(Note("first"))
        proxy.pause_forwarding()
        [task] = await start_dispatch_tasks(app, text)
        assert (await asyncio.wait([task], timeout=0.2))[1], "the send completed although the proxy forwards nothing"
        # If the send blocked the loop, it would time out before this line runs.
        proxy.recover()
        assert (await task).last(SentStamp)

    asyncio.run(main())
    assert text in fetch_texts(queue, 1 + connected)


@pytest.mark.requires("supports_proxy")
def test_batch_error_is_raised_in_every_task(proxy, create_app):
    app = create_app(proxy.dsn, timeout=1.5)

    async def main():
        await app.adispatch(Note("first"))
        proxy.pause_forwarding(replies_only=True)
        return await asyncio.gather(*await start_dispatch_tasks(app, "a", "b", "c"), return_exceptions=True)

    errors = asyncio.run(main())
    assert [type(error) for error in errors] == [TransportError] * 3
    assert errors[0].outcome_unknown


@pytest.mark.requires("supports_proxy")
def test_cancellation_drops_only_the_queued_send(queue, proxy, create_app):
    app = create_app(proxy.dsn)

    async def main():
        await app.adispatch(Note("first"))
        proxy.pause_forwarding(replies_only=True)
        in_flight, waiting, *others = await start_dispatch_tasks(app, "in flight", "waiting", "a", "b")
        await asyncio.to_thread(fetch_texts, queue, 2)
        waiting.cancel()
        in_flight.cancel()
        await asyncio.wait([in_flight, waiting])
        proxy.recover()
        await asyncio.gather(*others)
        await app.adispatch(Note("c"))

    asyncio.run(main())
    assert fetch_texts(queue, 3) == ["a", "b", "c"]


@pytest.mark.requires("durable")
def test_blocked_event_loop_does_not_block_or_fail_sends(queue, create_app):
    app = create_app(timeout=2)

    async def main():
        await app.adispatch(Note("first"))
        [task] = await start_dispatch_tasks(app, "task")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(app.dispatch, Note("other thread")).result()
        app.dispatch(Note("same thread"))
        time.sleep(2.1)
        await task

    asyncio.run(main())
    assert fetch_texts(queue, 4) == ["first", "other thread", "same thread", "task"]


@pytest.mark.requires("durable")
def test_concurrent_loops_and_threads_leak_no_file_descriptors(queue, create_app):
    app = create_app()

    async def dispatch_concurrently(name):
        await asyncio.gather(*await start_dispatch_tasks(app, *(f"{name}-{number}" for number in range(20))))

    def send(name):
        app.dispatch(Note(name))
        asyncio.run(dispatch_concurrently(name))

    before = psutil.Process().num_fds()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, map(str, range(60))))
    assert psutil.Process().num_fds() - before < 30
    assert len(set(fetch_texts(queue, 60 * 21))) == 60 * 21


@pytest.mark.requires("supports_proxy")
def test_loop_shutdown_leaks_no_tasks(proxy, create_app):
    app = create_app(proxy.dsn)

    async def main():
        await app.adispatch(Note("first"))
        proxy.pause_forwarding(replies_only=True)
        return asyncio.get_running_loop(), await start_dispatch_tasks(app, "in flight", "waiting")

    loop, _ = asyncio.run(main())
    proxy.recover()
    assert not asyncio.all_tasks(loop)
