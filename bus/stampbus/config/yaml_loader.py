"""A strict YAML loader, without the implicit conversions of YAML 1.1 that change a scalar's value."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, ClassVar

import yaml

from stampbus.errors import ConfigError

MAX_VALUE_COUNT = 500_000
MAX_CHARACTER_COUNT = 16 * 1024 * 1024

_TAG_PREFIX = "tag:yaml.org,2002:"


class AmbiguousScalar(str):
    """An unquoted scalar such as `010` or `no`, which YAML 1.1 parsers read as an octal number or a boolean."""


class _SourceText:
    """A number whose `str` is its source text, so that a string setting receives `1.10`, not `1.1`."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Integer(_SourceText, int):
    pass


class _Float(_SourceText, float):
    pass


def _construct_boolean(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> bool | str:
    text = loader.construct_scalar(node)
    return {"true": True, "false": False}.get(text.lower(), AmbiguousScalar(text))


def _construct_integer(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int | str:
    text = loader.construct_scalar(node)
    if ":" in text:
        return text
    if re.match(r"[-+]?0[0-9_]", text):
        return AmbiguousScalar(text)
    number = _Integer(loader.construct_yaml_int(node))
    number.text = text
    return number


def _construct_float(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> float | str:
    text = loader.construct_scalar(node)
    if ":" in text:
        return text
    number = _Float(loader.construct_yaml_float(node))
    number.text = text
    is_exact = text.lower().endswith(("inf", "nan")) or Decimal(repr(number)) == Decimal(text)
    return number if is_exact else text


def _reject_tag(loader: yaml.SafeLoader, node: yaml.Node) -> None:
    problem = f"the tag {node.tag.replace(_TAG_PREFIX, '!!')} is not supported. Write the value itself"
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    """A scalar that stays a string is converted later, by the declared type of its setting or message field."""

    yaml_constructors: ClassVar[dict[Any, Callable[..., Any]]] = {
        None: _reject_tag,
        f"{_TAG_PREFIX}bool": _construct_boolean,
        f"{_TAG_PREFIX}int": _construct_integer,
        f"{_TAG_PREFIX}float": _construct_float,
        f"{_TAG_PREFIX}null": yaml.SafeLoader.construct_yaml_null,
        f"{_TAG_PREFIX}seq": yaml.SafeLoader.construct_yaml_seq,
        f"{_TAG_PREFIX}map": yaml.SafeLoader.construct_yaml_map,
        **{f"{_TAG_PREFIX}{name}": yaml.SafeLoader.construct_yaml_str for name in ("str", "timestamp", "value")},
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._value_count = 0
        self._character_count = 0

    def construct_document(self, node: yaml.Node) -> Any:
        # Merge keys are expanded during construction, so the limits are checked first.
        nodes = [node]
        for current_node in nodes:
            if isinstance(current_node, yaml.ScalarNode):
                self._character_count += len(current_node.value)
            else:
                is_mapping = isinstance(current_node, yaml.MappingNode)
                children = self._get_mapping_values(current_node) if is_mapping else current_node.value
                self._value_count += len(children)
                nodes += children
            if self._value_count > MAX_VALUE_COUNT:
                raise ConfigError(f"contains more than {MAX_VALUE_COUNT:,} values, counting each use of an alias")
            if self._character_count > MAX_CHARACTER_COUNT:
                raise ConfigError(
                    f"contains more than {MAX_CHARACTER_COUNT:,} characters, counting each use of an alias"
                )
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, IndexError, ArithmeticError):
            raise yaml.MarkedYAMLError(problem="not a valid number", problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Every key is a string, as in JSON."""
        if not isinstance(node, yaml.MappingNode):
            raise yaml.MarkedYAMLError(problem="the tag !!map needs a mapping", problem_mark=node.start_mark)
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}

    def _get_mapping_values(self, node: yaml.Node) -> list[yaml.Node]:
        """Validate the keys. PyYAML keeps the last of two equal keys, which would drop a route unnoticed."""
        values = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = "a key must be a string. Put quotes around text that starts with { or ["
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            if not key.tag.startswith(_TAG_PREFIX):
                _reject_tag(self, key)
            if key.value in values:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} appears twice", problem_mark=key.start_mark)
            self._character_count += len(key.value)
            values[key.value] = value
        return list(values.values())


def parse_yaml_documents(content: bytes) -> list[Any]:
    """Return the documents that are not empty."""
    # PyYAML's own messages quote the offending line, which may hold a password.
    try:
        return [document for document in yaml.load_all(content, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ConfigError(f"{line}{error.problem}{_get_hint(error)}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"not UTF-8 text: {error.reason} at byte {error.position}") from None
    except (ValueError, OverflowError):
        raise ConfigError("has an escape sequence or a directive that is out of range") from None
    except RecursionError:
        raise ConfigError("nested too deeply") from None


def parse_yaml(content: bytes) -> Any:
    """Return the only document, or None if there is none."""
    documents = parse_yaml_documents(content)
    if len(documents) > 1:
        raise ConfigError("contains several YAML documents; expected one")
    return documents[0] if documents else None


def _get_hint(error: yaml.MarkedYAMLError) -> str:
    if "'%'" in str(error.problem) or "alias" in f"{error.context}{error.problem}":
        return ". Put quotes around text that starts with % or *"
    if "'\\t'" in str(error.problem):
        return ". Indent with spaces, not tabs"
    if "mapping values" in str(error.problem):
        return ". Check the indentation, and that a plain space follows each colon, here and on the line above"
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        return ". Put single quotes around text that has a backslash"
    return ""
