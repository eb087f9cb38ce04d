"""Presents a transport's plain queue and its keyed queue to a receiver as one."""

import threading
import time
from collections.abc import Sequence

from stampbus.concurrency.backoff import Backoff
from stampbus.errors import TransportError
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Delivery, SupportsLeaseRenewal, SupportsPause
from stampbus.transports.capabilities import has_blocking_fetch
from stampbus.transports.keyed.base import KeyedDelivery
from stampbus.worker.key_outcomes import complete_deliveries
from stampbus.worker.store_probe import StoreProbe

_UNUSED_POLL_SECONDS = 0.25
"""The minimum interval between polls of a keyed queue that has had no message."""
_POLL_SECONDS = 0.05
_PLAIN_POLL_SECONDS = 0.02
"""The interval between polls of an empty plain queue, while keyed messages are being handled."""


class KeyedSource:
    """Fetches alternate between the two queues. Only the plain one can block, so the keyed one is polled.

    Completing a keyed delivery admits its successor. So while the worker holds one, a fetch waits for that instead.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._transport, self._keyed_queue = endpoint.transport, endpoint.keyed_queue
        self._can_transport_block = has_blocking_fetch(self._transport)
        self._backoff = Backoff(f"fetch keyed messages from {endpoint.name!r}")
        self._store_probe = None
        if endpoint.key_store and self._keyed_queue:
            store_label = f"{endpoint.key_store.name!r}, the store of {endpoint.name!r}"
            self._store_probe = StoreProbe(self._keyed_queue, store_label, _UNUSED_POLL_SECONDS)
        self._held: set[Delivery] = set()
        self._completed = threading.Event()
        self._has_seen_keys = self._is_plain_turn = False
        self._keyed_poll_at = self._plain_poll_at = 0.0

    @property
    def is_handling_keys(self) -> bool:
        return (bool(self._held) or self._completed.is_set()) and not self._backoff

    @property
    def has_blocking_fetch(self) -> bool:
        return self._can_transport_block or self.is_handling_keys

    def fetch(self, limit: int, wait: float) -> list[Delivery]:
        if not self._is_plain_turn and (deliveries := self._fetch_keyed(limit)):
            return deliveries
        self._is_plain_turn = False
        if self.is_handling_keys:
            if deliveries := self._poll_plain(limit) or self._fetch_keyed(limit):
                return deliveries
            self._completed.wait(min(wait, _POLL_SECONDS))
            return self._fetch_keyed(limit)
        deliveries = self._transport.fetch(limit, min(wait, 2 * _POLL_SECONDS) if self._has_seen_keys else wait)
        if not deliveries and not self._backoff:
            self._keyed_poll_at = 0  # A notification of a keyed message may have ended the wait.
        return deliveries

    def settle(self, deliveries: Sequence[Delivery]) -> None:
        plain, keyed = self._partition(deliveries)
        if plain:
            self._transport.settle(plain)
        if keyed and self._keyed_queue:
            complete_deliveries(self._keyed_queue, keyed)
            self._record_completion(keyed)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        plain, keyed = self._partition(deliveries)
        if plain:
            self._transport.release(plain)
        if keyed and self._keyed_queue:
            self._keyed_queue.release([delivery.receipt for delivery in keyed])
            self._record_completion(keyed)

    def renew(self, deliveries: Sequence[Delivery]) -> None:
        plain, keyed = self._partition(deliveries)
        if plain and isinstance(self._transport, SupportsLeaseRenewal):
            self._transport.renew(plain)
        if keyed and self._keyed_queue:
            self._keyed_queue.renew([delivery.receipt for delivery in keyed])

    def pause(self) -> None:
        if isinstance(self._transport, SupportsPause):
            self._transport.pause()

    def _poll_plain(self, limit: int) -> list[Delivery]:
        if time.monotonic() < self._plain_poll_at:
            return []
        if not (deliveries := self._transport.fetch(limit, 0)):
            self._plain_poll_at = time.monotonic() + _PLAIN_POLL_SECONDS
        return deliveries

    def _fetch_keyed(self, limit: int) -> list[Delivery]:
        """An error is only logged, since the keyed queue may be on another server than the plain one."""
        started_at = time.monotonic()
        is_due = started_at >= self._keyed_poll_at or (self._completed.is_set() and not self._backoff)
        if not is_due or not self._keyed_queue:
            return []
        if self._store_probe and not self._store_probe.has_found_messages():
            return []
        self._completed.clear()
        try:
            deliveries: list[Delivery] = [*self._keyed_queue.fetch(limit)]
        except TransportError as error:
            elapsed_seconds = time.monotonic() - started_at
            deliveries = self._transport.fetch(limit, 0)  # This raises instead if the whole broker is unavailable.
            # The plain queue gets at least half of the time while polls time out.
            self._keyed_poll_at = time.monotonic() + max(self._backoff.record_failure(error), elapsed_seconds)
            return deliveries
        self._backoff.reset()
        if deliveries:
            self._held.update(deliveries)
            self._has_seen_keys = self._is_plain_turn = True
        interval = _POLL_SECONDS if self._has_seen_keys else _UNUSED_POLL_SECONDS
        self._keyed_poll_at = 0 if len(deliveries) == limit else time.monotonic() + interval
        return deliveries

    def _partition(self, deliveries: Sequence[Delivery]) -> tuple[Sequence[Delivery], list[KeyedDelivery]]:
        if not self._has_seen_keys:
            return deliveries, []
        keyed = [delivery for delivery in deliveries if isinstance(delivery, KeyedDelivery)]
        return [delivery for delivery in deliveries if not isinstance(delivery, KeyedDelivery)], keyed

    def _record_completion(self, deliveries: Sequence[KeyedDelivery]) -> None:
        self._completed.set()
        self._held.difference_update(deliveries)
