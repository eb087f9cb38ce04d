"""The queue that the contract tests run against."""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pytest

from stampbus.transports import Driver, Dsn, Outgoing, TransportSpec, get_driver, split_into_batches


@dataclass(frozen=True)
class BrokerTraits:
    """The differences between brokers that the contract permits."""

    leases_expire: bool = True
    """If False, a lease lasts as long as its owner's connection, and not for `redeliver_timeout`."""
    reports_full_depth: bool = True
    """If False, any field of `Depth` but `ready` may be None."""
    browses_delayed: bool = True
    """If False, browser pages omit delayed messages."""
    browse_marks_redelivered: bool = False


class QueueUnderTest:
    """A queue with a unique name. `driver` defaults to the registered driver of the DSN's scheme."""

    def __init__(
        self,
        dsn: str,
        *,
        driver: Driver | None = None,
        options: Mapping[str, object] | None = None,
        traits: BrokerTraits | None = None,
    ) -> None:
        self.name = f"queue-{uuid.uuid4().hex[:16]}"
        self.driver = driver or get_driver(Dsn.parse(dsn).scheme)
        self.traits = traits or BrokerTraits()
        self._dsn = dsn
        self._options = {"queue_name": self.name, "timeout": 30, **(options or {})}
        self._transports: list[tuple[str, Any]] = []

    def open(self, dsn: str | None = None, *, holds_failures: bool = False, **overrides: object) -> Any:
        """Create a transport. A non-durable transport is its own queue, so one instance per queue is reused."""
        parsed = Dsn.parse(dsn or self._dsn)
        options = self.driver.options.model_validate(
            {**self.driver.read_dsn(parsed), **parsed.query, **self._options, **overrides}
        )
        for queue_name, transport in self._transports:
            if queue_name == options.queue_name and not self.driver.durable:
                return transport
        transport = self.driver.create(TransportSpec(replace(parsed, query={}), options, holds_failures=holds_failures))
        self._transports.append((options.queue_name, transport))
        return transport

    def open_with_messages(self, *payloads: bytes, **overrides: Any) -> Any:
        transport = self.open(**overrides)
        self.send(transport, *map(Outgoing, payloads))
        return transport

    def send(self, transport: Any, *messages: Outgoing) -> list[str | None]:
        """Send in batches of the driver's `max_batch_size`, and return the broker's ids."""
        batches = split_into_batches(messages, self.driver.max_batch_size)
        return [message_id for batch in batches for message_id in transport.send(batch)]

    def expire_leases(self, owner: Any) -> None:
        """End the leases of `owner`, which was opened with `redeliver_timeout=1`."""
        if self.traits.leases_expire:
            time.sleep(1.1)
        else:
            owner.close()

    def has_capability(self, protocol: type) -> bool:
        return isinstance(self.open(queue_name=f"{self.name}-unused"), protocol)

    def require_capability(self, protocol: type) -> None:
        if not self.has_capability(protocol):
            pytest.skip(f"the transport does not implement {protocol.__name__}")

    def require_delay(self, seconds: float) -> None:
        if self.driver.max_delay < seconds:
            pytest.skip(f"the driver's max_delay is below {seconds} s")

    def close(self) -> None:
        for _, transport in self._transports:
            transport.close()
