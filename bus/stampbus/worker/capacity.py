import math
import threading

from stampbus.worker.process.shared_limit import SharedAttemptLimit


class Capacity:
    """Decides whether an attempt may start, and blocks the executors that have none.

    Other classes read the public fields without the lock, to size and time their fetches. Only `acquire` admits.
    """

    def __init__(
        self, concurrency: int, attempt_limit: int | None, shared_limit: SharedAttemptLimit | None = None
    ) -> None:
        self.concurrency = concurrency
        self.is_closed = False

        self._count_lock = threading.Lock()
        self.remaining_count: float = attempt_limit or math.inf
        self._shared_limit = shared_limit
        self.running_count = 0
        self.started_count = 0
        self.is_isolating = False

        self._notified = threading.Condition(threading.Lock())
        self.idle_count = 0
        self.notification_count = 0

    @property
    def is_accepting(self) -> bool:
        return not self.is_closed and not self.is_isolating and self.remaining_count > 0

    def close(self) -> None:
        """Acquires no lock, so a signal handler can call it. The caller arranges for `notify_executors`."""
        self.is_closed = True

    def acquire(self) -> bool:
        """Count an attempt as running, or return False if none may start."""
        with self._count_lock:
            if self.is_closed or self.is_isolating or self.remaining_count <= 0:
                return False
            if self._shared_limit and not self._shared_limit.add_attempts(-1):
                self.remaining_count = 0
                return False
            self.remaining_count -= 1
            self.running_count += 1
            self.started_count += 1
            return True

    def acquire_for_batch(self) -> None:
        """Count a batch as running. Its messages were admitted one by one, so it is never rejected."""
        with self._count_lock:
            self.running_count += 1

    def release(self) -> None:
        with self._count_lock:
            self.running_count -= 1

    def refund_attempt(self) -> bool:
        """Exclude an admitted delivery from `attempt_limit`. Return whether the limit had been reached."""
        with self._count_lock:
            if self._shared_limit:
                self._shared_limit.add_attempts(1)
            self.remaining_count += 1
            return self.remaining_count == 1

    def begin_isolation(self) -> bool:
        """Reject further attempts. Return False if another executor is isolating a message."""
        with self._count_lock:
            was_isolating, self.is_isolating = self.is_isolating, True
            return not was_isolating

    def end_isolation(self) -> None:
        with self._count_lock:
            self.is_isolating = False

    def wait_for_notification(self, known_count: int, timeout: float | None) -> None:
        """Return at once if `notification_count` has changed since the caller read `known_count` from it."""
        with self._notified:
            if self.notification_count == known_count:
                self.idle_count += 1
                try:
                    self._notified.wait(timeout)
                finally:
                    self.idle_count -= 1

    def notify_executors(self, executor_count: int = 1) -> None:
        with self._notified:
            self.notification_count += 1
            self._notified.notify(executor_count)
