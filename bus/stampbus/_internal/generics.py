"""Matches an instance of a generic dataclass against a hint such as `Deleted[Account]`.

A pydantic generic needs none of this, because each of its parametrizations is a subclass.
"""

import sys
import types
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from stampbus._internal.identifiers import find_subclasses, get_qualified_name

_NUMERIC_TOWER: dict[type, Any] = {float: (float, int), complex: (complex, float, int)}
_recording_classes: set[type] = set()


class UnresolvedType:
    """The base of a placeholder for a type argument that a message names and this process has not loaded."""


def get_type_name(hint: Any) -> str:
    if not isinstance(hint, type):
        return repr(hint)
    return hint.__name__ if hint.__bases__ == (UnresolvedType,) else get_qualified_name(hint)


def enable_type_argument_recording(root_class: type) -> None:
    """Let `Deleted[Account](...)` set `__orig_class__` on the frozen dataclasses among `root_class` and its subclasses.

    Python assigns that attribute after `__init__`, and ignores the error that a frozen dataclass raises.
    """
    for generic_class in find_subclasses(root_class):
        if not can_record_type_arguments(generic_class) and generic_class.__dictoffset__:
            _allow_orig_class_assignment(generic_class)


def _allow_orig_class_assignment(generic_class: Any) -> None:
    frozen_setattr = generic_class.__setattr__

    def set_attribute(instance: object, name: str, value: object) -> None:
        (object.__setattr__ if name == "__orig_class__" else frozen_setattr)(instance, name, value)

    generic_class.__setattr__ = set_attribute
    _recording_classes.add(generic_class)


def can_record_type_arguments(message_class: Any) -> bool:
    """Return False for a generic dataclass whose instances discard the type arguments that they are created with."""
    options = getattr(message_class, "__dataclass_params__", None)
    if options is None or not getattr(message_class, "__parameters__", ()):
        return True
    return message_class in _recording_classes if options.frozen else bool(message_class.__dictoffset__)


def has_lost_type_arguments(message: object) -> bool:
    """`__orig_class__` is the bare class on a message whose producer could not record the type arguments."""
    return not can_record_type_arguments(type(message)) or getattr(message, "__orig_class__", None) is type(message)


def list_argument_classes(hint: Any) -> list[type]:
    """Return the classes outside the standard library in the type arguments of a pydantic generic, at any depth."""
    metadata = getattr(hint, "__pydantic_generic_metadata__", None)
    classes = []
    for argument in metadata["args"] if metadata else get_args(hint):
        origin = get_origin(argument) or argument
        if isinstance(origin, type) and origin.__module__.partition(".")[0] not in sys.stdlib_module_names:
            classes.append(origin)
        classes += list_argument_classes(argument)
    return classes


def match_type_arguments(value: object, hint: Any) -> bool | None:
    """Return whether `value`, an instance of the origin of `hint`, has its type arguments. None if that is unknown.

    If the instance has no record of its type arguments, the values of its fields decide.
    """
    origin = get_origin(hint)
    declared = _resolve_arguments(getattr(value, "__orig_class__", type(value)), origin)
    results: list[bool | None] = []
    parameters = getattr(origin, "__parameters__", ())
    for index, (parameter, expected) in enumerate(zip(parameters, get_args(hint), strict=False)):
        if _is_unconstrained(expected):
            continue
        if index < len(declared) and not _is_unconstrained(declared[index]):
            results.append(_is_subtype(declared[index], expected))
        else:
            items = [
                item
                for name, field_hint in _get_field_hints(origin).items()
                for item in _collect_values(getattr(value, name, None), field_hint, parameter)
            ]
            results.append(_combine_results(_match_value(item, expected) for item in items) if items else None)
    return _combine_results(results)


def _combine_results(results: Iterable[bool | None]) -> bool | None:
    distinct = set(results)
    return False if False in distinct else None if None in distinct else True


def _is_unconstrained(hint: Any) -> bool:
    return hint is Any or hint is object or isinstance(hint, TypeVar)


def _is_union(hint: Any) -> bool:
    return get_origin(hint) in (Union, types.UnionType)


def _is_subtype(actual: Any, expected: Any) -> bool:
    if _is_unconstrained(expected) or get_type_name(actual) == get_type_name(expected):
        return True
    if _is_union(actual):
        return all(_is_subtype(option, expected) for option in get_args(actual))
    if _is_union(expected):
        return any(_is_subtype(actual, option) for option in get_args(expected))
    actual_class, expected_class = get_origin(actual) or actual, get_origin(expected) or expected
    try:
        is_subclass = issubclass(actual_class, _NUMERIC_TOWER.get(expected_class, expected_class))
    except TypeError:  # A TypedDict, a NewType or a protocol matches only by name.
        return False
    return is_subclass and all(map(_is_subtype, get_args(actual), get_args(expected)))


def _resolve_arguments(hint: Any, origin: type) -> tuple[Any, ...]:
    """Return the type arguments that `hint` passes to its base class `origin`."""
    hint_class = get_origin(hint) or hint
    if hint_class is origin:
        return get_args(hint)
    bindings = dict(zip(getattr(hint_class, "__parameters__", ()), get_args(hint), strict=False))
    for base in vars(hint_class).get("__orig_bases__", hint_class.__bases__):
        if origin in getattr(get_origin(base) or base, "__mro__", ()):
            return tuple(bindings.get(argument, argument) for argument in _resolve_arguments(base, origin))
    return ()


@cache
def _get_field_hints(generic_class: type) -> dict[str, Any]:
    parameters = {parameter.__name__: parameter for parameter in getattr(generic_class, "__parameters__", ())}
    try:
        return get_type_hints(generic_class, localns=parameters)
    except NameError:  # An annotation names something that only type checkers import.
        annotations = generic_class.__annotations__
        return {name: parameters.get(hint, hint) for name, hint in annotations.items()}


def _collect_values(value: Any, hint: Any, parameter: object) -> list[Any]:
    """Return the parts of `value` that `hint` annotates with `parameter`."""
    if hint is parameter:
        return [value]
    origin, arguments = get_origin(hint), get_args(hint)
    pairs: Iterable[tuple[Any, Any]] = ()
    if _is_union(hint):
        if not any(isinstance(option, type) and _match_value(value, option) for option in arguments):
            pairs = [(value, option) for option in arguments]
    elif origin is type and isinstance(value, type) and arguments == (parameter,):
        return [_ClassArgument(value)]
    elif isinstance(origin, type) and origin in type(value).__mro__ and hasattr(origin, "__dataclass_fields__"):
        bindings = zip(getattr(origin, "__parameters__", ()), arguments, strict=False)
        pairs = [
            (item, argument)
            for own_parameter, argument in bindings
            for name, field_hint in _get_field_hints(origin).items()
            for item in _collect_values(getattr(value, name, None), field_hint, own_parameter)
        ]
    else:
        pairs = _pair_items(value, hint)
    return [found for item, item_hint in pairs for found in _collect_values(item, item_hint, parameter)]


class _ClassArgument:
    """The value of a field that is annotated `type[T]`."""

    def __init__(self, argument: type) -> None:
        self.argument = argument


def _pair_items(value: Any, hint: Any) -> list[tuple[Any, Any]]:
    """Return each item of a collection with its hint."""
    arguments = get_args(hint)
    if not arguments or not isinstance(value, Collection):
        return []
    if isinstance(value, Mapping) and len(arguments) == 2:
        return [pair for item in value.items() for pair in zip(item, arguments, strict=True)]
    if get_origin(hint) is tuple and ... not in arguments:
        return list(zip(value, arguments, strict=False))
    return [(item, arguments[0]) for item in value]


def _match_value(value: Any, hint: Any) -> bool | None:
    if _is_unconstrained(hint):
        return True
    if isinstance(value, _ClassArgument):
        return _is_subtype(value.argument, hint)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _match_value(value, arguments[0])
    if origin is Literal:
        return value in arguments
    if _is_union(hint):
        results = {_match_value(value, option) for option in arguments}
        return True if True in results else None if None in results else False
    if hasattr(hint, "__supertype__"):  # A NewType cannot be detected at run time.
        return None if _match_value(value, hint.__supertype__) is not False else False
    try:
        if not isinstance(value, _NUMERIC_TOWER.get(hint, origin or hint)):
            return False
    except TypeError:  # A TypedDict or a protocol.
        return None
    if hasattr(origin, "__dataclass_fields__"):
        return match_type_arguments(value, hint)
    return _combine_results(_match_value(*pair) for pair in _pair_items(value, hint))
