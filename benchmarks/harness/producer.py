"""Sends a scenario's messages with one library: `python -m benchmarks.harness.producer MODULE MODE START STOP`."""

import asyncio
import inspect
import itertools
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

from benchmarks.harness.handler_counter import SCENARIO, write_event
from benchmarks.workload import SEED, Order, generate_orders

T = TypeVar("T")

_WARM_UP_COUNT = 20
_BATCH_SIZE = 1000
_ITERATION_SIZE = 100
_FILL_CONCURRENCY = 8


async def fill_queue(library: ModuleType, messages: Iterator[Order]) -> None:
    """Send `messages` by the library's fastest method. This is not timed."""
    with ThreadPoolExecutor(_FILL_CONCURRENCY) as pool:
        for batch in _split_batches(messages):
            if hasattr(library, "send_many"):
                await _call(library.send_many, batch)
            elif inspect.iscoroutinefunction(library.send):
                await asyncio.gather(
                    *(
                        _send_sequentially(library, batch[offset::_FILL_CONCURRENCY])
                        for offset in range(_FILL_CONCURRENCY)
                    )
                )
            else:
                list(pool.map(library.send, batch))


async def time_single_sends(library: ModuleType, messages: Iterator[Order]) -> None:
    await _send_sequentially(library, list(itertools.islice(messages, _WARM_UP_COUNT)))
    iterations, seconds = list(_split_batches(messages, _ITERATION_SIZE)), 0.0
    for iteration in _synchronize(iterations):
        start_time = time.monotonic()
        await _send_sequentially(library, iteration)
        seconds += time.monotonic() - start_time
    write_event("sent", rate=sum(map(len, iterations)) / seconds)


async def time_batch_sends(library: ModuleType, messages: Iterator[Order]) -> None:
    await _call(library.send_many, list(itertools.islice(messages, _WARM_UP_COUNT)))
    batches = list(_split_batches(messages))
    start_time = time.monotonic()
    for batch in batches:
        await _call(library.send_many, batch)
    write_event("sent", rate=sum(map(len, batches)) / (time.monotonic() - start_time))


async def send_paced(library: ModuleType, messages: Iterator[Order]) -> None:
    """Send one message per iteration, with sleeps so that the worker is idle before it and finishes after it."""
    rng = random.Random(SEED)
    await _send_sequentially(library, list(itertools.islice(messages, _WARM_UP_COUNT)))
    await asyncio.sleep(0.2)
    for order in _synchronize(messages):
        await asyncio.sleep(rng.uniform(0.001, 0.005))
        order.sent_at = time.monotonic()
        await _call(library.send, order)
        await asyncio.sleep(0.004)


async def submit_group(library: ModuleType, messages: Iterator[Order]) -> None:
    orders = list(messages)
    write_event("submitted", timestamp=time.monotonic())
    library.send_group(orders)


async def time_round_trips(library: ModuleType, messages: Iterator[Order]) -> None:
    latencies = []
    for order in messages:
        await asyncio.sleep(0.005)
        start_time = time.monotonic()
        if (result := library.run_job(order)) != order.id:
            raise ValueError(f"expected the result {order.id}, got {result!r}")
        latencies.append(time.monotonic() - start_time)
    write_event("results", latencies=latencies[_WARM_UP_COUNT:])


def _synchronize(iterations: Iterable[T]) -> Iterator[T]:
    """Wait for the runner before each iteration and after the last. Standard input is the control socket."""
    for iteration in iterations:
        _wait_for_runner()
        yield iteration
    _wait_for_runner()


def _wait_for_runner() -> None:
    os.write(0, b"!")
    os.read(0, 1)


async def _send_sequentially(library: ModuleType, messages: list[Order]) -> None:
    send, is_async = library.send, inspect.iscoroutinefunction(library.send)
    for order in messages:
        result = send(order)
        if is_async:
            await result


async def _call(function: Callable[..., Any], *arguments: object) -> None:
    if inspect.isawaitable(result := function(*arguments)):
        await result


def _split_batches(messages: Iterator[Order], size: int = _BATCH_SIZE) -> Iterator[list[Order]]:
    return iter(lambda: list(itertools.islice(messages, size)), [])


_MODES = {
    "fill": fill_queue,
    "single": time_single_sends,
    "batch": time_batch_sends,
    "paced": send_paced,
    "group": submit_group,
    "round_trip": time_round_trips,
}


async def _produce(library: ModuleType, mode: str, ids: range) -> None:
    if hasattr(library, "connect"):
        await _call(library.connect)
    await _MODES[mode](library, generate_orders(ids, SCENARIO.size))
    if hasattr(library, "disconnect"):
        await _call(library.disconnect)


if __name__ == "__main__":
    module_name, mode, start, stop = sys.argv[1:]
    library = import_module(module_name)
    getattr(library, "run", asyncio.run)(_produce(library, mode, range(int(start), int(stop))))
