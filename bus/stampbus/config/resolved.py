"""A configuration with every default filled in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from stampbus._internal.formatting import format_violations, get_violations
from stampbus.config.models import (
    BatchConfig,
    BusConfig,
    CircuitBreakerConfig,
    ClaimCheckConfig,
    RateLimitConfig,
    RetryConfig,
    ScheduleConfig,
    validate_known_keys,
)
from stampbus.errors import ConfigError
from stampbus.serialization.registry import Codec
from stampbus.transports import Driver, TransportOptions, TransportSpec


@dataclass(frozen=True)
class TransportSettings:
    spec: TransportSpec[TransportOptions]
    driver: Driver
    codec: Codec
    retry: RetryConfig
    failure_transport: str | None = None
    """None only for a failure transport itself."""
    is_implicit: bool = False
    """True for a failure transport that the file does not declare."""
    rate_limit: RateLimitConfig | None = None
    circuit_breaker: CircuitBreakerConfig | None = None
    batch: BatchConfig = field(default_factory=BatchConfig)
    outbox: str | None = None
    store: str | None = None
    """The transport that stores its unique keys, rate limit and schedules, or None if no store is available."""
    claim_check: ClaimCheckConfig | None = None
    subscriptions: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """The patterns for each topic."""
    is_external: bool = False
    """True for a topic or a `send_only` transport, whose messages other services consume."""
    is_topic: bool = False


@dataclass(frozen=True)
class Config:
    default_bus: str
    buses: Mapping[str, BusConfig]
    transports: Mapping[str, TransportSettings]
    """The transports that have a queue, and the topics."""
    sync_transports: frozenset[str]
    routing: Mapping[str, tuple[str, ...]]
    revision: str | None = None
    schedules: Mapping[str, ScheduleConfig] = field(default_factory=dict)
    """The `transport` of each is set."""
    path: Path | None = None
    """The file that it was loaded from."""

    @property
    def work_transports(self) -> list[str]:
        return [name for name in self.owned_transports if not self.transports[name].spec.holds_failures]

    @property
    def owned_transports(self) -> list[str]:
        """The work transports and the failure transports."""
        return [name for name, settings in self.transports.items() if not settings.is_external]

    @property
    def topics(self) -> list[str]:
        return [name for name, settings in self.transports.items() if settings.is_topic]

    @property
    def failure_transports(self) -> list[str]:
        return [name for name, settings in self.transports.items() if settings.spec.holds_failures]

    def validate_destination(self, name: str, config_path: str) -> None:
        """Raise ConfigError unless `name` is a work transport, a `send_only` or sync:// transport, or a topic."""
        with prefix_errors(config_path):
            if name in self.failure_transports:
                raise ValueError(f"{name!r} is a failure transport, which no worker consumes")
            names = [name for name, settings in self.transports.items() if not settings.spec.holds_failures]
            validate_known_keys([name], [*names, *self.sync_transports], "transport")

    def validate_broker_destination(self, name: str, config_path: str) -> None:
        """Raise ConfigError unless `name` is a work transport, a `send_only` transport or a topic."""
        self.validate_destination(name, config_path)
        if name in self.sync_transports:
            self.validate_queue(name, config_path)

    def validate_queue(self, name: str, config_path: str = "") -> None:
        """Raise ConfigError unless `name` is a work transport or a failure transport."""
        with prefix_errors(config_path):
            if name in self.sync_transports:
                raise ValueError(f"{name!r} is sync://, which has no queue")
            validate_known_keys([name], self.transports, "transport")
            if self.transports[name].is_topic:
                raise ValueError(f"{name!r} is a topic, which has no queue. Name a transport that subscribes to it")
            if self.transports[name].is_external:
                raise ValueError(f"{name!r} is send_only: only the service that owns its queue can read it")

    def validate_work_queue(self, name: str, config_path: str) -> None:
        """Raise ConfigError unless `name` is a transport that workers consume."""
        self.validate_destination(name, config_path)
        self.validate_queue(name, config_path)

    def get_store_name(self, name: str, purpose: str) -> str:
        if store := self.transports[name].store:
            return store
        if self.transports[name].is_external:
            raise ConfigError(
                f"{purpose} needs the store of the service that consumes {name!r}. Declare that store as a send_only "
                f"transport, with its owner's queue_name, and name it in transports.{name}.store."
            )
        raise ConfigError(
            f"{purpose} needs state that all replicas share, but {name!r} does not implement SupportsStore. "
            "Add a Redis or SQL transport, and name it in `store:`, on this transport or at the top level."
        )


@contextmanager
def prefix_errors(config_path: str) -> Iterator[None]:
    """Re-raise a validation error as a ConfigError whose message starts with `config_path`."""
    prefix = f"{config_path}: " if config_path else ""
    try:
        yield
    except ValidationError as error:
        violations = {f"{config_path}.{path}".strip("."): reason for path, reason in get_violations(error).items()}
        raise ConfigError(format_violations(violations)) from None
    except (ValueError, ConfigError) as error:
        raise ConfigError(f"{prefix}{error}") from None
