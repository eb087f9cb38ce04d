"""Lookup by name of the objects that distributions register under an entry-point group."""

import logging
import sys
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, TypeVar

from stampbus._internal.formatting import format_error, format_suggestion
from stampbus.errors import ConfigError

logger = logging.getLogger("stampbus")

PluginT = TypeVar("PluginT")


class PluginRegistry(Generic[PluginT]):
    """An entry point is imported when its name is requested, so a broken one affects only the apps that use it.

    `built_ins` maps reserved names to `module:attribute`. Requesting one does not scan the installed distributions.
    """

    def __init__(self, group: str, plugin_class: type[PluginT], built_ins: Mapping[str, str]) -> None:
        self.group = group
        self._plugin_class = plugin_class
        self._built_ins = {name: [EntryPoint(name, value, group)] for name, value in built_ins.items()}
        self._last_scan: tuple[list[str], dict[str, list[EntryPoint]]] | None = None

    def __contains__(self, name: object) -> bool:
        return name in self._built_ins or name in self._get_installed()

    def list_names(self) -> list[str]:
        return [*self._built_ins, *self._get_installed()]

    def load(self, name: str) -> PluginT:
        """Raise ConfigError if `name` is unknown, is registered twice, or does not refer to a `plugin_class`."""
        if name not in self:
            raise ConfigError(f"{self.group} has no entry point {name!r}.{format_suggestion(name, self.list_names())}")
        entry_point, *duplicates = candidates = self._built_ins.get(name) or self._get_installed()[name]
        subject = f"the {self.group} entry point {name!r}"
        if duplicates:
            origins = " and ".join(sorted(map(_format_origin, candidates)))
            raise ConfigError(f"{subject} is registered more than once: {origins}. Uninstall all but one")
        try:
            plugin = entry_point.load()
        except Exception as error:
            raise ConfigError(f"cannot load {subject}, {_format_origin(entry_point)}: {format_error(error)}") from error
        if not isinstance(plugin, self._plugin_class):
            raise ConfigError(
                f"{subject}, {_format_origin(entry_point)}, must be a {self._plugin_class.__name__} instance, "
                f"got {type(plugin).__name__}"
            )
        return plugin

    def _get_installed(self) -> dict[str, list[EntryPoint]]:
        """Return the entry points by name. The scan is repeated only if `sys.path` has changed."""
        if self._last_scan is None or self._last_scan[0] != sys.path:
            self._last_scan = list(sys.path), self._scan_distributions()
        return self._last_scan[1]

    def _scan_distributions(self) -> dict[str, list[EntryPoint]]:
        installed: dict[str, list[EntryPoint]] = {}
        for entry_point in entry_points(group=self.group):
            if entry_point.name in self._built_ins:
                origin = _format_origin(entry_point)
                logger.warning("Ignoring %s: the %s name %r is built in", origin, self.group, entry_point.name)
            else:
                installed.setdefault(entry_point.name, []).append(entry_point)
        return installed


def _format_origin(entry_point: EntryPoint) -> str:
    return f"{entry_point.value} from {entry_point.dist.name if entry_point.dist else 'stampbus'}"
