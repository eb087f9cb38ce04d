"""Blocked ordering keys, and the keyed part of a backlog. Needs none of the application's classes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

from stampbus.errors import DecodeError
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Frame
from stampbus.transports import BATCH_COUNT, Outgoing, Stored
from stampbus.transports.keyed.base import BlockedMessage, KeyedQueue


@dataclass(frozen=True)
class BlockedKey:
    key: str
    message_id: str | None
    """The id of the message that failed, by which `FailureFilter.ids` finds its failure."""
    type: str


def list_blocked_keys(endpoint: Endpoint) -> Iterator[BlockedKey]:
    return (blocked_key for blocked_key, _ in _read_blocked(endpoint))


def unblock_keys(endpoint: Endpoint, keys: Collection[str]) -> list[BlockedKey]:
    """Retry the messages that block `keys` from the queue's own copies, for when their failures no longer exist."""
    selected = [pair for pair in _read_blocked(endpoint) if pair[0].key in keys]
    for _, (lease, payload) in selected:
        frame = endpoint.codec.decode(payload).for_resend()
        endpoint.require_keyed_queue().requeue([(lease, Outgoing(endpoint.codec.encode(frame)))])
    return [blocked_key for blocked_key, _ in selected]


def _read_blocked(endpoint: Endpoint) -> Iterator[tuple[BlockedKey, BlockedMessage]]:
    queue, offset = endpoint.keyed_queue, 0
    while queue and (page := queue.list_blocked(offset, BATCH_COUNT)):
        offset += len(page)
        for message in page:
            with suppress(DecodeError):
                header = endpoint.codec.decode(message.payload).header
                yield BlockedKey(header["keys"]["ordering"], header.get("id"), header["type"]), message


def get_key_lease(failure_frame: Frame) -> str | None:
    """Return the lease by which a failure blocks its ordering key."""
    record = failure_frame.header.get("failure")
    return record.get("key_lease") if record else None


def resend_failures(
    destination: Endpoint, copies: Sequence[tuple[Frame, Outgoing]], endpoints: Mapping[str, Endpoint]
) -> None:
    """Send each failure's copy. One that blocks a key of `destination` resumes as the first message of that key.

    A crash can leave several failures of one message. If one resumes it, the others would repeat it out of order.
    """
    resumable = {
        index: (lease, copy)
        for index, (frame, copy) in enumerate(copies)
        if (lease := get_key_lease(frame)) and frame.header["failure"]["transport"] == destination.name
    }
    was_held = destination.require_keyed_queue().requeue(list(resumable.values())) if resumable else []
    identities = {index: _get_identity(copies[index][0]) for index in resumable}
    resumed_identities = set(compress(identities.values(), was_held))
    if remaining := [pair for index, pair in enumerate(copies) if identities.get(index) not in resumed_identities]:
        destination.send([copy for _, copy in remaining])
        release_blocked_keys((frame for frame, _ in remaining), endpoints)


def _get_identity(frame: Frame) -> tuple[object, ...]:
    """An application may use one id for several messages."""
    return frame.header.get("id"), frame.header["type"], frame.header.get("keys", {}).get("ordering")


def release_blocked_keys(failure_frames: Iterable[Frame], endpoints: Mapping[str, Endpoint]) -> None:
    """Let the keys that these failures block continue with their next messages."""
    leases_by_transport = defaultdict(list)
    for frame in failure_frames:
        if lease := get_key_lease(frame):
            leases_by_transport[frame.header["failure"]["transport"]].append(lease)
    for name, leases in leases_by_transport.items():
        if name in endpoints and (queue := endpoints[name].keyed_queue):
            queue.settle(leases)


def read_movable_pages(queue: KeyedQueue) -> Iterator[list[Stored]]:
    """Omit the ordering keys that are running or blocked, since their other messages would overtake the first."""
    held_keys = set()
    for page in queue.pages():
        held_keys |= {stored.ordering_digest for stored in page if stored.is_leased and stored.ordering_digest}
        if movable := [stored for stored in page if not stored.is_leased and stored.ordering_digest not in held_keys]:
            yield [*movable]
