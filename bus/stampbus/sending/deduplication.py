"""The state of a DeduplicateStamp's key, in two store entries.

`unique:` names the one message that is queued. A producer that finds it set drops its own message. A worker deletes it
before the handlers start, so an update that they may have missed is sent.

`unique-lock:` names the one message that has started. It is a lease, and a queued message waits until it is released.
"""

import time
from dataclasses import dataclass

from stampbus._internal.identifiers import compute_digest
from stampbus.concurrency.greenlet_bridge import raise_if_cancelled
from stampbus.errors import TransportError
from stampbus.transports import TransportOptions
from stampbus.transports.store import Store

_SENDING, _SENT = "sending:", "sent:"
_RUNNING, _RETRYING = "running:", "retrying:"
_POLL_SECONDS = 0.01


@dataclass(frozen=True, eq=False)
class UniqueKey:
    """The operations of the message `message_id` on `key`. None changes an entry that another message owns."""

    store: Store
    options: TransportOptions
    key: str
    message_id: str

    @property
    def lock_seconds(self) -> float:
        """Longer than the message's own lease, so that after a crash it resumes before its successor starts."""
        return 2 * self.options.redeliver_timeout + 5

    def reserve(self) -> str | None:
        """Return the id of the queued message that has the key, or None after reserving it for this one.

        A message that is still being sent may never arrive, so it is waited for. Its reservation expires after twice
        `timeout`, in case its producer has died.
        """
        timeout = self.options.timeout
        deadline = time.monotonic() + 3 * timeout
        while time.monotonic() < deadline:
            raise_if_cancelled()
            result = self.store.compare_and_set(self._get_name("unique"), "", _SENDING + self.message_id, 2 * timeout)
            if result.is_set:
                return None
            if result.value.startswith(_SENT):
                return result.value.removeprefix(_SENT)
            time.sleep(_POLL_SECONDS)
        raise TransportError(
            f"Timed out after {3 * timeout:g} s (3 x `timeout`) reserving the DeduplicateStamp key on the queue "
            f"{self.options.queue_name!r}. Nothing was sent."
        )

    def confirm(self, ttl: float) -> None:
        """Does nothing if a worker has started the message already."""
        self._transition("unique", (_SENDING,), _SENT, ttl)

    def release(self) -> None:
        self._transition("unique", (_SENT, _SENDING), "", 0)

    def mark_queued(self, ttl: float) -> None:
        """Reserve the key again for a retry, unless a successor has it."""
        self._transition("unique", ("",), _SENT, ttl)

    def acquire_lock(self) -> bool:
        return self._transition("unique-lock", ("", _RETRYING, _RUNNING), _RUNNING, self.lock_seconds)

    def renew_lock(self) -> None:
        self._transition("unique-lock", (_RUNNING,), _RUNNING, self.lock_seconds)

    def keep_lock_for_retry(self, delay: float) -> None:
        self._transition("unique-lock", (_RUNNING,), _RETRYING, delay + self.lock_seconds)

    def release_lock(self) -> None:
        self._transition("unique-lock", (_RUNNING, _RETRYING), "", 0)

    def _transition(self, entry: str, old_states: tuple[str, ...], new_state: str, ttl: float) -> bool:
        """Return False if `entry` is in none of `old_states`. The empty state is an absent entry."""
        old_values = [state and state + self.message_id for state in old_states]
        name, expected, new_value = self._get_name(entry), old_values[0], new_state and new_state + self.message_id
        while not (result := self.store.compare_and_set(name, expected, new_value, ttl)).is_set:
            if result.value not in old_values:
                return False
            expected = result.value
        return True

    def _get_name(self, entry: str) -> str:
        return f"{entry}:{self.options.queue_name}:{compute_digest(self.key)}"
