"""The transport contract, as pytest tests. docs/extending.md shows how to run it."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("capabilities", "core", "helpers", "jobs", "keys"))
)

from stampbus.transports.testing.capabilities import (  # noqa: E402
    BrowseTests,
    DepthTests,
    LeaseRenewalTests,
    PauseTests,
    SetupTests,
    StoreTests,
)
from stampbus.transports.testing.core import ConcurrencyTests, DelayTests, FetchTests, LeaseTests, SendTests  # noqa: E402
from stampbus.transports.testing.jobs import JobStoreTests  # noqa: E402
from stampbus.transports.testing.keys import KeyedQueueTests  # noqa: E402
from stampbus.transports.testing.queue import BrokerTraits, QueueUnderTest  # noqa: E402

__all__ = ["BrokerTraits", "QueueUnderTest", "TransportContract"]


class TransportContract(
    SendTests,
    FetchTests,
    DelayTests,
    LeaseTests,
    ConcurrencyTests,
    SetupTests,
    LeaseRenewalTests,
    PauseTests,
    DepthTests,
    BrowseTests,
    StoreTests,
    KeyedQueueTests,
    JobStoreTests,
):
    """Subclass it as `Test...`, and define a `queue` fixture that yields a `QueueUnderTest`.

    The tests of an optional protocol are skipped if the transport does not implement it.
    """
