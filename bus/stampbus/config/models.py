"""The configuration file's schema. Keys, units and defaults are those of Symfony's messenger.yaml."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_origin
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from stampbus._internal.constants import MAX_DELAY_SECONDS, MAX_MESSAGE_BYTES
from stampbus._internal.formatting import format_suggestion
from stampbus._internal.identifiers import get_qualified_name
from stampbus._internal.redaction import register_secret
from stampbus.config.cron import validate_cron
from stampbus.config.symfony_hints import format_symfony_hint


def validate_known_keys(keys: Iterable[object], known_keys: Collection[str], noun: str = "key") -> None:
    for key in keys:
        if key not in known_keys:
            hint = format_symfony_hint(noun, str(key)) or format_suggestion(str(key), known_keys)
            raise ValueError(f"unknown {noun} {key!r}.{hint}")


def reject_boolean_numbers(values: Mapping[str, object], model: type[BaseModel]) -> None:
    """Pydantic would read `true` as 1 in a numeric field of `model`."""
    for key, value in values.items():
        if isinstance(value, bool) and model.model_fields[key].annotation in (int, float, int | None, float | None):
            raise ValueError(f"{key} must be a number, got {str(value).lower()}")


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, defer_build=True, allow_inf_nan=False, hide_input_in_errors=True, coerce_numbers_to_str=True
    )

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        """Return the mapping that a shorthand `value` stands for."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, value: Any) -> Any:
        value = cls.expand_shorthand({} if value in (None, []) else value)
        if not isinstance(value, Mapping):
            raise ValueError(f"expected a mapping with the keys {', '.join(cls.model_fields)}")
        validate_known_keys(value, cls.model_fields)
        reject_boolean_numbers(value, cls)
        # YAML parses an empty section as None, and PHP writes an empty mapping as [].
        return {
            key: {} if item == [] and get_origin(cls.model_fields[key].annotation) is dict else item
            for key, item in value.items()
            if item is not None
        }


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_in_list)]


class RetryConfig(Section):
    """Delays are in milliseconds. `service` names a strategy registered with the app, and replaces the other keys."""

    max_retries: int = Field(default=3, ge=0)
    delay: float = Field(default=1000, ge=0)
    multiplier: float = Field(default=2, ge=1)
    max_delay: float = Field(default=0, ge=0)
    jitter: float = Field(default=0.1, ge=0, le=1)
    service: str | None = None


class DefaultMiddleware(Section):
    enabled: bool = True
    allow_no_handlers: bool = False
    allow_no_senders: bool = True

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str) and value.lower() not in ("true", "false", "yes", "no", "on", "off"):
            validate_known_keys([value], ["allow_no_handlers"], "value")
            return {value: True}
        return {"enabled": value} if isinstance(value, bool | str) else value


def _parse_middleware_entry(entry: Any) -> Any:
    """Symfony also writes an entry as `{NAME: ARGUMENTS}` or `{id: NAME, arguments: ARGUMENTS}`."""
    if not isinstance(entry, Mapping):
        return entry
    if "id" in entry:
        validate_known_keys(entry, ["id", "arguments"])
        entry = {str(entry["id"]): entry.get("arguments")}
    if len(entry) != 1:
        raise ValueError(f"expected one middleware name for each list item, got {', '.join(map(str, entry))}")
    [(name, arguments)] = entry.items()
    if arguments and (name, _wrap_in_list(arguments)) != ("doctrine_transaction", ["default"]):
        raise ValueError(f"middleware takes no arguments. Write `- {name}`, and configure it in the app's code")
    return name


class BusConfig(Section):
    middleware: Annotated[
        tuple[Annotated[str, BeforeValidator(_parse_middleware_entry)], ...], BeforeValidator(_wrap_in_list)
    ] = ()
    default_middleware: DefaultMiddleware = Field(default_factory=DefaultMiddleware)
    allow_no_handlers: bool = False
    allow_no_senders: bool = True

    @property
    def is_handler_required(self) -> bool:
        return not (self.allow_no_handlers or self.default_middleware.allow_no_handlers)

    @property
    def is_route_required(self) -> bool:
        return not (self.allow_no_senders and self.default_middleware.allow_no_senders)


_SERIALIZER_ALIASES = {"messenger.transport.symfony_serializer": "symfony"}

SerializerName = Annotated[str, Field(min_length=1), AfterValidator(lambda name: _SERIALIZER_ALIASES.get(name, name))]


class SymfonySerializerConfig(Section):
    format: Literal["json"] = "json"
    context: dict[str, Any] = Field(default_factory=dict)

    @field_validator("context")
    @classmethod
    def _reject_context(cls, context: dict[str, Any]) -> dict[str, Any]:
        if context:
            raise ValueError(f"only PHP's serializer takes a context. Remove {', '.join(context)}")
        return context


class SerializerConfig(Section):
    """`default_serializer` applies to the transports that name no serializer and support its layout."""

    default_serializer: SerializerName = "native"
    symfony_serializer: SymfonySerializerConfig = Field(default_factory=SymfonySerializerConfig)


class RateLimitConfig(Section):
    """At most `limit` messages in `interval` seconds, over all workers, evenly spread."""

    limit: int = Field(ge=1)
    interval: float = Field(default=1, gt=0, le=MAX_DELAY_SECONDS)


class CircuitBreakerConfig(Section):
    """A worker pauses the transport when `failure_ratio` of its last `minimum_attempts` attempts have failed."""

    failure_ratio: float = Field(default=0.9, gt=0, le=1)
    minimum_attempts: int = Field(default=20, ge=1, le=1_000_000)
    pause_seconds: float = Field(default=30, gt=0, le=86_400)


class BatchConfig(Section):
    """A batch handler is called with `size` messages, or with fewer once the first has waited `wait` milliseconds."""

    size: int = Field(default=100, ge=1, le=1000)
    wait: float = Field(default=1000, ge=0, le=600_000)


def _use_binary_units(size: object) -> object:
    """As in Symfony, 128M means 128 MiB."""
    return re.sub(r"(?i)([kmg])i?$", r"\1iB", str(size))


Size = Annotated[ByteSize, BeforeValidator(_use_binary_units)]


class ClaimCheckConfig(Section):
    """A body over `threshold` bytes is stored under `url`. `options` are the arguments of s3fs."""

    url: str
    threshold: Size = Field(default=ByteSize(256 << 10), le=MAX_MESSAGE_BYTES)
    max_size: Size = Field(default=ByteSize(128 << 20), le=1 << 30)
    options: dict[str, Any] = Field(default_factory=dict, repr=False)

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0]

    @property
    def prefix(self) -> str:
        return self.url.partition("://")[2]

    def resolve_directory(self, base_directory: Path) -> Self:
        """Return a copy in which a relative directory does not depend on the working directory."""
        if self.protocol != "file":
            return self
        return self.model_copy(update={"url": f"file://{(base_directory / self.prefix).absolute()}"})

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not re.fullmatch(r"file://[^\0]+|s3://[\w.-]+(/[^?]*)?", url := url.rstrip("/")):
            raise ValueError("expected file://DIRECTORY or s3://BUCKET/PREFIX. Credentials and endpoints go in options")
        return url

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if self.max_size < self.threshold:
            raise ValueError(f"max_size, {self.max_size:,} bytes, is less than threshold, {self.threshold:,} bytes")
        if self.options and self.protocol != "s3":
            raise ValueError("options apply only to s3://")
        for name in self.options.keys() & {"secret", "token", "password"}:
            register_secret(str(self.options[name]))
        return self


class ScheduleConfig(Section):
    """`every` is in seconds."""

    message: str = Field(min_length=1)
    fields: dict[str, Any] = Field(default_factory=dict)
    cron: Annotated[str, AfterValidator(validate_cron)] | None = None
    timezone: ZoneInfo | None = None
    every: float | None = Field(default=None, ge=1, le=MAX_DELAY_SECONDS)
    catch_up: bool = True
    transport: str | None = None
    bus: str | None = None

    @field_validator("timezone", mode="wrap")
    @classmethod
    def _validate_timezone(cls, name: object, load_zone: Callable[[object], ZoneInfo]) -> ZoneInfo:
        try:
            return load_zone(name)
        except (ValueError, OSError):
            raise ValueError(f"unknown time zone {name!r}. Write a name such as Europe/Berlin") from None

    @field_validator("fields")
    @classmethod
    def _validate_json_encoding(cls, fields: dict[str, Any]) -> dict[str, Any]:
        try:
            to_json(fields)
        except PydanticSerializationError as error:
            raise ValueError(str(error)) from None
        return fields

    @model_validator(mode="after")
    def _validate_trigger(self) -> Self:
        if (self.cron is None) == (self.every is None):
            raise ValueError("give either cron or every")
        if self.every and self.timezone:
            raise ValueError("timezone requires cron. `every` does not depend on a time zone")
        return self


def _validate_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    if not patterns:
        raise ValueError("names no message. Write '*' for all of them, or remove the subscription")
    for pattern in patterns:
        if not 0 < len(pattern) <= 1000 or "*" in pattern[:-1]:
            raise ValueError(f"expected a wire name or a prefix that ends in *, as in 'orders.*', got {pattern!r:.80}")
    return patterns


class TopicConfig(Section):
    """`options` are those of a transport on `dsn`, with `topic_name` in place of `queue_name`."""

    dsn: str = Field(repr=False)
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    serializer: SerializerName | None = None
    claim_check: ClaimCheckConfig | None = None
    outbox: str | None = None
    store: str | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"dsn": value} if isinstance(value, str) else value


class TransportConfig(Section):
    dsn: str = Field(repr=False)
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    serializer: SerializerName | None = None
    failure_transport: str | None = None
    retry_strategy: RetryConfig = Field(default_factory=RetryConfig)
    rate_limit: RateLimitConfig | None = None
    circuit_breaker: CircuitBreakerConfig | None = None
    batch: BatchConfig = Field(default_factory=BatchConfig)
    subscriptions: dict[str, Annotated[Names, AfterValidator(_validate_patterns)]] = Field(default_factory=dict)
    send_only: bool = False
    claim_check: ClaimCheckConfig | None = None
    outbox: str | None = None
    store: str | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"dsn": value} if isinstance(value, str) else value


def _parse_route_key(key: Any) -> Any:
    if isinstance(key, str) and "*" in key[:-1]:
        raise ValueError("a * can only end a route, as in 'shop.events.*'")
    return get_qualified_name(key) if isinstance(key, type) else key


def _parse_senders(value: Any) -> Any:
    if value is None:
        raise ValueError("names no transport. Write [] to have these messages handled synchronously")
    if not isinstance(value, Mapping):
        return value
    validate_known_keys(value, ["senders"])
    return _parse_senders(value.get("senders"))


RouteKey = Annotated[str, BeforeValidator(_parse_route_key)]
Senders = Annotated[Names, BeforeValidator(_parse_senders)]


class MessengerConfig(Section):
    default_bus: str | None = None
    failure_transport: str | None = None
    buses: dict[str, BusConfig] = Field(default_factory=dict)
    transports: dict[str, TransportConfig] = Field(default_factory=dict)
    topics: dict[str, TopicConfig] = Field(default_factory=dict)
    routing: dict[RouteKey, Senders] = Field(default_factory=dict)
    schedules: dict[str, ScheduleConfig] = Field(default_factory=dict)
    store: str | None = None
    serializer: SerializerConfig = Field(default_factory=SerializerConfig)
    revision: str | None = None
    """A label for this version of the file. Workers report the active one."""

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        # `reset_on_message` resets the services of PHP's container.
        return {
            key: item for key, item in value.items() if key != "reset_on_message" and (key, item) != ("enabled", True)
        }
