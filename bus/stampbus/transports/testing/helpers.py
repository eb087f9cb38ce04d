"""Polling helpers for transport tests. One `fetch` may return early, or return only part of the ready messages."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from stampbus.transports import CoreTransport, Delivery, Stored, SupportsBrowse, SupportsLeaseRenewal, SupportsPause
from stampbus.transports.base import BATCH_COUNT

ResultT = TypeVar("ResultT")


def wait_until(condition: Callable[[], ResultT], description: str, timeout: float = 30) -> ResultT:
    """Return the first truthy result of `condition`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout} s waiting for {description}"
        time.sleep(0.005)
    return result


def fetch_exactly(transport: CoreTransport, count: int, timeout: float = 30) -> list[Delivery]:
    """Fetch `count` messages, and leave them leased."""
    deliveries: list[Delivery] = []

    def fetch_remaining() -> bool:
        deliveries.extend(transport.fetch(min(count - len(deliveries), BATCH_COUNT), 0.2))
        return len(deliveries) >= count

    wait_until(fetch_remaining, f"{count} messages", timeout)
    assert len(deliveries) == count
    return deliveries


def fetch_for(transport: CoreTransport, seconds: float = 0.3) -> list[Delivery]:
    """Return all messages that are fetched within `seconds`."""
    deliveries: list[Delivery] = []
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        deliveries += transport.fetch(BATCH_COUNT, 0.05)
        time.sleep(0.02)
    return deliveries


def browse_all(transport: SupportsBrowse) -> list[Stored]:
    with transport.browse() as browser:
        return [message for page in browser.pages() for message in page]


def pause_if_supported(transport: CoreTransport) -> None:
    if isinstance(transport, SupportsPause):
        transport.pause()


def renew_if_supported(transport: CoreTransport, deliveries: Sequence[Delivery]) -> None:
    if isinstance(transport, SupportsLeaseRenewal):
        transport.renew(deliveries)


def get_payloads(messages: Iterable[Delivery | Stored]) -> list[bytes]:
    return [message.payload for message in messages]


def create_numbered_messages(count: int) -> list[bytes]:
    return [b"%d" % number for number in range(count)]
