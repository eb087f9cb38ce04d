"""Sends retry and failure copies in the background, in batches, until the broker confirms them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from stampbus.app.reloader import RuntimeReloader
from stampbus.concurrency.backoff import Backoff
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Outgoing
from stampbus.worker.attempt import Republish
from stampbus.worker.background_writer import BackgroundWriter


def send_now(republishes: Sequence[Republish]) -> None:
    """Send on the caller's thread, without retrying."""
    for endpoint, group in groupby(republishes, lambda republish: republish.endpoint):
        _send_to_endpoint(endpoint, group)


def _send_to_endpoint(endpoint: Endpoint, republishes: Iterable[Republish]) -> None:
    encode, max_delay = endpoint.codec.encode, endpoint.driver.max_delay
    messages = []
    for republish in republishes:
        header, message = republish.frame.header, Outgoing(encode(republish.frame), min(republish.delay, max_delay))
        # Without a keyed queue, the worker that receives the copy reports that as a failure.
        messages.append(
            endpoint.create_outgoing(header, *message) if "keys" in header and endpoint.keyed_queue else message
        )
    endpoint.send(messages)


class _RepublishRequest(NamedTuple):
    republish: Republish
    on_sent: Callable[[], None]


class Republisher:
    """Each destination has its own queue and thread, so one that is unavailable blocks no other."""

    def __init__(self, reloader: RuntimeReloader) -> None:
        self._reloader = reloader
        self._destinations: dict[str, BackgroundWriter[_RepublishRequest]] = {}
        self._lock = threading.Lock()

    @property
    def is_failing(self) -> bool:
        with self._lock:
            return any(destination.backoff for destination in self._destinations.values())

    def submit(self, republishes: Sequence[Republish], on_sent: Callable[[], None]) -> None:
        """Send them in order, and call `on_sent` when the last is confirmed."""
        if not republishes:
            return on_sent()
        first = republishes[0]
        with self._lock:
            if first.endpoint.name not in self._destinations:
                self._destinations[first.endpoint.name] = self._create_writer(first.endpoint)
        return self._destinations[first.endpoint.name].add_request(
            _RepublishRequest(first, lambda: self.submit(republishes[1:], on_sent))
        )

    def close(self) -> None:
        with self._lock:
            for destination in self._destinations.values():
                destination.close()

    def _create_writer(self, endpoint: Endpoint) -> BackgroundWriter[_RepublishRequest]:
        def send_batch(batch: list[_RepublishRequest]) -> None:
            nonlocal endpoint
            # Looked up again, since the password may have been rotated while the copies waited.
            endpoint = self._reloader.endpoints.get(endpoint.name, endpoint)
            _send_to_endpoint(endpoint, [request.republish for request in batch])

        return BackgroundWriter(
            f"stampbus-republish-{endpoint.name}",
            Backoff(f"republish messages to {endpoint.name!r}"),
            send_batch,
            on_written=lambda request: request.on_sent(),
        )
