"""Shared state as rows of a second table. A deleted key is an expired row, which a later write updates in place."""

import time
from functools import partial

from stampbus.transports.sql.database import Database
from stampbus.transports.sql.options import SqlOptions
from stampbus.transports.sql.statements import Execute
from stampbus.transports.store import CompareAndSetResult

# A cleanup reads the whole table, so it is given at most 1/1000 of the time, within these bounds.
_CLEANUP_INTERVAL_RATIO = 1000
_MIN_CLEANUP_INTERVAL = 60
_MAX_CLEANUP_INTERVAL = 600

_MAX_CACHED_PAGES = 4096
_MAX_ATTEMPTS = 10
_DELETED_TTL = -1e9  # Still expired after the clock is set back.


class SqlStore:
    def __init__(self, database: Database, options: SqlOptions, owner: object) -> None:
        self._database = database
        self._statements = database.store_statements
        self._options = options
        self._owner = owner
        self._next_cleanup_time = 0.0
        self._pages: dict[str, int] = {}
        """The storage page on which each key was last seen. A stale entry only makes a lookup slower."""

    def compare_and_set(self, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        operation = partial(self._compare_and_set, key=key, expected=expected, new=new, ttl=float(ttl))
        return self._database.run(self._owner, operation, auto_setup=self._options.auto_setup)

    def _compare_and_set(self, execute: Execute, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        self._delete_expired(execute)
        change = {"key": key, "expected": expected, "new": new, "ttl": ttl if new else _DELETED_TTL}
        page = self._pages.get(key)
        # A write can miss although the value is `expected`: a concurrent one moved the row, or a cleanup deleted it.
        for _ in range(_MAX_ATTEMPTS):
            if expected or new:
                statement = self._statements.update if expected or page is not None else self._statements.insert
                for now, new_page in execute(statement, page=page, **change):
                    self._cache_page(key, new_page)
                    return CompareAndSetResult(True, new, now)
            [(now, page, value)] = execute(self._statements.read, key=key, page=page)
            self._cache_page(key, page)
            if value != expected or not (expected or new):
                break
        return CompareAndSetResult(not (value or expected or new), value, now)

    def _cache_page(self, key: str, page: int | None) -> None:
        if len(self._pages) >= _MAX_CACHED_PAGES:
            self._pages.clear()
        if page is None:
            self._pages.pop(key, None)
        else:
            self._pages[key] = page

    def _delete_expired(self, execute: Execute) -> None:
        if (start_time := time.monotonic()) > self._next_cleanup_time:
            # Set first, so that a cleanup that times out fails one call and not every call.
            self._next_cleanup_time = start_time + _MAX_CLEANUP_INTERVAL
            execute(self._statements.delete_expired)
            interval = (time.monotonic() - start_time) * _CLEANUP_INTERVAL_RATIO
            self._next_cleanup_time = start_time + min(max(interval, _MIN_CLEANUP_INTERVAL), _MAX_CLEANUP_INTERVAL)
