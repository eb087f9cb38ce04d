"""An endpoint that sends a copy of each message to every queue that subscribes to it."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from stampbus._internal.identifiers import compute_digest
from stampbus.claim_check.storage import BodyStorage
from stampbus.concurrency.greenlet_bridge import run_blocking
from stampbus.config import Config, TransportSettings
from stampbus.config.queue_identity import is_same_queue
from stampbus.errors import ConfigError, TransportError
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.keys import split_by_queue
from stampbus.serialization.frame import Frame
from stampbus.topics.bodies import BodyCopier, create_subscriber_frame, derive_body_key
from stampbus.topics.registry import Snapshot, Subscription, SubscriptionRegistry
from stampbus.topics.unmatched import UnmatchedCounter
from stampbus.transports import OutboxConnection, Outgoing, Store, split_into_batches
from stampbus.transports.fan_out import Copy, FanOutResult, Precondition, SupportsFanOut, SupportsTransactionalRead
from stampbus.transports.keyed.base import KeyedOutgoing

EndpointFactory = Callable[[str, TransportSettings], Endpoint]


class _Publication(NamedTuple):
    frame: Frame
    message: Outgoing


class _Plan(NamedTuple):
    """The copies of a batch, under one snapshot of the subscriptions."""

    copies: list[Copy]
    endpoints: dict[str, Endpoint]
    """By `queue_name`."""
    unmatched_names: list[str]


class TopicEndpoint(Endpoint):
    """Its own transport has no queue. It provides the store, and sends the copies if it implements SupportsFanOut.

    The subscriptions are cached, and every send verifies their revision.
    """

    def __init__(self, name: str, config: Config, create_endpoint: EndpointFactory) -> None:
        """`create_endpoint` opens a queue of the topic's broker, or of its store's."""
        self.settings = settings = config.transports[name]
        self.store_settings = None if settings.driver.has_store else config.transports[str(settings.store)]
        self._create_endpoint = create_endpoint
        self._subscribers: dict[tuple[str, Subscription], Endpoint] = {}
        base, options = create_endpoint(name, settings), settings.spec.options
        key_store = self._open_store(options.queue_name)
        super().__init__(name, base.spec, base.driver, base.codec, base.body_storage, key_store, is_external=True)
        # One store may serve several RabbitMQ vhosts.
        vhost = "".join(settings.spec.dsn.segments[:1]).strip("/") if key_store else ""
        digest = compute_digest(vhost, options.queue_name)
        self.registry = SubscriptionRegistry(self._get_store, f"subscriptions:{digest}", options.timeout)
        self.unmatched = UnmatchedCounter(name, self._get_store, f"unmatched:{digest}")

    def send_batch(self, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        publications, copier = self._decode_messages(messages), self._create_copier()
        snapshot, deadline = self.registry.snapshot, time.monotonic() + self.spec.options.timeout
        is_current = False
        while True:
            # Only a transport that holds the subscriptions itself can verify them in the request that sends.
            if not is_current and (self.key_store or not self._fan_out or not snapshot.value):
                snapshot, is_current = run_blocking(self.registry.read_snapshot), True
            plan = self._plan_copies(publications, snapshot, copier)
            result, remaining_copies = self._send_first_batch(plan.copies, snapshot)
            if result is FanOutResult.SENT or (result is FanOutResult.UNSUPPORTED and is_current):
                break
            if is_current and time.monotonic() > deadline:
                raise TransportError(f"its subscriptions kept changing for timeout={self.spec.options.timeout:g} s")
            snapshot, is_current = run_blocking(self.registry.read_snapshot), True
        self._send_separately(remaining_copies, plan, is_partly_sent=result is FanOutResult.SENT)
        self._finish_batch(plan, copier)
        return [None] * len(messages)

    def publish_within(self, connection: OutboxConnection, messages: Sequence[Outgoing]) -> None:
        """Insert the copies in the transaction of `connection`."""
        if not isinstance(transport := self.transport, SupportsTransactionalRead):
            raise self._create_capability_error(SupportsTransactionalRead, "publishing in a transaction")
        snapshot = self.registry.load_value(transport.read_value_within(connection, self.registry.key))
        copier = self._create_copier()
        plan = self._plan_copies(self._decode_messages(messages), snapshot, copier)
        for endpoint, batch in _split_by_endpoint(plan.copies, plan):
            endpoint.outbox.send_within(connection, batch)
        self._finish_batch(plan, copier)

    def list_body_copy_keys(self, key: str) -> list[str]:
        return [derive_body_key(key, queue_name) for queue_name in self.registry.snapshot.subscriptions]

    def setup(self) -> None:
        """Create the tables of an SQL store. A topic has no queue."""
        if (owner := self.key_store or self).driver.has_outbox:
            Endpoint.setup(owner)

    def close(self) -> None:
        self.unmatched.flush_count()
        for subscriber in list(self._subscribers.values()):
            _close_with_store(subscriber)
        super().close()
        if self.key_store:
            self.key_store.close()

    @cached_property
    def _fan_out(self) -> SupportsFanOut | None:
        return transport if isinstance(transport := self.transport, SupportsFanOut) else None

    def _get_store(self) -> Store:
        return (self.key_store or self).store

    def _create_copier(self) -> BodyCopier | None:
        return BodyCopier(self.body_storage) if self.body_storage else None

    def _decode_messages(self, messages: Sequence[Outgoing]) -> list[_Publication]:
        return [_Publication(self.codec.decode(message.payload), message) for message in messages]

    def _plan_copies(self, publications: list[_Publication], snapshot: Snapshot, copier: BodyCopier | None) -> _Plan:
        plan = _Plan([], {}, [])
        for frame, message in publications:
            header = frame.header
            names = [name for name, item in snapshot.subscriptions.items() if item.matches_name(header["type"])]
            if not names:
                plan.unmatched_names.append(header["type"])
            if "claim" in header and copier:
                run_blocking(copier.copy_body, header["claim"], names)
            for name in names:
                if not (endpoint := plan.endpoints.get(name)):
                    endpoint = plan.endpoints[name] = self._get_subscriber(name, snapshot.subscriptions[name])
                payload = message.payload
                if "claim" in header:
                    payload = self.codec.encode(create_subscriber_frame(frame, name))
                plan.copies.append(Copy(endpoint.spec, endpoint.create_outgoing(header, payload, message.delay)))
        return plan

    def _send_first_batch(self, copies: list[Copy], snapshot: Snapshot) -> tuple[FanOutResult, list[Copy]]:
        """Return the result, and the copies that remain to be sent."""
        if not self._fan_out or not copies or any(type(copy.message) is KeyedOutgoing for copy in copies):
            return FanOutResult.UNSUPPORTED, copies
        batch = next(split_into_batches(copies))
        result = self._fan_out.send_copies(batch, Precondition(self.registry.key, snapshot.revision))
        return result, copies[len(batch) :] if result is FanOutResult.SENT else copies

    def _send_separately(self, copies: list[Copy], plan: _Plan, *, is_partly_sent: bool) -> None:
        for endpoint, batch in _split_by_endpoint(copies, plan):
            try:
                endpoint.send_batch(batch)
            except TransportError as error:
                raise TransportError(error.reason, outcome_unknown=error.outcome_unknown or is_partly_sent) from None
            is_partly_sent = True

    def _finish_batch(self, plan: _Plan, copier: BodyCopier | None) -> None:
        if plan.unmatched_names:
            self.unmatched.record_publications(plan.unmatched_names)
        if copier and copier.has_bodies:
            run_blocking(copier.delete_unused)

    def _get_subscriber(self, queue_name: str, subscription: Subscription) -> Endpoint:
        key = queue_name, subscription
        if not (endpoint := self._subscribers.get(key)):
            options = self.settings.spec.options
            changes: dict[str, object] = {"auto_setup": options.auto_setup and subscription.auto_setup}
            if "queue_type" in type(options).model_fields:
                changes["queue_type"] = subscription.queue_type
            endpoint = self._create_endpoint(queue_name, _address_queue(self.settings, queue_name, **changes))
            if subscription.store_queue_name and subscription.keyed_queue_name:
                endpoint.key_store = self._open_store(subscription.store_queue_name)
                endpoint.stored_queue_name = subscription.keyed_queue_name
            endpoint = self._subscribers.setdefault(key, endpoint)
        return endpoint

    def _open_store(self, queue_name: str) -> Endpoint | None:
        """A Redis store prefixes its keys with its `queue_name`, so the configured one would differ by service."""
        if not (settings := self.store_settings):
            return None
        return self._create_endpoint(str(self.settings.store), _address_queue(settings, queue_name))


def _address_queue(settings: TransportSettings, queue_name: str, **changes: object) -> TransportSettings:
    options = settings.spec.options.model_copy(update={"queue_name": queue_name, **changes})
    return replace(settings, spec=replace(settings.spec, options=options, holds_failures=False))


def _split_by_endpoint(copies: list[Copy], plan: _Plan) -> Iterable[tuple[Endpoint, list[Outgoing]]]:
    """In order of `queue_name`, so that two transactions cannot lock keyed queues in opposite orders."""
    messages_by_queue = defaultdict(list)
    for spec, message in copies:
        messages_by_queue[spec.options.queue_name].append(message)
    for name in sorted(messages_by_queue):
        endpoint = plan.endpoints[name]
        for batch in split_by_queue(messages_by_queue[name], endpoint.driver.max_batch_size):
            yield endpoint, batch


def _close_with_store(endpoint: Endpoint) -> None:
    endpoint.close()
    if endpoint.key_store:
        endpoint.key_store.close()


def _create_endpoint(name: str, settings: TransportSettings) -> Endpoint:
    storage = BodyStorage(settings.claim_check, settings.spec.options.timeout) if settings.claim_check else None
    return Endpoint(name, settings.spec, settings.driver, settings.codec, storage)


def reuse_memory_endpoints(
    endpoints: Mapping[str, Endpoint], config: Config, create_endpoint: EndpointFactory
) -> EndpointFactory:
    """Wrap `create_endpoint`, because an in-memory queue exists only in the endpoint of its own transport."""

    def find_or_create_endpoint(name: str, settings: TransportSettings) -> Endpoint:
        for other_name in [] if settings.driver.durable else endpoints:
            if (other := config.transports[other_name]).subscriptions and is_same_queue(other, settings):
                return endpoints[other_name]
        return create_endpoint(name, settings)

    return find_or_create_endpoint


def create_topic_endpoints(
    config: Config, endpoints: Mapping[str, Endpoint], previous: Mapping[str, Endpoint]
) -> dict[str, TopicEndpoint]:
    """Return an endpoint for each topic, reusing the unchanged ones of `previous`. `endpoints` has the transports."""
    create_endpoint = reuse_memory_endpoints(endpoints, config, _create_endpoint)
    topics = {}
    for name in config.topics:
        topic, existing = TopicEndpoint(name, config, create_endpoint), previous.get(name)
        if (
            isinstance(existing, TopicEndpoint)
            and (existing.settings, existing.store_settings) == (topic.settings, topic.store_settings)
            and topic.driver.durable
        ):
            topic = existing
        topics[name] = topic
    return topics


def get_topic(endpoints: Mapping[str, Endpoint], name: str) -> TopicEndpoint:
    if not isinstance(topic := endpoints.get(name), TopicEndpoint):
        raise ConfigError(f"{name!r} is not under `topics` in the configuration")
    return topic
