"""The greenlets that let a send suspend its task, and the coalescer that merges one loop's sends."""

import asyncio
import multiprocessing
import operator
import os
import threading
from contextvars import ContextVar

import pytest
from greenlet import GreenletExit

from stampbus import TransportError
from stampbus.concurrency.greenlet_bridge import run_blocking, run_in_greenlet, wait_for
from stampbus.sending.coalescer import SendCoalescer
from stampbus.transports import Outgoing
from tests.support.apps.simple import Order, Receipt, create_queued_app, get_depth

tenant = ContextVar("tenant", default=None)


def test_reused_greenlet_has_only_the_caller_context():
    def replace_tenant(new):
        seen = tenant.get()
        tenant.set(new)
        wait_for(asyncio.sleep(0))
        return seen, tenant.get()

    async def main():
        seen = [await run_in_greenlet(replace_tenant, "a"), await run_in_greenlet(replace_tenant, "b")]
        tenant.set("caller")
        return [*seen, await run_in_greenlet(replace_tenant, "c"), tenant.get()]

    assert asyncio.run(main()) == [(None, "a"), (None, "b"), ("caller", "c"), "caller"]


def test_call_started_in_another_greenlet_resumes_outside_it():
    """As under asyncio's eager task factory, where a task takes its first step inside `create_task`."""

    def suspend_twice():
        wait_for(asyncio.sleep(0))
        wait_for(asyncio.sleep(0))
        return "done"

    class RemainingSteps:
        def __await__(self):
            try:
                while True:
                    yield inner.send(None)
            except StopIteration as stop:
                return stop.value

    async def main():
        await run_in_greenlet(inner.send, None)
        return await RemainingSteps()

    inner = run_in_greenlet(suspend_twice)
    assert asyncio.run(main()) == "done"


def test_greenlet_exit_propagates_to_caller():
    def exit_greenlet():
        raise GreenletExit

    with pytest.raises(GreenletExit):
        asyncio.run(run_in_greenlet(exit_greenlet))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("call_function", [operator.call, run_blocking], ids=["middleware", "def handler"])
def test_forked_child_does_not_use_parent_event_loop(call_function):
    def run_child():
        wait_for(asyncio.sleep(0.001))
        os._exit(0)  # Python's own exit fails in the child of a pool's thread.

    def fork():
        child = multiprocessing.get_context("fork").Process(target=run_child, daemon=True)
        child.start()
        child.join(20)
        child.kill()
        return child.exitcode

    assert asyncio.run(run_in_greenlet(call_function, fork)) == 0


def test_coalesced_batch_does_not_deadlock_on_exhausted_thread_pool():
    thread_count, sender_count = 256, 300
    barrier = threading.Barrier(thread_count, timeout=60)
    coalescer = SendCoalescer(lambda messages: run_blocking(lambda: [message.payload.decode() for message in messages]))

    def handler(number):
        if number < thread_count:
            barrier.wait()
        return wait_for(asyncio.wait_for(run_in_greenlet(coalescer.send, [Outgoing(b"%d" % number)]), 20))

    async def main():
        return await asyncio.gather(*(run_in_greenlet(run_blocking, handler, number) for number in range(sender_count)))

    assert asyncio.run(main()) == [[str(number)] for number in range(sender_count)]


@pytest.mark.parametrize("outcome_unknown", [False, True])
def test_rejected_message_fails_only_its_caller_without_duplicates(outcome_unknown):
    accepted = []

    def send_batch(messages):
        wait_for(asyncio.sleep(0))
        texts = [message.payload.decode() for message in messages]
        if outcome_unknown or "X" not in texts:
            accepted.extend(texts)
        if "X" in texts:
            raise TransportError("rejected", outcome_unknown=outcome_unknown)
        return texts

    async def main():
        coalescer = SendCoalescer(send_batch)
        sends = [run_in_greenlet(coalescer.send, [Outgoing(letter.encode())]) for letter in "abcXde"]
        return await asyncio.gather(*sends, return_exceptions=True)

    outcomes = "".join("!" if isinstance(ids, TransportError) else ids[0] for ids in asyncio.run(main()))
    assert (outcomes, "".join(accepted)) == (("a!!!!!", "abcXde") if outcome_unknown else ("abc!de", "abcde"))


def test_sync_dispatch_creates_no_greenlet_state(monkeypatch):
    """Such state makes an exiting thread take a mutex, which a concurrent fork can leave locked in the child."""
    app = create_queued_app(routing={Order: "async"})
    app.handler(lambda receipt: app.dispatch(Order()), handles=Receipt)
    monkeypatch.setattr("stampbus.concurrency.greenlet_bridge.getcurrent", pytest.fail)
    app.dispatch(Receipt())
    assert get_depth(app).ready == 1
