"""The outcomes of each transport's attempts in the last minute, for the worker's status."""

import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile

from stampbus.events import MessageEvent, MessageFailedEvent
from stampbus.serialization.error_records import truncate
from stampbus.telemetry.worker_report import AttemptsReport, ErrorReport
from stampbus.worker.circuit_breaker import CircuitState

_WINDOW_SECONDS = 60
_ERROR_SAMPLE_SIZE = 100
_MAX_MESSAGE_LENGTH = 300


@dataclass(slots=True)
class _Bucket:
    second: int
    attempt_count: int = 0
    failure_count: int = 0


@dataclass(slots=True)
class _History:
    buckets: deque[_Bucket] = field(default_factory=lambda: deque([_Bucket(0)], _WINDOW_SECONDS))
    errors: deque[tuple[int, ErrorReport]] = field(default_factory=lambda: deque(maxlen=_ERROR_SAMPLE_SIZE))


class RecentAttempts:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._histories: defaultdict[str, _History] = defaultdict(_History)

    def record_event(self, event: MessageEvent) -> None:
        second, has_failed = int(time.monotonic()), isinstance(event, MessageFailedEvent)
        with self._lock:
            history = self._histories[event.transport_name]
            if history.buckets[-1].second < second:
                history.buckets.append(_Bucket(second))
            bucket = history.buckets[-1]
            bucket.attempt_count += 1
            bucket.failure_count += has_failed
        if isinstance(event, MessageFailedEvent):
            record = event.next_header["error"]
            error = ErrorReport(type=record["type"], message=truncate(record["message"], _MAX_MESSAGE_LENGTH), count=1)
            with self._lock:
                history.errors.append((second, error))

    def build_report(self, transport_name: str, circuit_state: CircuitState | None) -> AttemptsReport:
        """Until a breaker closes, the errors that opened it count as recent."""
        oldest_second = int(time.monotonic()) - _WINDOW_SECONDS
        is_paused = circuit_state not in (None, CircuitState.CLOSED)
        with self._lock:
            history = self._histories[transport_name]
            buckets = list(takewhile(lambda bucket: bucket.second > oldest_second, reversed(history.buckets)))
            errors = [error for second, error in history.errors if is_paused or second > oldest_second]
            return AttemptsReport(
                recent_attempts=sum(bucket.attempt_count for bucket in buckets),
                recent_failures=sum(bucket.failure_count for bucket in buckets),
                commonest_error=_find_commonest_error(errors),
                circuit_breaker=circuit_state,
            )


def merge_attempts_reports(reports: list[AttemptsReport]) -> AttemptsReport:
    """Combine the `reports` of several processes. The breaker's state is the most severe one."""
    states = {report.circuit_breaker for report in reports}
    return AttemptsReport(
        recent_attempts=sum(report.recent_attempts for report in reports),
        recent_failures=sum(report.recent_failures for report in reports),
        commonest_error=_find_commonest_error(filter(None, (report.commonest_error for report in reports))),
        circuit_breaker=next((state for state in reversed(CircuitState) if state in states), None),
    )


def _find_commonest_error(errors: Iterable[ErrorReport]) -> ErrorReport | None:
    counts, messages = Counter[str](), {}
    for error in errors:
        counts[error.type] += error.count
        messages[error.type] = error.message
    for error_type, count in counts.most_common(1):
        return ErrorReport(type=error_type, message=messages[error_type], count=count)
    return None
