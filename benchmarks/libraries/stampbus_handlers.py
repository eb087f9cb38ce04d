"""The stampbus handlers. `select_handler` returns the one for the current scenario."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness.handler_counter import SCENARIO, call_counts, record_call
from benchmarks.workload import Order
from stampbus import Envelope, MessageHandledEvent, ScheduledStamp


class Pool:
    pass


class Repository:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool


def handle(order: Order) -> None:
    record_call(order)


async def handle_async(order: Order) -> None:
    record_call(order)


def handle_with_dependencies(order: Order, pool: Pool, repository: Repository) -> None:
    record_call(order)


async def handle_with_dependencies_async(order: Order, pool: Pool, repository: Repository) -> None:
    record_call(order)


def listen(event: MessageHandledEvent) -> None:
    pass


async def listen_async(event: MessageHandledEvent) -> None:
    pass


def handle_after_sleep(order: Order) -> None:
    time.sleep(SCENARIO.handler_seconds)
    record_call(order)


async def handle_after_sleep_async(order: Order) -> None:
    await asyncio.sleep(SCENARIO.handler_seconds)
    record_call(order)


def handle_after_computation(order: Order) -> None:
    """Appends to a file, because the calls of several processes are counted together."""
    started_at = time.monotonic()
    sum(number * number for number in range(SCENARIO.handler_iterations))
    with open("calls.log", "a") as log:
        log.write(f"{order.id} {started_at} {time.monotonic()}\n")


def handle_with_failures(order: Order) -> None:
    record_call(order)
    if call_counts[order.id] <= SCENARIO.failure_count:
        raise ConnectionError("The payment service is down")


def handle_job(order: Order) -> int:
    record_call(order)
    return order.id


def handle_batch(batch: list[Order]) -> None:
    for order in batch:
        record_call(order)


def handle_scheduled(order: Order, envelope: Envelope[Order]) -> None:
    order.id = call_counts.find(0)
    order.sent_at = time.monotonic() - (time.time() - envelope.last(ScheduledStamp).tick.timestamp())
    record_call(order)


def select_handler() -> Callable[..., Any]:
    if SCENARIO.stores_results:
        return handle_job
    if SCENARIO.batch_size:
        return handle_batch
    if SCENARIO.has_dependencies:
        return handle_with_dependencies_async if SCENARIO.is_async else handle_with_dependencies
    if SCENARIO.scheduled:
        return handle_scheduled
    if SCENARIO.failure_count:
        return handle_with_failures
    if SCENARIO.handler_iterations:
        return handle_after_computation
    if SCENARIO.handler_seconds:
        return handle_after_sleep_async if SCENARIO.is_async else handle_after_sleep
    return handle_async if SCENARIO.is_async else handle
