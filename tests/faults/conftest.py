import re
from contextlib import ExitStack

import pytest

from tests.support.servers.base import PASSWORD
from tests.support.worker_harness import WorkerHarness

_FAILURE_TRACEBACK = re.compile(r"Kept as failure \w+\..*(\n( .*)?$)*", re.MULTILINE)


@pytest.fixture
def make_harness(tmp_path):
    """A harness factory. Teardown asserts that no worker logged the broker's password or an unexpected traceback."""
    harnesses = []
    with ExitStack() as stack:

        def create_harness(dsn, **options):
            harnesses.append(stack.enter_context(WorkerHarness(tmp_path, dsn, **options)))
            return harnesses[-1]

        yield create_harness
    logs = [worker.log for harness in harnesses for worker in harness.workers]
    print(*(log[-3000:] for log in logs), sep="\n")
    assert not [log for log in logs if PASSWORD in log or "Traceback" in _FAILURE_TRACEBACK.sub("", log)]


@pytest.fixture
def harness(make_harness, broker):
    return make_harness(broker.dsn)
