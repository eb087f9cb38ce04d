"""Producers, workers and commands of either version, which share one configuration and one working directory."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.compatibility.adapter import wait_until
from tests.compatibility.versions import PROGRAM_DIRECTORY, STAMPBUS_COMMAND, build_environment, run_command

LOCAL_DATABASE = "local.db"


class Deployment(ExitStack):
    """Kills its remaining processes on exit.

    A SQLite file beside the broker is the store of RabbitMQ, and one end of the outbox relay.
    """

    def __init__(self, broker_name, dsn, directory):
        super().__init__()
        self.directory = directory
        self.supports_symfony = broker_name in ("redis", "rabbitmq")
        self.broker_name = broker_name
        self.dsn = dsn
        self._local_dsn = f"sqlite:///{directory / LOCAL_DATABASE}"
        self._outbox_dsn, self._relayed_dsn = (
            (self._local_dsn, dsn) if self.supports_symfony else (dsn, self._local_dsn)
        )
        self.outbox_url = self._outbox_dsn.replace("postgresql:", "postgresql+psycopg:")
        self._producers = {}
        self._log_path = directory / "processes.log"
        self._events_path = directory / "events.jsonl"
        self._events_path.touch()
        for path in PROGRAM_DIRECTORY.glob("shop*.py"):
            shutil.copy(path, directory)

    def write_config(self, *, retry_delay_seconds=0.25, has_schedule=False):
        retry_strategy = {"delay": int(retry_delay_seconds * 1000), "jitter": 0}
        transports = {
            "orders": {"dsn": self.dsn, "retry_strategy": retry_strategy},
            "suspects": {"dsn": self.dsn, "retry_strategy": retry_strategy, "options": {"redeliver_timeout": 3}},
            "reports": {"dsn": self.dsn},
            "outbox": {"dsn": self._outbox_dsn},
            "relayed": {"dsn": self._relayed_dsn, "outbox": "outbox"},
        }
        config = {
            "transports": transports,
            "routing": {"shop.order": "orders"},
            "default_bus": "commands",
            "buses": {"commands": {"middleware": ["reject_deferred"]}, "events": {}},
        }
        if self.supports_symfony:
            options = {"queue_name": "invoices"}
            transports["invoices"] = {**transports["orders"], "serializer": "symfony", "options": options}
            config["routing"][r"App\Message\Invoice"] = "invoices"
        if self.broker_name == "rabbitmq":
            config["store"] = "outbox"
        if has_schedule:
            schedule = {"message": "shop.Report", "fields": {"label": "scheduled"}, "every": 1, "transport": "reports"}
            config["schedules"] = {"every-second": schedule}
        (self.directory / "stampbus.yaml").write_text(json.dumps(config))

    def run_cli(self, version, *arguments):
        return run_command(version, [*STAMPBUS_COMMAND, *arguments], cwd=self.directory)

    def list_failures(self, version):
        return json.loads(self.run_cli(version, "failed", "show", "-vv", "--format", "json"))

    def dispatch_message(self, version, label, **options):
        """Dispatch from the long-lived producer of `version`, and return the stamps of the result."""
        if version not in self._producers:
            command = [sys.executable, "-m", "shop_producer"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._producers[version] = self._start_process(version, command, {}, **pipes)
        producer = self._producers[version]
        print(json.dumps({"label": label, **options}), file=producer.stdin, flush=True)
        response = producer.stdout.readline()
        assert response, f"The {version} producer exited while dispatching {label!r}:\n{self.read_log()}"
        return json.loads(response)

    def start_cli(self, version, *arguments, inject_faults=False):
        variables = {"STAMPBUS_APP": "shop:app", "SHOP_INJECT_FAULTS": "1" if inject_faults else ""}
        return self._start_process(version, [*STAMPBUS_COMMAND, *arguments], variables)

    def run_faulty_worker(self, version, transport, attempt_count, *, exit_code=0):
        worker = self.start_cli(version, "consume", transport, "--limit", str(attempt_count), inject_faults=True)
        self._wait_for(lambda: worker.poll() is not None, f"the {version} worker to make {attempt_count} attempts")
        assert worker.returncode == exit_code, self.read_log()

    @contextmanager
    def run_worker(self, version, *arguments):
        """Consume every transport within the block, and then stop with SIGTERM."""
        worker = self.start_cli(version, "consume", "--all", *arguments)
        yield
        worker.terminate()
        assert worker.wait(60) == 0, self.read_log()

    def read_events(self, handler_name="charge_card"):
        *complete_lines, _ = self._events_path.read_text().split("\n")
        return [event for event in map(json.loads, complete_lines) if event["handler"] == handler_name]

    def clear_events(self):
        self._events_path.write_text("")

    def wait_for_labels(self, labels):
        self._wait_for(lambda: set(labels) <= {event["label"] for event in self.read_events()}, f"labels {labels}")

    def read_log(self):
        return self._log_path.read_text()

    def _wait_for(self, condition, description):
        try:
            wait_until(condition, description)
        except AssertionError as error:
            error.add_note(f"Handled: {sorted({event['label'] for event in self.read_events()})}\n{self.read_log()}")
            raise

    def _start_process(self, version, command, variables, **pipes):
        with open(self._log_path, "a") as log_file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log_file, "stderr": log_file} | pipes
            environment = build_environment(version) | variables
            process = subprocess.Popen(command, cwd=self.directory, env=environment, text=True, **streams)
        self.enter_context(process)
        self.callback(process.kill)
        return process
