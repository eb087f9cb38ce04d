"""Resolves an envelope to the endpoints of one configuration."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stampbus._internal.constants import MAX_MESSAGE_BYTES
from stampbus.config import Config
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError
from stampbus.routing import Router
from stampbus.sending.deduplication import UniqueKey
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.keys import validate_keyed_transport
from stampbus.serialization.message_types import MessageTypes
from stampbus.stamps import TransportNamesStamp


class Destinations(NamedTuple):
    endpoints: list[Endpoint]
    sync_transports: list[str]


class DestinationResolver:
    def __init__(self, config: Config, types: MessageTypes, endpoints: Mapping[str, Endpoint]) -> None:
        self.config = config
        self.types = types
        self.endpoints = endpoints
        self.router = Router(config.routing, types)
        storages = [endpoint.body_storage for endpoint in endpoints.values() if endpoint.body_storage]
        for storage in storages:
            storage.validate_installation()
        self.max_body_size = max([MAX_MESSAGE_BYTES, *(storage.config.max_size for storage in storages)])
        """The largest body that any transport accepts. Each destination checks its own limit."""
        self._destinations_by_names: dict[tuple[str, ...], Destinations] = {}
        self._keyed_destinations: set[str] = set()

    def resolve(self, envelope: Envelope[Any]) -> Destinations:
        stamp = envelope.last(TransportNamesStamp)
        names = tuple(stamp.transport_names) if stamp else self.router.get_transport_names(type(envelope.message))
        if names not in self._destinations_by_names:
            distinct_names = dict.fromkeys(names)
            for name in distinct_names:
                self.config.validate_destination(name, "TransportNamesStamp")
            self._destinations_by_names[names] = Destinations(
                [self.endpoints[name] for name in distinct_names if name in self.endpoints],
                [name for name in distinct_names if name not in self.endpoints],
            )
        return self._destinations_by_names[names]

    def get_store_name(self, transport: str) -> str:
        """Return the store for the unique keys of `transport`. Raise ConfigError if it has none."""
        if self.config.transports[transport].is_topic:
            raise ConfigError(
                f"A DeduplicateStamp cannot be published to the topic {transport!r}: each subscriber has its own "
                "queue, so the message could be a duplicate in some and not in others"
            )
        return self.config.get_store_name(transport, "A DeduplicateStamp")

    def validate_keyed_destination(self, transport: str) -> None:
        if transport not in self._keyed_destinations:
            validate_keyed_transport(self.config, transport)
            self._keyed_destinations.add(transport)

    def get_unique_key(self, transport: str, key: str, message_id: str) -> UniqueKey:
        store = self.endpoints[self.get_store_name(transport)].store
        return UniqueKey(store, self.endpoints[transport].spec.options, key, message_id)
