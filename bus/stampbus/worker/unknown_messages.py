"""Messages whose type, bus or relay destination this worker does not know. During a rollout, a newer worker does."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from weakref import WeakKeyDictionary

from stampbus._internal.formatting import format_suggestion
from stampbus.errors import UnknownTypeError
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import get_timestamp
from stampbus.worker.attempt import Attempt, Republish

logger = logging.getLogger("stampbus")

_REPORT_INTERVAL_SECONDS = 60
_MAX_REPORTED_NAMES = 10
_MAX_NAME_LENGTH = 200
_MIN_DELAY_SECONDS, _MAX_BACKOFF_SECONDS = 1, 15
_REDELIVERIES_PER_SECOND = 500


class _Throttle:
    """Bounds the log records, name suggestions and redeliveries that one transport's unknown messages cause."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptions: dict[str, str] = {}
        self._logged_descriptions: set[str] = set()
        self._interval_end = 0.0
        self._last_redelivery_at = 0.0

    def describe_name(self, label: str, name: str, get_known_names: Callable[[], Iterable[str]]) -> str:
        """Only the first `_MAX_REPORTED_NAMES` of an interval get a suggestion, which takes milliseconds."""
        name = name[:_MAX_NAME_LENGTH]
        description = f"Unknown {label} {name!r}."
        with self._lock:
            if time.monotonic() >= self._interval_end:
                self._interval_end = time.monotonic() + _REPORT_INTERVAL_SECONDS
                self._descriptions.clear()
                self._logged_descriptions.clear()
            if description not in self._descriptions and len(self._descriptions) < _MAX_REPORTED_NAMES:
                self._descriptions[description] = description + format_suggestion(name, get_known_names())
            return self._descriptions.get(description, description)

    def should_log(self, description: str) -> bool:
        with self._lock:
            if description in self._logged_descriptions or len(self._logged_descriptions) >= _MAX_REPORTED_NAMES:
                return False
            self._logged_descriptions.add(description)
            return True

    def reserve_delay(self, max_delay: float) -> float:
        """Return the delay that keeps redeliveries at `_REDELIVERIES_PER_SECOND`, up to `max_delay` seconds."""
        with self._lock:
            now = time.monotonic()
            redelivery_at = max(now, self._last_redelivery_at + 1 / _REDELIVERIES_PER_SECOND)
            if redelivery_at - now > max_delay:
                return max_delay
            self._last_redelivery_at = redelivery_at
            return redelivery_at - now


_throttles: WeakKeyDictionary[Endpoint, _Throttle] = WeakKeyDictionary()


def _get_throttle(attempt: Attempt) -> _Throttle:
    return _throttles.get(attempt.endpoint) or _throttles.setdefault(attempt.endpoint, _Throttle())


def find_unknown_name(attempt: Attempt) -> UnknownTypeError | None:
    """Return an error if the header names something that this worker does not have."""
    runtime, header, types = attempt.runtime, attempt.frame.header, attempt.runtime.registry.types
    if "relay_to" in header:
        if (destination := runtime.endpoints.get(header["relay_to"])) and not destination.spec.holds_failures:
            return None
        return _create_error(attempt, "relay transport", header["relay_to"], lambda: runtime.config.work_transports)
    if not (message_class := types.find_cached(header["type"])):
        return _create_error(attempt, "message type", header["type"], types.get_names)
    if "bus" not in header or header["bus"] in runtime.pipelines:
        return None
    # The default bus replaces an unknown one only if it has a handler. Otherwise the handler may be on a bus that is
    # being rolled out. PHP's bus names are never rolled out to this worker.
    if attempt.bus_name in runtime.pipelines and (
        "php" in header or runtime.registry.handlers.find(message_class, attempt.bus_name, attempt.endpoint.name)
    ):
        return None
    return _create_error(attempt, "bus", header["bus"], lambda: runtime.pipelines)


def _create_error(
    attempt: Attempt, label: str, name: str, get_known_names: Callable[[], Iterable[str]]
) -> UnknownTypeError:
    return UnknownTypeError(_get_throttle(attempt).describe_name(label, name, get_known_names))


def get_remaining_grace(attempt: Attempt) -> float:
    """Return the seconds of `unknown_type_grace` that the message has left."""
    now = get_timestamp()
    elapsed_seconds = max(0, now - attempt.frame.header.get("unknown_since", now)) / 1000
    return attempt.endpoint.spec.options.unknown_type_grace - elapsed_seconds


def requeue_unknown(attempt: Attempt, error: UnknownTypeError) -> Republish | None:
    """Return a delayed copy that counts no attempt, or None if `unknown_type_grace` has expired."""
    if (remaining_seconds := get_remaining_grace(attempt)) <= 0:
        return None
    grace, throttle = attempt.endpoint.spec.options.unknown_type_grace, _get_throttle(attempt)
    if throttle.should_log(str(error)):
        logger.warning(
            "%s Such messages are requeued on %r for up to %g s (unknown_type_grace).",
            error,
            attempt.endpoint.name,
            grace,
        )
    backoff = min(max(_MIN_DELAY_SECONDS, (grace - remaining_seconds) / 4), _MAX_BACKOFF_SECONDS, remaining_seconds)
    delay = max(backoff, throttle.reserve_delay(remaining_seconds))
    frame = attempt.frame.replace_headers(unknown_since=attempt.frame.header.get("unknown_since", get_timestamp()))
    return Republish(attempt.endpoint, frame, delay, is_requeue=True)
