from typing import NamedTuple


class ConditionFailure(NamedTuple):
    """The reason and message of a condition whose status is False."""

    reason: str
    message: str


class ConditionError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.condition_failure = ConditionFailure(reason, message)
