"""A keyed queue in one SQL table.

A send only inserts, so it can join a long transaction of the application. Every other change is made under the queue's
lock, and ends in `_Transaction.advance`. Ids order the committed messages of a key.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, TypeVar

from stampbus.errors import TransportError
from stampbus.transports.base import BATCH_BYTES, Depth, Outgoing, Stored
from stampbus.transports.keyed.base import BlockedMessage, KeyedDelivery, KeyedOutgoing, KeyedStored
from stampbus.transports.keyed.statements import Execute, KeyedStatements, NewRow, State

T = TypeVar("T")

_ADVANCE_ID_INTERVAL = 500
"""The send that gets a multiple of this as an id advances the new rows, so that few collect while no worker runs."""


class TableRunner(Protocol):
    def read(self, operation: Callable[[Execute], T], default: T) -> T:
        """Return `default` if the table does not exist."""

    def write(self, operation: Callable[[Execute], T], *, is_send: bool = False) -> T: ...


class _Transaction:
    """Holds the queue's lock."""

    def __init__(self, execute: Execute, statements: KeyedStatements, queue: str) -> None:
        self._statements = statements
        self.execute = partial(execute, queue=queue)
        self.now = statements.begin(self.execute)

    def update_rows(self, statement: str, ids: Iterable[int], **parameters: object) -> list[Any]:
        ids = list(ids)
        return self.execute(statement, ids=self._statements.pack_list(ids), **parameters) if ids else []

    def find_leased_rows(self, leases: Iterable[str]) -> dict[str, Any]:
        """Return the id, the keys and the token of the row that each lease still holds."""
        lease_set = set(leases)
        ids = [int(id_) for lease in lease_set if (id_ := lease.partition(":")[0][:18]).isdecimal()]
        rows = self.update_rows(self._statements.select_leases, ids)
        return {lease: row for row in rows if (lease := f"{row[0]}:{row[3]}") in lease_set}

    def get_current_turn(self) -> float:
        return float(self.execute(self._statements.current_turn)[0][0] or 0)

    def advance(self, changed_rows: Iterable[Any] = (), *, include_arrivals: bool = False) -> None:
        """Admit what can be admitted with the keys of `changed_rows`, and optionally the new and the due rows."""
        statements, changes = self._statements, dict[int, tuple[State, float]]()
        arrivals = self.execute(statements.select_arrivals, now=self.now) if include_arrivals else []
        ordering_keys, concurrency_keys, first_rows = set(), set(), []
        for _, ordering_key, concurrency_key, *_ in changed_rows:
            ordering_keys.add(ordering_key)
            concurrency_keys.add(concurrency_key)
        for row in arrivals:
            id_, ordering_key, _, state, _ = row
            if ordering_key and state == State.NEW:
                changes[id_] = State.PARKED, 0
                ordering_keys.add(ordering_key)
            else:
                first_rows.append(row)
        heads = statements.select_each(self.execute, statements.select_head, dict.fromkeys(ordering_keys - {""}, 1))
        first_rows += [row for row in heads if row[3] <= State.PARKED]
        if not (changes or first_rows or any(concurrency_keys)):
            return
        next_turn = self.get_current_turn() + 1
        for id_, _, concurrency_key, _, due_at in first_rows:
            if due_at > self.now:
                changes[id_] = State.DELAYED, due_at
            else:
                changes[id_] = (State.THROTTLED, 0) if concurrency_key else (State.ADMITTED, next_turn)
                concurrency_keys.add(concurrency_key)
        statements.set_states(self.execute, changes)
        self._admit_throttled(concurrency_keys - {""}, next_turn)

    def _admit_throttled(self, concurrency_keys: set[str], next_turn: float) -> None:
        statements, changes = self._statements, dict[int, tuple[State, float]]()
        usages = statements.select_each(self.execute, statements.select_usage, dict.fromkeys(concurrency_keys, 1))
        admitted_counts = {key: admitted_count for key, _, admitted_count in usages}
        free_counts = {key: limit - admitted_count for key, limit, admitted_count in usages if limit > admitted_count}
        for id_, key, limit in sorted(statements.select_each(self.execute, statements.select_throttled, free_counts)):
            if admitted_counts[key] < limit:
                changes[id_] = State.ADMITTED, next_turn + admitted_counts[key]
                admitted_counts[key] += 1
        statements.set_states(self.execute, changes)


class TableKeyedQueue:
    """A lease is the row's id and token."""

    def __init__(self, runner: TableRunner, statements: KeyedStatements, queue: str, lease_seconds: float) -> None:
        self._runner = runner
        self._statements = statements
        self._queue = queue
        self._lease_seconds = lease_seconds

    def send(self, messages: Sequence[KeyedOutgoing]) -> list[str]:
        insert = partial(insert_messages, statements=self._statements, queue=self._queue, messages=messages)
        rows = self._runner.write(insert, is_send=True)
        ids = sorted(row[0] for row in rows)
        if any(id_ % _ADVANCE_ID_INTERVAL == 0 for id_ in ids):
            with suppress(TransportError):  # The messages are stored, and a worker's fetch advances them too.
                self._advance_arrivals()
        return list(map(str, ids))

    def fetch(self, limit: int) -> list[KeyedDelivery]:
        if not self._has_work():
            return []
        token = secrets.randbits(62)
        redelivered_by_id = self._run_locked(partial(self._lease_rows, limit, token))
        # Payloads are read after the commit: a client too stalled to receive them would keep the queue locked.
        payloads = self._read_payloads(redelivered_by_id)
        return [
            KeyedDelivery(str(id_), payloads[id_], redelivered, f"{id_}:{token}")
            for id_, redelivered in redelivered_by_id.items()
            if id_ in payloads
        ]

    def renew(self, leases: Sequence[str]) -> None:
        def renew_rows(transaction: _Transaction) -> None:
            ids = (row[0] for row in transaction.find_leased_rows(leases).values())
            transaction.update_rows(self._statements.renew, ids, deadline=transaction.now + self._lease_seconds)

        self._run_locked(renew_rows)

    def release(self, leases: Sequence[str]) -> None:
        def release_rows(transaction: _Transaction) -> None:
            ids = (row[0] for row in transaction.find_leased_rows(leases).values())
            transaction.update_rows(self._statements.release, ids, turn=transaction.get_current_turn())

        self._run_locked(release_rows)

    def settle(self, leases: Sequence[str]) -> None:
        self._update_and_advance(self._statements.delete, leases)

    def block(self, leases: Sequence[str]) -> None:
        self._update_and_advance(self._statements.block, leases)

    def requeue(self, replacements: Sequence[tuple[str, Outgoing]]) -> list[bool]:
        def requeue_rows(transaction: _Transaction) -> list[bool]:
            rows = transaction.find_leased_rows(lease for lease, _ in replacements)
            for lease, (payload, delay) in replacements:
                if row := rows.get(lease):
                    due_at = transaction.now + self._statements.pad_delay(delay)
                    transaction.update_rows(self._statements.requeue, [row[0]], payload=payload, due_at=due_at)
            transaction.advance(rows.values(), include_arrivals=True)
            return [lease in rows for lease, _ in replacements]

        return self._run_locked(requeue_rows)

    def depth(self) -> Depth:
        for total_count, ready, in_flight, delayed, blocked, next_due in self._query_rows(self._statements.depth):
            parked = total_count - int(ready) - in_flight - delayed - blocked
            return Depth(int(ready), in_flight, delayed, next_due, parked=parked, blocked_keys=blocked)
        return Depth(0, 0, 0)

    def count_blocked(self) -> int:
        return sum(count for (count,) in self._query_rows(self._statements.count_blocked))

    def list_blocked(self, offset: int, limit: int) -> list[BlockedMessage]:
        rows = self._query_rows(self._statements.select_blocked, offset=offset, row_count=limit)
        tokens = {id_: token for id_, _, token in _take_batch(rows)}
        payloads = self._read_payloads(tokens)
        return [BlockedMessage(f"{id_}:{token}", payloads[id_]) for id_, token in tokens.items() if id_ in payloads]

    def pages(self) -> Iterator[list[KeyedStored]]:
        for (newest_id,) in self._query_rows(self._statements.newest_id):
            select_page, last_id = partial(self._query_rows, self._statements.select_page, newest_id=newest_id), 0
            while rows := _take_batch(select_page(after_id=last_id)):
                last_id, payloads = rows[-1][0], self._read_payloads(row[0] for row in rows)
                yield [
                    KeyedStored(payloads[id_], max(0.0, delay), id_, key, bool(is_leased))
                    for id_, _, key, delay, is_leased in rows
                    if id_ in payloads
                ]

    def remove(self, messages: Sequence[Stored]) -> None:
        ids = [message.receipt for message in messages]
        self._run_locked(lambda transaction: transaction.advance(transaction.update_rows(self._statements.delete, ids)))

    def _has_work(self) -> bool:
        """Return whether a row can be leased or advanced. This takes no lock."""
        return any(has_work for (has_work,) in self._query_rows(self._statements.has_work))

    def _advance_arrivals(self) -> None:
        self._run_locked(lambda transaction: transaction.advance(include_arrivals=True))

    def _lease_rows(self, limit: int, token: int, transaction: _Transaction) -> dict[int, bool]:
        """Return whether each leased row is redelivered, by id and in order of turn."""
        transaction.advance(include_arrivals=True)
        rows = _take_batch(transaction.execute(self._statements.select_ready, now=transaction.now, row_count=limit))
        deadline = transaction.now + self._lease_seconds
        transaction.update_rows(self._statements.lease, (row[0] for row in rows), token=token, deadline=deadline)
        return {id_: bool(is_redelivered) for id_, _, is_redelivered in rows}

    def _update_and_advance(self, statement: str, leases: Sequence[str]) -> None:
        def update_rows(transaction: _Transaction) -> None:
            ids = (row[0] for row in transaction.find_leased_rows(leases).values())
            transaction.advance(transaction.update_rows(statement, ids))

        self._run_locked(update_rows)

    def _read_payloads(self, ids: Iterable[int]) -> dict[int, bytes]:
        return dict(self._query_rows(self._statements.select_payloads, ids=self._statements.pack_list(ids)))

    def _query_rows(self, statement: str, **parameters: object) -> list[Any]:
        return self._runner.read(lambda execute: execute(statement, queue=self._queue, **parameters), [])

    def _run_locked(self, operation: Callable[[_Transaction], T]) -> T:
        def run_in_transaction(execute: Execute) -> T:
            result = operation(_Transaction(execute, self._statements, self._queue))
            execute("COMMIT")
            return result

        return self._runner.write(run_in_transaction)


def insert_messages(
    execute: Execute,
    statements: KeyedStatements,
    queue: str,
    messages: Sequence[KeyedOutgoing],
    table: str | None = None,
) -> list[Any]:
    """A message that follows another of its key in `messages` is inserted as parked, which saves an update."""
    rows, seen_keys = [], set()
    for message in messages:
        ordering_key, concurrency_key, _ = message.keys
        state = State.NEW
        if ordering_key or message.delay <= 0:
            if (key := (ordering_key, "") if ordering_key else ("", concurrency_key)) in seen_keys:
                state = State.PARKED if ordering_key else State.THROTTLED
            seen_keys.add(key)
        rows.append(NewRow(message.payload, statements.pad_delay(message.delay), state, *message.keys))
    return statements.insert_rows(partial(execute, queue=queue), rows, table)


def _take_batch(rows: list[Any]) -> list[Any]:
    """Return the first rows, up to the one that takes their size past BATCH_BYTES. The size is the second column."""
    byte_count = 0
    for row_count, row in enumerate(rows, 1):
        if (byte_count := byte_count + row[1]) > BATCH_BYTES:
            return rows[:row_count]
    return rows
