"""The broker servers, and message counts that are read from them independently of the libraries."""

import re
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from subprocess import Popen
from typing import Any

import psycopg
import redis

from benchmarks.workload import Scenario
from tests.support.polling import wait_until
from tests.support.servers.postgres import PostgresServer
from tests.support.servers.rabbitmq import RabbitMQServer
from tests.support.servers.redis import RedisServer

_RESULT_KEY = re.compile(rb":jobs:|^celery-task|^taskiq-result")


class Broker(ABC):
    """A context manager that runs the server inside its block."""

    server_type: Any

    def __enter__(self) -> "Broker":
        with ExitStack() as stack:
            self.server = stack.enter_context(self.server_type())
            self.client = stack.enter_context(self.server.client())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def await_acknowledgements(self, scenario: Scenario, worker: Popen[bytes]) -> None:
        wait_until(
            lambda: self.count_messages(scenario) == 0,
            15,
            interval=0.05,
            description="every message to be acknowledged",
        )

    @abstractmethod
    def count_messages(self, scenario: Scenario) -> int:
        """Count unacknowledged messages, excluding `delayed_count`. Exact only when no worker runs."""

    @abstractmethod
    def allocate_namespace(self, scenario: Scenario, directory: Path) -> AbstractContextManager[str]:
        """Yield the DSN of a database or queue that no other trial uses, and delete its data afterwards."""

    @abstractmethod
    def get_version(self) -> str: ...


class Redis(Broker):
    server_type = RedisServer

    def __init__(self) -> None:
        self._free_databases = list(range(16))

    def count_messages(self, scenario: Scenario) -> int:
        with redis.Redis.from_url(scenario.dsn) as client:
            # Dramatiq stores a message in two keys, so take the maximum over the keys.
            keys = [key for key in client.keys("*") if not _RESULT_KEY.search(key)]
            return max((self._count_messages_in_key(client, key) for key in keys), default=0)

    @staticmethod
    def count_results(scenario: Scenario) -> int:
        with redis.Redis.from_url(scenario.dsn) as client:
            return sum(b":outcomes" not in key for key in client.keys("*") if _RESULT_KEY.search(key))

    @staticmethod
    def _count_messages_in_key(client: redis.Redis, key: bytes) -> int:
        match client.type(key):
            case b"list":
                return client.llen(key)
            case b"hash":
                return client.hlen(key)
            case b"stream":
                groups = [group for group in client.xinfo_groups(key) if group["lag"] is not None]
                return groups[0]["pending"] + groups[0]["lag"] if groups else client.xlen(key)
        return 0

    @contextmanager
    def allocate_namespace(self, scenario: Scenario, directory: Path) -> Iterator[str]:
        database_number = self._free_databases.pop()
        try:
            yield f"{self.server.dsn}/{database_number}"
        finally:
            with self.server.client(db=database_number) as client:
                client.flushdb()
            self._free_databases.append(database_number)

    def get_version(self) -> str:
        return f"Redis {self.client.info()['redis_version']} (append-only, synced every second)"


class RabbitMQ(Broker):
    @staticmethod
    def server_type() -> RabbitMQServer:
        # Disable heartbeats: the harness's connection is idle for minutes.
        return RabbitMQServer(config={"heartbeat": 0})

    def await_acknowledgements(self, scenario: Scenario, worker: Popen[bytes]) -> None:
        """Stop `worker`, because RabbitMQ counts an unacknowledged message only after its consumer disconnects."""
        time.sleep(0.2)
        worker.terminate()
        worker.wait(30)

    def count_messages(self, scenario: Scenario) -> int:
        with self.client.channel() as channel:

            def declare_queues() -> list[Any]:
                return [channel.queue_declare(queue, passive=True).method for queue in scenario.queues]

            wait_until(
                lambda: not any(state.consumer_count for state in declare_queues()),
                description="consumers to disconnect",
            )
            return sum(state.message_count for state in declare_queues())

    @contextmanager
    def allocate_namespace(self, scenario: Scenario, directory: Path) -> Iterator[str]:
        try:
            yield self.server.dsn
        finally:
            with self.client.channel() as channel:
                for queue in scenario.queues:
                    channel.queue_delete(queue)

    def get_version(self) -> str:
        return f"RabbitMQ {self.server.ctl('version').strip()}"


class Postgres(Broker):
    server_type = PostgresServer

    def count_messages(self, scenario: Scenario) -> int:
        tables = ["stampbus_messages", "procrastinate_jobs", "pgqueuer", "bare"]
        if scenario.key_count:
            tables = ["stampbus_messages_keyed", "_private_jobs"]
        with psycopg.connect(scenario.dsn) as client:
            query = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE tablename = ANY(%s)"
            (table,) = client.execute(query, [tables]).fetchone()
            return client.execute(f"SELECT count(*) FROM {table}").fetchone()[0] - scenario.delayed_count

    @contextmanager
    def allocate_namespace(self, scenario: Scenario, directory: Path) -> Iterator[str]:
        self.client.execute(f'CREATE DATABASE "{scenario.queue}"')
        self.client.execute("CHECKPOINT")
        try:
            yield f"{self.server.dsn.rpartition('/')[0]}/{scenario.queue}"
        finally:
            self.client.execute(f'DROP DATABASE "{scenario.queue}" WITH (FORCE)')

    def get_version(self) -> str:
        return f"PostgreSQL {self.client.info.parameter_status('server_version')}"


class Sqlite(Broker):
    """A database file in the trial's directory."""

    def __enter__(self) -> Broker:
        self._stack = ExitStack()
        return self

    @contextmanager
    def allocate_namespace(self, scenario: Scenario, directory: Path) -> Iterator[str]:
        yield f"sqlite:///{directory / 'bus.db'}"

    def count_messages(self, scenario: Scenario) -> int:
        with closing(sqlite3.connect(scenario.dsn.removeprefix("sqlite:///"))) as connection:
            return connection.execute("SELECT count(*) FROM stampbus_messages").fetchone()[0] - scenario.delayed_count

    def get_version(self) -> str:
        return f"SQLite {sqlite3.sqlite_version}"


class Brokers(ExitStack):
    """Starts each server on first access."""

    def __init__(self) -> None:
        super().__init__()
        self.running: dict[type[Broker], Broker] = {}

    def __getitem__(self, name: str) -> Broker:
        broker_class = {"redis": Redis, "classic": RabbitMQ, "quorum": RabbitMQ, "postgres": Postgres}.get(name, Sqlite)
        if broker_class not in self.running:
            self.running[broker_class] = self.enter_context(broker_class())
        return self.running[broker_class]
