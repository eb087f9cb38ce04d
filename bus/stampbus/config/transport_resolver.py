"""Resolves each transport's settings and its failure transport."""

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus._internal.redaction import register_secret
from stampbus.config.models import (
    MessengerConfig,
    RetryConfig,
    reject_boolean_numbers,
    validate_known_keys,
)
from stampbus.config.queue_identity import is_same_queue
from stampbus.config.resolved import TransportSettings, prefix_errors
from stampbus.config.settings import read_environment
from stampbus.errors import ConfigError
from stampbus.serialization import Serializer
from stampbus.serialization.registry import SERIALIZERS, Codec
from stampbus.transports import Driver, Dsn, TransportOptions, TransportSpec
from stampbus.transports.registry import DRIVERS, SCHEMES

# Accepted without effect: they tune the polling of PHP's Doctrine transport, or enable what is always on.
_PHP_ONLY_OPTIONS = {"sql": ("check_delayed_interval", "get_notify_timeout"), "memory": ("serialize",)}


def resolve_transport(
    name: str,
    document: MessengerConfig,
    drivers: Mapping[str, Driver],
    serializers: Mapping[str, Serializer],
    directory: Path,
    expand_url: Callable[[str], str],
    section: str = "transports",
) -> TransportSettings | None:
    """`expand_url` expands the parameters in DATABASE_URL."""
    transport = document.transports[name]
    with prefix_errors(f"{section}.{name}.dsn"):
        dsn = _parse_dsn(transport.dsn, expand_url)
        if dsn.scheme == "sync":
            return None
        if dsn.scheme not in drivers and dsn.scheme not in DRIVERS:
            validate_known_keys([dsn.scheme], [*DRIVERS.list_names(), *drivers, "sync", "doctrine"], "scheme")
        driver = drivers.get(dsn.scheme) or DRIVERS.load(dsn.scheme)
        dsn_options = driver.read_dsn(dsn)

    codec = _resolve_codec(name, document, driver, serializers, section)
    layout = codec.serializer.layout
    if layout and driver.layouts and (validate_layout := driver.layouts[layout]):
        with prefix_errors(f"transports.{name}.dsn"):
            validate_layout(dsn, transport.options)
    with prefix_errors(f"transports.{name}.retry_strategy"):
        _validate_retry_delays(transport.retry_strategy, driver)
    default_queue_name = codec.serializer.default_queue_name or name
    explicit_options = {key: value for key, value in {**transport.options, **dsn.query}.items() if value is not None}
    for key in _PHP_ONLY_OPTIONS.get(SCHEMES.get(dsn.scheme, ""), ()):
        explicit_options.pop(key, None)
    for key in explicit_options:
        if "password" in key:
            register_secret(str(explicit_options[key]))
    with prefix_errors(f"{section}.{name}.options"):
        validate_known_keys(explicit_options, driver.options.model_fields, "option")
        reject_boolean_numbers(explicit_options, driver.options)
        options = driver.options.model_validate({"queue_name": default_queue_name, **dsn_options, **explicit_options})
    spec = _resolve_relative_paths(TransportSpec(replace(dsn, query={}), options, codec.name, layout=layout), directory)
    # The top-level store is this service's own, in which the consumer of a send_only queue would never look.
    default_store = None if transport.send_only else document.store
    store = transport.store or (name if driver.has_store else default_store)
    return TransportSettings(
        spec,
        driver,
        codec,
        transport.retry_strategy,
        rate_limit=transport.rate_limit,
        circuit_breaker=transport.circuit_breaker,
        batch=transport.batch,
        outbox=transport.outbox,
        store=store,
        subscriptions=transport.subscriptions,
        is_external=transport.send_only,
        claim_check=transport.claim_check and transport.claim_check.resolve_directory(directory),
    )


def _resolve_codec(
    name: str, document: MessengerConfig, driver: Driver, serializers: Mapping[str, Serializer], section: str
) -> Codec:
    """A transport that names no serializer uses `default_serializer` if `driver` supports its layout, else native."""
    if not (serializer_name := document.transports[name].serializer):
        with prefix_errors("serializer.default_serializer"):
            codec = _load_codec(document.serializer.default_serializer, serializers)
        return codec if driver.supports_layout(codec.serializer.layout) else _load_codec("native", serializers)
    with prefix_errors(f"{section}.{name}.serializer"):
        codec = _load_codec(serializer_name, serializers)
        if not driver.supports_layout(layout := codec.serializer.layout):
            raise ValueError(f"{serializer_name!r} needs the {layout!r} queue layout, which this transport lacks")
        return codec


def _load_codec(name: str, serializers: Mapping[str, Serializer]) -> Codec:
    if name not in serializers and name not in SERIALIZERS:
        raise ValueError(
            f"unknown serializer {name!r}. Write {' or '.join(map(repr, [*SERIALIZERS.list_names(), *serializers]))}, "
            f"or install a distribution that registers it under {SERIALIZERS.group}"
        )
    return Codec(name, serializers.get(name) or SERIALIZERS.load(name))


def _validate_retry_delays(retry: RetryConfig, driver: Driver) -> None:
    """Reject a strategy whose last delay, before jitter, exceeds the limit of a driver that declares one."""
    limit_ms = driver.max_delay * 1000
    if driver.max_delay == MAX_DELAY_SECONDS or retry.service or not (retry.max_retries and retry.delay):
        return
    if 0 < retry.max_delay <= limit_ms:
        return
    # Compared as logarithms, because the power can overflow.
    if not limit_ms or (retry.max_retries - 1) * math.log(retry.multiplier) > math.log(limit_ms / retry.delay):
        setting = "max_delay" if limit_ms else "delay"
        raise ValueError(
            f"a delay exceeds the driver's max_delay, {driver.max_delay:g} s. Set {setting}: {limit_ms:.0f}"
        )


def _parse_dsn(text: str, expand_url: Callable[[str], str]) -> Dsn:
    if parameter := re.search(r"%kernel\.\w+%", text):
        raise ValueError(f"{parameter[0]} in a variable or file is expanded only by %env(resolve:NAME)%")
    dsn = Dsn.parse(text)
    if dsn.scheme == "doctrine":
        if [host.name for host in dsn.hosts] != ["default"]:
            raise ValueError(
                "the only connection is doctrine://default, the database in DATABASE_URL. "
                "For another, write its postgresql:// or sqlite:/// URL"
            )
        if not (url := read_environment().database_url):
            raise ValueError("doctrine://default needs the environment variable DATABASE_URL")
        database = Dsn.parse(expand_url(url))
        query = {key: value for key, value in database.query.items() if key not in ("serverVersion", "charset")}
        dsn = replace(database, query={**query, **dsn.query})
    # A SQLAlchemy URL names a driver after a plus sign. The transport selects its own.
    return replace(dsn, scheme=dsn.scheme.partition("+")[0]) if dsn.scheme.startswith(("postgres", "sqlite")) else dsn


def add_failure_transports(
    document: MessengerConfig, declared_transports: Mapping[str, TransportSettings]
) -> dict[str, TransportSettings]:
    failure_transports_by_path = {
        f"transports.{name}.failure_transport": document.transports[name].failure_transport
        for name in declared_transports
    }
    for config_path, target in {"failure_transport": document.failure_transport, **failure_transports_by_path}.items():
        with prefix_errors(config_path):
            if target in document.transports and target not in declared_transports:
                raise ValueError(f"{target!r} is sync://, which cannot store failures")
            validate_known_keys([target] if target else [], declared_transports, "transport")

    default_target = document.failure_transport or ("failed" if "failed" in declared_transports else None)
    failure_names = {default_target, *failure_transports_by_path.values()}
    transports = {
        name: _mark_as_failure_transport(settings) if name in failure_names else settings
        for name, settings in declared_transports.items()
    }
    for name in [name for name in declared_transports if name not in failure_names]:
        settings = declared_transports[name]
        target = document.transports[name].failure_transport or default_target or f"{name}_failed"
        if target not in transports:
            implicit_settings = _mark_as_failure_transport(
                settings, queue_name=f"{settings.spec.options.queue_name}_failed"
            )
            transports[target] = replace(implicit_settings, is_implicit=True)
        transports[target] = _mark_as_failure_transport(transports[target])
        transports[name] = replace(settings, failure_transport=target)
        if settings.driver.durable and not transports[target].driver.durable:
            raise ConfigError(f"transports.{name}: its failures would be lost in {target!r}, which is in memory")
    _reject_shared_queues(transports)
    return transports


def _mark_as_failure_transport(settings: TransportSettings, **option_changes: Any) -> TransportSettings:
    options = settings.spec.options.model_copy(update=option_changes)
    return replace(settings, spec=replace(settings.spec, options=options, holds_failures=True))


def _reject_shared_queues(transports: Mapping[str, TransportSettings]) -> None:
    """A failure queue that is also a work queue would redeliver its failures indefinitely."""
    work_names = [name for name, settings in transports.items() if not settings.spec.holds_failures]
    for name, settings in transports.items():
        if settings.spec.holds_failures and settings.driver.durable:
            for work_name in work_names:
                if is_same_queue(settings, transports[work_name]):
                    raise ConfigError(
                        f"transports.{name}: the same queue as {work_name!r}. Give it its own queue_name."
                    )


def _resolve_relative_paths(spec: TransportSpec[TransportOptions], directory: Path) -> TransportSpec[TransportOptions]:
    """Make the TLS and SQLite paths of `spec` absolute, so that they do not depend on the working directory."""
    files = {name: (directory / value).absolute() for name, value in spec.options if isinstance(value, Path)}
    dsn = spec.dsn
    if dsn.scheme == "sqlite":
        from stampbus.transports.sql import get_sqlite_path

        dsn = replace(dsn, path="/" + quote(os.fsencode((directory / get_sqlite_path(dsn)).absolute())))
    return replace(spec, dsn=dsn, options=spec.options.model_copy(update=files))
