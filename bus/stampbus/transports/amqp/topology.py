"""Declares and inspects queues, exchanges and bindings."""

import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from pika import spec
from pika.channel import Channel as PikaChannel

from stampbus.errors import TransportError
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.reply import ChannelError

CLASSIC_ARGUMENTS = {"x-queue-type": "classic"}

# From 4.0 a quorum queue drops a message at its 20th requeue. A limit of -1 disables that, but 3.x compares the
# delivery count with -1, so the limit is one that is never reached.
QUORUM_ARGUMENTS = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}

# A passive declare reports a quorum queue as empty if its leader takes this long to answer.
_LEADER_TIMEOUT_SECONDS = 0.25
_MAX_COUNT_ATTEMPTS = 4

_ADVICE_BY_CODE = {
    spec.PRECONDITION_FAILED: (
        ". It exists with another type or other arguments: set `queue_type` to match, choose another `queue_name`, "
        "or set `auto_setup: false` to use it as it is"
    ),
    spec.ACCESS_REFUSED: ". Run `stampbus setup` as a user who may declare, and set `auto_setup: false`",
}


class Queue(NamedTuple):
    name: str
    arguments: Mapping[str, object]


class Exchange(NamedTuple):
    name: str
    exchange_type: str
    arguments: Mapping[str, object] | None = None


class Binding(NamedTuple):
    source: Exchange
    destination: Queue | Exchange
    routing_key: str = ""


Resource = Queue | Exchange | Binding


class QueueUnavailableError(ChannelError):
    """A classic queue exists, but its node is down."""


def declare_resources(broker: Broker, resources: Sequence[Resource], deadline: float) -> None:
    queues = [resource for resource in resources if isinstance(resource, Queue)]
    creates_quorum_queue = any(
        queue.arguments.get("x-queue-type") == "quorum" and not find_queue(broker, queue.name, deadline)
        for queue in queues
    )
    with _add_advice():
        for resource in resources:
            if isinstance(resource, Exchange):
                declare_exchange(broker, resource, deadline)
        for queue in queues:
            _declare_queue(broker, queue, deadline)
        if creates_quorum_queue:
            _persist_quorum_queue_names(broker, deadline)
        for resource in resources:
            if isinstance(resource, Binding):
                _declare_binding(broker, resource, deadline)


def declare_exchange(broker: Broker, exchange: Exchange, deadline: float) -> None:
    broker.call(
        PikaChannel.exchange_declare,
        deadline,
        exchange=exchange.name,
        exchange_type=exchange.exchange_type,
        durable=True,
        arguments=exchange.arguments,
    )


def find_missing_resource(broker: Broker, resources: Sequence[Resource], deadline: float) -> str | None:
    """Describe the first queue or exchange that does not exist. AMQP cannot query bindings."""
    for resource in resources:
        if isinstance(resource, Queue) and not find_queue(broker, resource.name, deadline):
            return f"queue {resource.name!r}"
        if isinstance(resource, Exchange) and not has_exchange(broker, resource.name, deadline):
            return f"exchange {resource.name!r}"
    return None


def find_queue(broker: Broker, name: str, deadline: float) -> spec.Queue.DeclareOk | None:
    """Return the queue's counts, or None if it does not exist."""
    try:
        for _ in range(_MAX_COUNT_ATTEMPTS):
            start_time = time.monotonic()
            counts: spec.Queue.DeclareOk = broker.call(PikaChannel.queue_declare, deadline, queue=name, passive=True)
            if counts.message_count or time.monotonic() - start_time < _LEADER_TIMEOUT_SECONDS:
                break
    except ChannelError as error:
        if error.code != spec.NOT_FOUND:
            raise
        if "NOT_FOUND - no queue" in error.reason:
            return None
        raise QueueUnavailableError(error.reason, error.code) from None
    return counts


def find_optional_queue(broker: Broker, name: str, deadline: float) -> spec.Queue.DeclareOk | None:
    """Like `find_queue`, but raise QueueUnavailableError after a third of `timeout`.

    From 4.2 the broker takes a minute to answer for a classic queue whose node is down.
    """
    broker.control.get_connection(deadline)
    deadline = min(deadline, time.monotonic() + broker.address.timeout / 3)
    try:
        return find_queue(broker, name, deadline)
    except TransportError as error:
        if time.monotonic() < deadline:
            raise
        raise QueueUnavailableError(f"{error.reason}. The node of the queue {name!r} may be down") from None


def count_ready_messages(broker: Broker, name: str, deadline: float) -> int:
    counts = find_queue(broker, name, deadline)
    return int(counts.message_count or 0) if counts else 0


def has_exchange(broker: Broker, name: str, deadline: float) -> bool:
    try:
        broker.call(PikaChannel.exchange_declare, deadline, exchange=name, passive=True)
    except ChannelError as error:
        if error.code != spec.NOT_FOUND:
            raise
        return False
    return True


def is_plain_classic_queue(broker: Broker, name: str, deadline: float) -> bool:
    """Return whether the existing queue `name` is known to be classic and to have no other arguments."""
    try:
        _declare_queue(broker, Queue(name, CLASSIC_ARGUMENTS), deadline)
    except ChannelError as error:
        if error.code not in (spec.PRECONDITION_FAILED, spec.ACCESS_REFUSED):
            raise
        return False
    return True


def _declare_queue(broker: Broker, queue: Queue, deadline: float) -> None:
    broker.call(PikaChannel.queue_declare, deadline, queue=queue.name, durable=True, arguments=dict(queue.arguments))


def _declare_binding(broker: Broker, binding: Binding, deadline: float) -> None:
    source, destination, routing_key = binding.source.name, binding.destination.name, binding.routing_key
    if isinstance(binding.destination, Queue):
        broker.call(PikaChannel.queue_bind, deadline, queue=destination, exchange=source, routing_key=routing_key)
    else:
        broker.call(
            PikaChannel.exchange_bind, deadline, destination=destination, source=source, routing_key=routing_key
        )


def _persist_quorum_queue_names(broker: Broker, deadline: float) -> None:
    """A node caches the name of its newest quorum queue, and loses that queue's log if it is killed meanwhile.

    Creating another quorum queue writes the cache to disk. That temporary queue expires by itself.
    """
    temporary_queue = Queue(f"stampbus.sync.{secrets.token_hex(8)}", {"x-queue-type": "quorum", "x-expires": 1000})
    try:
        _declare_queue(broker, temporary_queue, deadline)
    except ChannelError as error:
        # A user who may only browse declares a lock queue, which holds no messages worth keeping.
        if error.code != spec.ACCESS_REFUSED:
            raise


@contextmanager
def _add_advice() -> Iterator[None]:
    try:
        yield
    except ChannelError as error:
        raise ChannelError(error.reason + _ADVICE_BY_CODE.get(error.code, ""), error.code) from None
