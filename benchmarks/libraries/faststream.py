"""FastStream with uvloop and msgspec, and with neither its access log nor its dependency injection."""

import msgspec
import uvloop
from faststream import AckPolicy, FastStream, StreamMessage

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.workload import Order

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[Order] if SCENARIO.batch_size else Order).decode


async def decode(message: StreamMessage[object]) -> Order | list[Order]:
    return _decode(message.body)


_SETTINGS = {"logger": None, "apply_types": False, "decoder": decode}

if SCENARIO.broker == "redis":
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(SCENARIO.dsn, **_SETTINGS)
    _stream = StreamSub(
        SCENARIO.queue,
        group="workers",
        consumer="worker",
        batch=bool(SCENARIO.batch_size),
        max_records=SCENARIO.batch_size or 1000,
        polling_interval=1000,
    )
    subscribe = broker.subscriber(stream=_stream, ack_policy=AckPolicy.NACK_ON_ERROR, no_reply=True)
    _destination = {"stream": SCENARIO.queue}

    async def connect() -> None:
        client = await broker.connect()
        # The worker would create its group at the end of the stream, past the backlog.
        if not await client.exists(SCENARIO.queue):
            await client.xgroup_create(SCENARIO.queue, _stream.group, mkstream=True)

else:
    from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

    broker = RabbitBroker(SCENARIO.dsn, default_channel=Channel(prefetch_count=1000), **_SETTINGS)
    _queue = RabbitQueue(SCENARIO.queue, queue_type=QueueType(SCENARIO.broker), durable=True)
    subscribe = broker.subscriber(_queue, ack_policy=AckPolicy.NACK_ON_ERROR, no_reply=True)
    _destination = {"queue": _queue, "persist": True}

    async def connect() -> None:
        await broker.connect()
        await broker.declare_queue(_queue)


run, disconnect = uvloop.run, broker.stop


async def handle(order: Order) -> None:
    record_call(order)


async def handle_batch(batch: list[Order]) -> None:
    for order in batch:
        record_call(order)


subscribe(handle_batch if SCENARIO.batch_size else handle)


async def send(order: Order) -> None:
    await broker.publish(_encode(order), **_destination)


if __name__ == "__main__":
    run(FastStream(broker, logger=None).run())
