"""redis-py on a stream, in batches."""

import redis

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.libraries.bare import BATCH_SIZE, decode, encode
from benchmarks.workload import Order

client = redis.Redis.from_url(SCENARIO.dsn, protocol=2)
STREAM, GROUP = SCENARIO.queue, "workers"


def connect() -> None:
    if not client.exists(STREAM):
        client.xgroup_create(STREAM, GROUP, mkstream=True)


def send(order: Order, sender: redis.Redis = client) -> None:
    sender.xadd(STREAM, {b"message": encode(order)})


def send_many(batch: list[Order]) -> None:
    with client.pipeline(transaction=False) as pipeline:
        for order in batch:
            send(order, pipeline)
        pipeline.execute()


if __name__ == "__main__":
    while True:
        for _, entries in client.xreadgroup(GROUP, "worker", {STREAM: ">"}, count=BATCH_SIZE, block=1000):
            for _, entry in entries:
                record_call(decode(entry[b"message"]))
            client.xack(STREAM, GROUP, *(entry_id for entry_id, _ in entries))
