"""The in-memory queues that replace the brokers of a harness's apps, on one simulated clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from stampbus.claim_check.storage import BodyStorage
from stampbus.config import Config
from stampbus.config.queue_identity import is_same_broker, is_same_queue
from stampbus.config.resolved import TransportSettings
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Frame
from stampbus.topics.endpoint import EndpointFactory, TopicEndpoint, reuse_memory_endpoints
from stampbus.topics.subscriptions import add_subscriptions
from stampbus.transports import Delivery, Driver, Outgoing
from stampbus.transports.keyed.base import KeyedDelivery, KeyedOutgoing, KeyedQueue
from stampbus.transports.keyed.in_memory import MEMORY_STATEMENTS, MemoryTable
from stampbus.transports.keyed.table import TableKeyedQueue
from stampbus.transports.memory import MemoryStore, MemoryTransport
from stampbus.worker.key_outcomes import complete_deliveries

_LEASE_SECONDS = 1e9
"""A simulated attempt never loses its lease."""


@dataclass
class SimulatedClock:
    now: float
    """A Unix time. It changes only in `advance_to`."""

    def get_time(self) -> float:
        return self.now

    def advance_to(self, timestamp: float) -> None:
        self.now = max(self.now, timestamp)


class _SimulatedKeyedQueue(TableKeyedQueue):
    def __init__(self, owner: "SimulatedQueue", brokers: "SimulatedBrokers") -> None:
        super().__init__(MemoryTable(brokers.clock.get_time), MEMORY_STATEMENTS, "", _LEASE_SECONDS)
        self._owner = owner
        self._brokers = brokers

    def send(self, messages: Sequence[KeyedOutgoing]) -> list[str]:
        self._brokers.sent.extend((self._owner, message) for message in messages)
        return super().send(messages)

    def get_next_due_time(self) -> float:
        """Return the time at which a message is admitted or a delay ends, or infinity."""
        if self._has_work():
            self._advance_arrivals()
        if self._has_work():
            return self._brokers.clock.now
        return min((due_time for (due_time,) in self._query_rows(MEMORY_STATEMENTS.next_due_time)), default=math.inf)


class SimulatedQueue(MemoryTransport):
    """Records what is sent to it in `brokers.sent`."""

    def __init__(self, settings: TransportSettings, brokers: "SimulatedBrokers", store: MemoryStore) -> None:
        super().__init__(settings.spec, brokers.clock.get_time)
        self.settings = settings
        self.store = store
        self.keyed_queue = _SimulatedKeyedQueue(self, brokers)
        self._brokers = brokers

    def send(self, messages: Sequence[Outgoing]) -> list[str]:
        self._brokers.sent.extend((self, message) for message in messages)
        return super().send(messages)

    def open_keyed_queue(self, name: str, lease_seconds: float) -> KeyedQueue:
        return self.keyed_queue

    def fetch_next(self) -> list[Delivery]:
        """Lease one message that is due, a plain one before a keyed one."""
        return self.fetch(1, 0) or [*self.keyed_queue.fetch(1)]

    def complete(self, delivery: Delivery) -> None:
        if isinstance(delivery, KeyedDelivery):
            complete_deliveries(self.keyed_queue, [delivery])
        else:
            self.settle([delivery])

    def get_next_due_time(self) -> float:
        """Return the current time if a message is due, and infinity if none will be."""
        with self._changed:
            due_time = min(self._queue[0].due if self._queue else math.inf, self.keyed_queue.get_next_due_time())
            return max(self._get_time(), due_time)


@dataclass(frozen=True)
class SimulatedBodyStorage(BodyStorage):
    bodies: dict[str, bytes] = field(compare=False, repr=False)
    """By path. None is deleted, because `Harness.sent` also returns the messages that have been handled."""

    def _write_object(self, path: str, body: bytes) -> None:
        self.bodies[path] = body

    def _read_object(self, path: str, max_size: int) -> bytes:
        if path not in self.bodies:
            raise FileNotFoundError(path)
        return self.bodies[path]

    def _delete_object(self, path: str) -> None:
        pass


class _SimulatedTopic(TopicEndpoint):
    """Records a publication as sent to the topic, also if it has no subscriber."""

    def __init__(
        self, name: str, config: Config, create_endpoint: EndpointFactory, brokers: "SimulatedBrokers"
    ) -> None:
        super().__init__(name, config, create_endpoint)
        self._brokers = brokers

    def send_batch(self, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        sent = self._brokers.sent
        sent.extend((cast(SimulatedQueue, self.transport), message) for message in messages)
        first_index = len(sent)
        ids = super().send_batch(messages)
        self._brokers.copy_indexes.update(range(first_index, len(sent)))
        return ids


class SimulatedBrokers:
    """Transports that address one queue share it, and the queues of one broker share its store."""

    def __init__(self, clock: SimulatedClock) -> None:
        self.clock = clock
        self.sent: list[tuple[SimulatedQueue, Outgoing]] = []
        self.copy_indexes: set[int] = set()
        """The entries of `sent` that a topic has sent to its subscribers."""
        self._bodies: dict[str, bytes] = {}
        self._shared_queues: list[SimulatedQueue] = []

    def create_endpoints(self, config: Config) -> dict[str, Endpoint]:
        """Return the endpoints of one app, whose subscriptions exist from now on."""
        endpoints = {
            name: self.create_endpoint(name, settings)
            for name, settings in config.transports.items()
            if not settings.is_topic
        }
        create_endpoint = reuse_memory_endpoints(dict(endpoints), config, self.create_endpoint)
        for name in config.topics:
            endpoints[name] = topic = _SimulatedTopic(name, config, create_endpoint, self)
            add_subscriptions(config, topic, config.work_transports)
        return endpoints

    def create_endpoint(self, name: str, settings: TransportSettings) -> Endpoint:
        queue = self.get_queue(settings)
        # No newer worker can handle it later, so an unknown type fails at once.
        options = settings.spec.options.model_copy(update={"unknown_type_grace": 0})
        driver = Driver(lambda _: queue, durable=False, has_store=True, max_delay=settings.driver.max_delay)
        claim_check = settings.claim_check
        storage = SimulatedBodyStorage(claim_check, options.timeout, self._bodies) if claim_check else None
        return Endpoint(
            name,
            replace(settings.spec, options=options),
            driver,
            settings.codec,
            storage,
            is_external=settings.is_external,
        )

    def resolve_reference(self, frame: Frame) -> Frame:
        """Return `frame` with its body, if the claim check has stored that."""
        if "claim" not in frame.header:
            return frame
        key = frame.header["claim"]["key"]
        return Frame(frame.header, next(body for path, body in self._bodies.items() if path.endswith(key)))

    def get_queue(self, settings: TransportSettings) -> SimulatedQueue:
        """Return the queue that `settings` addresses. An in-memory:// transport has no broker, so it gets a new one."""
        store = MemoryStore(self.clock.get_time)
        if not settings.driver.durable:
            return SimulatedQueue(settings, self, store)
        for queue in self._shared_queues:
            if is_same_queue(queue.settings, settings):
                return queue
            if is_same_broker(queue.settings, settings):
                store = queue.store
        self._shared_queues.append(SimulatedQueue(settings, self, store))
        return self._shared_queues[-1]
