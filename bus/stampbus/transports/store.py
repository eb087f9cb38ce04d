"""The key-value store that workers share. Unique keys, rate limits and schedules use its atomic compare-and-set."""

from typing import NamedTuple, Protocol

PERMANENT_TTL = 100 * 365 * 86_400
"""The `ttl` of a value that must not expire, such as a topic's subscriptions."""


class CompareAndSetResult(NamedTuple):
    is_set: bool
    value: str
    """The key's value after the call, or "" if the key is absent."""
    now: float
    """The Unix time on the store's clock, the only clock that all workers share."""


class Store(Protocol):
    def compare_and_set(self, key: str, expected: str, new: str, ttl: float) -> CompareAndSetResult:
        """If the value of `key` is `expected`, set it to `new` for `ttl` seconds. The value "" means absent."""


def read_value(store: Store, key: str) -> CompareAndSetResult:
    return store.compare_and_set(key, "", "", 0)
