"""A three-node cluster that loses the node on which everything was declared."""

import time
from contextlib import suppress

import pytest

from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.store import read_value
from tests.support.polling import wait_until
from tests.support.servers.rabbitmq import OLDEST_VERSION
from tests.support.servers.rabbitmq_cluster import RabbitMQCluster
from tests.support.transport_helpers import browse_all, create_numbered_messages, fetch_exactly, get_payloads


def retry_until_success(function):
    """Return the result of `function`, which may raise TransportError while queues elect their leaders."""
    deadline = time.monotonic() + 40
    while time.monotonic() < deadline:
        with suppress(TransportError):
            return function()
        time.sleep(0.2)
    return function()


# One test for each version, because starting a cluster takes longer than all the checks.
@pytest.mark.timeout(400)
@pytest.mark.parametrize("version", [None, OLDEST_VERSION], ids=["latest", "oldest"])
def test_everything_works_and_nothing_is_lost_without_the_first_node_and_its_disk(version, open_transport, caplog):
    with RabbitMQCluster(version=version) as cluster:

        def connect(queue_name, dsn=cluster.dsn, **options):
            return open_transport(dsn, queue_name=queue_name, **options)

        first_dsn = cluster.nodes[0].dsn
        orders = connect("orders", first_dsn, timeout=60)
        failed = connect("failed", first_dsn, timeout=60, holds_failures=True)
        connect("failed", first_dsn, holds_failures=True, queue_type="classic").setup()
        failed.send([Outgoing(payload) for payload in create_numbered_messages(155)])
        orders.send([Outgoing(b"held"), Outgoing(b"ready")])
        fetch_exactly(orders, 1)
        orders.pause()
        orders.crash_markers.compare_and_set("crashed", "", "1", 600)
        with failed.browse() as browser:
            browser.remove(next(browser.pages())[150:])
            orders.send([Outgoing(b"delayed before", 3.875)])
            cluster.wipe_node(cluster.nodes[0])

        orders, failed = connect("orders"), connect("failed", holds_failures=True)
        assert sorted(
            get_payloads(retry_until_success(lambda: browse_all(failed))), key=int
        ) == create_numbered_messages(150)
        assert "classic queue 'failed'" in caplog.text
        retry_until_success(lambda: failed.send([Outgoing(b"after")]))
        wait_until(lambda: failed.depth().ready == 151)
        assert read_value(orders.crash_markers, "crashed").value == "1"

        retry_until_success(lambda: orders.send([Outgoing(b"after"), Outgoing(b"delayed after", 0.875)]))
        expected, received = {b"held", b"ready", b"delayed before", b"after", b"delayed after"}, set()
        wait_until(lambda: received.update(get_payloads(orders.fetch(10, 0.2))) or received == expected, 60)

        created_after = connect("created after", timeout=60)
        created_after.send([Outgoing(b"delayed", 0.1), Outgoing(b"on a new level", 8)])
        assert get_payloads(fetch_exactly(created_after, 1)) == [b"delayed"]
