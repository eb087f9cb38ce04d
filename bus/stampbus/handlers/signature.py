"""Reads the message classes and the injected parameters from the signature of a handler, listener or provider."""

import inspect
import operator
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, field
from functools import partial, reduce
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from stampbus._internal.identifiers import get_qualified_name
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError
from stampbus.handlers.generics import get_type_arguments, substitute_type_variables
from stampbus.stamps import Stamp

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter that may be injected."""

    name: str
    key: Any
    """Its type hint, without None."""
    is_optional: bool = False
    default: Any = field(default=_EMPTY, compare=False)
    read_again: "Callable[[], Parameter] | None" = field(default=None, compare=False)
    """Set if the hint has a name that was undefined at registration. `key` is then the hint's text."""

    @property
    def has_default(self) -> bool:
        return self.default is not _EMPTY


class Signature:
    """`scope` holds the local names that postponed annotations may refer to. `role` begins each error message.

    `method_name` selects a method of the class `function`, instead of its constructor.
    """

    def __init__(
        self, function: Callable[..., Any], scope: Mapping[str, Any], role: str = "Handler", method_name: str = ""
    ) -> None:
        self._class_hint: Any = function.func if isinstance(function, partial) else function
        function = get_origin(function) or function
        function = getattr(function, method_name) if method_name else function
        if not callable(function):
            raise ConfigError(
                f"A {role.lower()} is a function, a method, a class or a callable object, not {function!r}"
            )
        target: Any = function.func if isinstance(function, partial) else function
        if inspect.ismethod(target):
            owner = target.__self__ if inspect.isclass(target.__self__) else type(target.__self__)
            self.name = f"{get_qualified_name(owner)}.{target.__name__}"
            if not method_name:
                self._class_hint, method_name = owner, target.__name__
        else:
            self.name = get_qualified_name(target if hasattr(target, "__qualname__") else type(target))
        if inspect.isclass(target):
            self.code, method_name = target.__init__, "__init__"
        elif method_name or inspect.isroutine(inspect.unwrap(target)):
            self.code = target
        else:
            self.code, self._class_hint, method_name = target.__call__, type(target), "__call__"
        self._base_classes: tuple[type, ...] = get_class(self._class_hint).__mro__ if method_name else ()
        self._declaring_class = next((base for base in self._base_classes if method_name in vars(base)), None)
        self.is_async = inspect.iscoroutinefunction(self.code)
        self.wraps_generator = _is_generator(inspect.unwrap(self.code))
        self._label = f"{role} {self.name}"
        self._globals = getattr(inspect.unwrap(self.code), "__globals__", {})
        # For a module-level handler, its own globals take precedence over the names at the registration site.
        self._scope = {**scope} if "<locals>" in self.name else {**scope, **self._globals}
        self._bound_names = function.keywords if isinstance(function, partial) else {}
        self._signature = inspect.signature(function)
        self._parameters = list(self._signature.parameters.values())

    def get_message_parameter(self, index: int = 0) -> inspect.Parameter:
        """`index` is 1 for a method that is not bound."""
        if _is_generator(self.code):
            raise ConfigError(f"{self._label} is a generator, so calling it would do nothing")
        for parameter in self._parameters[index : index + 1]:
            if parameter.kind in (*_POSITIONAL, inspect.Parameter.VAR_POSITIONAL):
                return parameter
        raise ConfigError(f"{self._label} must take the message as its first parameter")

    def get_message_hint(self, index: int = 0) -> Any:
        parameter = self.get_message_parameter(index)
        if parameter.name in ("self", "cls"):
            raise ConfigError(f"{self._label} is not bound. Register its class, or an instance: app.handler(it.method)")
        if parameter.annotation is _EMPTY:
            raise ConfigError(f"{self._label} needs a type hint on {parameter.name!r}, or handles=")
        return self._resolve_hint(parameter.name, parameter.annotation)

    def get_message_classes(self, hint: Any) -> tuple[type, ...]:
        classes: tuple[Any, ...] = tuple(get_origin(option) or option for option in _list_options(hint))
        if not classes or not all(map(_is_message_class, classes)):
            raise ConfigError(f"{self._label} takes {hint!r}. It needs a message class, or a union of them.")
        return classes

    def get_return_hint(self) -> Any:
        annotation = self._signature.return_annotation
        return None if annotation is _EMPTY else self._resolve_hint("return", annotation, include_extras=True)

    def get_injected_parameters(self, start_index: int) -> tuple[Parameter, ...]:
        """Return the parameters from `start_index` on, without those that can only keep their defaults."""
        injected = []
        for parameter in self._parameters[start_index:]:
            if parameter.kind in _VARIADIC or parameter.name in self._bound_names:
                continue
            try:
                injected.append(self._read_parameter(parameter))
            except ConfigError as error:
                if isinstance(error.__context__, NameError):
                    text, read_again = str(parameter.annotation), partial(self._read_parameter, parameter)
                    injected.append(Parameter(parameter.name, text, default=parameter.default, read_again=read_again))
                elif parameter.default is _EMPTY:
                    raise
        return tuple(injected)

    def _read_parameter(self, parameter: inspect.Parameter) -> Parameter:
        problem = f"{self._label} has a parameter {parameter.name!r} that stampbus cannot inject"
        if parameter.annotation is _EMPTY or parameter.kind is parameter.POSITIONAL_ONLY:
            raise ConfigError(f"{problem}. It must have a type hint, and must not be positional-only.")
        hint = self._resolve_hint(parameter.name, parameter.annotation, include_extras=True)
        try:
            hash(key := normalize_hint(hint))
        except TypeError as error:
            raise ConfigError(f"{problem}: {error}") from None
        return Parameter(parameter.name, key, _allows_none(hint), parameter.default)

    def _resolve_hint(self, name: str, annotation: Any, *, include_extras: bool = False) -> Any:
        # Resolved separately, because another annotation may use a name that is imported under TYPE_CHECKING.
        namespace = types.SimpleNamespace(__annotations__={"hint": annotation})
        owner, local_names = self._find_field_owner(name, annotation) or self._declaring_class, self._scope
        if owner is not self._declaring_class and (module := sys.modules.get(getattr(owner, "__module__", ""))):
            local_names = {**local_names, **vars(module)}
        type_variables = {variable.__name__: variable for variable in getattr(owner, "__type_params__", ())}
        try:
            hint = get_type_hints(namespace, self._globals, local_names | type_variables, include_extras)["hint"]
        except Exception as error:
            raise ConfigError(f"{self._label}: cannot read the hint on {name!r}: {error}") from None
        hint = hint.type if isinstance(hint, InitVar) else hint
        return substitute_type_variables(hint, get_type_arguments(self._class_hint, owner)) if owner else hint

    def _find_field_owner(self, name: str, annotation: Any) -> type | None:
        """A constructor that dataclasses or attrs generate has the annotations of its base classes' fields."""
        for base in self._base_classes:
            annotations = inspect.get_annotations(base) if _has_fields(base) else {}
            if any(annotations.get(field_name) is annotation for field_name in (name, f"_{name}")):
                return base
        return None


def normalize_hint(hint: Any) -> Any:
    """Return `hint` without None and aliases."""
    return reduce(operator.or_, _flatten_union(hint))


def _allows_none(hint: Any) -> bool:
    return _allows_none(get_args(hint)[0]) if get_origin(hint) is Annotated else types.NoneType in get_args(hint)


def format_hint(hint: Any) -> str:
    return getattr(hint, "__name__", repr(hint)) if get_origin(hint) is None else repr(hint)


def get_class(hint: Any) -> Any:
    """Return `hint` without metadata and type arguments."""
    return get_class(get_args(hint)[0]) if get_origin(hint) is Annotated else get_origin(hint) or hint


def is_message_context(hint: Any) -> bool:
    return isinstance(hint_class := get_class(hint), type) and issubclass(hint_class, Envelope | Stamp)


def is_session_class(hint: object) -> bool:
    # A handler that is annotated with a session class has imported SQLAlchemy, so it need not be imported here.
    class_paths = [("sqlalchemy.orm", "Session"), ("sqlalchemy.ext.asyncio", "AsyncSession")]
    session_classes = [getattr(sys.modules[module], name) for module, name in class_paths if module in sys.modules]
    return isinstance(hint, type) and issubclass(hint, tuple(session_classes))


def get_generic_hints(hint: Any) -> tuple[Any, ...]:
    """Return the alternatives of a message hint if any of them has type arguments, or else nothing."""
    options = _list_options(hint)
    return tuple(options) if any(map(get_args, options)) else ()


def _list_options(hint: Any) -> list[Any]:
    return list(hint) if isinstance(hint, list | tuple) else _flatten_union(hint)


def _flatten_union(hint: Any) -> list[Any]:
    if hasattr(hint, "__value__") and not isinstance(hint, type):  # An alias made by the `type` statement.
        return _flatten_union(hint.__value__)
    if get_origin(hint) is Annotated and _allows_none(hint):
        return [Annotated[normalize_hint(get_args(hint)[0]), *get_args(hint)[1:]]]
    if get_origin(hint) in (Union, types.UnionType):
        return [
            member for option in get_args(hint) if option is not types.NoneType for member in _flatten_union(option)
        ]
    return [hint]


def _is_message_class(hint: object) -> bool:
    if not isinstance(hint, type) or hint is Envelope or getattr(hint, "_is_protocol", False):
        return False
    return hint is object or hint.__module__ not in ("builtins", "typing", "collections.abc")


def _has_fields(base: type) -> bool:
    return not vars(base).keys().isdisjoint(("__dataclass_fields__", "__attrs_attrs__"))


def _is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
