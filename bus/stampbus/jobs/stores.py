"""Job ids, which identify their store, and the transitions between statuses."""

import re
import time
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from stampbus._internal.identifiers import compute_digest, generate_id
from stampbus.config import Config
from stampbus.errors import ConfigError
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Workflow
from stampbus.transports.jobs.base import PENDING_STATUSES, JobStatus, JobStore, Transition
from stampbus.transports.jobs.in_memory import create_memory_job_store

PENDING_TTL = 30 * 86_400
"""Seconds for which a job or group without an outcome is kept."""
STATUS_MAX_AGE = 0.01
"""Seconds for which a worker may rely on a status that it has read. `cancel` waits that long after its write."""

_UNSETTLED = (*PENDING_STATUSES, JobStatus.FAILED, JobStatus.UNKNOWN)

START = Transition(_UNSETTLED, JobStatus.RUNNING, PENDING_TTL, is_durable=False)
CONFIRM_RUNNING = Transition((JobStatus.QUEUED,), JobStatus.RUNNING, is_durable=False)
REQUEUE = Transition((JobStatus.RUNNING,), JobStatus.QUEUED, is_durable=False)
REOPEN = Transition((JobStatus.FAILED, JobStatus.UNKNOWN), JobStatus.QUEUED, PENDING_TTL)
CANCEL = Transition(PENDING_STATUSES, JobStatus.CANCELLED)
"""It keeps the expiry time, because the record must outlast the queued message."""

_ID_PATTERN = re.compile(r"(job|group)-([0-9a-f]{12})-[0-9a-f]{32}")
_LOCAL_TAG = "0" * 12


@lru_cache(maxsize=256)
def get_final_transition(status: JobStatus, result_ttl: float) -> Transition:
    """A success or a cancellation is never replaced. Repeating a cancellation shortens its `ttl`."""
    return Transition((*_UNSETTLED, status) if status is JobStatus.CANCELLED else _UNSETTLED, status, result_ttl)


def add_step_delays(transition: Transition, workflow: Workflow) -> Transition:
    """A pending record must outlast the remaining steps, or its cancellation would expire before they are due."""
    if not (steps := workflow.get("steps")):
        return transition
    return transition._replace(ttl=PENDING_TTL + sum(step["delay"] for step in steps))


class JobUpdate(NamedTuple):
    store: JobStore
    job_id: str
    member_index: int | None
    """If set, `job_id` is the id of a group."""
    transition: Transition
    value: str = ""


class JobStores:
    """The job stores of one configuration."""

    def __init__(self, config: Config, endpoints: Mapping[str, Endpoint]) -> None:
        self._config = config
        self._endpoints = endpoints
        self._tags = {
            name: compute_digest(settings.spec.options.queue_name)[:6] + compute_digest(name)[:6]
            for name, settings in config.transports.items()
            if settings.driver.has_store
        }
        self._names_by_tag = {key: name for name, tag in self._tags.items() for key in (tag, tag[:6])}

    def select_store_name(self, transport_name: str | None) -> str | None:
        """Return the store for a job on `transport_name`. An unrouted job uses the first, or None for this process."""
        if transport_name:
            return self._config.get_store_name(transport_name, "A job or a group")
        return next((name for name in self._config.work_transports if name in self._tags), None)

    def create_id(self, kind: Literal["job", "group"], store_name: str | None) -> str:
        return f"{kind}-{self._tags[store_name] if store_name else _LOCAL_TAG}-{generate_id()}"

    def find_store(self, job_id: str) -> JobStore | None:
        """Another app may name the transport differently, so its `queue_name` is sufficient."""
        if not (match := _ID_PATTERN.fullmatch(job_id)):
            return None
        if match[2] == _LOCAL_TAG:
            return _get_local_store()
        return self._endpoints[name].job_store if (name := self._find_store_name(match[2])) else None

    def validate_destination(self, job_id: str, transport_name: str) -> None:
        """Raise ConfigError if the workers of `transport_name` cannot reach the store of `job_id`."""
        name, transports = self._find_store_name(job_id.split("-")[1]), self._config.transports
        if transports[transport_name].driver.durable and not (name and transports[name].driver.durable):
            raise ConfigError(
                f"The job or group is stored in this process's memory, which the workers of {transport_name!r} cannot "
                "update. Route its first message to a transport that has a durable `store`."
            )

    def _find_store_name(self, tag: str) -> str | None:
        return self._names_by_tag.get(tag) or self._names_by_tag.get(tag[:6])

    def require_store(self, job_id: str) -> JobStore:
        if store := self.find_store(job_id):
            return store
        raise ConfigError(
            f"The store of {job_id!r:.100} is not in this configuration. Add the producer's `store` transport, "
            "with the same queue_name."
        )


@cache
def _get_local_store() -> JobStore:
    return create_memory_job_store(time.monotonic)
