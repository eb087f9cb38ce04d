"""Maps a message class to transport names, with Symfony's precedence."""

from collections.abc import Container, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from stampbus.serialization.message_types import MessageTypes, find_loaded_names

Routes = Mapping[str, Sequence[str]]


class UnmatchedRoute(NamedTuple):
    route: str
    nearest: str | None

    def __str__(self) -> str:
        hint = f" Did you mean {self.nearest!r}?" if self.nearest else ""
        return f"The route {self.route!r} matches no known message.{hint}"


def match_routes(routes: Routes, names: Sequence[str], inherited: Iterable[str] = ()) -> tuple[str, ...] | None:
    """Return the union of all exact matches, or else the longest wildcard match, or else None."""
    if exact := [routes[name] for name in (*names, *inherited) if name in routes]:
        return _merge_names(exact)
    prefixes = sorted((name[:end] for name in names for end in range(len(name) + 1)), key=len, reverse=True)
    return next((_merge_names([routes[f"{prefix}*"]]) for prefix in prefixes if f"{prefix}*" in routes), None)


def _merge_names(groups: Iterable[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for group in groups for name in group))


class Router:
    def __init__(self, routes: Routes, types: MessageTypes) -> None:
        self._routes = routes
        self._types = types
        self._names_by_class: dict[type, tuple[str, ...]] = {}

    def get_transport_names(self, message_class: type) -> tuple[str, ...]:
        """Return an empty tuple for a message that is handled synchronously."""
        if message_class not in self._names_by_class:
            configured = match_routes(
                self._routes, self._types.get_all_names(message_class), self._get_inherited_names(message_class)
            )
            declarations = filter(None, map(self._types.declarations.get, message_class.__mro__))
            declared = _merge_names(declaration.transports for declaration in declarations)
            self._names_by_class[message_class] = declared if configured is None else configured
        return self._names_by_class[message_class]

    def find_unmatched_routes(self, ignored_routes: Container[str] = ()) -> list[UnmatchedRoute]:
        known_classes = self._types.list_classes()
        direct_names = {name for message_class in known_classes for name in self._types.get_all_names(message_class)}
        exact_names = direct_names.union(*map(self._get_inherited_names, known_classes), ["*"])

        def has_match(route: str) -> bool:
            return route in exact_names or (
                route.endswith("*") and any(name.startswith(route[:-1]) for name in direct_names)
            )

        routes = [route for route in self._routes if route not in ignored_routes and not has_match(route)]
        if routes:
            # A class that the app only dispatches is not registered, and its `__message_name__` names no module.
            direct_names |= (loaded_names := find_loaded_names())
            exact_names |= loaded_names
            routes = [route for route in routes if not has_match(route)]
        return [UnmatchedRoute(route, _find_nearest_name(route, direct_names)) for route in routes]

    def find_unrouted_classes(self) -> list[type]:
        """Return the known classes that have no route, excluding those with a known subclass."""
        known_classes = self._types.list_classes()
        bases = {base for message_class in known_classes for base in message_class.__mro__[1:]}
        return [
            message_class
            for message_class in known_classes
            if message_class not in bases and not self.get_transport_names(message_class)
        ]

    def _get_inherited_names(self, message_class: type) -> list[str]:
        return [name for base in message_class.__mro__[1:] for name in self._types.get_all_names(base)]


def _find_nearest_name(route: str, names: set[str]) -> str | None:
    if route.endswith("*"):
        names = {f"{name.rpartition('.')[0]}.*" for name in names}
    same_class_names = sorted(name for name in names if name.rpartition(".")[2] == route.rpartition(".")[2] != "*")
    return next(iter(same_class_names or get_close_matches(route, names, n=1)), None)
