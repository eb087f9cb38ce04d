"""The transport protocols and the driver registry. docs/extending.md describes how to add a transport."""

from stampbus.transports.base import (
    BATCH_BYTES,
    BATCH_COUNT,
    CoreTransport,
    Delivery,
    Depth,
    Outgoing,
    Stored,
    TransportOptions,
    TransportSpec,
    split_into_batches,
)
from stampbus.transports.capabilities import (
    Browser,
    OutboxConnection,
    SupportsBlockingFetch,
    SupportsBrowse,
    SupportsCrashMarkers,
    SupportsDepth,
    SupportsLeaseRenewal,
    SupportsOutbox,
    SupportsPause,
    SupportsSetup,
    SupportsStore,
    Transport,
)
from stampbus.transports.driver import Driver, NetworkAccess
from stampbus.transports.dsn import Dsn
from stampbus.transports.keyed.base import KeyedQueue, SupportsKeys
from stampbus.transports.registry import get_driver
from stampbus.transports.store import CompareAndSetResult, Store

__all__ = [
    "BATCH_BYTES",
    "BATCH_COUNT",
    "Browser",
    "CompareAndSetResult",
    "CoreTransport",
    "Delivery",
    "Depth",
    "Driver",
    "Dsn",
    "KeyedQueue",
    "NetworkAccess",
    "OutboxConnection",
    "Outgoing",
    "Store",
    "Stored",
    "SupportsBlockingFetch",
    "SupportsBrowse",
    "SupportsCrashMarkers",
    "SupportsDepth",
    "SupportsKeys",
    "SupportsLeaseRenewal",
    "SupportsOutbox",
    "SupportsPause",
    "SupportsSetup",
    "SupportsStore",
    "Transport",
    "TransportOptions",
    "TransportSpec",
    "get_driver",
    "split_into_batches",
]
