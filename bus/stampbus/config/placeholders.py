"""`%env(NAME)%` and `%file(PATH)%`, which keep secrets out of the configuration, and Symfony's `%parameter%`."""

import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stampbus._internal.formatting import format_suggestion
from stampbus.config.processors import PROCESSORS, format_scalar
from stampbus.config.resolved import prefix_errors
from stampbus.config.settings import read_environment
from stampbus.config.yaml_loader import MAX_CHARACTER_COUNT, MAX_VALUE_COUNT
from stampbus.errors import ConfigError

_SOURCE = r"%(?P<source>env|file)\((?P<argument>[^()]*)\)%"
_ESCAPED_SOURCE = r"%(?P<escaped>%(?:env|file)\([^()]*\)%)"
# The text between the percent signs of `%C3%A9`, `p%ss%word` or `%C3%A9_%env(NAME)%` is not a parameter name.
_SETTING_PARAMETER = r"""
    (?![0-9A-Fa-f]{2}[\w.-]*%(?:[0-9A-Fa-f]{2}|env\(|file\())
    (?: (?<![^\W_]%)[A-Za-z]\w*(?=%(?![^\W_])) | [A-Za-z][A-Za-z0-9-]*[._][\w.-]* )
"""
# Message fields are free text, such as `%smith%` or `%d.%m.%Y`.
_TEXT_PARAMETER = r"(?:kernel|app)\.[\w.]+"


class PlaceholderExpander:
    """The content of a variable or file is not expanded recursively, except by the `resolve` processor."""

    def __init__(self, parameters: Mapping[str, Any], directory: Path, read_file: Callable[[Path], str]) -> None:
        self._parameters = parameters
        self._directory = directory
        self._read_file = cache(lambda name: read_file(directory / name).strip("\r\n"))
        self._active_names: list[str] = []
        self._value_count = 0
        self._character_count = 0

    def expand_value(self, value: Any, path: tuple[str, ...] = ()) -> Any:
        """Expand every string in `value`, which is at `path` in the configuration."""
        self._count_output(0)
        if isinstance(value, Mapping):
            return {key: self.expand_value(item, (*path, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.expand_value(item, path) for item in value]
        if not isinstance(value, str):
            return value
        self._count_output(len(value))
        if "%" not in value:
            return value
        with prefix_errors(".".join(path)):
            return self.expand_text(value, is_free_text=path[:1] == ("schedules",) and path[2:3] == ("fields",))

    def expand_text(self, text: str, *, is_free_text: bool) -> Any:
        """A placeholder that is all of `text` keeps its type. In free text, `%%` is not an escape sequence."""
        parts: list[Any] = []
        position = 0
        while match := _get_pattern(is_free_text).search(text, position):
            prefix = text[position : match.start()]
            if match["candidate"] and match["candidate"] not in self._parameters:
                # The closing percent sign may open a placeholder.
                parts.append(f"{prefix}%")
                position = match.start() + 1
                self._count_output(0)
                continue
            value = self._evaluate_match(match)
            if isinstance(value, Path):
                value = quote(os.fsencode(value)) if "://" in text else str(value)
            self._count_output(len(value) if isinstance(value, str) else 0)
            if match[0] == text:
                return value
            parts += [prefix, format_scalar(value)]
            position = match.end()
        return "".join([*parts, text[position:]])

    def _evaluate_match(self, match: re.Match[str]) -> Any:
        if name := match["parameter"] or match["candidate"]:
            return self._get_parameter(name)
        if match["source"] == "env":
            return self._evaluate_variable(match["argument"])
        if match["source"] == "file":
            text = self._read_file(name := match["argument"].removeprefix("urlencode:"))
            return text if name == match["argument"] else PROCESSORS["urlencode"](text)
        return match["escaped"] or "%"

    def _get_parameter(self, name: str) -> Any:
        if name in self._parameters:
            return self._expand_reference(name, self._parameters[name])
        if name == "kernel.project_dir":
            return _find_project_directory(self._directory)
        if name == "kernel.environment":
            if environment := read_environment().symfony_environment:
                return environment
            raise ValueError("%kernel.environment% needs the environment variable APP_ENV")
        raise ValueError(
            f"the parameter %{name}% is not defined. Define it under `parameters:` in this file, or write its value."
            + format_suggestion(name, self._parameters)
        )

    def _expand_reference(self, name: str, value: Any) -> Any:
        if name in self._active_names:
            raise ValueError(f"{name!r} refers to itself")
        self._active_names.append(name)
        try:
            return self.expand_value(value)
        finally:
            self._active_names.pop()

    def _evaluate_variable(self, expression: str) -> Any:
        """`expression` is a variable's name after any number of processors, which apply from right to left."""
        processor, separator, operand = expression.partition(":")
        if not separator:
            if expression in os.environ:
                return os.environ[expression]
            if f"env({expression})" in self._parameters:
                return self._get_parameter(f"env({expression})")
            raise _UnsetVariableError(f"the environment variable {expression} is not set")
        if processor == "default":
            return self._evaluate_default(*operand.partition(":")[::2])
        if processor not in (supported := [*PROCESSORS, "default", "file", "resolve"]):
            raise ValueError(
                f"the processor {processor!r} is not supported. Put the final value in a variable and write "
                f"%env(NAME)%, or use one of {', '.join(sorted(supported))}"
            )
        if (value := self._evaluate_variable(operand)) is None:
            return None
        text = format_scalar(value)
        self._count_output(len(text))
        if processor == "resolve":
            return self._expand_reference(expression, text)
        if processor == "file":
            return self._read_file(text)
        try:
            return PROCESSORS[processor](text)
        except ValueError:
            # The original error quotes the value, which may be secret.
            raise ValueError(f"the value of {operand} is not valid for the processor {processor!r}") from None

    def _evaluate_default(self, parameter: str, operand: str) -> Any:
        try:
            if (value := self._evaluate_variable(operand)) not in ("", None):
                return value
        except _UnsetVariableError:
            pass
        return self._get_parameter(parameter) if parameter else None

    def _count_output(self, character_count: int) -> None:
        self._value_count += 1
        self._character_count += character_count
        if self._value_count > MAX_VALUE_COUNT or self._character_count > MAX_CHARACTER_COUNT:
            raise ConfigError(f"expands to more than {MAX_VALUE_COUNT:,} values or {MAX_CHARACTER_COUNT:,} characters")


class _UnsetVariableError(ValueError):
    pass


@cache
def _get_pattern(is_free_text: bool) -> re.Pattern[str]:
    """A `parameter` must be defined. A `candidate` is a parameter only if it is defined."""
    escape = _ESCAPED_SOURCE if is_free_text else rf"{_ESCAPED_SOURCE}(?:%(?!env\(|file\())? | %%"
    parameter = _TEXT_PARAMETER if is_free_text else _SETTING_PARAMETER
    return re.compile(rf"{escape} | {_SOURCE} | %(?P<parameter>{parameter})% | %(?P<candidate>[\w.-]+)%", re.VERBOSE)


def _find_project_directory(config_directory: Path) -> Path:
    """Return the directory that contains `config/packages`, or else `config_directory`."""
    directory = config_directory.absolute()
    packages = (path for path in (directory, directory.parent) if path.parts[-2:] == ("config", "packages"))
    return next((path.parents[1] for path in packages), directory)
