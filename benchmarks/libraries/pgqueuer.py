"""PgQueuer with asyncpg, uvloop and msgspec, on its durable tables."""

import asyncpg
import msgspec
import uvloop
from pgqueuer import AsyncpgDriver, Job, Queries, QueueManager

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.workload import Order

run = uvloop.run
_encode, _decode = msgspec.json.Encoder().encode, msgspec.json.Decoder(Order).decode
queries: Queries


async def connect() -> None:
    global queries
    queries = Queries(AsyncpgDriver(await asyncpg.connect(SCENARIO.dsn)))
    if not await queries.has_table("pgqueuer"):
        await queries.install()


async def send(order: Order) -> None:
    await queries.enqueue("handle", _encode(order))


async def send_many(batch: list[Order]) -> None:
    await queries.enqueue(["handle"] * len(batch), list(map(_encode, batch)), [0] * len(batch))


async def handle(job: Job) -> None:
    record_call(_decode(job.payload))


async def run_worker() -> None:
    await connect()
    manager = QueueManager(queries)
    manager.entrypoint("handle")(handle)
    await manager.run(batch_size=1000)


if __name__ == "__main__":
    run(run_worker())
