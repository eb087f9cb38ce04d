"""Records fixtures/ by running the released commit against real servers.

    python -m tests.compatibility.record [sqlite|postgres|redis|rabbitmq|operator]...

The fixtures stand for data that users have stored. Never record them again to make a test pass.
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from tests.compatibility.adapter import BROKER_NAMES, create_server, wait_until
from tests.compatibility.deployment import LOCAL_DATABASE, Deployment
from tests.compatibility.storage import get_storage_module
from tests.compatibility.storage.clock import FIXTURE_AGE_SECONDS
from tests.compatibility.storage.encoding import write_json
from tests.compatibility.storage.sqlite import dump_file
from tests.compatibility.versions import FIXTURES_DIRECTORY, PROGRAM_DIRECTORY, RELEASED, run_command


def record_broker(broker_name, fixture_directory):
    storage = get_storage_module(broker_name)
    with (
        tempfile.TemporaryDirectory() as directory,
        create_server(broker_name) as server,
        storage.create_namespace(server, Path(directory)) as dsn,
    ):
        with Deployment(broker_name, dsn, Path(directory)) as deployment:
            deployment.write_config(retry_delay_seconds=FIXTURE_AGE_SECONDS)
            deployment.run_cli(RELEASED, "setup")
            storage.insert_payload(dsn, "orders", b"\xff\x00 not a message")
            create_attempted_messages(deployment)
            create_waiting_messages(deployment)
            create_scheduled_messages(deployment)
            failures = deployment.list_failures(RELEASED)
        write_json(fixture_directory / "recording.json", {"recorded_at": time.time(), "failures": failures})
        storage.dump_namespace(server, dsn, fixture_directory)
        dump_file(deployment.directory / LOCAL_DATABASE, fixture_directory / LOCAL_DATABASE)


def create_attempted_messages(deployment):
    for label in ("retried", "failed", "parent"):
        deployment.dispatch_message(RELEASED, label)
    deployment.run_faulty_worker(RELEASED, "orders", 4)
    if deployment.supports_symfony:
        for label in ("symfony-retried", "symfony-failed"):
            deployment.dispatch_message(RELEASED, label)
        deployment.run_faulty_worker(RELEASED, "invoices", 2)
    # The second worker marks the message as a suspect, sets its flag, and crashes holding its lease.
    deployment.dispatch_message(RELEASED, "suspect", transport="suspects")
    for _ in range(2):
        deployment.run_faulty_worker(RELEASED, "suspects", 1, exit_code=9)


def create_waiting_messages(deployment):
    deployment.dispatch_message(RELEASED, "ready")
    deployment.dispatch_message(RELEASED, "event", bus="events")
    deployment.dispatch_message(RELEASED, "unique", unique_key="order-7")
    deployment.dispatch_message(RELEASED, "delayed", delay_seconds=FIXTURE_AGE_SECONDS)
    deployment.dispatch_message(RELEASED, "not-due", delay_seconds=4 * FIXTURE_AGE_SECONDS)
    deployment.dispatch_message(RELEASED, "outbox", transport="relayed", outbox_url=deployment.outbox_url)
    if deployment.supports_symfony:
        deployment.dispatch_message(RELEASED, "symfony-ready")
        deployment.dispatch_message(RELEASED, "symfony-delayed", delay_seconds=FIXTURE_AGE_SECONDS)


def create_scheduled_messages(deployment):
    def count_ticks():
        return json.loads(deployment.run_cli(RELEASED, "stats", "reports", "--format", "json"))["reports"]["ready"]

    deployment.write_config(has_schedule=True)
    scheduler = deployment.start_cli(RELEASED, "schedule")
    wait_until(count_ticks, "a tick")
    scheduler.terminate()
    assert scheduler.wait(60) == 0, deployment.read_log()


def record_operator(fixture_directory):
    run_command(RELEASED, [sys.executable, PROGRAM_DIRECTORY / "record_operator.py", fixture_directory])


if __name__ == "__main__":
    for name in sys.argv[1:] or [*BROKER_NAMES, "operator"]:
        if name not in (*BROKER_NAMES, "operator"):
            sys.exit(__doc__)
        output_directory = FIXTURES_DIRECTORY / name
        shutil.rmtree(output_directory, ignore_errors=True)
        output_directory.mkdir()
        record_operator(output_directory) if name == "operator" else record_broker(name, output_directory)
