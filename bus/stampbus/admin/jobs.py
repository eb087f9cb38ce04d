"""Updates the jobs and groups of failures that are retried or removed. Needs none of the application's classes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from stampbus.config import Config
from stampbus.jobs.recorder import apply_updates, complete_groups, send_callback
from stampbus.jobs.results import encode_error
from stampbus.jobs.stores import REOPEN, JobStores, JobUpdate, add_step_delays, get_final_transition
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Frame, Header
from stampbus.transports.jobs.base import PENDING_STATUSES, JobStatus, JobStore, Transition


class FailedJobs:
    def __init__(self, endpoints: Mapping[str, Endpoint], config: Config) -> None:
        self._endpoints = endpoints
        self._work_transports = config.work_transports
        self._stores = JobStores(config, endpoints)

    def reopen_jobs(self, frames: Iterable[Frame]) -> None:
        """Call before the copies are sent, since a worker may store their outcomes at once."""
        jobs = self._iterate_jobs(frames)
        apply_updates(JobUpdate(*job, add_step_delays(REOPEN, header["workflow"])) for job, header in jobs)

    def fail_jobs(self, frames: Iterable[Frame]) -> None:
        """Call before the failures are removed. An interrupted retry, or an older worker, leaves a job pending."""
        for (store, job_id, index), header in self._iterate_jobs(frames):
            name = header["failure"]["transport"] if "failure" in header else ""
            endpoint = self._endpoints[name if name in self._work_transports else self._work_transports[0]]
            result_ttl = endpoint.spec.options.result_ttl
            transition = get_final_transition(JobStatus.FAILED, result_ttl)
            if index is None:  # An expired job stays expired.
                transition = Transition(PENDING_STATUSES, JobStatus.FAILED, result_ttl)
            error = encode_error(header.get("error") or {"type": "(unknown)", "message": ""})
            records = apply_updates([JobUpdate(store, job_id, index, transition, error)])
            send = partial(send_callback, endpoints=self._endpoints, fallback=endpoint)
            complete_groups(records, header, result_ttl, send)

    def _iterate_jobs(self, frames: Iterable[Frame]) -> Iterator[tuple[tuple[JobStore, str, int | None], Header]]:
        for frame in frames:
            workflow = frame.header.get("workflow", {})
            if "job" in workflow and (store := self._stores.find_store(workflow["job"])):
                yield (store, workflow["job"], workflow.get("member")), frame.header
