"""The schema of `/status`. A worker builds the document, and the operator validates it.

The operator also reads older and newer workers, so a new field needs a default, and unknown fields are ignored.
"""

from pydantic import BaseModel, NonNegativeInt


class ErrorReport(BaseModel):
    type: str
    message: str
    """The message of the latest error of this type."""
    count: NonNegativeInt
    """The number of such errors in each process's sample of its latest errors."""


class AttemptsReport(BaseModel):
    """The attempts of one transport in the last minute."""

    recent_attempts: NonNegativeInt
    recent_failures: NonNegativeInt
    commonest_error: ErrorReport | None = None
    circuit_breaker: str | None = None
    """A `CircuitState`, or None if the transport has no circuit breaker."""


class ConfigReport(BaseModel):
    revision: str | None = None
    error: str | None = None


class UnmatchedRouteReport(BaseModel):
    route: str
    nearest: str | None = None


class WorkerReport(BaseModel):
    in_flight: dict[str, NonNegativeInt]
    transports: dict[str, AttemptsReport] = {}
    """Workers of 0.1.0 do not report it."""
    handled: NonNegativeInt
    config: ConfigReport
    unmatched_routes: list[UnmatchedRouteReport]
    unrouted_messages: list[str]

    @property
    def in_flight_count(self) -> int:
        return sum(self.in_flight.values())
