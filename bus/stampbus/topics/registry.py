"""A topic's subscriptions, which are one value in a store: a revision, followed by a JSON document."""

import time
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError

from stampbus._internal.identifiers import generate_id
from stampbus.errors import TransportError
from stampbus.transports import Store
from stampbus.transports.fan_out import REVISION_LENGTH
from stampbus.transports.store import PERMANENT_TTL, read_value


class Subscription(BaseModel):
    """What a publisher needs to address a subscriber's queue. The last three fields apply to RabbitMQ."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    patterns: tuple[str, ...]
    auto_setup: bool = True
    queue_type: Literal["quorum", "classic"] | None = None
    store_queue_name: str | None = None
    keyed_queue_name: str | None = None

    def matches_name(self, wire_name: str) -> bool:
        return any(
            wire_name.startswith(pattern[:-1]) if pattern.endswith("*") else wire_name == pattern
            for pattern in self.patterns
        )


class _Document(BaseModel):
    model_config = ConfigDict(defer_build=True)

    epoch: str
    subscriptions: dict[str, Subscription]


class Snapshot(NamedTuple):
    value: str
    epoch: str
    """Assigned when the value is created, so it changes only if the store has lost its data."""
    subscriptions: Mapping[str, Subscription]
    """By `queue_name`."""

    @property
    def revision(self) -> str:
        return self.value[:REVISION_LENGTH]


class SubscriptionRegistry:
    """Its methods block. `snapshot` is the last value that it has seen."""

    def __init__(self, get_store: Callable[[], Store], key: str, timeout: float) -> None:
        self.key = key
        self.snapshot = Snapshot("", "", {})
        self._get_store = get_store
        self._timeout = timeout

    def read_snapshot(self) -> Snapshot:
        return self.load_value(read_value(self._get_store(), self.key).value)

    def load_value(self, value: str) -> Snapshot:
        if value == (snapshot := self.snapshot).value:
            return snapshot
        try:
            document = _Document.model_validate_json(value[REVISION_LENGTH:]) if value else None
        except ValidationError:
            raise TransportError(f"The store's value for {self.key!r} is not a list of subscriptions") from None
        snapshot = Snapshot(value, document.epoch, document.subscriptions) if document else Snapshot("", "", {})
        self.snapshot = snapshot
        return snapshot

    def update_subscription(
        self, queue_name: str, update: Callable[[Subscription | None], Subscription | None]
    ) -> Subscription | None:
        """Atomically replace the subscription of `queue_name` with `update(previous)`, and return `previous`."""
        snapshot, deadline = self.read_snapshot(), time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            subscriptions = dict(snapshot.subscriptions)
            previous = subscriptions.pop(queue_name, None)
            if (subscription := update(previous)) == previous:
                return previous
            if subscription:
                subscriptions[queue_name] = subscription
            document = _Document(epoch=snapshot.epoch or generate_id(), subscriptions=subscriptions)
            value = generate_id() + document.model_dump_json(exclude_defaults=True)
            result = self._get_store().compare_and_set(self.key, snapshot.value, value, PERMANENT_TTL)
            snapshot = self.load_value(result.value)
            if result.is_set:
                return previous
        raise TransportError(f"Updating the subscription of {queue_name!r} exceeded timeout={self._timeout:g} s")
