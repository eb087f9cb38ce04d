import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from stampbus.transports import Delivery
from stampbus.worker.attempt import Attempt
from stampbus.worker.capacity import Capacity
from stampbus.worker.receiver import Receiver

_ISOLATION_CHECK_SECONDS = 0.05


class DeliveryQueue:
    """Gives the receivers' deliveries to the executors, earlier receivers first."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.receivers: Sequence[Receiver] = ()
        self._leases_flushed = threading.Event()

    def poll(self) -> tuple[Receiver, Attempt] | None:
        """Return the next attempt without blocking. The caller must release the capacity that is acquired for it."""
        capacity = self.capacity
        for receiver in self.receivers if capacity.is_accepting else ():
            if delivery := receiver.pop_delivery():
                if capacity.acquire():
                    return receiver, receiver.create_attempt(delivery)
                receiver.release([delivery])
                break
            if not receiver.is_empty:
                break
        return None

    def refund_attempt(self) -> None:
        """Call for a delivery that was requeued or released without an attempt."""
        if self.capacity.refund_attempt():
            self._notify_receivers()
            self.capacity.notify_executors()

    def replace_receivers(self, receivers: Sequence[Receiver]) -> None:
        previous_receivers, self.receivers = self.receivers, tuple(receivers)
        for receiver in set(previous_receivers) - set(receivers):
            receiver.retire()
        self.capacity.notify_executors(self.capacity.concurrency)

    def notify_leases_flushed(self) -> None:
        self._leases_flushed.set()

    @contextmanager
    def isolate_delivery(self, receiver: Receiver, delivery: Delivery) -> Iterator[bool]:
        """Wait until the worker holds no other message, so that a crash can be attributed to `delivery`.

        Yield False and release `delivery` if another delivery is running in isolation or the worker is stopping.
        """
        has_isolation_lock = self.capacity.begin_isolation()
        try:
            if has_isolation_lock and self._wait_until(lambda: self._holds_only(delivery)):
                yield True
                self._wait_until(lambda: receiver.holds_only(None))
            else:
                receiver.release([delivery])
                self.capacity.release()
                self.refund_attempt()
                yield False
        finally:
            if has_isolation_lock:
                self.capacity.end_isolation()
                self._notify_receivers()
                self.capacity.notify_executors()

    def _holds_only(self, delivery: Delivery) -> bool:
        return self.capacity.running_count == 1 and all(receiver.holds_only(delivery) for receiver in self.receivers)

    def _notify_receivers(self) -> None:
        for receiver in self.receivers:
            receiver.notify()

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        """Return False if the worker stops first."""
        self._notify_receivers()
        while not self.capacity.is_closed:
            self._leases_flushed.clear()
            if condition():
                return True
            self._leases_flushed.wait(_ISOLATION_CHECK_SECONDS)
        return False
