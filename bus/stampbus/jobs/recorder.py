"""Stores outcomes on the caller's thread, for producers and the failures service. A worker has `OutcomeWriter`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stampbus.jobs.groups import GroupCallback, build_completion_update, is_completion_due, read_callback
from stampbus.jobs.steps import select_endpoints
from stampbus.jobs.stores import JobUpdate
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Header
from stampbus.transports.jobs.base import JobRecord, JobStore, Transition

GroupRecords = dict[tuple[JobStore, str], JobRecord]


def apply_updates(updates: Iterable[JobUpdate]) -> GroupRecords:
    """Make one call for each store, group and transition. Return the groups whose completion is due."""
    batches: dict[tuple[JobStore, str | None, Transition], dict[Any, str]] = defaultdict(dict)
    for store, job_id, index, transition, value in updates:
        group_id, key = (None, job_id) if index is None else (job_id, index)
        batches[store, group_id, transition].setdefault(key, value)
    records: GroupRecords = {}
    for (store, group_id, transition), values in batches.items():
        if group_id:
            records[store, group_id] = store.update_members(group_id, transition, values)
        else:
            store.update_jobs(transition, values)
    return {key: record for key, record in records.items() if is_completion_due(record)}


def complete_groups(
    records: GroupRecords, cause: Header, result_ttl: float, send: Callable[[GroupCallback], object]
) -> None:
    for (store, group_id), record in records.items():
        if callback := read_callback(store, group_id, record, cause):
            send(callback)
        apply_updates([build_completion_update(store, group_id, record, result_ttl)])


def send_callback(callback: GroupCallback, endpoints: Mapping[str, Endpoint], fallback: Endpoint) -> None:
    step, frame = callback
    for endpoint in select_endpoints(step, endpoints, fallback):
        endpoint.send([endpoint.create_outgoing(frame.header, endpoint.codec.encode(frame), step["delay"])])
