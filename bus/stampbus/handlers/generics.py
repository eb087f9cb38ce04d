"""Replaces the type variables in a generic base class's hints with the arguments that a subclass gives them."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin


def get_type_arguments(hint: Any, base_class: type) -> dict[Any, Any]:
    """`hint` is a subclass of `base_class`, with or without arguments. The keys are type variables of `base_class`."""
    hint_class = get_origin(hint) or hint
    arguments = dict(zip(getattr(hint_class, "__parameters__", ()), get_args(hint), strict=False))
    if hint_class is not base_class:
        for base in vars(hint_class).get("__orig_bases__", hint_class.__bases__):
            if base_class in getattr(get_origin(base) or base, "__mro__", ()):
                return get_type_arguments(substitute_type_variables(base, arguments), base_class)
    return arguments


def substitute_type_variables(hint: Any, arguments: Mapping[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return arguments.get(hint, hint)
    if arguments and get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(arguments.get(variable, variable) for variable in variables)]
    return hint
