"""A position in a queue's index, and the rows that remain before it.

PostgreSQL keeps the index entries of deleted rows while any session has an older snapshot, so a scan from the head
of the queue gets slower with every message. Claims therefore start at the cursor, and `rescan` finds the rows before
it without reading those entries again. Such a row is one of:

- a row that the previous scan returned, which is looked up by id;
- a row that the cursor has passed since, which is in the index range between the two positions;
- a row that committed since. Its id was allocated after its transaction began, which gives a range of ids.
"""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stampbus.transports.base import BATCH_COUNT
from stampbus.transports.sql.statements import MAX_SCAN_ROWS, Execute, Statements

_MAX_ID = 2**63 - 1

# A full scan also finds rows that were changed with plain SQL. It gets 1/2000 of the time: 5 s to 10 min apart.
_FULL_SCAN_INTERVAL_RATIO = 2000
_MIN_FULL_SCAN_SECONDS = 0.0025
_MAX_FULL_SCAN_INTERVAL = 600.0

# A range of ids includes the rows of the table's other queues, so a full scan can be cheaper than a long range.
_SECONDS_PER_ID = 1e-6
_MAX_SHORT_ID_RANGE = 10_000


class Position(NamedTuple):
    due_at: float = -math.inf
    id: int = 0

    def to_parameters(self) -> dict[str, object]:
        return {"after_due_at": self.due_at, "after_id": self.id}


class Snapshot(NamedTuple):
    """The state of the database just before a scan."""

    now: float
    last_id: int | None = None
    """The highest id that was allocated. Where that is unknown, every scan is a full scan."""
    active_xids: Sequence[int] = ()
    """The transactions in progress."""
    generation: object = None
    """Changes whenever ids or transaction ids may have restarted."""


@dataclass(frozen=True)
class Cursor:
    position: Position = field(default_factory=Position)
    unleased_rows: Sequence[Position] = ()
    """The rows at or before `position` that had no lease in the latest scan, in index order."""
    leased_ids: Sequence[int] = ()
    snapshot: Snapshot = field(default=Snapshot(0.0))

    _scanned_position: Position = field(default_factory=Position)
    _scanned_ids: Sequence[int] = ()
    _min_ids: Mapping[int, int] = field(default_factory=dict)
    """For each transaction in progress, an id below all that it inserts."""
    _min_new_id: int = 0
    """The same for transactions that begin after `snapshot`."""
    _full_scan_seconds: float = 0.0
    _next_full_scan_time: float = 0.0

    def advance(self, claimed: Position) -> Cursor:
        """Return the cursor after a claim whose last row was at `claimed`."""
        unleased_rows = [row for row in self.unleased_rows if row > claimed]
        return replace(self, position=max(self.position, claimed), unleased_rows=unleased_rows)

    def rescan(self, execute: Execute, statements: Statements, snapshot: Snapshot, *, to_now: bool) -> Cursor:
        """Return a cursor with the current rows before it. With `to_now`, it moves past the rows that are due."""
        end = Position(snapshot.now, _MAX_ID) if to_now else self.position
        is_continuous = self.snapshot.last_id is not None and snapshot.generation == self.snapshot.generation
        min_id = self._get_min_id(snapshot) if is_continuous else None
        start_time = time.monotonic()
        rows = execute(
            statements.scan,
            **(Position() if min_id is None else min(self._scanned_position, end)).to_parameters(),
            end_due_at=end.due_at,
            end_id=end.id,
            ids=statements.pack_ids(() if min_id is None else self._scanned_ids),
            min_id=min_id or 0,
            max_id=0 if min_id is None else snapshot.last_id,
        )
        cursor = self._record_full_scan(time.monotonic() - start_time) if min_id is None else self

        unleased_rows, leased_ids = [], []
        for row_count, (due_at, row_id, is_unleased) in enumerate(rows, 1):
            if is_unleased:
                unleased_rows.append(Position(due_at, row_id))
            else:
                leased_ids.append(row_id)
            if row_count == MAX_SCAN_ROWS or len(unleased_rows) == BATCH_COUNT:
                end = Position(due_at, row_id)
                break
        # An insert allocates its first id just before its transaction id, so the bound is that of one scan earlier.
        previous = self if is_continuous else Cursor(snapshot=snapshot)
        return replace(
            cursor,
            position=end,
            unleased_rows=unleased_rows,
            leased_ids=leased_ids,
            snapshot=snapshot,
            _scanned_position=end,
            _scanned_ids=[*leased_ids, *(row.id for row in unleased_rows)],
            _min_ids={xid: previous._min_ids.get(xid, previous._min_new_id) for xid in snapshot.active_xids},
            _min_new_id=previous.snapshot.last_id or 0,
        )

    def postpone_full_scan(self, elapsed_seconds: float) -> Cursor:
        """Call after a failed rescan. A periodic scan that exceeds `timeout` would otherwise fail every later one."""
        return self._record_full_scan(elapsed_seconds) if time.monotonic() >= self._next_full_scan_time else self

    def _get_min_id(self, snapshot: Snapshot) -> int | None:
        """Return an id below all that committed since the latest scan, or None if a full scan is preferable."""
        if snapshot.last_id is None or time.monotonic() >= self._next_full_scan_time:
            return None
        ended_xids = self._min_ids.keys() - set(snapshot.active_xids)
        min_id = min([self._min_new_id, *(self._min_ids[xid] for xid in ended_xids)])
        max_id_count = max(_MAX_SHORT_ID_RANGE, self._full_scan_seconds / _SECONDS_PER_ID)
        return min_id if 0 <= snapshot.last_id - min_id <= max_id_count else None

    def _record_full_scan(self, scan_seconds: float) -> Cursor:
        # The estimate grows gradually, so that one stalled statement does not postpone the next scan for minutes.
        estimate = max(_MIN_FULL_SCAN_SECONDS, min(scan_seconds, 4 * self._full_scan_seconds))
        interval = min(estimate * _FULL_SCAN_INTERVAL_RATIO, _MAX_FULL_SCAN_INTERVAL)
        return replace(self, _full_scan_seconds=estimate, _next_full_scan_time=time.monotonic() + interval)
