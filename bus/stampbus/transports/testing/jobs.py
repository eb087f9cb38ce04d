"""Contract tests of SupportsJobs."""

from concurrent.futures import ThreadPoolExecutor

from stampbus.transports.jobs.base import JobRecord, JobStatus, JobStore, SupportsJobs, Transition
from stampbus.transports.testing.helpers import wait_until
from stampbus.transports.testing.queue import QueueUnderTest

_CREATE = Transition((JobStatus.UNKNOWN,), JobStatus.QUEUED, 60)
_FAIL = Transition((JobStatus.UNKNOWN, JobStatus.QUEUED), JobStatus.FAILED, 60)
_SUCCEED = Transition((JobStatus.UNKNOWN, JobStatus.QUEUED, JobStatus.FAILED), JobStatus.SUCCEEDED, 60)
_CANCEL = Transition((JobStatus.QUEUED,), JobStatus.CANCELLED)


def _open_job_store(queue: QueueUnderTest) -> JobStore:
    queue.require_capability(SupportsJobs)
    store: JobStore = queue.open().job_store
    return store


class JobStoreTests:
    def test_transition_applies_only_to_expected_statuses(self, queue: QueueUnderTest) -> None:
        store, value = _open_job_store(queue), '{"text": "é/\\u0000:%s"}'
        first, second, missing = (f"{queue.name}-{number}" for number in range(3))
        assert set(store.update_jobs(_CREATE._replace(is_durable=False), {first: "", second: ""})) == {first, second}
        assert set(store.update_jobs(_SUCCEED, {first: value})) == {first}
        assert set(store.update_jobs(_CANCEL, {first: "a", second: "b", missing: "c"})) == {second}
        assert not store.update_jobs(_SUCCEED, {first: "later", second: "later"})
        assert store.read_jobs([missing, second, first]) == [
            JobRecord(),
            JobRecord(JobStatus.CANCELLED, "b"),
            JobRecord(JobStatus.SUCCEEDED, value),
        ]

    def test_concurrent_updates_count_each_member_once(self, queue: QueueUnderTest) -> None:
        store, group_id = _open_job_store(queue), queue.name
        assert store.update_members(group_id, _SUCCEED, {0: ""}) == JobRecord()
        store.update_jobs(_CREATE, {group_id: ""})
        assert store.update_members(group_id, _FAIL, {1: "error", 30: "a:b"}) == JobRecord(JobStatus.QUEUED, failed=2)
        store.seal_group(group_id, 31)
        batches = [{index: str(index) for index in range(start, start + 10)} for start in range(11)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda batch: store.update_members(group_id, _SUCCEED, batch), batches))
        assert store.read_jobs([group_id]) == [JobRecord(JobStatus.QUEUED, "", 31, succeeded=20, failed=1)]
        assert store.read_members(group_id, 19, 31) == [(19, JobStatus.SUCCEEDED, "19"), (30, JobStatus.FAILED, "a:b")]

    def test_members_expire_with_their_group(self, queue: QueueUnderTest) -> None:
        store, group_id = _open_job_store(queue), queue.name
        store.update_jobs(_CREATE, {group_id: ""})
        store.update_members(group_id, _SUCCEED, {0: ""})
        store.update_jobs(_SUCCEED._replace(ttl=0.01), {group_id: ""})
        wait_until(lambda: store.read_jobs([group_id]) == [JobRecord()], "the group to expire")
        assert store.read_members(group_id, 0, 1) == []
