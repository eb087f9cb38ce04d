"""Applies the error policy to keyed messages, which are retried in place, and whose failure may block their key."""

from collections.abc import Sequence

from stampbus.errors import ConfigError, DecodeError, StampbusError
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.keys import compute_key_digests
from stampbus.transports import Delivery, Outgoing, split_into_batches
from stampbus.transports.keyed.base import KeyedDelivery, KeyedQueue
from stampbus.worker.attempt import Attempt, Republish


class NotInKeyedQueueError(StampbusError):
    """The message has keys, but another program wrote it to the plain queue. This is not a failed attempt."""


def verify_queue(attempt: Attempt) -> None:
    """Call for a message with keys. Raise NotInKeyedQueueError if it must move to the keyed queue before it runs."""
    if not isinstance(attempt.delivery, KeyedDelivery) and compute_key_digests(attempt.frame.header):
        try:
            attempt.endpoint.require_keyed_queue()
        except ConfigError as error:
            attempt.decode_error = DecodeError(str(error))
        else:
            raise NotInKeyedQueueError


def record_outcome(endpoint: Endpoint, delivery: Delivery, republishes: Sequence[Republish]) -> Sequence[Republish]:
    """Note in a keyed `delivery` how to complete it, and return the copies that must be sent before that."""
    if not isinstance(delivery, KeyedDelivery):
        return republishes
    try:
        header = endpoint.codec.decode(delivery.payload).header
    except DecodeError:
        return republishes
    copies, delivery.replacement, delivery.blocks_key = [], None, False
    for republish in republishes:
        next_header = republish.frame.header
        is_own_copy = next_header["id"] == header.get("id") and "deferred" not in next_header
        if is_own_copy and republish.endpoint.name == endpoint.name:
            delivery.replacement = Outgoing(endpoint.codec.encode(republish.frame), republish.delay)
            continue
        is_blocking = "ordering" in header.get("keys", ()) and endpoint.spec.options.on_ordered_failure == "block"
        if is_own_copy and republish.is_failure and is_blocking:
            # The failure takes over the lease. Retrying or removing it ends the lease, even before it is blocked.
            next_header["failure"]["key_lease"] = delivery.receipt
            delivery.blocks_key = True
        copies.append(republish)
    return copies


def complete_deliveries(queue: KeyedQueue, deliveries: Sequence[KeyedDelivery]) -> None:
    if leases := [delivery.receipt for delivery in deliveries if not (delivery.replacement or delivery.blocks_key)]:
        queue.settle(leases)
    if len(leases) == len(deliveries):
        return
    if leases := [delivery.receipt for delivery in deliveries if delivery.blocks_key]:
        queue.block(leases)
    for batch in split_into_batches(delivery for delivery in deliveries if delivery.replacement):
        queue.requeue([(delivery.receipt, delivery.replacement) for delivery in batch if delivery.replacement])
