"""Celery with orjson, and without events, rate limits or remote control. It stores results only for jobs."""

import time
from typing import Any

import msgspec
import orjson
from celery import Celery, chord
from kombu.serialization import register

from benchmarks.harness.handler_counter import SCENARIO, record_call, write_event
from benchmarks.workload import Order

register("orjson", orjson.dumps, orjson.loads, "application/x-orjson", "binary")

app = Celery(broker=SCENARIO.dsn, backend=SCENARIO.dsn if SCENARIO.stores_results else None)
app.conf.update(
    accept_content=["orjson"],
    # On RabbitMQ, the last acknowledgements wait for the next timer, by default for up to ten seconds.
    broker_heartbeat_checkrate=600,
    broker_transport_options={"confirm_publish": True},
    task_acks_late=True,
    task_default_queue=SCENARIO.queue,
    task_default_queue_type="quorum" if SCENARIO.broker == "quorum" else "classic",
    result_serializer="orjson",
    task_ignore_result=not SCENARIO.stores_results,
    task_serializer="orjson",
    worker_disable_rate_limits=True,
    worker_enable_remote_control=False,
    worker_prefetch_multiplier=1000,
)


@app.task(name="handle", typing=False)
def handle(fields: dict[str, Any]) -> int:
    record_call(order := msgspec.convert(fields, Order))
    return order.id


def send(order: Order) -> None:
    handle.apply_async([vars(order)], argsrepr="", kwargsrepr="")


@app.task(name="finish", typing=False, ignore_result=True)
def finish(results: list[int]) -> None:
    write_event("completed", total=sum(results), timestamp=time.monotonic())


def send_group(orders: list[Order]) -> None:
    chord([handle.s(vars(order)) for order in orders])(finish.s())
