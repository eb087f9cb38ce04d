"""Converts a dataclass or pydantic model to JSON and back, according to its declared field types.

The only module that uses pydantic's private `_use_prebuilt`. Without it, nested models would keep their own settings
for bytes and unknown fields.
"""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, timezone
from enum import Enum
from functools import cache, cached_property
from typing import Any

from pydantic import ConfigDict, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import (
    PydanticSerializationError,
    SchemaSerializer,
    SchemaValidator,
    TzInfo,
    core_schema,
    from_json,
    to_json,
)

from stampbus._internal.formatting import format_error, format_violations, get_violations
from stampbus._internal.generics import can_record_type_arguments
from stampbus.errors import DecodeError, EncodeError
from stampbus.serialization.attributes import get_field_names
from stampbus.serialization.attributes import has_fields as has_fields
from stampbus.serialization.corrections import apply_corrections
from stampbus.serialization.decimals import has_fractions, quote_decimals
from stampbus.serialization.error_records import truncate
from stampbus.serialization.frame import Correction
from stampbus.serialization.round_trip import MismatchError, find_corrections
from stampbus.serialization.symfony.fields import adapt_for_php, is_php_name

_WIRE_CONFIG: Any = {
    "ser_json_bytes": "base64",
    "val_json_bytes": "base64",
    "ser_json_inf_nan": "strings",
    "serialize_by_alias": True,
    "validate_by_name": True,
}


class Schema:
    def __init__(self, value_class: type, *, is_php: bool = False) -> None:
        self._name = value_class.__qualname__
        if not has_fields(value_class):
            raise EncodeError(f"{self._name} cannot be sent: it is neither a dataclass nor a pydantic model")
        try:
            # TypeAdapter rejects a config for a dataclass, but applies it to one inside a list.
            adapter = TypeAdapter(list[value_class], config=ConfigDict(arbitrary_types_allowed=True))  # type: ignore[valid-type]
            adapter.rebuild()
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise EncodeError(f"The fields of {self._name} cannot be read: {error.message}") from None
        list_schema: Any = adapter.core_schema
        has_definitions = list_schema["type"] == "definitions"
        self._schema = (
            {**list_schema, "schema": list_schema["schema"]["items_schema"]}
            if has_definitions
            else list_schema["items_schema"]
        )
        self._is_generic = bool(getattr(value_class, "__parameters__", ()))
        self._has_decimals = any(node.get("type") == "decimal" for node in _iterate_nodes(self._schema))
        writer = _apply_wire_config(self._schema, revalidate=False)
        reader = _extend_reader(writer)
        if is_php:
            reader, writer = adapt_for_php(reader), adapt_for_php(writer)
        self._validate_json = _create_validator(reader).validate_json
        self._dump_json = SchemaSerializer(writer, _WIRE_CONFIG, _use_prebuilt=False).to_json

    def dump(self, value: object) -> bytes:
        try:
            return self._dump_json(value, round_trip=True, warnings=False)
        except (PydanticSerializationError, AttributeError) as error:
            field = next((name for name in get_field_names(value) if not self._can_dump(value, name)), "a field")
            reason = str(error).removeprefix("Error serializing to JSON: ")
            raise EncodeError(f"{self._name} cannot be sent: {field}: {reason}") from None

    def verify_round_trip(self, value: object, dumped: bytes) -> list[Correction]:
        """Return the corrections with which `load` restores `value` from `dumped`. Raises EncodeError if none do."""
        try:
            corrections = find_corrections(value, self._validate(dumped))
        except DecodeError as error:
            raise EncodeError(f"No worker could decode this message. {error}") from None
        except MismatchError as error:
            raise EncodeError(f"{self._name} cannot be sent: {error}") from None
        if self._is_generic and not can_record_type_arguments(type(value)):
            corrections.append(((), "type_arguments", []))
        return corrections

    def load(self, body: bytes, corrections: Sequence[Correction] = ()) -> Any:
        value = self._validate(body)
        try:
            if self._has_decimals and has_fractions(body):
                value = self._validate(quote_decimals(body, self.dump(value)))
            return apply_corrections(value, corrections) if corrections else value
        except DecodeError:
            raise
        except Exception as error:
            raise DecodeError(f"Restoring the values of {self._name} raised {format_error(error)}") from error

    def require_matching_field(self, value: object, body: bytes) -> None:
        """Raise DecodeError if `body` has properties, and yet every field of its decoded `value` is a default."""
        properties, fields = from_json(body), get_field_names(value)
        if not (fields and isinstance(properties, dict) and properties):
            return
        if properties.keys() <= set(self.find_unknown_fields(body)):
            raise DecodeError(
                f"No property of the message ({truncate(', '.join(properties), 200)}) matches a field of "
                f"{self._name} ({', '.join(fields)}). Rename the fields, or give them aliases."
            )

    def _validate(self, body: bytes) -> Any:
        try:
            return self._validate_json(body)
        except ValidationError as error:
            raise DecodeError(f"{self._name} is not valid: {format_violations(get_violations(error))}") from None
        except Exception as error:
            raise DecodeError(f"Creating {self._name} raised {format_error(error)}") from error

    def find_unknown_fields(self, body: bytes) -> list[str]:
        """Return the paths in a valid `body` that `load` ignores. A class that keeps extra fields ignores none."""
        configs = (getattr(message_class, "model_config", {}) for message_class in _iterate_classes(self._schema))
        if any(config.get("extra") == "allow" for config in configs):
            return []
        try:
            self._validate_json(body, extra="forbid")
        except ValidationError as error:
            return list(get_violations(error))
        return []

    def find_violations(self, value: object, groups: Sequence[str]) -> dict[str, str]:
        context = {"groups": groups}
        try:
            self._revalidator.validate_python(value, context=context)
        except ValidationError as error:
            return {} if self._is_valid_as_json(value, context) else get_violations(error)
        return {}

    def _is_valid_as_json(self, value: object, context: object) -> bool:
        """A type that converts its input, such as Json or Base64Bytes, rejects its own output as Python input."""
        try:
            find_corrections(value, self._validate_json(self.dump(value), context=context))
        except (ValidationError, EncodeError, MismatchError):
            return False
        return True

    @cached_property
    def _revalidator(self) -> SchemaValidator:
        return _create_validator(_apply_wire_config(self._schema, revalidate=True))

    def _can_dump(self, value: object, field: str) -> bool:
        try:
            self._dump_json(value, include={field}, round_trip=True, warnings=False)
        except (PydanticSerializationError, AttributeError):
            return False
        return True


get_schema: Callable[[type], Schema] = cache(Schema)


def _create_validator(schema: Any) -> SchemaValidator:
    return SchemaValidator(schema, _WIRE_CONFIG, _use_prebuilt=False)


def _iterate_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if type(node) is dict:
        yield node
    for item in node.values() if type(node) is dict else node if type(node) in (list, tuple) else ():
        yield from _iterate_nodes(item)


def _iterate_classes(schema: Any) -> Iterator[type]:
    """Yield the dataclasses and models in a core schema, at any depth."""
    return (
        node["cls"] for node in _iterate_nodes(schema) if node.get("type") in ("model", "dataclass") and "cls" in node
    )


def _create_wire_schema(message_class: type, wire_name: str) -> Schema:
    """A PHP class name as `wire_name` selects PHP's field conventions."""
    return Schema(message_class, is_php=True) if is_php_name(wire_name) else get_schema(message_class)


get_wire_schema: Callable[[type, str], Schema] = cache(_create_wire_schema)


def _apply_wire_config(node: Any, *, revalidate: bool) -> Any:
    """Return a copy of a core schema, with `_WIRE_CONFIG` applied and unknown fields ignored at every level."""
    if type(node) in (list, tuple):
        return type(node)(_apply_wire_config(item, revalidate=revalidate) for item in node)
    if type(node) is not dict:
        return node
    node_type = node.get("type")
    opaque_keys = ("default", "metadata", "expected", "members") if isinstance(node_type, str) else ()
    node = {
        key: item if key in opaque_keys else _apply_wire_config(item, revalidate=revalidate)
        for key, item in node.items()
    }
    if node_type in ("model", "dataclass", "typed-dict"):
        node["config"] = {**node.get("config", {}), **_WIRE_CONFIG}
        if node["config"].get("extra_fields_behavior") == "forbid":
            node["config"]["extra_fields_behavior"] = "ignore"
    if node_type in ("model", "dataclass") and revalidate:
        node["revalidate_instances"] = "always"
    if node.get("extra_behavior") == "forbid":
        node["extra_behavior"] = "ignore"
    if isinstance(node_type, str) and node.get("serialization_alias") != node.get("validation_alias"):
        node.pop("serialization_alias", None)
    if node_type == "dataclass-field":
        node.pop("init", None)  # The worker would reset a field with init=False to its default.
    if (
        node_type == "enum"
        and not revalidate
        and not all(isinstance(member.value, str | int) for member in node["members"])
    ):
        return _match_enum_by_json(node)
    return node


def _extend_reader(node: Any) -> Any:
    """Return a copy of a core schema that reads integer enums as keys and literals, and offsets as `timezone`."""
    if type(node) in (list, tuple):
        return type(node)(map(_extend_reader, node))
    if type(node) is not dict:
        return node
    node_type = node.get("type")
    opaque_keys = ("default", "metadata", "expected", "members", "serialization") if isinstance(node_type, str) else ()
    original, node = node, {key: item if key in opaque_keys else _extend_reader(item) for key, item in node.items()}
    if node_type in ("datetime", "time"):
        return core_schema.no_info_after_validator_function(_convert_offset, node, ref=node.pop("ref", None))
    if node_type == "union" and {"type": "int"} in node["choices"]:
        # In such a union, an integer is decoded as an int. A correction restores an IntEnum literal.
        pairs = zip(original["choices"], node["choices"], strict=True)
        node["choices"] = [old if type(old) is dict and old["type"] == "literal" else new for old, new in pairs]
    if node_type == "tagged-union":
        tags = [tag for tag in node["choices"] if isinstance(tag, Enum) and type(tag.value) is int]
        node["choices"] = {tag.value: node["choices"][tag] for tag in tags} | node["choices"]
    if node_type == "literal":
        members = {item.value: item for item in node["expected"] if isinstance(item, Enum) and type(item.value) is int}
        if members:
            return core_schema.no_info_before_validator_function(
                lambda raw: members.get(raw, raw) if type(raw) is int else raw, node, ref=node.pop("ref", None)
            )
    if node_type == "dict" and "keys_schema" in node:
        key_nodes = _iterate_nodes(original["keys_schema"])
        if any(key_node.get("type") in ("enum", "literal", "definition-ref") for key_node in key_nodes):
            # A JSON key is always a string, so one that matches nothing is parsed as JSON.
            choices = [node["keys_schema"], core_schema.json_schema(node["keys_schema"])]
            node["keys_schema"] = core_schema.union_schema(choices, mode="left_to_right")
    return node


def _convert_offset(value: Any) -> Any:
    """Replace pydantic's own tzinfo class with the standard one, which most senders use."""
    if type(value.tzinfo) is not TzInfo:
        return value
    offset = value.utcoffset()
    return value.replace(tzinfo=timezone(offset) if offset else UTC)


def _match_enum_by_json(node: dict[str, Any]) -> Any:
    """Return a schema that looks up members by their JSON, for values such as tuples and Decimals."""

    def encode_value(value: object) -> bytes:
        return to_json(value, bytes_mode="base64", serialize_unknown=True)

    members, ref = {encode_value(member.value): member for member in node["members"]}, node.pop("ref", None)
    return core_schema.no_info_before_validator_function(lambda raw: members.get(encode_value(raw), raw), node, ref=ref)
