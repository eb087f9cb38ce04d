"""A send is confirmed only when neither a failover nor eviction can lose it."""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from stampbus.transports.redis.server_info import ServerInfo
from tests.support.polling import wait_until
from tests.support.servers.redis import RedisServer
from tests.support.servers.redis_topologies import (
    REPLICATION_CONFIG,
    RedisSentinel,
    ReplicatedRedisCluster,
    run_command,
    start_replication,
)
from tests.support.transport_helpers import browse_all, fetch_exactly, get_payloads

MESSAGES = [Outgoing(b"message")]
RELEASED_PERMISSIONS = ["+eval", "+evalsha", "+multi", "+exec", "+time", "+exists", "+@stream", "+@sortedset"]


@pytest.fixture
def primary():
    with RedisServer(config=REPLICATION_CONFIG | {"rename-command CONFIG": "HIDDEN-CONFIG"}) as server:
        yield server


@pytest.fixture
def replica(primary):
    with RedisServer(config=REPLICATION_CONFIG) as server:
        start_replication(server, primary)
        wait_for_acknowledgement(primary)
        yield server


def wait_for_acknowledgement(primary, replica_count=1):
    with primary.client() as client:
        wait_until(lambda: client.publish("probe", "") == 0 and client.wait(replica_count, 200) == replica_count)


@contextmanager
def suspend(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def get_send_error(transport, messages=MESSAGES):
    with pytest.raises(TransportError) as caught:
        transport.send(messages)
    return caught.value


def get_info_number(server, field_name):
    return int(ServerInfo(run_command(server, "INFO")).get_field(field_name))


class TestReplicas:
    def test_no_kind_of_send_is_confirmed_until_replica_has_it(self, primary, replica, open_transport, queue_name):
        transport = open_transport(primary.dsn, timeout=0.5)
        with suspend(replica):
            errors = [get_send_error(transport, [Outgoing(b"message", delay)]) for delay in (0, 600)]
            with pytest.raises(TransportError, match="no replica"):
                asyncio.run(run_in_greenlet(transport.send, MESSAGES))
            assert open_transport(primary.dsn, wait_for_replica=False).send(MESSAGES)
        assert all(error.outcome_unknown and "no replica" in str(error) for error in errors)
        open_transport(primary.dsn).send(MESSAGES)
        assert run_command(replica, "XLEN", queue_name) == 4

    def test_replica_is_awaited_only_after_its_initial_synchronization(self, primary, open_transport):
        transport = open_transport(primary.dsn, timeout=1)
        transport.send(MESSAGES)
        run_command(primary, "HIDDEN-CONFIG", "SET", "repl-diskless-sync-delay", 600)
        with RedisServer(config=REPLICATION_CONFIG) as replica:
            run_command(replica, "REPLICAOF", primary.host, primary.port)
            wait_until(lambda: b"state=wait_bgsave" in run_command(primary, "INFO", "replication"))
            transport.send(MESSAGES)
            run_command(primary, "HIDDEN-CONFIG", "SET", "repl-diskless-sync-delay", 0)
            wait_for_acknowledgement(primary)
            with suspend(replica):
                assert "no replica" in str(get_send_error(transport))

    @pytest.mark.parametrize(("first_offset", "offset", "expected_count"), [(900, 0, 0), (900, 950, 1), (1, 0, 1)])
    def test_replica_that_is_loading_its_snapshot_is_not_counted(self, first_offset, offset, expected_count):
        reply = (
            f"# Replication\r\nslave0:ip=::1,port=6380,state=online,offset={offset},lag=0\r\n"
            f"repl_backlog_first_byte_offset:{first_offset}\r\n"
        )
        assert len(ServerInfo(reply.encode()).get_synchronized_replicas()) == expected_count

    def test_send_completes_when_only_replica_dies_during_wait(self, primary, replica, open_transport, queue_name):
        transport = open_transport(primary.dsn, timeout=30)
        replica.process.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            future = pool.submit(transport.send, MESSAGES)
            wait_until(lambda: get_info_number(primary, "blocked_clients"))
            replica.kill()
            future.result()
        assert run_command(primary, "XLEN", queue_name) == 1

    def test_one_unresponsive_replica_of_two_does_not_stop_sends(self, primary, replica, open_transport, queue_name):
        with RedisServer(config=REPLICATION_CONFIG) as second_replica:
            start_replication(second_replica, primary)
            wait_for_acknowledgement(primary, 2)
            with suspend(replica):
                open_transport(primary.dsn).send(MESSAGES)
            assert run_command(second_replica, "XLEN", queue_name) == 1

    @pytest.mark.parametrize(("granted", "missing"), [([], "INFO"), (["+info"], "WAIT")])
    def test_missing_permission_is_named_and_nothing_is_sent(self, primary, replica, open_transport, granted, missing):
        run_command(primary, "ACL", "SETUSER", "app", "on", ">app-secret", "~*", *RELEASED_PERMISSIONS, *granted)
        dsn = f"redis://app:app-secret@{primary.address}"
        transport = open_transport(dsn)
        error = get_send_error(transport)
        assert f"rejected {missing}" in str(error)
        assert "+info +wait" in str(error)
        assert not error.outcome_unknown
        open_transport(dsn, wait_for_replica=False).send([Outgoing(b"without wait")])
        transport.settle(fetch_exactly(transport, 1))
        run_command(primary, "ACL", "SETUSER", "app", "+info", "+wait")
        transport.send(MESSAGES)
        assert get_payloads(browse_all(transport)) == [b"message"]


class TestFailover:
    @pytest.mark.parametrize("replica_count", [1, 2])
    def test_primary_whose_replica_was_promoted_confirms_nothing(self, open_transport, replica_count):
        with RedisSentinel(replica_count) as deployment:
            wait_for_acknowledgement(deployment.primary, replica_count)
            connected, fresh = (open_transport(deployment.dsn, timeout=1.5) for _ in range(2))
            connected.send(MESSAGES)
            # The first step of a failover. Sentinel still names the old primary, and may not undo the step.
            run_command(deployment.replica, "ACL", "SETUSER", "default", "-multi", "-exec")
            run_command(deployment.replica, "REPLICAOF", "NO", "ONE")
            wait_until(lambda: get_info_number(deployment.primary, "connected_slaves") < replica_count)
            assert "was replaced" in str(get_send_error(fresh))
            assert "was replaced" in str(get_send_error(connected))

    def test_primary_that_restarts_after_a_promotion_confirms_nothing(self, open_transport):
        with RedisSentinel() as deployment:
            wait_for_acknowledgement(deployment.primary)
            connected, fresh = (open_transport(deployment.dsn, timeout=1.5) for _ in range(2))
            connected.send(MESSAGES)
            # Sentinel keeps naming the old primary, which has a new replication id after its restart.
            run_command(deployment.sentinel, "SENTINEL", "SET", "main", "down-after-milliseconds", 600_000)
            run_command(deployment.replica, "ACL", "SETUSER", "default", "-multi", "-exec")
            run_command(deployment.replica, "REPLICAOF", "NO", "ONE")
            deployment.primary.kill()
            deployment.primary.start()
            assert "was replaced" in str(get_send_error(fresh))
            assert "was replaced" in str(get_send_error(connected))

    def test_cluster_loses_no_confirmed_send_when_primary_freezes(self, open_transport):
        with ReplicatedRedisCluster() as cluster:
            primary, replica = cluster.data_nodes
            wait_for_acknowledgement(primary)
            transport = open_transport(cluster.dsn, queue_name="orders", timeout=60)
            transport.send([Outgoing(b"before")])
            with ThreadPoolExecutor() as pool, suspend(primary):
                future = pool.submit(transport.send, [Outgoing(b"during")])
                wait_until(lambda: run_command(replica, "ROLE")[0] == b"master")
                # The frozen primary is this client's first seed.
                open_transport(cluster.dsn, queue_name="orders").send([Outgoing(b"failed over")])
            expected = {b"before", b"failed over"} | (set() if future.exception() else {b"during"})
            assert expected <= set(get_payloads(browse_all(open_transport(replica.dsn, queue_name="orders"))))


class TestEviction:
    @pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-random"])
    def test_evicting_server_rejects_sends_but_can_be_inspected_and_drained(self, primary, open_transport, policy):
        run_command(primary, "HIDDEN-CONFIG", "SET", "maxmemory-policy", policy)
        open_transport(primary.dsn, allow_eviction=True).send([Outgoing(b"now"), Outgoing(b"delayed", 0.01)])
        transport = open_transport(primary.dsn, wait_for_replica=False)
        error = get_send_error(transport)
        assert f"maxmemory-policy {policy}" in str(error)
        assert not error.outcome_unknown
        assert len(browse_all(transport)) == 2
        transport.settle(fetch_exactly(transport, 2))
        assert not any(transport.depth())

    def test_policy_change_is_detected_on_open_connection(self, primary, open_transport):
        transport = open_transport(primary.dsn)
        transport.send(MESSAGES)
        run_command(primary, "HIDDEN-CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")

        def is_send_rejected():
            with suppress(TransportError):
                return not transport.send(MESSAGES)
            return True

        wait_until(is_send_rejected)
        assert "allkeys-lfu" in str(get_send_error(transport))
        run_command(primary, "HIDDEN-CONFIG", "SET", "maxmemory-policy", "volatile-lru")
        assert transport.send(MESSAGES)
