"""The transport protocol with missing queues and network faults, on every broker."""

import time
from contextlib import suppress

import pytest

from stampbus.errors import TransportError
from stampbus.transports import Outgoing
from tests.support.polling import wait_until
from tests.support.transport_helpers import browse_all, fetch_exactly, fetch_for, get_payloads

# Well above the `timeout` option in these tests, and below its default of 10 s.
MAX_ERROR_SECONDS = 9


def expect_transport_error(call, *arguments):
    start = time.monotonic()
    with pytest.raises(TransportError) as caught:
        call(*arguments)
    assert time.monotonic() - start < MAX_ERROR_SECONDS
    return caught.value


def retry_until_success(call):
    """Return the first result of `call` that is not a TransportError."""

    def attempt():
        with suppress(TransportError):
            return [call()]

    return wait_until(attempt)[0]


@pytest.mark.requires("durable")
def test_deleted_queue_is_recreated(queue):
    producer, consumer = queue.open_with_messages(b"deleted"), queue.open()
    leased = fetch_exactly(consumer, 1)
    queue.server.delete_queue(queue.name)
    producer.send([Outgoing(b"after")])
    consumer.renew(leased)
    consumer.settle(leased)
    assert get_payloads(fetch_exactly(consumer, 1)) == [b"after"]


@pytest.mark.requires("durable")
def test_disabled_auto_setup_requires_setup(queue):
    # On SQL, setup creates the table, so the queue needs a table of its own.
    options = {"table_name": queue.name.replace("-", "_")} if "table_name" in queue.driver.options.model_fields else {}
    observer = queue.open(**options)
    assert observer.depth().ready == 0
    assert browse_all(observer) == []
    transport = queue.open(auto_setup=False, **options)
    for _ in range(2):
        assert not expect_transport_error(transport.fetch, 1, 0.1).outcome_unknown
    transport.setup()
    transport.send([Outgoing(b"now"), Outgoing(b"soon", 0.05)])
    assert get_payloads(fetch_exactly(transport, 2)) == [b"now", b"soon"]


@pytest.mark.requires("supports_proxy")
class TestNetworkFaults:
    def test_constructor_does_not_connect(self, queue, proxy):
        proxy.pause_forwarding()
        transport = queue.open(proxy.dsn)
        time.sleep(0.1)
        assert proxy.connections == 0
        assert queue.server.password not in repr(transport) + repr(vars(transport))

    def test_close_closes_all_connections(self, queue, proxy):
        transport = queue.open_with_messages(b"one", dsn=proxy.dsn)
        transport.settle(fetch_exactly(transport, 1))
        transport.fetch(1, 0.05)
        assert proxy.connections > 0
        transport.close()
        wait_until(lambda: proxy.connections == 0)

    def test_refused_connection_raises_with_known_outcome(self, queue, proxy):
        transport = queue.open(proxy.dsn, timeout=1)
        proxy.refuse_connections()
        errors = [
            expect_transport_error(transport.send, [Outgoing(b"refused")]),
            expect_transport_error(transport.fetch, 1, 0.1),
            expect_transport_error(transport.setup),
            expect_transport_error(transport.depth),
            expect_transport_error(browse_all, transport),
        ]
        assert not any(error.outcome_unknown for error in errors)
        assert not any(queue.server.password in repr(error) for error in errors)
        transport.close()

    def test_authentication_error_omits_password(self, queue):
        transport = queue.open(queue.server.dsn.replace(queue.server.password, "not-the-password"), timeout=5)
        error = expect_transport_error(transport.send, [Outgoing(b"refused")])
        assert not error.outcome_unknown
        assert "not-the-password" not in f"{error!r} {error.__cause__!r} {transport!r}"

    def test_handshake_timeout_has_known_outcome(self, queue, proxy):
        proxy.pause_forwarding()
        transport = queue.open(proxy.dsn, timeout=1)
        assert not expect_transport_error(transport.send, [Outgoing(b"unsent")]).outcome_unknown

    def test_unconfirmed_send_has_unknown_outcome(self, queue, proxy):
        queue.open().setup()
        transport = queue.open(proxy.dsn, timeout=2)
        retry_until_success(lambda: transport.send([Outgoing(b"confirmed")]))
        proxy.pause_forwarding(replies_only=True)
        error = expect_transport_error(transport.send, [Outgoing(b"unconfirmed")])
        consumer = queue.open()
        assert (
            b"unconfirmed" in get_payloads(fetch_exactly(consumer, 1) + fetch_for(consumer))
        ) <= error.outcome_unknown
        proxy.recover()
        retry_until_success(lambda: transport.send([Outgoing(b"recovered")]))
        wait_until(lambda: b"recovered" in get_payloads(consumer.fetch(10, 0.1)))

    def test_send_times_out_when_socket_buffers_are_full(self, queue, proxy):
        queue.open().setup()
        transport = queue.open(proxy.dsn, timeout=1)
        retry_until_success(lambda: transport.send([Outgoing(b"connected")]))
        proxy.pause_forwarding()
        expect_transport_error(transport.send, [Outgoing(bytes(8_000_000))] * 2)
        start = time.monotonic()
        transport.close()
        assert time.monotonic() - start < MAX_ERROR_SECONDS

    def test_blocking_fetch_times_out_and_recovers(self, queue, proxy):
        producer = queue.open_with_messages(b"before")
        consumer = queue.open(proxy.dsn, timeout=1, redeliver_timeout=2)
        retry_until_success(lambda: consumer.settle(fetch_exactly(consumer, 1)))
        proxy.pause_forwarding()
        with pytest.raises(TransportError):
            wait_until(lambda: consumer.fetch(1, 0.2) and False)
        proxy.recover()
        producer.send([Outgoing(b"after")])
        retry_until_success(lambda: wait_until(lambda: b"after" in get_payloads(consumer.fetch(10, 0.1))))

    def test_send_reconnects_after_idle_disconnect(self, queue, proxy):
        transport = queue.open_with_messages(b"before", dsn=proxy.dsn)
        proxy.drop_connections()
        time.sleep(0.3)
        transport.send([Outgoing(b"after")])
        assert get_payloads(fetch_exactly(transport, 2)) == [b"before", b"after"]
