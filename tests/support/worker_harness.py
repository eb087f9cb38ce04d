"""A producer, real `stampbus consume` processes, and counts of the messages' outcomes."""

import itertools
import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from stampbus import App, TransportError
from tests.support.apps.workload import UNBLOCK_FILE, Poison, Quick
from tests.support.event_log import EventLog
from tests.support.key_history import find_early_starts, read_history
from tests.support.polling import wait_until

LEASE_SECONDS = 2
TIMEOUT_SECONDS = 90

_REPOSITORY_ROOT = Path(__file__).parents[2]
_CRASH_ERROR_CLASS = "WorkerCrashedError"
_NUMBER_PATTERN = re.compile(rb'{"number":(\d+)')


class DeliveryCounts(NamedTuple):
    """`sent` counts the messages that dispatch confirmed. Each of them is handled, failed or lost."""

    sent: int
    handled: int
    failed: int = 0
    lost: int = 0
    repeated: int = 0
    """Completed handler runs after a message's first."""
    misattributed: int = 0
    """Non-poison messages for which a worker crash was counted as a failed attempt."""
    misordered: int = 0
    """Attempts that started before the previous message of their ordering key had succeeded."""


class WorkerProcess(subprocess.Popen):
    def __init__(self, command, log_path, **options):
        self._log_path = log_path
        with log_path.open("wb") as log:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_log(self, text, count=1):
        """Wait until the log contains `text` at least `count` times, and return the worker."""
        wait_until(lambda: self.log.count(text) >= count, TIMEOUT_SECONDS, description=f"{text!r} in a worker's log")
        return self

    def wait_until_ready(self):
        return self.wait_for_log("Consuming")


class WorkerHarness:
    """Every message is routed to the first of `transports`. `options` and `retry` apply to each of them."""

    def __init__(
        self, directory, dsn, *, transports=("work",), failure_dsn=None, store_dsn=None, retry=None, app=None, **options
    ):
        self.directory = directory
        self.event_log = EventLog(directory)
        self.workers = []
        self.sent = set()
        self._poison_numbers = set()
        self._numbers = itertools.count()
        self._replaced_workers = set()
        self.transport_names = transports
        self._app_path = app or "tests.support.apps.workload:app"
        queue_prefix = uuid.uuid4().hex[:16]
        options = {"redeliver_timeout": LEASE_SECONDS} | options
        self.config = {"transports": {}, "routing": {"*": transports[0]}}
        for name in (*transports, "failed"):
            self.config["transports"][name] = {
                "dsn": failure_dsn if failure_dsn and name == "failed" else dsn,
                "options": {"queue_name": f"{queue_prefix}-{name}", **options},
                "retry_strategy": {"max_retries": 2, "delay": 50} | (retry or {}),
            }
        if store_dsn:
            self.config["transports"]["state"], self.config["store"] = store_dsn, "state"
        self.save_config()
        self.app = App(config=directory / "stampbus.yaml")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()
            worker.wait()
        self.app.close()

    def save_config(self):
        (self.directory / "stampbus.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))

    def get_transport(self, name="work"):
        return self.app.reloader.endpoints[name].transport

    def get_queue_name(self, name="work"):
        return self.config["transports"][name]["options"]["queue_name"]

    def set_up(self):
        for name in self.config["transports"]:
            self.get_transport(name).setup()

    def create_message(self, message_class=Quick, *fields, **keyword_fields):
        """Create a message with a unique number."""
        message = message_class(next(self._numbers), *fields, **keyword_fields)
        if message_class is Poison:
            self._poison_numbers.add(message.number)
        return message

    def send(self, count=1, message_class=Quick, *fields, stamps=(), **keyword_fields):
        """Send `count` new messages, and return their numbers."""
        return self.send_all(
            [self.create_message(message_class, *fields, **keyword_fields) for _ in range(count)], *stamps
        )

    def send_all(self, messages, *stamps):
        self.app.dispatch_many(messages, *stamps)
        numbers = [message.number for message in messages]
        self.sent.update(numbers)
        return numbers

    def send_keyed(self, messages, limit):
        """Send Keyed messages, each with its own keys."""
        self.app.dispatch_many(message.wrap(limit) for message in messages)
        self.sent.update(message.number for message in messages)

    def try_to_send(self, *arguments, **keyword_fields):
        with suppress(TransportError):
            return self.send(*arguments, **keyword_fields)

    def unblock_handlers(self):
        (self.directory / UNBLOCK_FILE).touch()

    def build_cli_options(self, *arguments):
        """Return the Popen options that run `stampbus` with `arguments`."""
        return self.build_python_options("-m", "stampbus", *arguments)

    def build_python_options(self, *arguments):
        python_path = os.pathsep.join(filter(None, [str(_REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {
            "PYTHONPATH": python_path,
            "STAMPBUS_APP": self._app_path,
            "STAMPBUS_LOG_FORMAT": "text",
        }
        return {"args": [sys.executable, *map(str, arguments)], "cwd": self.directory, "env": environment}

    def run_cli(self, *arguments):
        """Run `stampbus` with `arguments`, assert exit code 0, and return its stdout."""
        result = subprocess.run(
            **self.build_cli_options(*arguments), capture_output=True, text=True, timeout=TIMEOUT_SECONDS
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def start_worker(self, *arguments):
        options = self.build_cli_options("consume", *self.transport_names, *arguments)
        worker = WorkerProcess(options.pop("args"), self.directory / f"worker-{len(self.workers)}.log", **options)
        worker.arguments = arguments
        self.workers.append(worker)
        return worker

    @property
    def running_workers(self):
        return [worker for worker in self.workers if worker.poll() is None]

    def replace_killed_workers(self):
        """Restart the workers that a signal killed, like a supervisor. A nonzero exit code fails the test."""
        for worker in list(self.workers):
            assert worker.poll() is None or worker.returncode <= 0, f"a worker exited:\n{worker.log[-4000:]}"
            if worker.returncode and worker not in self._replaced_workers:
                self._replaced_workers.add(worker)
                self.start_worker(*worker.arguments)

    def stop_workers(self):
        workers = [worker.wait_until_ready() for worker in self.running_workers]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            assert worker.wait(TIMEOUT_SECONDS) == 0, worker.log[-4000:]

    def wait_for_event(self, event, numbers):
        get_counts = self.event_log.get_counts
        wait_until(
            lambda: get_counts(event).keys() >= set(numbers), TIMEOUT_SECONDS, description=f"the event {event!r}"
        )

    def list_failures(self):
        return list(self.app.failures.find())

    def drain_and_count(self, progress_timeout=TIMEOUT_SECONDS):
        """Run until every message is handled or failed, or `progress_timeout` expires. Stop workers, return counts."""
        while pending_numbers := self._get_pending_numbers():
            if not self._wait_for_progress(len(pending_numbers), progress_timeout):
                break
        self.stop_workers()
        return self.count_deliveries()

    def count_deliveries(self):
        done_counts, failures = self.event_log.get_counts("done"), self._get_failures_by_number()
        crash_attributed = {
            entry.number for entry in self.event_log.get_entries("done") if entry.last_error == _CRASH_ERROR_CLASS
        }
        crash_attributed |= {
            number for number, failure in failures.items() if failure.error_class == _CRASH_ERROR_CLASS
        }
        return DeliveryCounts(
            sent=len(self.sent),
            handled=len(self.sent & done_counts.keys()),
            failed=len((self.sent & failures.keys()) - done_counts.keys()),
            lost=len(self.sent - done_counts.keys() - failures.keys()),
            repeated=done_counts.total() - len(done_counts),
            misattributed=len(crash_attributed - self._poison_numbers),
            misordered=len(find_early_starts(read_history(self.directory), self.sent)),
        )

    def _wait_for_progress(self, pending_count, progress_timeout):
        def has_progressed():
            self.replace_killed_workers()
            return len(self._get_pending_numbers()) < pending_count

        with suppress(TimeoutError):
            return wait_until(
                has_progressed, progress_timeout, interval=0.1 + len(self.sent) / 250_000, error=TimeoutError
            )

    def _get_pending_numbers(self):
        pending_numbers = self.sent - self.event_log.get_counts("done").keys()
        with suppress(TransportError):
            if pending_numbers and self.get_transport("failed").depth().ready >= len(pending_numbers):
                pending_numbers -= self._get_failures_by_number().keys()
        return pending_numbers

    def _get_failures_by_number(self):
        matches = ((_NUMBER_PATTERN.match(failure.payload), failure) for failure in self.app.failures.find())
        return {int(match[1]): failure for match, failure in matches if match}
