"""The stamp classes of an app, and their wire form."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from stampbus._internal.identifiers import find_subclasses, get_qualified_name
from stampbus.errors import ConfigError
from stampbus.serialization.frame import WireStamp
from stampbus.serialization.schema import get_schema, has_fields
from stampbus.stamps import NonSendableStamp, Stamp

logger = logging.getLogger("stampbus")


@dataclass(frozen=True, slots=True)
class OpaqueStamp(Stamp):
    """A stamp whose class is not loaded, on an envelope that will be encoded again."""

    wire_stamp: WireStamp


class StampTypes:
    """A stamp class that is not registered travels under its qualified name. A wire name never causes an import."""

    def __init__(self) -> None:
        self.propagated_classes: frozenset[type[Stamp]] = frozenset()
        self._wire_names: dict[type, str] = {}
        self._registered_classes: dict[str, type] = {}
        self._loaded_classes: dict[str, type] = {}
        self._reported_classes: set[type] = set()

    def register(self, stamp_class: type[Stamp], name: str | None, aliases: Sequence[str], propagate: bool) -> None:
        if not (isinstance(stamp_class, type) and issubclass(stamp_class, Stamp) and has_fields(stamp_class)):
            raise ConfigError(
                f"register_stamp takes a dataclass that subclasses Stamp, got {stamp_class!r}. "
                "As a decorator, it goes above @dataclass."
            )
        qualified_name = get_qualified_name(stamp_class)
        if qualified_name.startswith("stampbus."):
            raise ConfigError(f"{stamp_class.__name__} is a built-in stamp, which cannot be registered")
        if stamp_class in self._wire_names:
            raise ConfigError(f"The stamp {qualified_name} is registered already")
        names = [qualified_name if name is None else name, qualified_name, *aliases]
        for wire_name in names:
            if not isinstance(wire_name, str) or not wire_name:
                raise ConfigError(f"The name and aliases of {qualified_name} must be non-empty str, got {wire_name!r}")
            if owner := self._registered_classes.get(wire_name):
                raise ConfigError(f"{qualified_name} and {get_qualified_name(owner)} are both named {wire_name!r}")
        self._registered_classes |= dict.fromkeys(names, stamp_class)
        self._wire_names[stamp_class] = names[0]
        if propagate:
            self.propagated_classes |= {stamp_class}

    def encode(self, stamp: Stamp) -> WireStamp:
        if type(stamp) is OpaqueStamp:
            return stamp.wire_stamp
        schema = get_schema(type(stamp))
        fields = schema.dump(stamp)
        corrections = schema.verify_round_trip(stamp, fields)
        wire_name = self._wire_names.get(type(stamp)) or get_qualified_name(type(stamp))
        wire_stamp: WireStamp = {"type": wire_name, "fields": from_json(fields)}
        if corrections:
            wire_stamp["corrections"] = corrections
        return wire_stamp

    def decode(self, wire_stamp: WireStamp) -> Stamp | None:
        """Return None if the stamp's class is not loaded. The stamp stays in the frame, for processes that load it."""
        name = wire_stamp["type"]
        stamp_class = self._registered_classes.get(name) or self._loaded_classes.get(name) or self._find_class(name)
        if not stamp_class or issubclass(stamp_class, NonSendableStamp):
            return None
        stamp: Stamp = get_schema(stamp_class).load(to_json(wire_stamp["fields"]), wire_stamp.get("corrections", ()))
        return stamp

    def _find_class(self, name: str) -> type | None:
        """Scan the loaded classes. If only one in another module matches `name`, log that it may have moved."""
        self._loaded_classes = loaded_classes = {
            get_qualified_name(stamp_class): stamp_class
            for stamp_class in find_subclasses(Stamp)
            if has_fields(stamp_class) and stamp_class is not OpaqueStamp
        }
        if name in loaded_classes:
            return loaded_classes[name]
        for qualified_name, stamp_class in loaded_classes.items():
            if stamp_class.__name__ == name.rpartition(".")[2] and stamp_class not in self._reported_classes:
                self._reported_classes.add(stamp_class)
                logger.warning(
                    "The stamp %r is unknown. If its class has moved to %s, list it in register_stamp(aliases=).",
                    name[:200],
                    qualified_name,
                )
        return None
