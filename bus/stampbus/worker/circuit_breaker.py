"""Pauses a transport whose attempts mostly fail. A listener of the worker's events."""

import enum
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from stampbus.config.models import CircuitBreakerConfig
from stampbus.events import EventDispatcher, MessageEvent, MessageFailedEvent, MessageHandledEvent, MessageRelayedEvent

logger = logging.getLogger("stampbus")


class CircuitState(enum.StrEnum):
    """In order of severity."""

    CLOSED = "closed"
    HALF_OPEN = "half_open"
    """The pause is over, and the next outcome decides."""
    OPEN = "open"


class CircuitBreaker:
    """The breaker of one transport in one worker. Without a `config` it stays closed."""

    def __init__(self, transport_name: str) -> None:
        self._transport_name = transport_name
        self._lock = threading.Lock()
        self.config: CircuitBreakerConfig | None = None
        self.is_closed = True
        self._paused_at = self._probed_at = -math.inf
        self._recent_outcomes: deque[bool] = deque()
        """Whether each of the last `minimum_attempts` attempts has failed."""
        self._failure_count = 0

    @property
    def state(self) -> CircuitState:
        if self.is_closed or not (config := self.config):
            return CircuitState.CLOSED
        is_paused = time.monotonic() - self._paused_at < config.pause_seconds
        return CircuitState.OPEN if is_paused else CircuitState.HALF_OPEN

    def configure(self, config: CircuitBreakerConfig | None) -> None:
        with self._lock:
            self.config = config
            self.is_closed |= config is None

    def copy_parent_state(self, *, is_closed: bool) -> None:
        """For a suspect process, whose breakers have no `config`: they never pause, but can exempt an attempt."""
        self.is_closed = is_closed

    def begin_probe(self, *, has_leases: bool) -> bool:
        """Return whether one message may be fetched. A probe that hangs delays the next by only `pause_seconds`."""
        if self.state is not CircuitState.HALF_OPEN or not (config := self.config):
            return False
        if has_leases and time.monotonic() - self._probed_at < config.pause_seconds:
            return False
        self._probed_at = time.monotonic()
        return True

    def record_outcome(self, has_failed: bool) -> None:
        """An attempt that ends during the pause started before it, and is ignored."""
        with self._lock:
            if not (config := self.config):
                return
            if self.is_closed:
                self._update_window(config, has_failed)
            elif self.state is CircuitState.HALF_OPEN and has_failed:
                self._paused_at = time.monotonic()
            elif self.state is CircuitState.HALF_OPEN:
                self.is_closed = True
                logger.info("The circuit breaker of %r has closed, because a probe succeeded", self._transport_name)

    def _update_window(self, config: CircuitBreakerConfig, has_failed: bool) -> None:
        outcomes = self._recent_outcomes
        outcomes.append(has_failed)
        self._failure_count += has_failed
        while len(outcomes) > config.minimum_attempts:
            self._failure_count -= outcomes.popleft()
        if len(outcomes) == config.minimum_attempts and self._failure_count / len(outcomes) >= config.failure_ratio:
            logger.error(
                "The circuit breaker of %r has opened, because %d of the last %d attempts failed. "
                "One message is tried every %g s, at no cost in attempts.",
                self._transport_name,
                self._failure_count,
                len(outcomes),
                config.pause_seconds,
            )
            self._paused_at, self.is_closed, self._failure_count = time.monotonic(), False, 0
            outcomes.clear()


class CircuitBreakers:
    """A worker's breakers. They outlive a change of their transport's DSN or options."""

    def __init__(self, *dispatchers: EventDispatcher) -> None:
        self._breakers: dict[str, CircuitBreaker] = {}
        self._unsubscribed_dispatchers = list(dispatchers)

    def get_breaker(self, transport_name: str) -> CircuitBreaker:
        return self._breakers.get(transport_name) or self._breakers.setdefault(
            transport_name, CircuitBreaker(transport_name)
        )

    def configure_breaker(self, transport_name: str, config: CircuitBreakerConfig | None) -> None:
        """The listeners are added with the first `config`, so a worker without one creates no events for them."""
        self.get_breaker(transport_name).configure(config)
        while config and self._unsubscribed_dispatchers:
            add_outcome_listener(self._unsubscribed_dispatchers.pop(), self._record_event)

    def _record_event(self, event: MessageEvent) -> None:
        self.get_breaker(event.transport_name).record_outcome(isinstance(event, MessageFailedEvent))


def add_outcome_listener(events: EventDispatcher, listener: Callable[[MessageEvent], None]) -> None:
    for event_class in (MessageHandledEvent, MessageRelayedEvent, MessageFailedEvent):
        events.add_listener(event_class, listener)
