import fcntl
import os


class SharedAttemptLimit:
    """The attempts that several processes may still start, as a counter in a file that each has open."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def add_attempts(self, count: int) -> int:
        """Return the previous value. The counter stays at or above 0. The lock excludes processes, but not threads."""
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
        try:
            previous_count = self.read_remaining_count()
            os.pwrite(self._descriptor, min(max(0, previous_count + count), 1 << 63).to_bytes(8), 0)
            return previous_count
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def read_remaining_count(self) -> int:
        return int.from_bytes(os.pread(self._descriptor, 8, 0))
