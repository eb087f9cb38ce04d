"""Concurrent commands that retry, remove or move the same messages."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from stampbus import App
from stampbus.admin.failures import MATCH_ALL
from stampbus.admin.move import move_backlog
from stampbus.serialization.frame import Frame
from stampbus.transports import Outgoing
from tests.support.polling import wait_until


def add_failures(harness, count):
    harness.set_up()
    endpoint, record = harness.app.reloader.endpoints["failed"], {"id": "f", "transport": "work", "failed_at": 0}
    frames = (Frame({"v": 1, "type": "Job", "id": str(index), "failure": record}, b"{}") for index in range(count))
    endpoint.send([Outgoing(endpoint.codec.encode(frame)) for frame in frames])


def read_ids(harness, name):
    with harness.get_transport(name).browse() as browser:
        decode = harness.app.reloader.endpoints[name].codec.decode
        return [int(decode(stored.payload).header["id"]) for page in browser.pages() for stored in page]


def run_concurrently(harness, *commands):
    """Run `commands` in threads, each with its own App and therefore its own connections."""

    def run_command(command):
        with closing(App(config=harness.directory / "stampbus.yaml")) as app:
            return command(app)

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run_command, commands))


def retry_failures(app):
    return app.failures.retry(rate=200).done


def move_messages(app):
    return move_backlog("work", "other", app.reloader.endpoints, app.reloader.config, lambda _: None)


def test_concurrent_commands_act_on_each_message_once(make_harness, broker):
    harness = make_harness(broker.dsn, transports=("work", "other"))
    add_failures(harness, 60)
    assert sum(run_concurrently(harness, retry_failures, retry_failures)) == 60
    assert sum(run_concurrently(harness, move_messages, move_messages)) == 60
    assert sorted(read_ids(harness, "other")) == list(range(60))

    add_failures(harness, 60)
    counts = run_concurrently(harness, retry_failures, lambda app: app.failures.remove(MATCH_ALL).done)
    assert (sum(counts), len(read_ids(harness, "work")), harness.list_failures()) == (60, counts[0], [])


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
def test_killed_retry_command_loses_no_messages_and_its_lock_expires(harness):
    add_failures(harness, 100)
    with subprocess.Popen(**harness.build_cli_options("failed", "retry", "--all", "--force", "--rate=2")) as command:
        try:
            wait_until(lambda: harness.get_transport().depth().ready, 60)
        finally:
            command.kill()
    wait_until(lambda: harness.app.failures.retry().done)
    message_ids = read_ids(harness, "work")
    assert (set(message_ids), harness.list_failures()) == (set(range(100)), [])
    assert len(message_ids) <= 101
