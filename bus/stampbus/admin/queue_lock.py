"""Mutual exclusion between the commands that copy and then remove a queue's messages."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from stampbus._internal.identifiers import compute_digest, generate_id
from stampbus.errors import TransportError
from stampbus.sending.endpoint import Endpoint

_TTL_SECONDS = 5
_RENEW_INTERVAL_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.05


@contextmanager
def lock_queue(endpoint: Endpoint) -> Iterator[Callable[[], None]]:
    """Hold a lock in the transport's store, which expires `_TTL_SECONDS` after its owner dies.

    Yields a function to call before each change. It raises TransportError if the lock has expired.
    A transport without a store must make `browse` exclusive itself, as RabbitMQ's does.
    """
    if not endpoint.driver.has_store:
        yield lambda: None
        return
    lock = _QueueLock(endpoint)
    try:
        lock.acquire()
        yield lock.renew
    finally:
        lock.release()


class _QueueLock:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._key = f"lock:{compute_digest(endpoint.spec.options.queue_name)}"
        self._token = generate_id()
        self._released = threading.Event()
        self._renew_thread = threading.Thread(target=self._renew_until_released, name="stampbus-lock", daemon=True)

    def acquire(self) -> None:
        timeout = max(self._endpoint.spec.options.timeout, 2 * _TTL_SECONDS)
        deadline = time.monotonic() + timeout
        while self._compare_and_set("", self._token) != self._token:
            if time.monotonic() > deadline:
                raise TransportError(
                    f"Timed out after {timeout:g} s waiting for another command that is retrying, removing or moving "
                    f"messages of {self._endpoint.name!r}. Try again when it has finished"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
        self._renew_thread.start()

    def renew(self) -> None:
        if self._compare_and_set(self._token, self._token) != self._token:
            raise TransportError(
                f"The lock on {self._endpoint.name!r} expired, because it was not renewed for {_TTL_SECONDS} s. "
                "No message was lost. Run the command again"
            )

    def release(self) -> None:
        self._released.set()
        if self._renew_thread.is_alive():
            self._renew_thread.join()
            with suppress(TransportError):
                self._compare_and_set(self._token, "")

    def _renew_until_released(self) -> None:
        while not self._released.wait(_RENEW_INTERVAL_SECONDS):
            with suppress(TransportError):  # The owner's next `renew` reports it.
                self.renew()

    def _compare_and_set(self, expected: str, new: str) -> str:
        """Return the key's value after the operation."""
        return self._endpoint.store.compare_and_set(self._key, expected, new, _TTL_SECONDS).value
