"""The message classes of an app, and their wire names."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from operator import contains
from types import ModuleType

from pydantic import BaseModel

from stampbus._internal.formatting import format_suggestion
from stampbus._internal.generics import enable_type_argument_recording, list_argument_classes
from stampbus._internal.identifiers import find_subclasses, get_qualified_name
from stampbus.errors import ConfigError, DecodeError, UnknownTypeError
from stampbus.serialization.schema import has_fields
from stampbus.serialization.stamp_types import StampTypes
from stampbus.stamps import Stamp

_UNIVERSAL_BASES = (object, BaseModel)
_MISS_TTL_SECONDS = 1


@dataclass(frozen=True)
class Declaration:
    """The arguments of `app.message` for one class."""

    name: str | None = None
    aliases: tuple[str, ...] = ()
    transports: tuple[str, ...] = ()


class MessageTypes:
    """The classes that may be decoded. A wire name never causes an import."""

    def __init__(self) -> None:
        self.declarations: dict[type, Declaration] = {}
        self.stamps = StampTypes()
        self.routes: Iterable[str] = ()
        """The configured routes. A loaded class that matches one may be decoded, too."""
        self._root_classes: dict[type, None] = {}
        self._declared_classes: dict[str, type] = {}
        self._wire_names: dict[type, str] = {}
        self._classes_by_name: dict[str, type] = {}
        self._parametrizations: dict[tuple[str, ...], type] = {}
        self._miss_version: object = None
        self._miss_expires_at = 0.0

    def add(self, message_class: type) -> None:
        if message_class not in _UNIVERSAL_BASES:
            enable_type_argument_recording(message_class)
            self._root_classes[message_class] = None
            self._classes_by_name, self._miss_version = {}, None

    def declare(self, message_class: type, declaration: Declaration) -> None:
        if not has_fields(message_class):
            raise ConfigError(
                f"{message_class!r} is neither a dataclass nor a pydantic model. Put @app.message above @dataclass."
            )
        wire_name = declaration.name or _get_own_name(message_class) or get_qualified_name(message_class)
        for name in (wire_name, *declaration.aliases):
            _claim_name(self._declared_classes, name, message_class)
        self.declarations[message_class] = declaration
        self._wire_names.pop(message_class, None)
        self.add(message_class)

    def validate_names(self) -> None:
        """Raise ConfigError if a registered class, or a subclass of one, has another's name as `__message_name__`."""
        owners = dict(self._declared_classes)
        for message_class in _list_message_classes(self._root_classes):
            if message_class not in self.declarations and (name := _get_own_name(message_class)):
                _claim_name(owners, name, message_class)

    def copy_with_routes(self, routes: Iterable[str]) -> "MessageTypes":
        """Return a copy that shares the registrations, and has its own `routes` and lookup cache."""
        types = copy(self)
        types.routes, types._classes_by_name, types._miss_version = routes, {}, None
        return types

    def is_same_app(self, other: "MessageTypes") -> bool:
        """Return whether both are copies of one app's types."""
        return self.declarations is other.declarations

    def copy_with_sent_types(self) -> "MessageTypes":
        """Return a copy that also includes the classes which the app only dispatches."""
        types = copy(self)
        types._root_classes, types._classes_by_name = {**dict.fromkeys(self._wire_names), **self._root_classes}, {}
        types._miss_version = None
        return types

    def get_wire_name(self, message_class: type) -> str:
        if message_class not in self._wire_names:
            self._wire_names[message_class] = self.get_all_names(message_class)[0]
        return self._wire_names[message_class]

    def get_all_names(self, message_class: type) -> list[str]:
        """Return the wire name, followed by the other names that are accepted for `message_class`."""
        declaration = self.declarations.get(message_class, Declaration())
        names = filter(None, [declaration.name, _get_own_name(message_class)])
        return [*names, get_qualified_name(message_class), *declaration.aliases]

    def find(self, name: str) -> type | None:
        if name not in self._classes_by_name:
            self._classes_by_name = {
                known_name: message_class
                # A class that is only routed yields a shared name to one that is registered.
                for message_class in (*self.list_classes(), *_list_message_classes(self._root_classes))
                for known_name in self.get_all_names(message_class)
            } | self._declared_classes
        return self._classes_by_name.get(name)

    def find_cached(self, name: str) -> type | None:
        """As `find`, but a stream of unknown names scans the loaded classes only once per `_MISS_TTL_SECONDS`.

        An import, a registration, a first dispatch of a class or new routes cause a scan at once.
        """
        if message_class := self._classes_by_name.get(name):
            return message_class
        version = len(sys.modules), len(self._wire_names), self.routes
        if version == self._miss_version and time.monotonic() < self._miss_expires_at:
            return None
        if not (message_class := self.find(name)):
            self._miss_version = version
            self._miss_expires_at = time.monotonic() + _MISS_TTL_SECONDS
        return message_class

    def get_names(self) -> list[str]:
        """Return the names that the last scan found."""
        return list(self._classes_by_name)

    def get_class(self, name: str, type_arguments: Sequence[str] = ()) -> type:
        """`type_arguments` is the result of `get_type_argument_names` in the producer. Raises DecodeError."""
        if not (message_class := self._classes_by_name.get(name) or self.find(name)):
            suggestion = format_suggestion(name[:200], self._classes_by_name)
            raise UnknownTypeError(f"Unknown message type {name[:200]!r}.{suggestion}")
        if name[-1] != "]" or name != get_qualified_name(message_class):
            return message_class
        if (key := (name, *type_arguments)) not in self._parametrizations:
            self._parametrizations[key] = self._select_parametrization(message_class, type_arguments)
        return self._parametrizations[key]

    def get_type_argument_names(self, message_class: type) -> list[str]:
        """Return the full names of a pydantic generic's type arguments. Its own name has only their last parts."""
        return [self.get_all_names(argument)[0] for argument in list_argument_classes(message_class)]

    def _select_parametrization(self, message_class: type, type_arguments: Sequence[str]) -> type:
        """Return the class that has the same name as `message_class`, and `type_arguments`."""
        name = get_qualified_name(message_class)
        siblings: list[type] = type.__subclasses__(message_class.__bases__[0])
        candidates = [sibling for sibling in siblings if get_qualified_name(sibling) == name]
        for candidate in candidates:
            accepted_names = [*map(self.get_all_names, list_argument_classes(candidate))]
            if len(accepted_names) == len(type_arguments) and all(map(contains, accepted_names, type_arguments)):
                return candidate
        if type_arguments:
            raise UnknownTypeError(
                f"Unknown message type {name!r} with the arguments {', '.join(type_arguments)[:200]}"
            )
        if len(candidates) > 1:
            raise DecodeError(f"Several classes are named {name!r}. Give each its own name with app.message(name=).")
        return message_class

    def list_classes(self) -> list[type]:
        return _list_message_classes([*self._iterate_routed_classes(), *self._root_classes])

    def _iterate_routed_classes(self) -> Iterator[type]:
        exact_routes = {route for route in self.routes if not route.endswith("*")}
        prefixes = tuple(route[:-1] for route in self.routes if route.endswith("*") and "." in route)
        route_modules = {route.rpartition(".")[0] for route in self.routes}
        for module_name, module in list(sys.modules.items()):
            if module_name in route_modules or module_name == "__main__" or module_name.startswith(prefixes):
                for value in _iterate_classes(module):
                    name = get_qualified_name(value)
                    if (name in exact_routes or name.startswith(prefixes)) and not issubclass(value, Stamp):
                        yield value


def find_loaded_names() -> set[str]:
    """Return the `__message_name__` of each class that a loaded module defines. This scans all modules."""
    classes = (value for module in list(sys.modules.values()) for value in _iterate_classes(module))
    return {name for value in classes if isinstance(name := vars(value).get("__message_name__"), str)}


def _iterate_classes(module: object) -> Iterator[type]:
    # isinstance would evaluate a lazy proxy, such as Django's settings.
    # For the same reason, `object.__getattribute__` bypasses the hook of a lazily loaded module.
    namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
    return (value for value in list(namespace.values()) if issubclass(type(value), type))


def _list_message_classes(roots: Iterable[type]) -> list[type]:
    return [*dict.fromkeys(subclass for root in roots for subclass in find_subclasses(root) if has_fields(subclass))]


def _get_own_name(message_class: type) -> str | None:
    """Return the `__message_name__` in the body of `message_class`. A base class's is not inherited."""
    name = vars(message_class).get("__message_name__")
    if name is None or (isinstance(name, str) and name):
        return name
    raise ConfigError(f"{get_qualified_name(message_class)}.__message_name__ must be a non-empty str, got {name!r}")


def _claim_name(owners: dict[str, type], name: str, message_class: type) -> None:
    if (owner := owners.setdefault(name, message_class)) is not message_class:
        raise ConfigError(
            f"{get_qualified_name(message_class)} and {get_qualified_name(owner)} are both named {name!r}"
        )
