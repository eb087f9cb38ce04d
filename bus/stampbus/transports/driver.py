"""What is known about a DSN scheme before a transport is created or a client library is imported."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from stampbus._internal.constants import MAX_DELAY_SECONDS
from stampbus.transports.base import BATCH_COUNT, CoreTransport, TransportOptions, TransportSpec
from stampbus.transports.dsn import Dsn

LayoutValidator = Callable[[Dsn, Mapping[str, object]], None]
"""Takes the DSN and the configured options, and raises ConfigError if they are invalid for the layout."""


@dataclass(frozen=True)
class NetworkAccess:
    """Declares that a transport connects only to its DSN's hosts, and opens no file except for `Path` options.

    The Kubernetes operator rejects a scheme whose driver does not declare this.
    """

    queue_options: Collection[str] = ()
    """The driver's own options that affect neither the address nor the security of the connection."""
    ca_options: Mapping[str, str] = field(default_factory=dict, hash=False)
    """By scheme, the option that takes the path of a CA certificate file."""


def _read_no_options(dsn: Dsn) -> Mapping[str, object]:
    return {}


@dataclass(frozen=True)
class Driver:
    """The factory, options and limits of the transports of one DSN scheme."""

    create: Callable[[TransportSpec[Any]], CoreTransport]
    options: type[TransportOptions] = TransportOptions
    read_dsn: Callable[[Dsn], Mapping[str, object]] = _read_no_options
    """Validate the DSN, raising ConfigError, and return the option defaults that it implies."""
    durable: bool = True
    """Whether messages outlive the process."""
    _: KW_ONLY
    has_store: bool = False
    """Whether the transports implement SupportsStore."""
    has_outbox: bool = False
    """Whether the transports implement SupportsOutbox."""
    has_nonblocking_send: bool = False
    """Whether `send` does its I/O through `stampbus.wait_for`. Otherwise `adispatch` calls it on a thread."""
    max_delay: float = MAX_DELAY_SECONDS
    """The maximum `Outgoing.delay`, in seconds."""
    max_batch_size: int = BATCH_COUNT
    """The maximum number of messages in one call to `send`."""
    layouts: Mapping[str, LayoutValidator | None] | None = field(default=None, hash=False)
    """The supported values of `TransportSpec.layout`, each with an optional validator. None accepts any."""
    network_access: NetworkAccess | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.max_delay <= MAX_DELAY_SECONDS:
            raise ValueError(f"max_delay must be between 0 and {MAX_DELAY_SECONDS} seconds, got {self.max_delay}")
        if not 1 <= self.max_batch_size <= BATCH_COUNT:
            raise ValueError(f"max_batch_size must be between 1 and {BATCH_COUNT}, got {self.max_batch_size}")

    def supports_layout(self, layout: str | None) -> bool:
        return layout is None or self.layouts is None or layout in self.layouts
