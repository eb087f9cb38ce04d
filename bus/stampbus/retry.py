"""Decides whether a failed message is retried, and after what delay."""

import math
import random
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus.config.models import RetryConfig
from stampbus.envelope import Envelope
from stampbus.errors import RecoverableError, UnrecoverableError
from stampbus.serialization.error_records import get_causes
from stampbus.stamps import RedeliveryStamp, to_milliseconds


class RetryStrategy(Protocol):
    """The envelope's RedeliveryStamp counts the retries so far. The first attempt has none.

    Retries after a RecoverableError are left out of that count, unless the current attempt raised one too.
    """

    def is_retryable(self, envelope: Envelope[Any], error: BaseException) -> bool: ...

    def waiting_time(self, envelope: Envelope[Any], error: BaseException) -> float | timedelta:
        """Return the delay before the next attempt, in milliseconds or as a timedelta."""


def get_retry_count(envelope: Envelope[Any]) -> int:
    stamp = envelope.last(RedeliveryStamp)
    return stamp.retry_count if stamp else 0


@dataclass(frozen=True)
class MultiplierRetryStrategy:
    config: RetryConfig

    def is_retryable(self, envelope: Envelope[Any], error: BaseException) -> bool:
        return get_retry_count(envelope) < self.config.max_retries

    def waiting_time(self, envelope: Envelope[Any], error: BaseException) -> float:
        config = self.config
        # Past e^100 every delay is at the limit anyway, and a float would soon overflow.
        growth = math.exp(min(get_retry_count(envelope) * math.log(config.multiplier), 100))
        delay = round(config.delay * growth * (1 + random.uniform(-config.jitter, config.jitter)))
        return min(delay, config.max_delay or delay)


def is_recoverable(error: BaseException) -> bool:
    """Return whether a RecoverableError forces a retry, regardless of other handlers' errors."""
    return any(
        isinstance(cause, RecoverableError) and not isinstance(cause, UnrecoverableError) for cause in get_causes(error)
    )


def get_retry_delay(strategy: RetryStrategy, envelope: Envelope[Any], error: BaseException) -> float | None:
    """Return the seconds until the next attempt, or None if the message is not retried."""
    retryable = [cause for cause in get_causes(error) if not isinstance(cause, UnrecoverableError)]
    recoverable = [cause for cause in retryable if isinstance(cause, RecoverableError)]
    if not recoverable and not (retryable and strategy.is_retryable(envelope, retryable[0])):
        return None
    requested_delays = [to_milliseconds(cause.delay) for cause in recoverable if cause.delay is not None]
    delay = (
        min(requested_delays) if requested_delays else to_milliseconds(strategy.waiting_time(envelope, retryable[0]))
    )
    return min(max(0, delay / 1000), MAX_DELAY_SECONDS)
