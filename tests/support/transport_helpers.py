"""Helpers for transport tests: those of the shipped contract suite, and a concurrent-send check."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.transports import Outgoing
from stampbus.transports.testing.helpers import (
    browse_all,
    create_numbered_messages,
    fetch_exactly,
    fetch_for,
    get_payloads,
)

__all__ = [
    "browse_all",
    "check_concurrent_sends",
    "create_numbered_messages",
    "fetch_exactly",
    "fetch_for",
    "get_payloads",
]


def check_concurrent_sends(transport):
    """Send from threads and tasks at once, with sizes near the TLS record size and above the socket buffer size."""
    sizes = (10, 16_300, 16_384, 40_000, 900_000)
    payloads_by_sender = [[bytes([index]) * size for size in sizes * 2] for index in range(6)]
    expected = sorted(payload for payloads in payloads_by_sender for payload in payloads)

    def send_payloads(payloads):
        for payload in payloads:
            transport.send([Outgoing(payload)])

    transport.setup()
    with ThreadPoolExecutor(len(payloads_by_sender)) as pool:
        futures = [pool.submit(send_payloads, payloads) for payloads in payloads_by_sender[:3]]
        futures += [
            pool.submit(asyncio.run, run_in_greenlet(send_payloads, payloads)) for payloads in payloads_by_sender[3:]
        ]
        deliveries = fetch_exactly(transport, len(expected))
    for future in futures:
        future.result()
    return sorted(get_payloads(deliveries)) == expected
