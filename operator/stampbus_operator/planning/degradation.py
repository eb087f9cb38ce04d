"""Derives a transport's Degraded condition from its workers' recent attempts. Pure."""

from collections import Counter
from collections.abc import Collection

from stampbus.telemetry.worker_report import AttemptsReport
from stampbus_operator.api import formatting
from stampbus_operator.api.v1alpha1.base import Condition

_MIN_FAILURE_COUNT = 5
"""More than the attempts of one message under the default retry strategy."""


def is_circuit_open(reports: Collection[AttemptsReport]) -> bool:
    return any(report.circuit_breaker in ("open", "half_open") for report in reports)


def build_degraded_condition(reports: Collection[AttemptsReport], previous: Condition | None) -> Condition:
    """`previous` is kept while the error's type is the same, because its text may differ for every message."""
    failure_count = sum(report.recent_failures for report in reports)
    if is_circuit_open(reports):
        reason, summary = "CircuitOpen", "the circuit breaker has paused consumption"
    elif failure_count >= _MIN_FAILURE_COUNT and 2 * failure_count > sum(report.recent_attempts for report in reports):
        reason, summary = "AttemptsFailing", "most attempts of the last minute failed"
    else:
        return Condition(type="Degraded", status="False", reason="NotDegraded")

    errors = [report.commonest_error for report in reports if report.commonest_error]
    counts: Counter[str] = Counter()
    for error in errors:
        counts[error.type] += error.count
    message = summary
    if commonest := max(errors, key=lambda error: counts[error.type], default=None):
        summary += f". The commonest error is {formatting.format_name(commonest.type)}:"
        message = f"{summary} {formatting.format_line(commonest.message)}"
    if previous and previous.message.startswith(summary):
        return previous
    return Condition(type="Degraded", status="True", reason=reason, message=message)
