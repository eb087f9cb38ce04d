"""A transport's rate limit, shared by all its workers."""

import math
import random
from contextlib import suppress

from stampbus.app.runtime import Runtime
from stampbus.config.models import RateLimitConfig
from stampbus.errors import TransportError
from stampbus.transports.store import CompareAndSetResult, Store, read_value

_BURST_SECONDS = 0.1
"""Unused tokens accumulate for this long, so that a worker that is late can still acquire them."""


class RateLimiter:
    """The store holds the time at which the next message may start."""

    def __init__(self, config: RateLimitConfig, store: Store, queue_name: str) -> None:
        self._token_interval = config.interval / config.limit
        self._store = store
        self._key = f"rate:{queue_name}:{config.limit}/{config.interval:g}"

    def get_available_tokens(self) -> tuple[int, float]:
        """Return the token count and, if that is 0, the seconds to wait."""
        stored = read_value(self._store, self._key)
        next_start, token_count = self._compute_tokens(stored)
        # The jitter keeps the workers from all competing for the same token.
        return token_count, 0 if token_count else next_start - stored.now + random.uniform(0, _BURST_SECONDS / 2)

    def acquire_tokens(self, max_count: int) -> int:
        """Return the number acquired. Another worker may have acquired some since `get_available_tokens`."""
        stored = read_value(self._store, self._key)
        while True:
            next_start, available_count = self._compute_tokens(stored)
            if not (token_count := min(max_count, available_count)):
                return 0
            stored = self._set_next_start(stored, next_start + token_count * self._token_interval)
            if stored.is_set:
                return token_count

    def refund_tokens(self, token_count: int) -> None:
        """For messages that were released before they started. Under a daily limit, a lost token would cost a day."""
        with suppress(TransportError):
            stored = read_value(self._store, self._key)
            while stored.value:
                stored = self._set_next_start(stored, float(stored.value) - token_count * self._token_interval)
                if stored.is_set:
                    return

    def _set_next_start(self, stored: CompareAndSetResult, next_start: float) -> CompareAndSetResult:
        return self._store.compare_and_set(
            self._key, stored.value, repr(next_start), max(0, next_start - stored.now) + 1
        )

    def _compute_tokens(self, stored: CompareAndSetResult) -> tuple[float, int]:
        """Return the time of the next token, and the number of available tokens."""
        next_start = max(float(stored.value or stored.now), stored.now - _BURST_SECONDS)
        return next_start, max(0, math.floor((stored.now - next_start) / self._token_interval) + 1)


def create_rate_limiter(transport_name: str, runtime: Runtime) -> RateLimiter | None:
    """A limiter has no state of its own, so a changed limit applies from the next call."""
    settings = runtime.config.transports[transport_name]
    if not settings.rate_limit or not settings.store:
        return None
    return RateLimiter(settings.rate_limit, runtime.endpoints[settings.store].store, settings.spec.options.queue_name)
