"""The RabbitMQ transport."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial

from pika import spec

from stampbus.errors import ConfigError, TransportError
from stampbus.transports.amqp import delays
from stampbus.transports.amqp.address import Address
from stampbus.transports.amqp.browse_lock import get_lock_queue
from stampbus.transports.amqp.browser import QueueKind, browse_queues
from stampbus.transports.amqp.consumer import Consumer
from stampbus.transports.amqp.crash_markers import CrashMarkers
from stampbus.transports.amqp.message_format import MessageFormat, Publication, Route, SymfonyMessageFormat
from stampbus.transports.amqp.options import AmqpOptions
from stampbus.transports.amqp.pool import BROKERS, LazyConnection
from stampbus.transports.amqp.publisher import publish_batch, publish_copies
from stampbus.transports.amqp.queues import TransportQueues
from stampbus.transports.amqp.reply import ChannelError
from stampbus.transports.amqp.topology import declare_resources, find_optional_queue, is_plain_classic_queue
from stampbus.transports.base import SYMFONY_LAYOUT, Delivery, Depth, Outgoing, TransportSpec
from stampbus.transports.capabilities import Browser
from stampbus.transports.fan_out import Copy, FanOutResult, Precondition

logger = logging.getLogger(__name__)

_UNROUTED_DELAY_QUEUES = {delays.PARKED_QUEUE_NAME: QueueKind.CLASSIC, delays.ORPHANED_QUEUE_NAME: QueueKind.QUORUM}


class _Session:
    """A transport's state in one process."""

    def __init__(self, transport_spec: TransportSpec[AmqpOptions]) -> None:
        self.pid = os.getpid()
        self.broker = BROKERS.acquire(Address.from_spec(transport_spec))
        self.queues = TransportQueues(self.broker, transport_spec)
        # The connection is the lease, and the broker closes it after two to three missed heartbeat intervals.
        heartbeat = min(max(1, int(transport_spec.options.redeliver_timeout / 3)), 2**16 - 1)
        self.consumer_connection = LazyConnection(self.broker.address, heartbeat)
        self.consumer: Consumer | None = None
        self.crash_markers = CrashMarkers(self.broker, lambda: self.consumer)
        self._delay_chains: dict[str, delays.DelayChain] = {}

    def get_delay_chain(self, queue_name: str) -> delays.DelayChain:
        if queue_name not in self._delay_chains:
            self._delay_chains[queue_name] = delays.DelayChain(self.broker, queue_name)
        return self._delay_chains[queue_name]

    def close(self) -> None:
        self.crash_markers.close()
        if self.consumer:
            self.consumer.pause()
        self.consumer_connection.close()
        BROKERS.release(self.broker)


class AmqpTransport:
    has_blocking_fetch = True

    def __init__(self, transport_spec: TransportSpec[AmqpOptions]) -> None:
        options = transport_spec.options
        if transport_spec.dsn.scheme != "amqps" and (options.cacert or options.cert):
            raise ConfigError("`cacert` and `cert` need an amqps:// DSN: amqp:// is not encrypted")
        self._spec = transport_spec
        self._auto_setup = options.auto_setup
        self._is_symfony = transport_spec.layout == SYMFONY_LAYOUT
        self._format = SymfonyMessageFormat() if self._is_symfony else MessageFormat()
        self._session: _Session | None = None

    @property
    def crash_markers(self) -> CrashMarkers:
        return self._get_session().crash_markers

    def setup(self) -> None:
        session = self._get_session()
        # Setup declares some thirty queues, so `timeout` applies to each request.
        deadline = math.inf
        queue_name = session.queues.declare_target(deadline)
        if self._spec.holds_failures:
            declare_resources(session.broker, [get_lock_queue(self._spec.options.queue_name)], deadline)
        else:
            session.get_delay_chain(queue_name).declare(delays.LEVEL_COUNT, deadline)
            self._recover_delayed_messages(session, queue_name)

    def send(self, messages: Sequence[Outgoing]) -> list[None]:
        if not messages:
            return []
        session = self._get_session()
        deadline = session.broker.get_deadline()
        level_count = max((delays.count_levels(message.delay) for message in messages if message.delay > 0), default=0)
        queue_name = session.queues.get_target_name(deadline)
        if level_count and not session.get_delay_chain(queue_name).is_ready(level_count, deadline):
            queue_name = self._refresh_topology(session, level_count, deadline)
        get_route = session.get_delay_chain(queue_name).get_route
        publications = [
            self._format.encode_message(
                message.payload, queue_name, get_route(message.delay) if message.delay > 0 else None
            )
            for message in messages
        ]

        def repair(unrouted: Sequence[Publication]) -> list[Publication]:
            old_route, new_route = (
                Route("", queue_name),
                Route("", self._refresh_topology(session, level_count, deadline)),
            )
            return [item._replace(route=new_route) if item.route == old_route else item for item in unrouted]

        publish_batch(session.broker, publications, deadline, repair=repair)
        return [None] * len(messages)

    def send_copies(self, copies: Sequence[Copy], precondition: Precondition) -> FanOutResult:
        if any(copy.message.delay > 0 for copy in copies):
            return FanOutResult.UNSUPPORTED  # Each queue has its own delay queues.
        broker = self._get_session().broker
        deadline = broker.get_deadline()
        specs = {copy.spec.options.queue_name: copy.spec for copy in copies}

        def repair(unrouted: Sequence[Publication]) -> Sequence[Publication]:
            for queue_name in {publication.route.routing_key for publication in unrouted}:
                TransportQueues(broker, specs[queue_name]).refresh_target(deadline)
            return unrouted

        publications = [self._format.encode_message(copy.payload, copy.spec.options.queue_name) for copy in copies]
        publish_batch(broker, publications, deadline, repair=repair)
        return FanOutResult.SENT

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        session = self._get_session()
        if session.consumer is None or not session.consumer.is_open:
            session.consumer = self._open_consumer(session)
        try:
            return session.consumer.fetch(limit, wait)
        except ChannelError as error:
            if error.code != spec.NOT_FOUND:
                raise
            if not self._auto_setup:
                raise TransportError(f"{error.reason}. Run `stampbus setup`") from None
            return []

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        if consumer := self._find_consumer():
            consumer.settle(deliveries)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        """The I/O thread's heartbeats renew the leases."""

    def release(self, deliveries: Sequence[Delivery]) -> None:
        if deliveries and (consumer := self._find_consumer()):
            consumer.release(deliveries)

    def pause(self) -> None:
        if consumer := self._find_consumer():
            consumer.pause()

    def depth(self) -> Depth:
        session = self._get_session()
        return Depth(sum(session.queues.count_messages(session.broker.get_deadline(), use_cache=True).values()))

    def browse(self) -> AbstractContextManager[Browser]:
        session = self._get_session()
        deadline = session.broker.get_deadline()
        kinds = {
            name: self._get_queue_kind(session, name, deadline) for name in session.queues.count_messages(deadline)
        }
        return browse_queues(session.broker, self._spec.options.queue_name, kinds, self._format)

    def close(self) -> None:
        with BROKERS.lock:
            session, self._session = self._find_session(), None
        if session:
            session.close()

    def _find_session(self) -> _Session | None:
        session = self._session
        return session if session and session.pid == os.getpid() else None

    def _get_session(self) -> _Session:
        if session := self._find_session():
            return session
        with BROKERS.lock:
            self._session = self._find_session() or _Session(self._spec)
            return self._session

    def _find_consumer(self) -> Consumer | None:
        session = self._find_session()
        return session.consumer if session else None

    def _refresh_topology(self, session: _Session, level_count: int, deadline: float) -> str:
        """Declare the queue and `level_count` delay levels, or without `auto_setup` verify them. Return its name."""
        queue_name = session.queues.refresh_target(deadline)
        if level_count:
            chain = session.get_delay_chain(queue_name)
            (chain.declare if self._auto_setup else chain.verify)(level_count, deadline)
        return queue_name

    def _get_queue_kind(self, session: _Session, queue_name: str, deadline: float) -> QueueKind:
        if not self._spec.holds_failures:
            return QueueKind.WORK
        if queue_name == session.queues.quorum_failure_queue_name:
            return QueueKind.QUORUM
        if not is_plain_classic_queue(session.broker, queue_name, deadline):
            return QueueKind.UNKNOWN
        return QueueKind.SHARED_CLASSIC if self._is_symfony else QueueKind.CLASSIC

    def _open_consumer(self, session: _Session) -> Consumer:
        broker = session.broker
        if session.consumer and session.consumer.is_stale:
            queue_name = session.queues.get_target_name(broker.get_deadline())
        else:
            queue_name = session.queues.refresh_target(broker.get_deadline())
            if self._auto_setup:
                self._recover_delayed_messages(session, queue_name)
        deadline = broker.get_deadline()
        connection = session.consumer_connection.get_connection(deadline)
        republish = partial(publish_copies, broker, self._format, queue_name)
        consumer = Consumer(connection, queue_name, self._format, self._spec.options.timeout, republish)
        consumer.open(deadline)
        return consumer

    def _recover_delayed_messages(self, session: _Session, queue_name: str) -> None:
        """Move the due messages that had no route to `queue_name` into that queue."""
        broker, chain = session.broker, session.get_delay_chain(queue_name)
        for source_name, kind in _UNROUTED_DELAY_QUEUES.items():
            try:
                if source_name == delays.PARKED_QUEUE_NAME and not chain.bind_version_1(broker.get_deadline()):
                    continue
                counts = find_optional_queue(broker, source_name, broker.get_deadline())
                if not counts or not counts.message_count:
                    continue
                with browse_queues(broker, source_name, {source_name: kind}, self._format) as browser:
                    for page in browser.pages():
                        if own := [stored for stored in page if chain.digest in stored.receipt.method.routing_key]:
                            publish_copies(broker, self._format, queue_name, [stored.payload for stored in own])
                            browser.remove(own)
            except TransportError as error:
                logger.warning("Delayed messages for %r may be left in %r: %s", queue_name, source_name, error)
