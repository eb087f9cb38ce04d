"""Restores what a JSON body cannot express: time zones, exact types, `model_fields_set` and private attributes.

A correction is `(path, operation, argument)`. docs/wire-format.md lists the operations. A correction whose path or
class does not exist in this process is skipped, because the producer may have another version of the message class.
"""

import dataclasses
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic_core import TzInfo

from stampbus._internal.generics import UnresolvedType, get_type_name
from stampbus._internal.identifiers import find_subclasses
from stampbus.serialization.attributes import get_attributes, has_fields
from stampbus.serialization.frame import Correction

_CONTAINER_CLASSES = (OrderedDict, defaultdict, dict, list, set, deque, bytearray)
_ATTRIBUTE_CLASSES = (UUID, Decimal, datetime, date, time, timedelta, bytes, float, Path)
_DEFAULT_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, tuple, int, float, str, bool, Decimal)}
_registered_classes: dict[str, type] = {}


def apply_corrections(value: Any, corrections: Iterable[Correction]) -> Any:
    for path, operation, argument in corrections:
        if operation in _OPERATIONS:
            value = _apply_at_path(value, path, _OPERATIONS[operation], argument)
    return value


def register_class(value_class: Any) -> str:
    """Return the name under which a correction refers to `value_class`."""
    name = get_type_name(value_class)
    if isinstance(value_class, type):
        _registered_classes[name] = value_class
    return name


def sort_members(members: Iterable[Any]) -> list[Any]:
    """Return the members of a set in an order that is the same in every process."""
    return sorted(members, key=_get_sort_key)


def encode_attribute(value: object) -> tuple[str, str]:
    """Return the class name and the JSON of an attribute that is not a field."""
    bases = (base for base in _ATTRIBUTE_CLASSES if isinstance(value, base))
    name = next(bases, object).__name__
    return name, _get_attribute_adapter(name).dump_json(value).decode()


def decode_attribute(class_name: str, text: str) -> Any:
    return _get_attribute_adapter(class_name).validate_json(text)


@lru_cache(maxsize=32)
def _get_attribute_adapter(class_name: str) -> TypeAdapter[Any]:
    hint: Any = next((base for base in _ATTRIBUTE_CLASSES if base.__name__ == class_name), Any)
    config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
    return TypeAdapter(hint, config=config)


def _get_sort_key(value: Any) -> str:
    if isinstance(value, frozenset):
        return repr(sorted(map(_get_sort_key, value)))
    if has_fields(type(value)):
        names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        value = tuple(getattr(value, name) for name in names)
    return repr([*map(_get_sort_key, value)] if isinstance(value, tuple) else value)


def _find_class(name: str) -> Any:
    """Return a loaded class, or None. Nothing is imported."""
    return _registered_classes.get(name) or _index_loaded_classes(len(sys.modules)).get(name)


@lru_cache(maxsize=1)
def _index_loaded_classes(module_count: int) -> dict[str, type]:
    """`module_count` invalidates the cache after an import."""
    return {get_type_name(loaded_class): loaded_class for loaded_class in find_subclasses(object)}


def _apply_at_path(value: Any, path: Sequence[str | int | None], operation: Any, argument: Any) -> Any:
    if not path:
        return operation(value, argument)
    step, remainder = path[0], path[1:]
    if isinstance(value, dict):
        keys = list(value) if step is None else list(value)[step : step + 1] if isinstance(step, int) else [step]
        for key in keys:
            if key in value:
                value[key] = _apply_at_path(value[key], remainder, operation, argument)
    elif isinstance(step, str):
        if has_fields(type(value)) and step in (attributes := get_attributes(value)):
            _store_attribute(value, step, _apply_at_path(attributes[step], remainder, operation, argument))
    elif isinstance(value, list | tuple | deque):
        items: Any = list(value) if isinstance(value, tuple) else value
        for index in range(len(items)) if step is None else range(len(items))[step : step + 1]:
            items[index] = _apply_at_path(items[index], remainder, operation, argument)
        return tuple.__new__(type(value), items) if isinstance(value, tuple) else value
    return value


def _store_attribute(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, BaseModel):
        if owner.__pydantic_private__ is not None and name in owner.__private_attributes__:
            owner.__pydantic_private__[name] = value
        elif owner.__pydantic_extra__ and name in owner.__pydantic_extra__:
            owner.__pydantic_extra__[name] = value
        else:
            owner.__dict__[name] = value
    else:
        object.__setattr__(owner, name, value)


def _convert_class(value: Any, class_name: str) -> Any:
    target_class = _find_class(class_name)
    if target_class is None or type(value) is target_class:
        return value
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, dict | list | tuple | set | frozenset | deque | bytes):
        for base in (tuple, frozenset):
            if issubclass(target_class, base):
                return base.__new__(target_class, value)
        mutable_base: Any = next((base for base in _CONTAINER_CLASSES if issubclass(target_class, base)), None)
        if mutable_base:
            container = mutable_base.__new__(target_class)
            mutable_base.__init__(container, *([None, value] if mutable_base is defaultdict else [value]))
            return container
    if isinstance(value, datetime) and issubclass(target_class, datetime):
        return target_class(*value.timetuple()[:6], value.microsecond, tzinfo=value.tzinfo, fold=value.fold)
    if isinstance(value, date) and issubclass(target_class, date):
        return target_class(value.year, value.month, value.day)
    if isinstance(value, timedelta) and issubclass(target_class, timedelta):
        return target_class(days=value.days, seconds=value.seconds, microseconds=value.microseconds)
    if isinstance(value, UUID) and issubclass(target_class, UUID):
        return target_class(str(value))
    if issubclass(target_class, (Enum, str, bytes, int, float, complex, Decimal, MappingProxyType)):
        return target_class(value)
    return value


def _set_number(value: Any, text: str) -> Any:
    return type(value)(text) if isinstance(value, float | Decimal) else value


def _set_zone(value: Any, key: str) -> Any:
    if not isinstance(value, datetime | time):
        return value
    zoned = value.replace(tzinfo=ZoneInfo(key))
    if isinstance(value, datetime) and value.tzinfo:
        # The offset selects the fold. If neither fold matches, this host has other zone rules, and the instant is
        # preserved.
        for candidate in (zoned, value.replace(tzinfo=zoned.tzinfo, fold=1)):
            if abs(candidate.utcoffset() - value.utcoffset()) < timedelta(minutes=1):  # type: ignore[operator]
                return candidate
        return value.astimezone(zoned.tzinfo)
    return zoned


def _set_offset(value: Any, argument: Sequence[Any]) -> Any:
    class_name, seconds, *name = argument
    zone = TzInfo(seconds) if class_name == "TzInfo" else timezone(timedelta(seconds=seconds), *name)
    return value.replace(tzinfo=zone) if isinstance(value, datetime | time) else value


def _set_fold(value: Any, fold: int) -> Any:
    return value.replace(fold=fold) if isinstance(value, datetime | time) else value


def _set_fields_set(value: Any, names: Sequence[str]) -> Any:
    if isinstance(value, BaseModel):
        known_names = value.__dict__.keys() | (value.__pydantic_extra__ or {}).keys()
        object.__setattr__(value, "__pydantic_fields_set__", known_names.intersection(names))
    return value


def _set_attribute(value: Any, argument: Sequence[str]) -> Any:
    name, class_name, text = argument
    if has_fields(type(value)) and not name.startswith("__"):
        _store_attribute(value, name, decode_attribute(class_name, text))
    return value


def _set_type_arguments(value: Any, names: Sequence[str]) -> Any:
    generic_class: Any = type(value)
    if hasattr(value, "__dict__") and len(names) in (0, len(getattr(generic_class, "__parameters__", ()))):
        arguments = tuple(_find_class(name) or type(name, (UnresolvedType,), {}) for name in names)
        value.__dict__["__orig_class__"] = generic_class[arguments] if arguments else generic_class
    return value


def _correct_keys(value: Any, corrections: Sequence[Correction]) -> Any:
    if isinstance(value, dict):
        items = list(zip(apply_corrections(list(value), corrections), value.values(), strict=True))
        return _replace_items(value, items)
    return value


def _order_keys(value: Any, keys: Sequence[str]) -> Any:
    if isinstance(value, dict):
        return _replace_items(value, [(key, value[key]) for key in dict.fromkeys([*keys, *value]) if key in value])
    return value


def _replace_items(mapping: dict[Any, Any], items: Iterable[tuple[Any, Any]]) -> Any:
    mapping = copy(mapping)
    mapping.clear()
    for key, item in items:
        mapping[key] = item
    return mapping


def _correct_members(value: Any, corrections: Sequence[Correction]) -> Any:
    if isinstance(value, set | frozenset):
        return type(value)(apply_corrections(sort_members(value), corrections))
    return value


def _set_default_factory(value: Any, name: str) -> Any:
    if isinstance(value, defaultdict):
        value.default_factory = _DEFAULT_FACTORIES.get(name)
    return value


def _set_maxlen(value: Any, maxlen: int | None) -> Any:
    return deque(value, maxlen) if isinstance(value, deque) else value


_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "class": _convert_class,
    "number": _set_number,
    "zone": _set_zone,
    "offset": _set_offset,
    "fold": _set_fold,
    "fields_set": _set_fields_set,
    "attribute": _set_attribute,
    "type_arguments": _set_type_arguments,
    "keys": _correct_keys,
    "order": _order_keys,
    "members": _correct_members,
    "default_factory": _set_default_factory,
    "maxlen": _set_maxlen,
}
