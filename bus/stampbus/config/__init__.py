"""`source` reads a file, `models` validates its structure, and `resolver` turns that into a `resolved.Config`."""

from stampbus.config.resolved import Config, TransportSettings
from stampbus.config.resolver import resolve_config
from stampbus.config.source import ConfigInput, ConfigSource

__all__ = ["Config", "ConfigInput", "ConfigSource", "TransportSettings", "resolve_config"]
