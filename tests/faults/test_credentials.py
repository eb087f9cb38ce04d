"""Passwords with special characters, password rotation over IPv6, and redaction."""

import subprocess
from urllib.parse import quote

import pytest
from psycopg import sql

from stampbus import TransportError
from tests.support.apps.workload import Blocked, Flaky
from tests.support.polling import wait_until
from tests.support.servers.base import PASSWORD
from tests.support.servers.brokers import BROKERS, NETWORKED
from tests.support.worker_harness import DeliveryCounts

INITIAL_PASSWORD = "first p@ss:w/rd #?%+ é"
ROTATED_PASSWORD = "second %41 @:/#?+ ü"


def change_password(server, password):
    """Set the password, and terminate the sessions that authenticated with the old one."""
    if server.name == "postgres":
        with server.client() as client:
            client.execute(sql.SQL("ALTER ROLE stampbus PASSWORD {}").format(password))
            other_sessions = "usename = 'stampbus' AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
            client.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {other_sessions}")
    elif server.name == "redis":
        with server.client() as client:
            client.config_set("requirepass", password)
            client.client_kill_filter(_type="normal")
    else:
        server.ctl("change_password", "stampbus", password)
        server.ctl("close_all_connections", "rotation")
    server.password = password


def assert_no_password_leak(*texts):
    for password in (INITIAL_PASSWORD, ROTATED_PASSWORD, PASSWORD):
        for encoding in (password, quote(password, safe="")):
            assert not [text for text in texts if encoding in text]


@pytest.mark.parametrize("broker_name", NETWORKED)
def test_worker_reloads_rotated_password_file_over_ipv6(make_harness, tmp_path, broker_name):
    with BROKERS[broker_name](host="::1") as server:
        dsn = server.dsn.replace(PASSWORD, "%file(urlencode:password)%")
        change_password(server, INITIAL_PASSWORD)
        (tmp_path / "password").write_text(f"{INITIAL_PASSWORD}\n")
        harness = make_harness(dsn)
        worker = harness.start_worker("--concurrency=2")
        harness.wait_for_event("started", harness.send(1, Blocked))

        change_password(server, ROTATED_PASSWORD)
        worker.wait_for_log("will keep trying")
        with pytest.raises(TransportError) as error_info:
            harness.send()
        stats = subprocess.run(**harness.build_cli_options("stats"), capture_output=True, text=True, timeout=90)
        (tmp_path / "password").write_text(f"{ROTATED_PASSWORD}\n")
        worker.wait_for_log("Reloaded")
        wait_until(lambda: harness.try_to_send(20))
        harness.send(1, Flaky, error_text=f"cannot reach {server.dsn} with {ROTATED_PASSWORD}")
        harness.unblock_handlers()

        assert harness.drain_and_count()._replace(repeated=0) == DeliveryCounts(sent=22, handled=22)
        assert harness.count_deliveries().repeated <= 1
        assert harness.workers == [worker]
        assert "cannot reach" in worker.log
        assert stats.returncode == 1
        reprs = map(repr, (error_info.value, harness.app.reloader.config, harness.app.reloader.endpoints["work"].spec))
        assert_no_password_leak(worker.log, stats.stdout, stats.stderr, harness.run_cli("debug"), *reprs)


def test_config_error_names_option_and_omits_password(harness):
    harness.config["transports"]["work"]["options"]["redeliver_timout"] = 5
    harness.save_config()
    worker = harness.start_worker()
    assert worker.wait(90) == 78
    assert "transports.work.options: unknown option 'redeliver_timout'" in worker.log
    assert_no_password_leak(worker.log)
