"""The statements on the tables of jobs and of group members, in SQLite's dialect. A batch is one JSON parameter."""

from stampbus.transports.jobs.base import Transition

JOB_COLUMNS = {
    "id": "TEXT NOT NULL PRIMARY KEY",
    "status": "TEXT NOT NULL",
    "value": "TEXT NOT NULL",
    "expires_at": "DOUBLE PRECISION NOT NULL",
    "total": "BIGINT",
    "succeeded": "BIGINT NOT NULL DEFAULT 0",
    "failed": "BIGINT NOT NULL DEFAULT 0",
    "cancelled": "BIGINT NOT NULL DEFAULT 0",
}
JOB_INDEXES = {"expiry": "expires_at"}
MEMBER_COLUMNS = {
    "group_id": "TEXT NOT NULL",
    "member_index": "BIGINT NOT NULL",
    "status": "TEXT NOT NULL",
    "value": "TEXT NOT NULL",
}
MEMBER_KEY = "group_id, member_index"

_RECORD = "status, value, total, succeeded, failed, cancelled"


class JobStatements:
    begin: tuple[str, ...] = ("BEGIN IMMEDIATE",)
    _batch = "json_each(:batch)"
    """The rows (key, value) of the JSON object `:batch`."""
    _row_lock = ""

    def __init__(self, jobs: str, members: str, now: str) -> None:
        self._jobs, self._now = jobs, now
        # The addition keeps the planner from reading the index on `expires_at` instead of the primary key.
        self._is_live = is_live = f"{jobs}.expires_at + 0 > {now}"
        self._has_listed_id = self._build_key_filter("id")
        self.read_jobs = f"SELECT id, {_RECORD} FROM {jobs} WHERE {self._has_listed_id} AND {is_live}"
        self.seal_group = f"UPDATE {jobs} SET total = :total WHERE id = :id"
        self.lock_group = f"SELECT 1 FROM {jobs} WHERE id = :id AND {is_live} {self._row_lock}"
        self.read_member_statuses = f"""
            SELECT batch.key,
                (SELECT status FROM {members} WHERE group_id = :id AND member_index = CAST(batch.key AS BIGINT))
            FROM {self._batch} AS batch"""
        self.write_members = f"""
            INSERT INTO {members} (group_id, member_index, status, value)
            SELECT CAST(:id AS TEXT), CAST(key AS BIGINT), CAST(:status AS TEXT), value FROM {self._batch} WHERE TRUE
            ON CONFLICT ({MEMBER_KEY}) DO UPDATE SET status = excluded.status, value = excluded.value"""
        self.add_counts = f"""
            UPDATE {jobs}
            SET succeeded = succeeded + :succeeded, failed = failed + :failed, cancelled = cancelled + :cancelled
            WHERE id = :id RETURNING {_RECORD}"""
        self.read_members = f"""
            SELECT member_index, status, value FROM {members}
            WHERE group_id = :id AND member_index >= :start AND member_index < :stop
                AND EXISTS (SELECT 1 FROM {jobs} WHERE id = :id AND {is_live})
            ORDER BY member_index"""
        self.list_expired = f"""
            SELECT id, (SELECT min(member_index) FROM {members} WHERE group_id = id) FROM {jobs}
            WHERE expires_at <= {now} ORDER BY expires_at LIMIT :row_count"""
        self.delete_members = f"""
            DELETE FROM {members} WHERE group_id = :id AND member_index < :stop RETURNING member_index"""
        self.delete_jobs = f"DELETE FROM {jobs} WHERE {self._has_listed_id} AND NOT {is_live}"

    def build_upsert(self, transition: Transition) -> str:
        """Return the statement for a `transition` that expects UNKNOWN."""
        return f"""
            INSERT INTO {self._jobs} (id, status, value, expires_at)
            SELECT key, '{transition.status}', value, {self._now} + :ttl FROM {self._batch} WHERE TRUE ORDER BY key
            ON CONFLICT (id) DO UPDATE
            SET status = excluded.status, value = excluded.value, expires_at = excluded.expires_at
            WHERE {self._build_status_filter(transition)} OR NOT {self._is_live}
            RETURNING id, {self._build_side_effect(transition)}"""

    def build_update(self, transition: Transition) -> str:
        return f"""
            UPDATE {self._jobs} SET
                status = '{transition.status}',
                value = (SELECT batch.value FROM {self._batch} AS batch WHERE batch.key = {self._jobs}.id),
                expires_at = {"expires_at" if transition.ttl is None else f"{self._now} + :ttl"}
            WHERE {self._has_listed_id} AND {self._is_live} AND {self._build_status_filter(transition)}
            RETURNING id, {self._build_side_effect(transition)}"""

    def _build_status_filter(self, transition: Transition) -> str:
        statuses = ", ".join(f"'{status}'" for status in transition.expected)
        return f"{self._jobs}.status IN ({statuses})"

    def _build_key_filter(self, column: str) -> str:
        return f"{column} IN (SELECT key FROM {self._batch})"

    def _build_side_effect(self, transition: Transition) -> str:
        """Return an expression that is evaluated if `transition` applies to a row."""
        return "NULL"
