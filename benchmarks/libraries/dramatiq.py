"""Dramatiq with orjson and no middleware, not even for retries."""

from typing import Any

import dramatiq
import msgspec
import orjson

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.workload import Order


class OrjsonEncoder(dramatiq.Encoder):
    encode = staticmethod(orjson.dumps)
    decode = staticmethod(orjson.loads)


def _create_broker() -> dramatiq.Broker:
    if SCENARIO.broker == "redis":
        from dramatiq.brokers.redis import RedisBroker

        return RedisBroker(url=SCENARIO.dsn, middleware=[])

    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    class TypedQueueBroker(RabbitmqBroker):
        """Dramatiq has no setting for quorum queues, but works with them."""

        def _build_queue_arguments(self, queue_name: str) -> dict[str, Any]:
            return {**super()._build_queue_arguments(queue_name), "x-queue-type": SCENARIO.broker}

    return TypedQueueBroker(url=SCENARIO.dsn, confirm_delivery=True, middleware=[])


dramatiq.set_encoder(OrjsonEncoder())
dramatiq.set_broker(_create_broker())


@dramatiq.actor(queue_name=SCENARIO.queue)
def handle(fields: dict[str, Any]) -> None:
    record_call(msgspec.convert(fields, Order))


def send(order: Order) -> None:
    handle.send(vars(order))
