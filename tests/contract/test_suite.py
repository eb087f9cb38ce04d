"""The shipped suite passes for a core-only transport, and fails for a defective one."""

from contextlib import closing
from dataclasses import replace

import pytest

from stampbus.transports import Outgoing
from stampbus.transports.testing import QueueUnderTest, TransportContract
from tests.support.extensions import CORE_DRIVER, CoreOnlyTransport


class TestCoreOnlyTransport(TransportContract):
    @pytest.fixture
    def queue(self):
        with closing(QueueUnderTest("core://", driver=CORE_DRIVER)) as queue:
            yield queue


class NoDelayTransport(CoreOnlyTransport):
    def send(self, messages):
        return super().send([Outgoing(message.payload) for message in messages])


class NoSettleTransport(CoreOnlyTransport):
    def settle(self, deliveries):
        pass


class NoRenewalTransport(CoreOnlyTransport):
    def renew(self, deliveries):
        pass


@pytest.mark.parametrize(
    ("transport_class", "contract_test"),
    [
        (NoDelayTransport, TransportContract.test_due_message_ends_blocking_fetch),
        (NoSettleTransport, TransportContract.test_send_and_settle_are_thread_safe),
        (NoRenewalTransport, TransportContract.test_renew_extends_lease),
    ],
)
def test_contract_detects_defect(transport_class, contract_test):
    with pytest.raises(AssertionError):
        contract_test(
            TransportContract(), QueueUnderTest("core://", driver=replace(CORE_DRIVER, create=transport_class))
        )
