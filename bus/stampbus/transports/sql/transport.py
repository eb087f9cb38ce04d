"""The transport protocol over a table."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.errors import TransportError
from stampbus.transports.base import BATCH_COUNT, Delivery, Depth, Outgoing, Stored
from stampbus.transports.capabilities import Browser, OutboxConnection
from stampbus.transports.fan_out import Copy, FanOutResult, Precondition
from stampbus.transports.jobs.base import PollingListener
from stampbus.transports.jobs.table import TableJobStore
from stampbus.transports.keyed.table import TableKeyedQueue
from stampbus.transports.sql.cursor import Cursor, Position
from stampbus.transports.sql.database import Database, Listener, MissingTableError
from stampbus.transports.sql.keyed_queue import PooledTableRunner
from stampbus.transports.sql.options import SqlOptions
from stampbus.transports.sql.statements import Execute, escape_colons, quote_name
from stampbus.transports.sql.store import SqlStore

_RESCAN_INTERVAL = 0.5
_SPARE_CANDIDATE_COUNT = 100
"""Other workers may have claimed some of the rows that a rescan found."""
_MAX_WAIT_SECONDS = 1.0
"""A notification can be lost, and none is sent when a lease expires."""

_get_position = itemgetter(0, 1)


class SqlTransport:
    def __init__(self, database: Database, options: SqlOptions) -> None:
        self._database = database
        self._statements = database.statements
        self._options = options
        self._listener = database.create_listener(options.queue_name)
        self._fetch_cursor = self._depth_cursor = Cursor()
        self._next_rescan_time = 0.0
        self.has_blocking_fetch = self._listener is not None

    def setup(self) -> None:
        self._database.setup(self)

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        if not messages:
            return []
        insert = partial(self._statements.insert_messages, queue=self._options.queue_name, messages=messages)
        return _get_ids(
            run_blocking(self._database.run, self, insert, auto_setup=self._options.auto_setup, is_send=True)
        )

    def send_copies(self, copies: Sequence[Copy], precondition: Precondition) -> FanOutResult:
        insert = partial(self._statements.insert_copies, copies=copies, precondition=precondition)
        rows = run_blocking(self._database.run, self, insert, auto_setup=self._options.auto_setup, is_send=True)
        return FanOutResult.SENT if rows else FanOutResult.PRECONDITION_FAILED

    def read_value_within(self, connection: OutboxConnection, key: str) -> str:
        def read_value(execute: Execute, namespace: str) -> str:
            table = self._quote_state_table(namespace)
            statement = f"SELECT value FROM {table} WHERE name = :key AND expires_at > {self._statements.now}"
            return "".join(value for (value,) in execute(statement, key=key))

        return self._database.run_within(self, connection, read_value, auto_setup=self._options.auto_setup)

    def write_value_within(self, connection: OutboxConnection, key: str, value: str, ttl: float) -> None:
        def write_value(execute: Execute, namespace: str) -> None:
            table = self._quote_state_table(namespace)
            if value:
                row = f"(:key, :value, {self._statements.now} + :ttl)"
                execute(f"INSERT INTO {table} (name, value, expires_at) VALUES {row}", key=key, value=value, ttl=ttl)
            else:
                execute(f"DELETE FROM {table} WHERE name = :key", key=key)

        self._database.run_within(self, connection, write_value, auto_setup=self._options.auto_setup)

    def _quote_state_table(self, namespace: str) -> str:
        return escape_colons(quote_name(f"{self._options.table_name}_state", namespace))

    @cached_property
    def store(self) -> SqlStore:
        return SqlStore(self._database, self._options, self)

    @cached_property
    def job_store(self) -> TableJobStore:
        database, channel = self._database, f"jobs:{self._options.queue_name}"
        runner = PooledTableRunner(database, self, auto_setup=self._options.auto_setup)
        return TableJobStore(
            runner, database.job_statements, channel, lambda: database.create_listener(channel) or PollingListener()
        )

    def open_keyed_queue(self, name: str, lease_seconds: float) -> TableKeyedQueue:
        runner = PooledTableRunner(self._database, self, auto_setup=self._options.auto_setup)
        return TableKeyedQueue(runner, self._database.keyed_statements, name or self._options.queue_name, lease_seconds)

    def is_reached_by(self, connection: OutboxConnection) -> bool:
        """Return whether the application's `connection` is to this transport's database. Raise if undecidable."""
        return self._database.find_table(self, connection) is not None

    def send_within(self, connection: OutboxConnection, messages: Sequence[Outgoing]) -> list[str]:
        """Send as part of the caller's transaction on the same database: the messages exist once that commits."""
        if not messages:
            return []
        queue, auto_setup = self._options.queue_name, self._options.auto_setup
        return _get_ids(self._database.send_within(self, connection, queue, messages, auto_setup=auto_setup))

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        claim = partial(self._database.run, self, partial(self._claim, limit), auto_setup=self._options.auto_setup)
        if self._listener:
            self._listener.clear()
        try:
            deliveries = claim()
            if not deliveries and self._listener and self._wait_for_message(self._listener, wait):
                deliveries = claim()
        except TransportError:
            # The cause may also have left the listener's connection unresponsive.
            self._close_listener()
            raise
        return deliveries

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leased(self._statements.settle, deliveries)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leased(self._statements.renew, deliveries, lease=self._options.redeliver_timeout)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        self._update_leased(self._statements.release, deliveries)
        self._next_rescan_time = 0.0

    def pause(self) -> None:
        """Nothing is prefetched."""

    def depth(self) -> Depth:
        with suppress(MissingTableError):
            return self._database.run(self, self._count_messages)
        return Depth(0, 0, 0)

    def browse(self) -> AbstractContextManager[Browser]:
        return nullcontext(self)

    def pages(self) -> Iterator[list[Stored]]:
        position = Position()
        for (newest_id,) in self._query_rows(self._statements.newest_id):
            bounds = {"newest_id": newest_id, "max_count": BATCH_COUNT}
            while rows := self._query_rows(self._statements.page, **bounds, **position.to_parameters()):
                rows.sort(key=_get_position)
                position = Position(*_get_position(rows[-1]))
                yield [Stored(payload, max(0.0, delay), (due_at, id_)) for due_at, id_, payload, delay in rows]

    def remove(self, messages: Sequence[Stored]) -> None:
        if messages:
            due_times, ids = zip(*(message.receipt for message in messages), strict=True)
            self._query_rows(self._statements.remove, ids=self._statements.pack_ids(ids), max_due_at=max(due_times))

    def close(self) -> None:
        self._close_listener()
        self._database.release(self)

    def _claim(self, limit: int, execute: Execute) -> list[Delivery]:
        """Leases end and transactions commit before the cursor, so rescan at intervals and when nothing follows it."""
        if time.monotonic() >= self._next_rescan_time:
            self._rescan_for_fetch(execute, to_now=False)
        if deliveries := self._claim_at_cursor(execute, limit, limit + _SPARE_CANDIDATE_COUNT):
            return deliveries
        self._rescan_for_fetch(execute, to_now=True)
        return self._claim_at_cursor(execute, limit, BATCH_COUNT) if self._fetch_cursor.unleased_rows else []

    def _claim_at_cursor(self, execute: Execute, limit: int, candidate_count: int) -> list[Delivery]:
        """Claim from the first `candidate_count` unleased rows before the cursor, and then from those after it."""
        statements, cursor, nonce = self._statements, self._fetch_cursor, secrets.randbits(62)
        claimed_rows = execute(
            statements.claim,
            queue=self._options.queue_name,
            lease=self._options.redeliver_timeout,
            nonce=nonce,
            max_count=limit,
            ids=statements.pack_ids(row.id for row in cursor.unleased_rows[:candidate_count]),
            **cursor.position.to_parameters(),
        )
        # Payloads are read after the commit: a client too stalled to receive them would keep the rows locked.
        rows = claimed_rows and execute(statements.read, ids=statements.pack_ids(id_ for (id_,) in claimed_rows))
        if rows:
            rows.sort(key=_get_position)
            self._fetch_cursor = cursor.advance(Position(*_get_position(rows[-1])))
        return [Delivery(str(id_), payload, bool(redelivered), nonce + id_) for _, id_, payload, redelivered in rows]

    def _rescan_for_fetch(self, execute: Execute, *, to_now: bool) -> None:
        start_time = time.monotonic()
        try:
            self._fetch_cursor = self._rescan(self._fetch_cursor, execute, to_now=to_now)
        except Exception:
            self._fetch_cursor = self._fetch_cursor.postpone_full_scan(time.monotonic() - start_time)
            raise
        self._next_rescan_time = time.monotonic() + _RESCAN_INTERVAL
        if self._fetch_cursor.snapshot.last_id is None:
            self._database.report_outdated_schema()

    def _rescan(self, cursor: Cursor, execute: Execute, *, to_now: bool) -> Cursor:
        snapshot = self._database.read_snapshot(execute)
        return cursor.rescan(
            partial(execute, queue=self._options.queue_name), self._statements, snapshot, to_now=to_now
        )

    def _count_messages(self, execute: Execute) -> Depth:
        self._depth_cursor = cursor = self._rescan(self._depth_cursor, execute, to_now=True)
        [(due_count, leased_count, delayed_count, next_due, oldest_due_at, now)] = execute(
            self._statements.depth, queue=self._options.queue_name, **cursor.position.to_parameters()
        )
        if cursor.unleased_rows:
            oldest_due_at = cursor.unleased_rows[0].due_at
        return Depth(
            ready=len(cursor.unleased_rows) + due_count - leased_count,
            in_flight=len(cursor.leased_ids) + leased_count,
            delayed=delayed_count,
            next_due=next_due,
            oldest_age=None if oldest_due_at is None else now - oldest_due_at,
        )

    def _wait_for_message(self, listener: Listener, timeout: float) -> bool:
        """Return whether a message may have become available."""
        unscanned = Position(self._fetch_cursor.snapshot.now)
        deadline = time.monotonic() + min(timeout, _MAX_WAIT_SECONDS)
        while (wait_seconds := deadline - time.monotonic()) > 0:
            for (seconds_until_due,) in self._query_rows(self._statements.next_due, **unscanned.to_parameters()):
                wait_seconds = min(wait_seconds, seconds_until_due)
            if wait_seconds <= 0 or listener.wait(wait_seconds):
                return True
        return False

    def _close_listener(self) -> None:
        if self._listener:
            self._listener.close()

    def _update_leased(self, statement: str, deliveries: Sequence[Delivery], **parameters: object) -> None:
        # A statement skips a row that a concurrent renewal updates, so the rows that it missed get a second attempt.
        for _ in range(2):
            if deliveries:
                ids = self._statements.pack_ids(int(delivery.id) for delivery in deliveries)
                tokens = self._statements.pack_numbers(delivery.receipt for delivery in deliveries)
                updated_ids = {row[0] for row in self._query_rows(statement, ids=ids, tokens=tokens, **parameters)}
                deliveries = [delivery for delivery in deliveries if int(delivery.id) not in updated_ids]

    def _query_rows(self, statement: str, **parameters: object) -> list[Any]:
        """Treats a missing table as an empty one."""
        queue = self._options.queue_name
        with suppress(MissingTableError):
            return self._database.run(self, lambda execute: execute(statement, queue=queue, **parameters))
        return []


def _get_ids(inserted_rows: list[Any]) -> list[str]:
    return [str(id_) for id_ in sorted(row[0] for row in inserted_rows)]
