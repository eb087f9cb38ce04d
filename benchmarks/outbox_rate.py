"""The commit rate of concurrent outbox transactions, against the same inserts without stampbus.

    python -m benchmarks.outbox_rate

Each transaction inserts an order and a message through SQLAlchemy. `--commit-delay` slows each WAL flush, as a network
disk or a synchronous replica does. The exit status is 1 if stampbus reaches less than 80% of the rate.
"""

import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from statistics import median
from typing import Annotated

import sqlalchemy as sa
import typer

from stampbus import App
from tests.support.servers.postgres import PostgresServer

MIN_RATIO = 0.8
INSERT_ORDER = sa.text("INSERT INTO orders (customer) VALUES (:customer) RETURNING id")
INSERT_MESSAGE = sa.text("""
    INSERT INTO stampbus_messages (queue_name, payload, due_at)
    VALUES ('async', :payload, date_part('epoch', statement_timestamp())) RETURNING id""")


@dataclass
class SendReceipt:
    order_id: int


def create_app(dsn: str) -> App:
    return App({"transports": {"async": dsn}, "routing": {"*": "async"}})


def measure_rate(
    dsn: str, url: str, uses_stampbus: bool, thread_count: int, start_time: float, seconds: float
) -> float:
    """Warm up until `start_time`, and return the commits per second of this process from then on."""
    engine = sa.create_engine(url, pool_size=thread_count)

    def commit_orders(_: int) -> int:
        commit_count = 0
        while (now := time.time()) < start_time + seconds:
            with engine.begin() as connection:
                message = SendReceipt(connection.execute(INSERT_ORDER, {"customer": "Ada"}).scalar_one())
                if uses_stampbus:
                    with app.outbox(connection):
                        app.dispatch(message)
                else:
                    connection.execute(INSERT_MESSAGE, {"payload": json.dumps(asdict(message)).encode()}).scalar_one()
            commit_count += now >= start_time
        return commit_count

    with closing(create_app(dsn)) as app, ThreadPoolExecutor(thread_count) as pool:
        rate = sum(pool.map(commit_orders, range(thread_count))) / seconds
    engine.dispose()
    return rate


def main(
    processes: Annotated[int, typer.Option(min=1)] = 1,
    threads: Annotated[int, typer.Option(min=1, help="In each process")] = 16,
    commit_delay: Annotated[int, typer.Option(min=0, max=100_000, help="Microseconds")] = 0,
    seconds: Annotated[float, typer.Option(min=0.1)] = 3,
    repeat: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    rates: dict[bool, list[float]] = {False: [], True: []}
    with PostgresServer(config={"commit_delay": commit_delay, "commit_siblings": 0}) as server:
        with server.client() as admin, closing(create_app(server.dsn)) as app:
            admin.execute("CREATE TABLE orders (id bigserial PRIMARY KEY, customer text)")
            app.dispatch(SendReceipt(0))
        with multiprocessing.get_context("fork").Pool(processes) as pool:
            for uses_stampbus in [False, True] * repeat:
                arguments = (server.dsn, server.engine_url, uses_stampbus, threads, time.time() + 2, seconds)
                rates[uses_stampbus].append(sum(pool.starmap(measure_rate, [arguments] * processes, chunksize=1)))
    plain_rate, outbox_rate = median(rates[False]), median(rates[True])
    print(f"Without stampbus {plain_rate:,.0f}/s, outbox {outbox_rate:,.0f}/s: {outbox_rate / plain_rate:.0%}")
    raise typer.Exit(int(outbox_rate < MIN_RATIO * plain_rate))


if __name__ == "__main__":
    typer.run(main)
