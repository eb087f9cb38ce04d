"""Reaching Redis: passwords, ACL, TLS, restarts, Sentinel and Cluster."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import redis
import trustme
from cryptography.hazmat.primitives import serialization

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.proxy import Proxy
from tests.support.servers.redis import RedisServer
from tests.support.servers.redis_topologies import RedisCluster, RedisSentinel, run_command
from tests.support.transport_helpers import (
    check_concurrent_sends,
    create_numbered_messages,
    fetch_exactly,
    get_payloads,
)

MINIMAL_PERMISSIONS = ["+eval", "+evalsha", "+info", "+wait", "+time", "+exists", "+@stream", "+@sortedset"]


def can_round_trip(transport):
    transport.send([Outgoing(b"now"), Outgoing(b"soon", 0.01)])
    held = fetch_exactly(transport, 2)
    transport.renew(held)
    transport.settle(held)
    return get_payloads(held) == [b"now", b"soon"] and not any(transport.depth())


def get_send_error(transport):
    with pytest.raises(TransportError) as caught:
        transport.send([Outgoing(b"refused")])
    assert not caught.value.outcome_unknown
    return str(caught.value)


def has_replicated(replica, queue_name, length, held=0):
    groups = (
        run_command(replica, "XINFO", "GROUPS", queue_name)
        if run_command(replica, "XLEN", queue_name) == length
        else None
    )
    return groups is not None and sum(group[group.index(b"pending") + 1] for group in groups) == held


class TestAuthentication:
    def test_password_with_special_characters_works_over_ipv6_with_or_without_colon(self, open_transport):
        password = "p@:/#?%+ žé"
        with RedisServer(host="::1", password=password) as server:
            assert can_round_trip(open_transport(server.dsn))
            assert can_round_trip(open_transport(f"redis://{quote(password, safe='')}@{server.address}"))

    def test_a_missing_password_is_named(self, redis_server, open_transport):
        assert "authentic" in get_send_error(open_transport(f"redis://{redis_server.address}")).lower()

    def test_an_acl_user_needs_only_the_documented_permissions(self, redis_server, open_transport, queue_name):
        keys = [f"~{queue_name}", f"~{{{queue_name}}}:*"]
        run_command(redis_server, "ACL", "SETUSER", queue_name, "on", ">own-secret", *keys, *MINIMAL_PERMISSIONS)
        dsn = f"redis://{queue_name}:own-secret@{redis_server.address}"
        assert can_round_trip(open_transport(dsn))
        assert "permissions" in get_send_error(open_transport(dsn, queue_name="not-its-own"))


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A server that requires a client certificate: its DSN, and the options that satisfy it."""
    directory, authority, port = tmp_path_factory.mktemp("tls"), trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name, identity in (("server", "127.0.0.1"), ("client", "client.example")):
        authority.issue_cert(identity).private_key_and_cert_chain_pem.write_to_path(directory / f"{name}.pem")
    files = {"tls-cert-file": directory / "server.pem", "tls-key-file": directory / "server.pem"}
    with RedisServer(config={"tls-port": port, "tls-ca-cert-file": directory / "ca.pem", **files}) as server:
        options = {"ssl_ca_file": directory / "ca.pem", "ssl_cert_file": directory / "client.pem"}
        yield f"rediss://:{server.password}@127.0.0.1:{port}", options


@pytest.fixture
def optional_client_certificate(tls):
    dsn, options = tls
    certificates = {"ssl_ca_certs": options["ssl_ca_file"], "ssl_certfile": options["ssl_cert_file"]}
    with redis.Redis.from_url(dsn, **certificates) as client:
        client.config_set("tls-auth-clients", "optional")
        yield
        client.config_set("tls-auth-clients", "yes")


class TestTls:
    def test_trusted_certificates_work(self, tls, open_transport):
        dsn, options = tls
        assert check_concurrent_sends(open_transport(dsn, **options))

    def test_task_sends_without_client_certificate(self, tls, optional_client_certificate, open_transport):
        dsn, options = tls
        transport = open_transport(dsn, ssl_ca_file=options["ssl_ca_file"])
        assert check_concurrent_sends(transport)

    def test_an_unknown_authority_is_rejected_unless_verification_is_off(self, tls, open_transport):
        dsn, options = tls
        options = options | {"ssl_ca_file": None}
        assert "certificate verify failed" in get_send_error(open_transport(dsn, **options))
        assert can_round_trip(open_transport(dsn, ssl_verify=False, **options))

    def test_a_certificate_for_another_host_is_rejected(self, tls, open_transport):
        dsn, options = tls
        assert "Hostname mismatch" in get_send_error(open_transport(dsn.replace("127.0.0.1", "localhost"), **options))

    def test_without_a_client_certificate_nothing_is_sent(self, tls, open_transport):
        dsn, options = tls
        assert get_send_error(open_transport(dsn, ssl_ca_file=options["ssl_ca_file"]))

    def test_an_encrypted_key_needs_its_password(self, tls, open_transport, tmp_path):
        dsn, options = tls
        key = serialization.load_pem_private_key(options["ssl_cert_file"].read_bytes(), None)
        encryption = serialization.BestAvailableEncryption(b"key-secret")
        path = tmp_path / "key.pem"
        path.write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption))
        assert "PEM" in get_send_error(open_transport(dsn, ssl_key_file=path, **options))
        assert can_round_trip(open_transport(dsn, ssl_key_file=path, ssl_key_password="key-secret", **options))

    def test_a_missing_file_is_named(self, tls, open_transport, tmp_path):
        dsn, options = tls
        assert "absent.pem" in get_send_error(open_transport(dsn, **options | {"ssl_ca_file": tmp_path / "absent.pem"}))


class TestStandalone:
    def test_restart_fails_no_send_and_loses_no_message(self, open_transport):
        with RedisServer() as server:
            transport = open_transport(server.dsn)
            transport.send([Outgoing(b"held"), Outgoing(b"ready"), Outgoing(b"delayed", 0.1)])
            held = fetch_exactly(transport, 1)
            server.restart()
            transport.send([Outgoing(b"after")])
            transport.release(held)
            assert sorted(get_payloads(fetch_exactly(transport, 4))) == [b"after", b"delayed", b"held", b"ready"]

    def test_connection_is_reopened_after_max_idle_seconds(self, redis_server, open_transport, monkeypatch):
        transport = open_transport(redis_server.dsn)
        with redis_server.client() as client:

            def count_connections_opened():
                before = client.info("stats")["total_connections_received"]
                transport.send([Outgoing(b"sent")])
                return client.info("stats")["total_connections_received"] - before

            assert [count_connections_opened(), count_connections_opened()] == [1, 0]
            monkeypatch.setattr("stampbus.transports.redis.pools.MAX_IDLE_SECONDS", 0)
            assert count_connections_opened() == 1

    def test_task_reconnects_after_server_closed_connection_of_stopped_loop(self, redis_server, open_transport):
        with Proxy(redis_server) as proxy, asyncio.Runner() as runner:
            transport = open_transport(proxy.dsn)
            runner.run(run_in_greenlet(transport.send, [Outgoing(b"before")]))
            proxy.drop_connections()
            time.sleep(0.1)  # Longer than the idle time within which a connection is reused without a health check.
            runner.run(run_in_greenlet(transport.send, [Outgoing(b"after")]))
            assert get_payloads(fetch_exactly(transport, 2)) == [b"before", b"after"]

    def test_end_of_event_loop_closes_its_connection(self, redis_server, open_transport):
        with Proxy(redis_server) as proxy:
            transport = open_transport(proxy.dsn)
            assert asyncio.run(run_in_greenlet(transport.send, [Outgoing(b"sent")]))
            wait_until(lambda: proxy.connections == 0)

    def test_many_threads_share_a_few_connections(self, redis_server, open_transport):
        with Proxy(redis_server) as proxy, ThreadPoolExecutor(50) as pool:
            transport = open_transport(proxy.dsn, max_connections=3, timeout=60)
            list(pool.map(lambda payload: transport.send([Outgoing(payload)]), create_numbered_messages(500)))
            assert proxy.connections <= 3
            assert transport.depth().ready == 500

    def test_a_send_whose_reply_is_lost_is_not_repeated(self, redis_server, open_transport):
        observer = open_transport(redis_server.dsn)
        with Proxy(redis_server) as proxy, ThreadPoolExecutor() as pool:
            transport = open_transport(proxy.dsn)
            transport.send([Outgoing(b"confirmed")])
            proxy.pause_forwarding(replies_only=True)
            sending = pool.submit(transport.send, [Outgoing(b"unconfirmed")])
            wait_until(lambda: observer.depth().ready == 2)
            proxy.drop_connections()
            proxy.recover()
            assert sending.exception().outcome_unknown
        assert observer.depth().ready == 2

    def test_send_to_replica_raises_read_only_error(self, open_transport):
        with RedisServer() as server:
            run_command(server, "REPLICAOF", "127.0.0.1", find_free_port())
            assert "read only" in get_send_error(open_transport(server.dsn, timeout=1))


class TestSentinel:
    def test_producer_and_worker_follow_a_failover(self, open_transport, queue_name):
        with RedisSentinel() as deployment:
            producer, worker = open_transport(deployment.dsn, timeout=60), open_transport(deployment.dsn, timeout=60)
            assert "does not know it" in get_send_error(open_transport(deployment.dsn, sentinel_master="other"))
            producer.send([Outgoing(b"held"), Outgoing(b"ready")])
            held = fetch_exactly(worker, 1)
            wait_until(lambda: has_replicated(deployment.replica, queue_name, 2, held=1))
            deployment.primary.kill()
            producer.send([Outgoing(b"after")])
            worker.settle(held)
            assert get_payloads(fetch_exactly(worker, 2)) == [b"ready", b"after"]

    def test_producer_abandons_replaced_primary_that_still_accepts_writes(self, open_transport, queue_name):
        with RedisSentinel() as deployment:
            producer = open_transport(deployment.dsn)
            producer.send([Outgoing(b"before")])
            wait_until(lambda: has_replicated(deployment.replica, queue_name, 1))
            # Sentinel cannot demote the old master, so only asking it leads to the new one.
            run_command(deployment.primary, "ACL", "SETUSER", "default", "-replicaof", "-slaveof")
            run_command(deployment.sentinel, "SENTINEL", "FAILOVER", "main")
            wait_until(lambda: run_command(deployment.replica, "ROLE")[0] == b"master")
            length = run_command(deployment.replica, "XLEN", queue_name)
            wait_until(
                lambda: (
                    producer.send([Outgoing(b"after")]) and run_command(deployment.replica, "XLEN", queue_name) > length
                )
            )
            assert run_command(deployment.primary, "ROLE")[0] == b"master"


class TestCluster:
    def test_unreachable_seed_and_hash_tag_are_supported(self, redis_cluster, open_transport, queue_name):
        dsn = redis_cluster.dsn.replace("@", f"@127.0.0.1:{find_free_port()},")
        assert can_round_trip(open_transport(dsn, queue_name=f"{{shop}}{queue_name}"))
        assert can_round_trip(open_transport(dsn, queue_name=f"{{{queue_name}"))

    def test_a_queue_moves_to_another_node_under_load_with_nothing_lost_or_repeated(self, open_transport):
        with RedisCluster() as cluster, ThreadPoolExecutor() as pool:
            transport = open_transport(cluster.dsn, queue_name="orders", timeout=60)
            transport.send([Outgoing(b"delayed", 600)])
            sent, moved = [], threading.Event()

            def produce():
                while not moved.wait(0.002):
                    sent.extend(transport.send([Outgoing(b"order")]))

            producing = pool.submit(produce)
            try:
                wait_until(lambda: sent)
                cluster.move_slot_of("orders", *reversed(cluster.nodes))
                count = len(sent)
                wait_until(lambda: len(sent) > count + 1 or producing.done())
            finally:
                moved.set()
            producing.result()
            assert run_command(cluster.nodes[0], "XLEN", "orders") == len(sent)
            assert [delivery.id for delivery in fetch_exactly(transport, len(sent))] == sent
            assert transport.depth().delayed == 1

    def test_a_send_waits_for_a_replica_to_take_over(self, open_transport):
        with RedisCluster() as cluster, ThreadPoolExecutor() as pool:
            owner = cluster.nodes[1]
            replica = cluster.add_replica(owner)
            transport = open_transport(cluster.dsn, queue_name="orders", timeout=60)
            transport.send([Outgoing(b"before")])
            wait_until(lambda: run_command(replica, "DBSIZE"))
            owner.kill()
            sending = pool.submit(transport.send, [Outgoing(b"after")])
            run_command(replica, "CLUSTER", "FAILOVER", "TAKEOVER")
            sending.result()
            assert get_payloads(fetch_exactly(transport, 2)) == [b"before", b"after"]
