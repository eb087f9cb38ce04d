import pytest

from stampbus.telemetry.worker_report import AttemptsReport
from stampbus_operator.planning.degradation import build_degraded_condition


def build_report(attempts, failures, error_type="OSError", message="refused", state=None):
    error = {"type": error_type, "message": message, "count": failures}
    return AttemptsReport(
        recent_attempts=attempts, recent_failures=failures, commonest_error=error, circuit_breaker=state
    )


@pytest.mark.parametrize(
    ("reports", "reason"),
    [
        ([], "NotDegraded"),
        ([build_report(4, 4)], "NotDegraded"),
        ([build_report(10, 10), build_report(10, 0)], "NotDegraded"),
        ([build_report(4, 3), build_report(4, 3)], "AttemptsFailing"),
        ([build_report(0, 0, state="half_open")], "CircuitOpen"),
    ],
)
def test_reason_follows_all_workers(reports, reason):
    assert build_degraded_condition(reports, None).reason == reason


def test_message_changes_only_with_commonest_error_type():
    first = build_degraded_condition([build_report(9, 9, "KeyError"), *[build_report(5, 5, message="\x1b")] * 2], None)
    assert first.message.endswith("OSError: \\x1b")
    assert build_degraded_condition([build_report(9, 9, message="other")], first) == first
    assert "KeyError" in build_degraded_condition([build_report(9, 9, "KeyError")], first).message
