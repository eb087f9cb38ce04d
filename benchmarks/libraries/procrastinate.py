"""Procrastinate with orjson and uvloop. It fetches one job at a time, so it gains from concurrency."""

from typing import Any

import msgspec
import orjson
import uvloop
from procrastinate import App, PsycopgConnector

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.workload import Order

_CONCURRENCY = 8

_connector = PsycopgConnector(
    conninfo=SCENARIO.dsn, json_dumps=orjson.dumps, json_loads=orjson.loads, max_size=_CONCURRENCY + 2
)
app = App(connector=_connector)
run, disconnect = uvloop.run, app.close_async


@app.task(name="handle")
async def handle(**fields: Any) -> None:
    record_call(msgspec.convert(fields, Order))


async def connect() -> None:
    await app.open_async()
    if not await app.check_connection_async():
        await app.schema_manager.apply_schema_async()


async def send(order: Order) -> None:
    await handle.defer_async(**vars(order))


async def send_many(batch: list[Order]) -> None:
    await handle.batch_defer_async(*map(vars, batch))


async def run_worker() -> None:
    async with app.open_async():
        await app.run_worker_async(concurrency=_CONCURRENCY, delete_jobs="successful")


if __name__ == "__main__":
    run(run_worker())
