"""RabbitMQ's addresses, users, TLS, alarms and restarts, on a server that these tests may disturb."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import quote

import pytest
import trustme
from packaging.version import Version
from pydantic import ValidationError

from stampbus.concurrency.greenlet_bridge import run_in_greenlet
from stampbus.errors import ConfigError, TransportError
from stampbus.transports import Dsn, Outgoing
from stampbus.transports.amqp import DRIVER, AmqpOptions
from stampbus.transports.amqp.topology import QUORUM_ARGUMENTS
from stampbus.transports.store import read_value
from tests.support.polling import wait_until
from tests.support.servers.ports import find_free_port
from tests.support.servers.rabbitmq import RabbitMQServer
from tests.support.transport_helpers import (
    browse_all,
    check_concurrent_sends,
    create_numbered_messages,
    fetch_exactly,
    fetch_for,
    get_payloads,
)

SPECIAL_CHARACTER_PASSWORD = "p@ss:w/rd #?%+ é"


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tls")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
    authority.issue_cert("client").private_key_and_cert_chain_pem.write_to_path(directory / "client.pem")
    return directory


@pytest.fixture(scope="module")
def server(tls):
    tls_port, ipv6_port = find_free_port(), find_free_port("::1")
    config = {
        "listeners.tcp.2": f"::1:{ipv6_port}",
        "listeners.ssl.1": f"127.0.0.1:{tls_port}",
        "ssl_options.cacertfile": tls / "ca.pem",
        "ssl_options.certfile": tls / "server.pem",
        "ssl_options.keyfile": tls / "server.pem",
        "ssl_options.verify": "verify_peer",
        "ssl_options.fail_if_no_peer_cert": "true",
        "max_message_size": 1_000_000,
    }
    with RabbitMQServer(config=config) as server:
        server.tls_dsn = server.dsn.replace("amqp:", "amqps:").replace(server.address, f"127.0.0.1:{tls_port}")
        server.ipv6_dsn = server.dsn.replace(server.address, f"[::1]:{ipv6_port}")
        # The listeners come up one after another.
        wait_until(
            lambda: is_listening("127.0.0.1", tls_port) and is_listening("::1", ipv6_port), description="every listener"
        )
        yield server


def is_listening(host, port):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True


def check_round_trip(transport):
    transport.send([Outgoing(b"there"), Outgoing(b"and back" * 50_000)])
    return get_payloads(fetch_exactly(transport, 2)) == [b"there", b"and back" * 50_000]


class TestOptions:
    def test_reading_options_does_not_import_pika(self):
        script = (
            "import sys, stampbus.transports.amqp as a; a.AmqpOptions(queue_name='q'); print('pika' in sys.modules)"
        )
        assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"

    @pytest.mark.parametrize(
        ("path", "implied"), [("", {}), ("/", {}), ("/%2f", {}), ("/%2f/messages", {"queue_name": "messages"})]
    )
    def test_the_path_may_end_with_the_queues_name(self, path, implied):
        assert DRIVER.read_dsn(Dsn.parse(f"amqp://localhost{path}")) == implied

    @pytest.mark.parametrize("path", ["/a/b/c", "//messages", "/" + "v" * 256])
    def test_any_other_path_is_an_error(self, path):
        with pytest.raises(ConfigError, match="vhost"):
            DRIVER.read_dsn(Dsn.parse(f"amqp://localhost{path}"))

    @pytest.mark.parametrize(
        "options",
        [
            {"queue_name": "amq.mine"},
            {"queue_name": "stampbus.delay.00"},
            {"queue_name": "ž" * 200},
            {"queue_name": "two\nlines"},
            {"queue_type": "stream"},
            {"exchange[type]": "topic"},
            {"key": "key.pem"},
        ],
    )
    def test_options_that_cannot_work_are_errors(self, options):
        with pytest.raises(ValidationError):
            AmqpOptions(**{"queue_name": "fine", **options})


class TestAddresses:
    def test_an_ipv6_host_is_reached(self, server, open_transport):
        assert check_round_trip(open_transport(server.ipv6_dsn))

    def test_the_next_host_is_tried_when_one_is_down(self, server, open_transport):
        assert check_round_trip(open_transport(server.dsn.replace("@", f"@127.0.0.1:{find_free_port()},")))

    def test_tls_works_with_an_authority_and_a_client_certificate(self, server, tls, open_transport):
        assert check_concurrent_sends(open_transport(server.tls_dsn, cacert=tls / "ca.pem", cert=tls / "client.pem"))

    def test_tls_checks_the_authority_and_the_host_name_unless_verify_is_false(self, server, tls, open_transport):
        misnamed = server.tls_dsn.replace("127.0.0.1", "localhost")
        for dsn, options in ((server.tls_dsn, {}), (misnamed, {"cacert": tls / "ca.pem"})):
            with pytest.raises(TransportError, match="certificate verify failed"):
                open_transport(dsn, cert=tls / "client.pem", **options).depth()
        assert check_round_trip(open_transport(misnamed, cert=tls / "client.pem", verify=False))

    def test_a_malformed_host_name_is_an_error(self, open_transport):
        with pytest.raises(TransportError, match=r"cannot connect.*idna"):
            open_transport("amqp://two..dots").depth()

    def test_a_missing_tls_file_is_named(self, server, tls, open_transport):
        with pytest.raises(TransportError, match=r"absent\.pem"):
            open_transport(server.tls_dsn, cacert=tls / "absent.pem").depth()

    def test_tls_files_without_tls_are_an_error(self, server, tls, open_transport):
        with pytest.raises(ConfigError, match="not encrypted"):
            open_transport(server.dsn, cacert=tls / "ca.pem")

    def test_plain_amqp_to_the_tls_port_is_an_error(self, server, open_transport):
        with pytest.raises(TransportError, match="cannot connect"):
            open_transport(server.tls_dsn.replace("amqps:", "amqp:"), timeout=2).depth()

    def test_a_wrong_password_and_a_missing_vhost_are_distinguished(self, server, open_transport):
        with pytest.raises(TransportError, match="Login was refused"):
            open_transport(server.dsn.replace(server.password, "mistaken")).depth()
        with pytest.raises(TransportError, match="vhost nowhere not found"):
            open_transport(server.dsn.replace("%2f", "nowhere")).depth()


def test_a_user_who_may_not_declare_works_in_a_vhost_that_was_set_up(server, open_transport):
    server.ctl("add_vhost", "shop/eu")
    server.ctl("add_user", "app", SPECIAL_CHARACTER_PASSWORD)
    server.ctl("set_permissions", "-p", "shop/eu", "stampbus", ".*", ".*", ".*")
    server.ctl("set_permissions", "-p", "shop/eu", "app", r"\.browsers$", r"^(amq\.default|stampbus\.delay\..*)$", ".*")
    dsn = f"amqp://app:{quote(SPECIAL_CHARACTER_PASSWORD, safe='')}@{server.address}/shop%2feu"
    with pytest.raises(TransportError, match=r"ACCESS_REFUSED.*auto_setup: false"):
        open_transport(dsn).send([Outgoing(b"refused")])

    transport = open_transport(dsn, auto_setup=False, timeout=30)
    with pytest.raises(TransportError, match="stampbus setup") as caught:
        transport.send([Outgoing(b"early", 1), Outgoing(b"early", 1)])
    assert not caught.value.outcome_unknown

    open_transport(server.dsn.replace("%2f", "shop%2feu"), timeout=30).setup()
    transport.send([Outgoing(b"now"), Outgoing(b"soon", 0.1), Outgoing(b"next year", 365 * 86400)])
    wait_until(lambda: transport.depth().ready == 2)
    assert get_payloads(browse_all(transport)) == [b"now", b"soon"]
    transport.release(fetch_exactly(transport, 2))
    assert get_payloads(fetch_exactly(transport, 2)) == [b"now", b"soon"]
    assert open_transport(server.dsn).depth().ready == 0
    with pytest.raises(TransportError, match="ACCESS_REFUSED"):
        read_value(transport.crash_markers, "one that it could not have set")


def declare_version_1_delays(channel, queue_name):
    """Declare what the first release does for delays of one tick."""
    parked, due, level = "stampbus.delay.parked", "stampbus.delay.due", "stampbus.delay.00"
    channel.exchange_declare(parked, "fanout", durable=True)
    channel.queue_declare(parked, durable=True, arguments={"x-queue-type": "classic"})
    channel.queue_bind(parked, parked, "")
    channel.exchange_declare(due, "topic", durable=True, arguments={"alternate-exchange": parked})
    channel.exchange_declare(level, "topic", durable=True)
    dead_lettering = {"x-dead-letter-exchange": due, "x-dead-letter-strategy": "at-least-once"}
    arguments = {"x-message-ttl": 125, "x-overflow": "reject-publish", **dead_lettering, **QUORUM_ARGUMENTS}
    channel.queue_declare(level, durable=True, arguments=arguments)
    channel.queue_bind(level, level, "*.1.#")
    channel.queue_declare(queue_name, durable=True)


def test_the_topology_and_permissions_of_version_1_keep_working(server, open_transport):
    server.ctl("add_vhost", "old")
    server.ctl("add_user", "old", "old-password")
    server.ctl("set_permissions", "-p", "old", "stampbus", ".*", ".*", ".*")
    configure, access = (
        r"^(orders|failed|failed\.browsing|stampbus\..*)$",
        r"^(orders|failed|amq\.default|stampbus\.delay\..*)$",
    )
    server.ctl("set_permissions", "-p", "old", "old", configure, access, access)
    dsn = f"amqp://old:old-password@{server.address}/old"
    with server.client("old") as connection:
        declare_version_1_delays(connection.channel(), "orders")

    orders = open_transport(dsn, queue_name="orders", auto_setup=False)
    orders.send([Outgoing(b"retry", 0.1)])
    assert get_payloads(fetch_exactly(orders, 1)) == [b"retry"]

    failed = open_transport(dsn, queue_name="failed", holds_failures=True)
    failed.send([Outgoing(b"failure")])
    with failed.browse() as browser:
        assert get_payloads(next(browser.pages())) == [b"failure"]
        with pytest.raises(TransportError, match="another client is browsing"):
            browse_all(open_transport(dsn, queue_name="failed", holds_failures=True, timeout=2))


def test_a_message_past_the_brokers_size_limit_is_rejected_with_its_reason(server, open_transport):
    transport = open_transport(server.dsn)
    with pytest.raises(TransportError, match="larger than") as caught:
        transport.send([Outgoing(bytes(1_000_001))])
    assert not caught.value.outcome_unknown
    assert check_round_trip(transport)


def test_a_deleted_delay_queue_is_declared_again(server, open_transport):
    transport = open_transport(server.dsn, timeout=30)
    transport.send([Outgoing(b"declare", 60)])
    server.delete_queue("stampbus.delay.01")
    start = time.monotonic()
    transport.send([Outgoing(b"delayed", 0.25)])
    assert get_payloads(fetch_exactly(transport, 1)) == [b"delayed"]
    assert time.monotonic() - start >= 0.25


def test_a_held_message_outlasts_the_brokers_consumer_timeout(server, open_transport, queue_name):
    def set_timeouts(consumer, tick):
        settings = f"[{{consumer_timeout, {consumer}}}, {{channel_tick_interval, {tick}}}]"
        server.ctl("eval", f"application:set_env([{{rabbit, {settings}}}]).")

    with server.client() as connection:
        connection.channel().queue_declare(f"{queue_name}-plain", durable=True, arguments={"x-queue-type": "quorum"})
    declared = open_transport(server.dsn)
    plain = open_transport(server.dsn, queue_name=f"{queue_name}-plain", auto_setup=False)
    set_timeouts(500, 100)
    try:
        for transport in (declared, plain):
            transport.send([Outgoing(b"slow")])
            fetch_exactly(transport, 1)
        wait_until(lambda: plain.depth().ready, description="the broker to take back the later one")
        is_honoured = Version(server.ctl("version")) >= Version("3.12")
        assert get_payloads(fetch_for(declared)) == ([] if is_honoured else [b"slow"])
    finally:
        set_timeouts(1_800_000, 60_000)


@contextmanager
def memory_alarm(server):
    server.ctl("set_vm_memory_high_watermark", "0")
    try:
        yield
    finally:
        server.ctl("set_vm_memory_high_watermark", "0.6")


async def get_task_send_error(producer):
    task = asyncio.create_task(run_in_greenlet(producer.send, [Outgoing(b"blocked")]))
    await asyncio.sleep(0)
    assert not task.done(), "it blocked the loop"
    await asyncio.wait([task])
    return task.exception().reason


def test_a_memory_alarm_fails_sends_and_says_why_while_workers_drain(server, open_transport):
    producer, worker = open_transport(server.dsn, timeout=2), open_transport(server.dsn, timeout=60)
    worker.send([Outgoing(payload) for payload in create_numbered_messages(50)])
    with memory_alarm(server):
        errors = []
        while len(errors) < 2:
            try:
                producer.send([Outgoing(b"blocked")])
            except TransportError as error:
                errors.append(error)
        assert all("low on memory" in error.reason for error in errors)
        assert [error.outcome_unknown for error in errors] == [True, False]
        assert "low on memory" in asyncio.run(get_task_send_error(producer))

        start = time.monotonic()
        worker.release(fetch_exactly(worker, 5))
        worker.pause()
        assert time.monotonic() - start < 30
        drained = set()

        def has_drained():
            batch = worker.fetch(10, 0.1)
            worker.settle(batch)
            drained.update(get_payloads(batch))
            return drained >= set(create_numbered_messages(50))

        wait_until(has_drained)
    worker.send([Outgoing(b"cleared")])
    wait_until(lambda: b"cleared" in get_payloads(worker.fetch(10, 0.1)))


def test_failures_can_be_removed_during_a_memory_alarm_unless_requeueing_is_unsafe(server, open_transport, queue_name):
    with server.client() as connection:
        connection.channel().queue_declare(f"{queue_name}-user", durable=True, arguments={"x-queue-type": "quorum"})
    own, user_declared = (
        open_transport(server.dsn, queue_name=name, holds_failures=True) for name in (queue_name, f"{queue_name}-user")
    )
    for transport in (own, user_declared):
        transport.send([Outgoing(payload) for payload in create_numbered_messages(3)])
    with memory_alarm(server):
        with own.browse() as browser:
            browser.remove(next(browser.pages())[:2])
        with pytest.raises(TransportError, match=r"delivery limit.*low on memory"):
            browse_all(user_declared)
    assert [own.depth().ready, user_declared.depth().ready] == [1, 3]


def test_confirmed_messages_survive_a_broker_crash_just_after_their_queues_were_created(server, open_transport):
    server.ctl("add_vhost", "new")
    server.ctl("set_permissions", "-p", "new", "stampbus", ".*", ".*", ".*")
    transport = open_transport(server.dsn.replace("%2f", "new"), timeout=30)
    transport.send([Outgoing(b"held"), Outgoing(b"ready")])
    held = fetch_exactly(transport, 1)
    transport.send([Outgoing(b"delayed", 2)])
    server.kill()
    server.start()
    transport.settle(held)
    received = set()
    wait_until(lambda: received.update(get_payloads(transport.fetch(10, 0.2))) or len(received) == 3, 60)
    assert received == {b"held", b"ready", b"delayed"}
