"""Taskiq with orjson and uvloop. Of its Redis brokers, only the one on streams acknowledges."""

from typing import Any

import msgspec
import uvloop
from taskiq import AsyncBroker
from taskiq.serializers import ORJSONSerializer

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.workload import Order


def _create_broker() -> AsyncBroker:
    if SCENARIO.broker == "redis":
        from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

        broker = RedisStreamBroker(SCENARIO.dsn, queue_name=SCENARIO.queue, xread_count=1000)
        if SCENARIO.stores_results:
            settings = {"result_ex_time": 86_400, "prefix_str": "taskiq-result", "serializer": ORJSONSerializer()}
            return broker.with_result_backend(RedisAsyncResultBackend(SCENARIO.dsn, **settings))
        return broker

    from taskiq_aio_pika import AioPikaBroker, Exchange, Queue, QueueType

    queue = Queue(name=SCENARIO.queue, type=QueueType(SCENARIO.broker))
    return AioPikaBroker(SCENARIO.dsn, qos=1000, exchange=Exchange(name=SCENARIO.queue), task_queues=[queue])


broker = _create_broker().with_serializer(ORJSONSerializer())
run, connect, disconnect = uvloop.run, broker.startup, broker.shutdown


@broker.task("handle")
async def handle(fields: dict[str, Any]) -> int:
    record_call(order := msgspec.convert(fields, Order))
    return order.id


async def send(order: Order) -> None:
    await handle.kiq(vars(order))
