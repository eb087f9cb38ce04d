"""psycopg on one table. A batch is deleted in a transaction that commits after the batch is handled."""

import psycopg

from benchmarks.harness.handler_counter import SCENARIO, record_call
from benchmarks.libraries.bare import BATCH_SIZE, decode, encode
from benchmarks.workload import Order

_INSERT = "WITH added AS (INSERT INTO bare (body) SELECT unnest(%b::bytea[])) SELECT pg_notify('bare', '')"
_DELETE_BATCH = f"""DELETE FROM bare
    WHERE id = ANY(ARRAY(SELECT id FROM bare ORDER BY id LIMIT {BATCH_SIZE} FOR UPDATE SKIP LOCKED))
    RETURNING body"""

connection = psycopg.connect(SCENARIO.dsn, autocommit=True)


def connect() -> None:
    connection.execute("CREATE TABLE IF NOT EXISTS bare (id bigserial PRIMARY KEY, body bytea)")


def send(order: Order) -> None:
    send_many([order])


def send_many(batch: list[Order]) -> None:
    connection.execute(_INSERT, [list(map(encode, batch))])


if __name__ == "__main__":
    connection.execute("LISTEN bare")
    while True:
        with connection.transaction():
            rows = connection.execute(_DELETE_BATCH, binary=True).fetchall()
            for (body,) in rows:
                record_call(decode(body))
        if len(rows) < BATCH_SIZE:
            list(connection.notifies(stop_after=1))
