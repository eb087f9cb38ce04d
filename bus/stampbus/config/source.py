"""Loads a configuration from a file or a mapping, and detects changes to its files."""

import logging
import os
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from stampbus.config.files import read_bytes, read_text
from stampbus.config.resolved import Config, prefix_errors
from stampbus.config.resolver import resolve_config
from stampbus.config.settings import read_environment
from stampbus.config.yaml_loader import parse_yaml
from stampbus.errors import ConfigError
from stampbus.serialization import Serializer
from stampbus.transports import Driver

logger = logging.getLogger("stampbus")

ConfigInput = str | os.PathLike[str] | Mapping[Any, Any] | None

# An editor truncates a file before writing it, and a partial file can be valid YAML.
_DEBOUNCE_SECONDS = 0.1


class ConfigSource:
    def __init__(
        self,
        config: ConfigInput = None,
        drivers: Mapping[str, Driver] | None = None,
        serializers: Mapping[str, Serializer] | None = None,
    ) -> None:
        if config is None:
            config = _find_default_config()
        self.path = None if isinstance(config, Mapping) else Path(config).absolute()
        self._mapping = config
        self._drivers = drivers
        self._serializers = serializers
        self._versions: dict[Path, tuple[int, ...] | None] = {}

    def load(self, *, allow_empty: bool = True) -> Config:
        self._versions = {}
        content = read_bytes(self._watch_file(self.path)) if self.path else None
        with prefix_errors(str(self.path or "")):
            raw_config = self._mapping if content is None else parse_yaml(content)
            if raw_config is None and not allow_empty:
                raise ConfigError("the file is empty")
            if raw_config is None:
                logger.warning("%s is empty, so every message is handled synchronously", self.path)
            directory = self.path.parent if self.path else Path.cwd()
            config = resolve_config(
                raw_config,
                drivers=self._drivers,
                serializers=self._serializers,
                directory=directory,
                read_file=lambda path: read_text(self._watch_file(path)),
            )
        return replace(config, path=self.path)

    def has_changed(self) -> bool:
        """Return whether a watched file has changed since `load`, and none was modified within `_DEBOUNCE_SECONDS`."""
        current_versions = {path: _get_file_version(path) for path in self._versions}
        if current_versions == self._versions:
            return False
        now = time.time()
        return not any(
            version and 0 <= now - version[0] / 1e9 < _DEBOUNCE_SECONDS for version in current_versions.values()
        )

    def _watch_file(self, path: Path) -> Path:
        self._versions.setdefault(path, _get_file_version(path))
        return path


def _find_default_config() -> Path | dict[str, Any]:
    environment, default_path = read_environment(), Path("stampbus.yaml")
    if environment.config or default_path.exists():
        return environment.config or default_path
    if environment.kubernetes_host:
        raise ConfigError(
            "This pod has no stampbus configuration, so every message would be handled by the process that dispatches "
            "it. Give its Deployment the label `stampbus.io/app: APP` and the annotation `stampbus.io/inject: "
            "CONTAINER`, or mount a stampbus.yaml and set STAMPBUS_CONFIG to its path. To run without one, use App({})"
        )
    return {}


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    # stat follows symbolic links, so it detects that Kubernetes has replaced the directory of a mounted file.
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_ctime_ns, status.st_ino, status.st_size
