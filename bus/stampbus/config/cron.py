"""Validates cron expressions."""

import re
from datetime import UTC, datetime

# Each field's name, first value and number of values.
_FIELDS = (("minute", 0, 60), ("hour", 0, 24), ("day", 1, 31), ("month", 1, 12), ("weekday", 0, 7))
_MONTH_NAMES = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAY_NAMES = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_NAMED_VALUES = {name: value for value, name in (*enumerate(_MONTH_NAMES, 1), *enumerate(_WEEKDAY_NAMES))}


def validate_cron(expression: str) -> str:
    from cronsim import CronSim, CronSimError

    try:
        if len(expression.split()) != len(_FIELDS):
            raise CronSimError("Wrong number of fields")
        next(CronSim(expression, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise ValueError(f"{str(error) or 'It matches no date'}. Write minute, hour, day, month and weekday") from None
    for field, (name, first_value, value_count) in zip(expression.split(), _FIELDS, strict=True):
        for term in field.split(","):
            if not _is_step_effective(term, first_value, value_count):
                raise ValueError(
                    f"the step of {term!r} does not fit its range of the {name} field, so only the first value would "
                    "match. Use a step in a larger field, as in '0 */3 * * *', or `every` with a number of seconds"
                )
    return expression


def normalize_cron_steps(expression: str) -> str:
    """Respell each step that `validate_cron` rejects, so that the expression matches the same times and is valid."""
    fields = [
        ",".join(_normalize_step(term, first_value, value_count) for term in field.split(","))
        for field, (_, first_value, value_count) in zip(expression.split(), _FIELDS, strict=True)
    ]
    return expression if fields == expression.split() else " ".join(fields)


def _normalize_step(term: str, first_value: int, value_count: int) -> str:
    values = term.partition("/")[0]
    candidates = (term, f"{values}/{value_count}", values)
    return next(candidate for candidate in candidates if _is_step_effective(candidate, first_value, value_count))


def _is_step_effective(term: str, first_value: int, value_count: int) -> bool:
    """A step restarts with each cycle of its field. One that equals the cycle, as in `*/60`, is valid."""
    values, _, step = term.partition("/")
    if not step:
        return True
    if values.upper() in ("L", "LW"):
        return False
    range_length = value_count
    values = re.sub("[A-Z]+", lambda match: str(_NAMED_VALUES.get(match[0], match[0])), values.upper())
    if bounds := re.fullmatch(r"(\d+)(?:-(\d+))?", values):
        range_length = int(bounds[2] or first_value + value_count - 1) - int(bounds[1]) + 1
    return int(step) == value_count or int(step) <= min(range_length, value_count)
