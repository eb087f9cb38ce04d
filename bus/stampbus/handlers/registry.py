"""Stores an app's handlers, and looks them up by message."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

from stampbus._internal.generics import has_lost_type_arguments, match_type_arguments
from stampbus.errors import ConfigError
from stampbus.handlers.signature import Parameter
from stampbus.stamps import HandledStamp


@dataclass(eq=False, slots=True)
class Handler:
    name: str
    function: Callable[..., Any]
    types: tuple[type, ...]
    is_async: bool = False
    parameters: tuple[Parameter, ...] = ()
    """The parameters after the message."""
    bus: str | None = None
    from_transport: str | None = None
    priority: int = 0
    batch_of: Literal["messages", "envelopes"] | None = None
    """The item type of a batch handler's list."""
    generic_hints: tuple[Any, ...] = ()
    """The alternatives of its hint, if any of them has type arguments."""
    _none_result_stamp: HandledStamp = field(init=False)

    def __post_init__(self) -> None:
        self._none_result_stamp = HandledStamp(None, self.name)

    def create_stamp(self, result: object) -> HandledStamp:
        return self._none_result_stamp if result is None else HandledStamp(result, self.name)


class HandlerRegistry:
    def __init__(self) -> None:
        self.has_async = self.has_batches = self._has_generics = False
        self._by_name: dict[str, Handler] = {}
        self._sort_keys: dict[Handler, tuple[bool, int, int]] = {}
        self._by_base: dict[type, list[Handler]] = {}
        self._lookup_cache: dict[tuple[type, str, str | None], list[Handler]] = {}

    def __iter__(self) -> Iterator[Handler]:
        """Iterate by descending priority, then in registration order. Batch handlers come last."""
        return iter(sorted(self._sort_keys, key=self._sort_keys.__getitem__))

    def add(self, handler: Handler) -> None:
        # A retry skips the handlers that succeeded, and identifies them by name.
        if self._by_name.setdefault(handler.name, handler) is not handler:
            raise ConfigError(f"Two handlers are named {handler.name!r}. Give one of them name=.")
        self._sort_keys[handler] = bool(handler.batch_of), -handler.priority, len(self._sort_keys)
        for message_class in handler.types:
            # An abstract class or a protocol can match a message that does not inherit from it.
            is_nominal = type(message_class).__subclasscheck__ is type.__subclasscheck__
            self._by_base.setdefault(message_class if is_nominal else object, []).append(handler)
        self.has_async |= handler.is_async
        self.has_batches |= bool(handler.batch_of)
        self._has_generics |= bool(handler.generic_hints)
        self._lookup_cache = {}

    def find_for_message(self, message: object, bus: str, transport: str | None) -> list[Handler]:
        """As `find`, without the handlers whose hints have other type arguments than `message`."""
        handlers = self.find(type(message), bus, transport)
        if not self._has_generics:
            return handlers
        selected, undecided_hints = [], set()
        for handler in handlers:
            results = {
                hint: match_type_arguments(message, hint) if get_args(hint) else True
                for hint in handler.generic_hints or handler.types
                if isinstance(message, get_origin(hint) or hint)
            }
            if True in results.values():
                selected.append(handler)
            elif None in results.values():
                selected.append(handler)
                undecided_hints.add(frozenset(results))
        if len(undecided_hints) > 1 or (undecided_hints and has_lost_type_arguments(message)):
            names = " or ".join(sorted({repr(hint) for hints in undecided_hints for hint in hints}))
            raise ConfigError(
                f"The fields of this {type(message).__qualname__} do not show whether it is {names}. "
                "Create it with its type argument, without slots=True and after registering it with app.message(), "
                "or declare a subclass for each type argument."
            )
        return selected

    def find(self, message_class: type, bus: str, transport: str | None) -> list[Handler]:
        """`transport` is None for a message that was not received, in which case `from_transport` is ignored."""
        handlers = self._lookup_cache.get(key := (message_class, bus, transport))
        if handlers is None:
            candidates = {handler for base in message_class.__mro__ for handler in self._by_base.get(base, ())}
            handlers = self._lookup_cache[key] = [
                handler
                for handler in sorted(candidates, key=self._sort_keys.__getitem__)
                if issubclass(message_class, handler.types)
                and handler.bus in (None, bus)
                and (transport is None or handler.from_transport in (None, transport))
            ]
        return handlers
