"""Resolves a parsed configuration: expands placeholders, fills in defaults and validates cross-references."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from stampbus._internal.constants import DEFAULT_BUS
from stampbus._internal.formatting import format_suggestion
from stampbus.config.files import read_text
from stampbus.config.models import (
    BusConfig,
    MessengerConfig,
    ScheduleConfig,
    validate_known_keys,
)
from stampbus.config.placeholders import PlaceholderExpander
from stampbus.config.resolved import Config, prefix_errors
from stampbus.config.symfony_document import extract_sections
from stampbus.config.topic_resolver import resolve_topic, validate_send_only, validate_subscriptions
from stampbus.config.transport_resolver import add_failure_transports, resolve_transport
from stampbus.errors import ConfigError
from stampbus.serialization import Serializer
from stampbus.transports import Driver

_WORK_TRANSPORT_KEYS = {"rate_limit", "circuit_breaker", "batch", "claim_check", "outbox", "store", "subscriptions"}


def resolve_config(
    raw_config: object,
    *,
    expand: bool = True,
    drivers: Mapping[str, Driver] | None = None,
    serializers: Mapping[str, Serializer] | None = None,
    directory: Path = Path(),
    read_file: Callable[[Path], str] = read_text,
) -> Config:
    """Relative paths are resolved against `directory`. Placeholders are expanded only if `expand` is set."""
    with prefix_errors(""):
        try:
            messenger, parameters = extract_sections(raw_config)
            expander = PlaceholderExpander(parameters, directory, read_file)
            document = MessengerConfig.model_validate(expander.expand_value(messenger) if expand else messenger)
        except RecursionError:
            raise ValueError("nested too deeply") from None
    buses = document.buses or {DEFAULT_BUS: BusConfig()}
    with prefix_errors("default_bus"):
        if document.default_bus is None and len(buses) > 1:
            raise ValueError(f"required with several buses. Choose from {', '.join(buses)}.")
        default_bus = document.default_bus or next(iter(buses))
        validate_known_keys([default_bus], buses, "bus")

    expand_url = partial(expander.expand_text, is_free_text=True)
    declared_transports = {
        name: resolve_transport(name, document, drivers or {}, serializers or {}, directory, expand_url)
        for name in document.transports
    }
    external = {name: settings for name, settings in declared_transports.items() if settings and settings.is_external}
    for name in external:
        validate_send_only(name, document)
    transports = add_failure_transports(
        document,
        {name: settings for name, settings in declared_transports.items() if settings and name not in external},
    )
    if conflicts := sorted(transports.keys() & external.keys()):
        raise ConfigError(f"transports.{conflicts[0]}.send_only: a failure transport must be readable")
    transports |= external
    sync_transports = frozenset(declared_transports.keys() - transports.keys())
    for name in document.topics:
        if name in transports or name in sync_transports:
            raise ConfigError(f"topics.{name}: a transport has the same name, so a route to it would be ambiguous")
        resolve = partial(
            resolve_transport,
            name,
            drivers=drivers or {},
            serializers=serializers or {},
            directory=directory,
            expand_url=expand_url,
            section="topics",
        )
        transports[name] = resolve_topic(name, document, resolve)
    config = Config(default_bus, buses, transports, sync_transports, document.routing, document.revision)
    for route, names in document.routing.items():
        for name in names:
            config.validate_destination(name, f"routing.{route}")
    with prefix_errors("store"):
        validate_known_keys(filter(None, [document.store]), transports, "transport")
        if document.store and not transports[document.store].driver.has_store:
            raise ValueError(f"{document.store!r} has no store (SupportsStore). Name a Redis or SQL transport")
    for name, transport in document.transports.items():
        if name in config.work_transports or name in external:
            _validate_transport_references(name, config)
        elif unused_keys := sorted(transport.model_fields_set & _WORK_TRANSPORT_KEYS):
            raise ConfigError(f"transports.{name}.{unused_keys[0]}: has no effect, because no worker consumes {name!r}")
    for name in config.topics:
        _validate_transport_references(name, config)
    for name in config.work_transports:
        validate_subscriptions(name, config)
    return replace(
        config,
        schedules={name: _resolve_schedule(name, schedule, config) for name, schedule in document.schedules.items()},
    )


def _validate_transport_references(name: str, config: Config) -> None:
    """Validate the `store` and `outbox` of the transport `name`."""
    settings = config.transports[name]
    config_path = f"topics.{name}" if settings.is_topic else f"transports.{name}"
    if settings.store:
        # Another service's store is declared as a send_only transport.
        if settings.store not in config.transports:
            config.validate_queue(settings.store, f"{config_path}.store")
        driver = config.transports[settings.store].driver
        if not driver.has_store or (settings.driver.durable and not driver.durable):
            raise ConfigError(
                f"{config_path}.store: {settings.store!r} has no durable store (SupportsStore). "
                "Name a Redis or SQL transport"
            )
    if settings.rate_limit:
        config.get_store_name(name, f"{config_path}.rate_limit")
    if settings.claim_check:
        if not settings.is_external:  # Only a consumer writes to the store.
            config.get_store_name(name, f"{config_path}.claim_check")
        if settings.spec.layout:
            raise ConfigError(f"{config_path}.claim_check: a {settings.spec.layout} consumer cannot read a reference")
    if settings.outbox:
        config.validate_destination(settings.outbox, f"{config_path}.outbox")
        if (outbox := config.transports.get(settings.outbox)) and outbox.is_external:
            config.validate_queue(settings.outbox, f"{config_path}.outbox")
        if not outbox or not (outbox.driver.has_outbox or not (outbox.driver.durable or settings.driver.durable)):
            raise ConfigError(f"{config_path}.outbox: {settings.outbox!r} is not an SQL transport (SupportsOutbox)")


def _resolve_schedule(name: str, schedule: ScheduleConfig, config: Config) -> ScheduleConfig:
    config_path, candidates = f"schedules.{name}", config.work_transports
    if not (transport := schedule.transport or (candidates[0] if len(candidates) == 1 else None)):
        raise ConfigError(f"{config_path}: name its transport.{format_suggestion('', candidates)}")
    config.validate_work_queue(transport, f"{config_path}.transport")
    config.get_store_name(transport, config_path)
    with prefix_errors(f"{config_path}.bus"):
        validate_known_keys(filter(None, [schedule.bus]), config.buses, "bus")
    return schedule.model_copy(update={"transport": transport})
