"""Maps the fields of a class with a PHP wire name to the properties of that PHP class."""

import re
from typing import Any

from pydantic_core import core_schema, to_json

_WORD_BREAK = re.compile(r"(?<=[^_])_([^_])")


def is_php_name(wire_name: str) -> bool:
    return "\\" in wire_name


def adapt_for_php(node: Any, *, is_choice: bool = False) -> Any:
    """Return a copy of a core schema that has camelCase aliases, and accepts PHP's JSON lists as dicts."""
    if type(node) in (list, tuple):
        return type(node)(adapt_for_php(item, is_choice=is_choice) for item in node)
    if type(node) is not dict:
        return node
    node_type = node.get("type")
    opaque_keys = ("default", "metadata", "expected", "members", "serialization") if isinstance(node_type, str) else ()
    node = {
        key: item if key in opaque_keys else adapt_for_php(item, is_choice=node_type == "union")
        for key, item in node.items()
    }
    if node_type == "model-fields":
        node["fields"] = {name: _add_camel_case_alias(field, name) for name, field in node["fields"].items()}
    elif node_type == "dataclass-field":
        return _add_camel_case_alias(node, node["name"])
    elif node_type == "tagged-union" and isinstance(tag := node["discriminator"], str):
        node["discriminator"] = [[tag], [_to_camel_case(tag)]]
    elif node_type == "dict" and not is_choice:  # In a union, a list may belong to another member.
        # The value is parsed as JSON again, because a strict field accepts a date string only in JSON mode.
        ref, json_node = node.pop("ref", None), core_schema.json_schema(node)
        return core_schema.no_info_before_validator_function(_encode_as_object, json_node, ref=ref, serialization=node)
    return node


def _add_camel_case_alias(field: dict[str, Any], name: str) -> dict[str, Any]:
    if field.get("validation_alias"):
        return field
    return field | {"validation_alias": _to_camel_case(name), "serialization_alias": _to_camel_case(name)}


def _to_camel_case(name: str) -> str:
    return _WORD_BREAK.sub(lambda match: match[1].upper(), name)


def _encode_as_object(value: object) -> bytes:
    """PHP encodes an array as a JSON list if it is empty, or if its keys are consecutive from 0."""
    return to_json(dict(enumerate(value)) if isinstance(value, list) else value)
