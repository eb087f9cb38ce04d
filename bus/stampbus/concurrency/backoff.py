import logging
import random
import time

from stampbus._internal.formatting import format_error
from stampbus.errors import TransportError

logger = logging.getLogger("stampbus")

_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2.0
_LOG_INTERVAL_SECONDS = 60


class Backoff:
    """Exponential backoff for an operation that fails repeatedly. It logs the error once a minute."""

    def __init__(self, operation: str, expected_error: type[Exception] = TransportError) -> None:
        """An `expected_error` is logged without a traceback."""
        self._expected_error = expected_error
        self._operation = operation
        self._logged_at = 0.0
        self._delay = 0.0

    def __bool__(self) -> bool:
        return self._delay > 0

    def record_failure(self, error: Exception) -> float:
        """Return the seconds to wait before the next attempt."""
        if not self or time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            is_expected = isinstance(error, self._expected_error)
            reason = (str(error) if is_expected else format_error(error)).rstrip(".")
            logger.error("Cannot %s, and will keep trying: %s", self._operation, reason, exc_info=not is_expected)
        self._delay = min(max(_MIN_DELAY_SECONDS, self._delay * 2), _MAX_DELAY_SECONDS)
        return self._delay * random.uniform(0.5, 1)

    def reset(self) -> None:
        if self._delay:
            self._delay = 0
            logger.info("Can %s again", self._operation)
