"""Extracts the Messenger section and the parameters from a file in Symfony's layout."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from stampbus.config.models import MessengerConfig, validate_known_keys
from stampbus.config.resolved import prefix_errors
from stampbus.config.settings import read_environment

_ENVIRONMENT_PREFIX = "when@"


class Sections(NamedTuple):
    messenger: dict[Any, Any]
    parameters: dict[Any, Any]


def extract_sections(document: object) -> Sections:
    """Return the sections of `document`, with the `when@` block that APP_ENV selects merged into them."""
    root = _copy_mapping(document, "")
    overrides = {}
    for key in [key for key in root if str(key).startswith(_ENVIRONMENT_PREFIX)]:
        with prefix_errors(key):
            overrides[key.removeprefix(_ENVIRONMENT_PREFIX)] = _read_block(_copy_mapping(root.pop(key), ""))
    base = _read_block(root)
    environment = read_environment().symfony_environment if overrides else None
    if not environment and (names := [name for name, block in overrides.items() if any(block) and name != "test"]):
        raise ValueError(f"when@{names[0]}: set the environment variable APP_ENV, which selects the block to apply")
    if environment not in overrides:
        return base
    override = overrides[environment]
    return Sections(_merge_messenger(base.messenger, override.messenger), base.parameters | override.parameters)


def _read_block(block: dict[Any, Any]) -> Sections:
    parameters = _copy_mapping(block.pop("parameters", None), "parameters")
    if "framework" in block:
        block.pop("services", None)
        _reject_siblings(block, "framework")
        framework = _copy_mapping(block["framework"], "framework")
        # Any other key configures another Symfony component.
        names = ["messenger", *MessengerConfig.model_fields.keys() - {"serializer"}]
        block = {
            key: value
            for key, value in framework.items()
            if key in names or get_close_matches(str(key), ["messenger"], cutoff=0.8)
        }
        with prefix_errors("framework"):
            validate_known_keys(block, names)
    if "messenger" in block:
        _reject_siblings(block, "messenger")
        block = _copy_mapping(block["messenger"], "messenger")
    return Sections(block, parameters)


def _reject_siblings(block: Mapping[Any, Any], wrapper: str) -> None:
    for key in block:
        if key in MessengerConfig.model_fields:
            raise ValueError(f"{key!r} is at the same level as {wrapper!r}. Move it under `messenger:`")
    validate_known_keys(block, [wrapper, "parameters"])


def _copy_mapping(value: object, key: str) -> dict[Any, Any]:
    with prefix_errors(key):
        if value not in (None, []) and not isinstance(value, Mapping):
            raise ValueError(f"expected a mapping, got {'a list' if isinstance(value, list) else 'a single value'}")
    return dict(value) if isinstance(value, Mapping) else {}


def _merge_messenger(base: dict[Any, Any], override: dict[Any, Any]) -> dict[Any, Any]:
    base_transports, override_transports = _expand_transports(base), _expand_transports(override)
    for name, transport in override_transports.items():
        if str(transport.get("dsn")).startswith("in-memory:"):
            # These options belong to the broker that is replaced.
            base_transports.get(name, {}).pop("options", None)
    return dict(_merge_values(base | {"transports": base_transports}, override | {"transports": override_transports}))


def _expand_transports(messenger: Mapping[Any, Any]) -> dict[Any, dict[Any, Any]]:
    return {
        name: {"dsn": transport} if isinstance(transport, str) else _copy_mapping(transport, f"transports.{name}")
        for name, transport in _copy_mapping(messenger.get("transports"), "transports").items()
    }


def _merge_values(base: Any, override: Any) -> Any:
    """Mappings are merged by key, and an empty section changes nothing. Any other value is replaced."""
    if not isinstance(base, Mapping) or not isinstance(override or {}, Mapping) or override is False:
        return override
    return {**base, **{key: _merge_values(base.get(key), value) for key, value in (override or {}).items()}}
