"""The shipped contract suite, on every built-in transport."""

from stampbus.transports import (
    SupportsBlockingFetch,
    SupportsBrowse,
    SupportsCrashMarkers,
    SupportsDepth,
    SupportsLeaseRenewal,
    SupportsPause,
    SupportsSetup,
    SupportsStore,
)
from stampbus.transports.testing import TransportContract


class TestBuiltInTransport(TransportContract):
    pass


def test_built_in_transport_has_expected_capabilities(queue):
    """Without this test, a removed capability would only skip its contract tests."""
    state_protocol = SupportsCrashMarkers if queue.variant.server == "rabbitmq_server" else SupportsStore
    protocols = (
        SupportsBlockingFetch,
        SupportsBrowse,
        SupportsDepth,
        SupportsLeaseRenewal,
        SupportsPause,
        SupportsSetup,
    )
    assert [protocol for protocol in (*protocols, state_protocol) if not queue.has_capability(protocol)] == []
