"""A named transport with its wire format."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import cast

from stampbus._internal.fork import register_fork_reset
from stampbus._internal.formatting import ensure_period
from stampbus.claim_check.storage import BodyStorage
from stampbus.concurrency.greenlet_bridge import is_in_greenlet, run_blocking
from stampbus.config import Config
from stampbus.config.resolved import TransportSettings
from stampbus.errors import ConfigError, EncodeError, TransportError
from stampbus.sending.coalescer import BrokerIds, SendCoalescer
from stampbus.sending.keys import (
    KEY_STAMPS,
    add_depths,
    build_stored_queue_name,
    compute_key_digests,
    restore_order,
    split_by_queue,
)
from stampbus.serialization.frame import Header
from stampbus.serialization.registry import Codec, get_serializer
from stampbus.stamps import SentStamp
from stampbus.transports import (
    Browser,
    CoreTransport,
    Depth,
    Driver,
    Outgoing,
    Store,
    SupportsBrowse,
    SupportsDepth,
    SupportsOutbox,
    SupportsSetup,
    SupportsStore,
    TransportOptions,
    TransportSpec,
    get_driver,
)
from stampbus.transports.jobs.base import JobStore, SupportsJobs
from stampbus.transports.keyed.base import KeyedOutgoing, KeyedQueue, SupportsKeys


class Endpoint:
    def __init__(
        self,
        name: str,
        spec: TransportSpec[TransportOptions],
        driver: Driver | None = None,
        codec: Codec | None = None,
        body_storage: BodyStorage | None = None,
        key_store: "Endpoint | None" = None,
        is_external: bool = False,
    ) -> None:
        """`key_store` holds the keyed messages of a transport that cannot hold them itself."""
        self.is_external = is_external
        """Whether other services consume its messages."""
        self.stored_queue_name = build_stored_queue_name(spec)
        """The name of its keyed queue in `key_store`."""
        self.key_store = key_store
        self.name = name
        self.spec = spec
        self.driver = driver or get_driver(spec.dsn.scheme)
        self.sent_stamp = SentStamp(name)
        self.codec = codec or Codec(spec.serializer, get_serializer(spec.serializer))
        self.body_storage = body_storage
        self._coalescer = SendCoalescer(self._send_now)
        self._transport: CoreTransport | None = None
        self._user_count = 0
        self._is_removed = False
        self._reset_lock()
        register_fork_reset(self, Endpoint._reset_lock)

    @property
    def transport(self) -> CoreTransport:
        if self._transport is None:
            # Created outside the lock, because it imports the driver. A duplicate has no connection to close.
            transport = self.driver.create(self.spec)
            with self._lock:
                if self._transport is None:
                    self._transport = transport
        return self._transport

    @property
    def store(self) -> Store:
        if not isinstance(transport := self.transport, SupportsStore):
            raise self._create_capability_error(SupportsStore, "unique keys, rate limits and schedules")
        return transport.store

    @cached_property
    def job_store(self) -> JobStore:
        if not isinstance(transport := self.transport, SupportsJobs):
            raise self._create_capability_error(SupportsJobs, "jobs and groups")
        return transport.job_store

    @cached_property
    def outbox(self) -> SupportsOutbox:
        """Cached, because checking a protocol takes as long as the rest of a dispatch."""
        if not isinstance(transport := self.transport, SupportsOutbox):
            raise self._create_capability_error(SupportsOutbox, "sending in a transaction")
        return transport

    @cached_property
    def keyed_queue(self) -> KeyedQueue | None:
        """None if the transport takes no keyed messages."""
        if self.spec.holds_failures or self.spec.layout:
            return None
        lease_seconds = self.spec.options.redeliver_timeout
        if isinstance(transport := self.transport, SupportsKeys):
            return transport.open_keyed_queue("", lease_seconds)
        if self.key_store and isinstance(transport := self.key_store.transport, SupportsKeys):
            return transport.open_keyed_queue(self.stored_queue_name, lease_seconds)
        return None

    def require_keyed_queue(self) -> KeyedQueue:
        if queue := self.keyed_queue:
            return queue
        raise ConfigError(
            f"{KEY_STAMPS} cannot be used on {self.name!r}. The transport or its `store` must implement SupportsKeys, "
            "as Redis and SQL do, and its queue must not be shared with another framework."
        )

    def create_outgoing(self, header: Header, payload: bytes, delay: float = 0.0) -> Outgoing:
        """`payload` is the encoded frame of `header`."""
        if "keys" in header and not self.spec.holds_failures and (digests := compute_key_digests(header)):
            return KeyedOutgoing.create(payload, delay, digests)
        return Outgoing(payload, delay)

    def browse(self) -> AbstractContextManager[Browser]:
        if not isinstance(transport := self.transport, SupportsBrowse):
            raise self._create_capability_error(SupportsBrowse, "reading failures and moving messages")
        return transport.browse()

    def get_depth(self) -> Depth:
        if not isinstance(transport := self.transport, SupportsDepth):
            raise self._create_capability_error(SupportsDepth, "counting messages")
        depth = transport.depth()
        return add_depths(depth, queue.depth()) if (queue := self.keyed_queue) else depth

    def setup(self) -> None:
        """A transport without SupportsSetup has no broker resources to create."""
        if isinstance(transport := self.transport, SupportsSetup):
            transport.setup()

    def validate_delay(self, delay: float) -> None:
        if delay > self.driver.max_delay:
            raise EncodeError(
                f"The delay, {delay:g} s, exceeds the max_delay of {self.name!r}, {self.driver.max_delay:g} s"
            )

    def _create_capability_error(self, protocol: type, purpose: str) -> ConfigError:
        return ConfigError(
            f"Transport {self.name!r} ({self.spec.dsn.scheme}://) does not implement {protocol.__name__}, "
            f"which is required for {purpose}"
        )

    def send(self, messages: Sequence[Outgoing]) -> BrokerIds:
        """Return when the broker has confirmed all `messages`. Under `adispatch`, the event loop is not blocked."""
        return self._coalescer.send(messages) if is_in_greenlet() else self._send_now(messages)

    def send_batch(self, messages: Sequence[Outgoing]) -> Sequence[str | None]:
        """Send at most `max_batch_size` messages on the calling thread. All are keyed, or none."""
        if type(messages[0]) is KeyedOutgoing:
            queue = vars(self).get("keyed_queue") or run_blocking(self.require_keyed_queue)
            return queue.send(cast("Sequence[KeyedOutgoing]", messages))
        return (self._transport or self.transport).send(messages)

    def list_body_copy_keys(self, key: str) -> list[str]:
        """Return the keys of the objects that a send may copy from the claim check's object `key`."""
        return []

    def acquire(self) -> None:
        """Keep the connections open until `release`, even if a reload removes this endpoint."""
        with self._lock:
            self._user_count += 1

    def release(self) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._is_removed:
                return
        self.close_when_unused()

    def close_when_unused(self) -> None:
        with self._lock:
            self._is_removed = True
            if self._user_count:
                return
        threading.Thread(target=self.close, name="stampbus-close", daemon=True).start()

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()  # Reentrant, because a signal handler may dispatch.

    def _send_now(self, messages: Sequence[Outgoing]) -> BrokerIds:
        if not self.driver.has_nonblocking_send and is_in_greenlet():
            return run_blocking(self._send_now, messages)
        if self._transport is None:
            # Creating the transport imports its driver, which would block an event loop.
            run_blocking(lambda: self.transport)
        ids: BrokerIds = []
        self.acquire()
        try:
            for batch in split_by_queue(messages, self.driver.max_batch_size):
                ids += self.send_batch(batch)
        except TransportError as error:
            raise self._build_send_error(error, is_partly_sent=bool(ids)) from None
        finally:
            self.release()
        return restore_order(messages, ids)

    def _build_send_error(self, error: TransportError, *, is_partly_sent: bool) -> TransportError:
        is_unknown = error.outcome_unknown or is_partly_sent
        outcome = "The outcome is unknown: the broker may have it" if is_unknown else "Nothing was sent"
        reason = f"Sending to {self.name!r} failed: {ensure_period(error.reason)} {outcome}."
        return TransportError(reason, outcome_unknown=is_unknown)


def create_endpoints(config: Config, previous: Mapping[str, Endpoint] | None = None) -> dict[str, Endpoint]:
    """Return an endpoint for each transport, reusing the unchanged ones of `previous` with their connections."""
    endpoints: dict[str, Endpoint] = {}
    for name, settings in sort_stores_first(config):
        existing = (previous or {}).get(name)
        claim_check, timeout = settings.claim_check, settings.spec.options.timeout
        body_storage = BodyStorage(claim_check, timeout) if claim_check else None
        key_store = None if settings.driver.has_store else endpoints.get(str(settings.store))
        arguments = settings.spec, settings.driver, settings.codec, body_storage, key_store
        if (
            existing
            and existing.is_external == settings.is_external
            and (existing.spec, existing.driver, existing.codec, existing.body_storage, existing.key_store) == arguments
        ):
            endpoints[name] = existing
        else:
            endpoints[name] = Endpoint(name, *arguments, is_external=settings.is_external)
    return {name: endpoints[name] for name in config.transports if name in endpoints}


def sort_stores_first(config: Config) -> list[tuple[str, TransportSettings]]:
    return sorted(
        (item for item in config.transports.items() if not item[1].is_topic),
        key=lambda item: not item[1].driver.has_store,
    )
