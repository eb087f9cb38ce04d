"""After `pip install . 'stampbus[testing]'`, run `ZSET_DSN=zset://localhost pytest` against a disposable Redis."""

import os
from contextlib import closing

import pytest

from stampbus.transports.testing import BrokerTraits, QueueUnderTest, TransportContract


class TestZsetTransport(TransportContract):
    @pytest.fixture
    def queue(self):
        with closing(QueueUnderTest(os.environ["ZSET_DSN"], traits=BrokerTraits(reports_full_depth=False))) as queue:
            yield queue
