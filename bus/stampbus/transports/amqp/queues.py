"""The queues that hold one transport's messages.

A work queue has the transport's `queue_name`. So does a classic failure queue. A queue's type cannot change, so a
replicated failure queue is `<queue_name>.quorum`, and both are read.
"""

import logging
import time

from pika import spec

from stampbus.transports.amqp.options import AmqpOptions
from stampbus.transports.amqp.pool import Broker
from stampbus.transports.amqp.reply import ChannelError
from stampbus.transports.amqp.topology import (
    CLASSIC_ARGUMENTS,
    QUORUM_ARGUMENTS,
    Binding,
    Exchange,
    Queue,
    QueueUnavailableError,
    Resource,
    declare_resources,
    find_optional_queue,
    find_queue,
    is_plain_classic_queue,
)
from stampbus.transports.base import SYMFONY_LAYOUT, TransportSpec

logger = logging.getLogger(__name__)

# By default the broker requeues a message after 30 minutes, although its handler is running. This is about 24 days.
# From 4.3.2 the broker rejects the argument for a classic queue.
_CONSUMER_TIMEOUT_ARGUMENTS = {"x-consumer-timeout": 2**31 - 1}

# The broker logs an error for each passive declare of a missing queue.
_RECHECK_INTERVAL_SECONDS = 30


class TransportQueues:
    def __init__(self, broker: Broker, transport_spec: TransportSpec[AmqpOptions]) -> None:
        self._broker = broker
        self._spec = transport_spec
        self._name = transport_spec.options.queue_name
        self._is_symfony = transport_spec.layout == SYMFONY_LAYOUT
        has_two_queues = transport_spec.holds_failures and not self._is_symfony
        self.quorum_failure_queue_name = f"{self._name}.quorum" if has_two_queues else None
        self._target_name: str | None = None
        self._absent_name: str | None = None
        self._recheck_time = 0.0

    def get_target_name(self, deadline: float) -> str:
        """Return the queue that receives new messages. With `auto_setup`, the first call declares it."""
        return self._target_name or self.refresh_target(deadline)

    def refresh_target(self, deadline: float) -> str:
        if self._spec.options.auto_setup:
            return self.declare_target(deadline)
        quorum_name = self.quorum_failure_queue_name
        self._target_name = (
            quorum_name if quorum_name and find_queue(self._broker, quorum_name, deadline) else self._name
        )
        return self._target_name

    def declare_target(self, deadline: float) -> str:
        self._target_name = self._declare_quorum_failure_queue(deadline) or self._declare_named_queue(deadline)
        self._recheck_time = 0
        return self._target_name

    def count_messages(self, deadline: float, *, use_cache: bool = False) -> dict[str, int]:
        """Return the ready count of each queue that exists, the older queue first.

        With `use_cache`, a queue that was recently absent while the other one existed is not looked up.
        """
        skipped_name = self._absent_name if use_cache and time.monotonic() < self._recheck_time else None
        if skipped_name is None:
            self._recheck_time = 0
        quorum_name = self.quorum_failure_queue_name
        counts = {}
        is_name_optional = False
        if quorum_name and quorum_name != skipped_name:
            counts[quorum_name] = find_queue(self._broker, quorum_name, deadline)
            options = self._spec.options
            is_name_optional = bool(counts[quorum_name]) or (options.auto_setup and options.queue_type != "classic")
        if self._name != skipped_name:
            counts = {self._name: self._find_named_queue(is_name_optional, deadline), **counts}
        absent_names = [name for name, found in counts.items() if not found]
        if len(counts) == 2 and len(absent_names) == 1:
            self._absent_name, self._recheck_time = absent_names[0], time.monotonic() + _RECHECK_INTERVAL_SECONDS
        return {name: int(found.message_count or 0) for name, found in counts.items() if found}

    def _find_named_queue(self, is_optional: bool, deadline: float) -> spec.Queue.DeclareOk | None:
        if not is_optional:
            return find_queue(self._broker, self._name, deadline)
        try:
            return find_optional_queue(self._broker, self._name, deadline)
        except QueueUnavailableError as error:
            logger.warning("Failures in the classic queue %r are left out: %s", self._name, error.reason)
            return None

    def _declare_named_queue(self, deadline: float) -> str:
        queue = Queue(self._name, self._get_arguments())
        accepts_any_arguments = self._spec.holds_failures or not self._spec.options.auto_setup
        is_kept = accepts_any_arguments and find_queue(self._broker, self._name, deadline)
        resources: list[Resource] = [] if is_kept else [queue]
        if self._is_symfony:
            exchange = Exchange(self._name, "fanout")
            resources += [exchange, Binding(exchange, queue)]
        declare_resources(self._broker, resources, deadline)
        return self._name

    def _get_arguments(self) -> dict[str, object]:
        queue_type = self._spec.options.queue_type
        if self._is_symfony:
            return dict(QUORUM_ARGUMENTS) if queue_type == "quorum" else {}
        if queue_type == "classic" or self._spec.holds_failures:
            return dict(CLASSIC_ARGUMENTS)
        return QUORUM_ARGUMENTS | _CONSUMER_TIMEOUT_ARGUMENTS

    def _declare_quorum_failure_queue(self, deadline: float) -> str | None:
        """Return None if failures belong in the queue with the transport's own name."""
        name = self.quorum_failure_queue_name
        if name is None or self._spec.options.queue_type == "classic":
            return None
        if find_queue(self._broker, name, deadline):
            return name
        if self._is_user_declared(deadline):
            return None
        try:
            declare_resources(self._broker, [Queue(name, QUORUM_ARGUMENTS | _CONSUMER_TIMEOUT_ARGUMENTS)], deadline)
        except ChannelError as error:
            if error.code != spec.ACCESS_REFUSED:
                raise
            logger.warning("Failures go to the unreplicated queue %r: %s", self._name, error.reason)
            return None
        return name

    def _is_user_declared(self, deadline: float) -> bool:
        try:
            exists = find_optional_queue(self._broker, self._name, deadline)
        except QueueUnavailableError:
            return False
        return bool(exists) and not is_plain_classic_queue(self._broker, self._name, deadline)
