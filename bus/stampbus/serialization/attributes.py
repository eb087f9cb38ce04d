"""Reads the fields and other attributes of dataclasses and pydantic models."""

import dataclasses
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from pydantic import BaseModel


def has_fields(candidate: object) -> bool:
    return isinstance(candidate, type) and (dataclasses.is_dataclass(candidate) or issubclass(candidate, BaseModel))


def get_field_names(value: object) -> list[str]:
    if isinstance(value, BaseModel):
        return [*type(value).model_fields, *(value.model_extra or ())]
    return [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []


def get_attributes(value: Any) -> dict[str, Any]:
    """Return the instance's state by attribute name. The caller must not modify the result."""
    value_class: type = type(value)
    return get_attribute_reader(value_class)(value)


@lru_cache(maxsize=4096)
def get_attribute_reader(value_class: type) -> Callable[[Any], dict[str, Any]]:
    """Return the function that implements `get_attributes` for instances of `value_class`."""
    if issubclass(value_class, BaseModel):
        return _read_model
    slot_names, has_dict = _get_slot_names(value_class), bool(value_class.__dictoffset__)
    if has_dict and not slot_names:
        return vars

    def read_slots(value: Any) -> dict[str, Any]:
        attributes = {**value.__dict__} if has_dict else {}
        for name in slot_names:
            try:
                attributes[name] = getattr(value, name)
            except AttributeError:  # The slot has no value.
                continue
        return attributes

    return read_slots


def _read_model(model: BaseModel) -> dict[str, Any]:
    extra, private = model.__pydantic_extra__, model.__pydantic_private__
    return model.__dict__ | (extra or {}) | (private or {}) if extra or private else model.__dict__


def is_cached_property(owner: object, name: str) -> bool:
    """Django's `cached_property` is no subclass of the standard one, so the class name is compared."""
    return type(getattr(type(owner), name, None)).__name__ == cached_property.__name__


def _get_slot_names(value_class: Any) -> tuple[str, ...]:
    declarations = (vars(base).get("__slots__", ()) for base in value_class.__mro__)
    names = (name for slots in declarations for name in ([slots] if isinstance(slots, str) else slots))
    return tuple(name for name in names if name not in ("__dict__", "__weakref__"))
