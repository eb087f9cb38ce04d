"""A project directory with a small app, in which tests run real `stampbus` processes."""

import json
import os
import pty
import subprocess
import sys
from contextlib import contextmanager, suppress

from stampbus import App, CorrelationStamp, UnrecoverableError
from tests.support.apps.simple import Order, Receipt, run_worker

CONFIG_TEMPLATE = """\
transports:
  async: {dsn: 'sqlite:///%(directory)s/bus.db', retry_strategy: {max_retries: 1, delay: 0}}
  other: sqlite:///%(directory)s/bus.db
  failed: sqlite:///%(directory)s/bus.db
routing:
  shop.*: async
"""

SHOP_SOURCE = """\
import logging, os, time
from dataclasses import dataclass
from pathlib import Path
from stampbus import App

app = App()
with open("starts", "a") as starts:
    print(os.getpid(), file=starts)

@dataclass
class Order:
    number: int
    wait_for: str = "."

@app.handler
def place(message: Order) -> None:
    if message.number < 0:
        raise OSError("mailbox full")
    with open("started", "a") as started:
        print(message.number, file=started)
    while not Path(message.wait_for).exists():
        time.sleep(0.01)
    if message.number == 7:
        logging.getLogger("shop").info("Lucky order")
"""


class Project:
    def __init__(self, directory):
        self.directory = directory
        (directory / "stampbus.yaml").write_text(CONFIG_TEMPLATE % {"directory": directory})
        (directory / "shop.py").write_text(SHOP_SOURCE)
        self.app = App(directory / "stampbus.yaml")
        self.app.reloader.has_route_warnings = False
        self.app.message(Order, name="shop.Order")
        self.app.message(Receipt, name="shop.Receipt")

    @contextmanager
    def start(self, *arguments, env=None, **streams):
        inherited_environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("STAMPBUS_", "OTEL_"))
        }
        with subprocess.Popen(
            [sys.executable, "-m", "stampbus", *arguments],
            cwd=self.directory,
            env={**inherited_environment, "COLUMNS": "80", "no_proxy": "127.0.0.1", **(env or {})},
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams,
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, status=0, stdin="", env=None):
        with self.start(*arguments, env=env) as process:
            stdout, stderr = process.communicate(stdin, timeout=60)
        assert process.returncode == status, stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def run_json(self, *arguments):
        return json.loads(self.run(*arguments, "--format", "json").stdout)

    def run_on_terminal(self, *arguments):
        """Return the command's output on a pseudo-terminal of 80 columns."""
        master_fd, slave_fd = pty.openpty()
        output = b""
        with self.start(*arguments, stdout=slave_fd, stderr=slave_fd, env={"TERM": "dumb"}) as process:
            os.close(slave_fd)
            with suppress(OSError):  # On Linux, reading a closed pseudo-terminal raises EIO.
                while chunk := os.read(master_fd, 65536):
                    output += chunk
            assert process.wait(60) == 0, output
        os.close(master_fd)
        return output.decode().replace("\r\n", "\n")

    def read_lines(self, name):
        file = self.directory / name
        return file.read_text().split() if file.exists() else []

    def add_failures(self, *failures):
        """Each of `failures` is a pair of a message and its error message."""
        error_messages = dict(failures)

        @self.app.handler
        def fail_permanently(message: Order | Receipt):
            raise UnrecoverableError(error_messages[message])

        self.app.dispatch_many(error_messages, CorrelationStamp("order-7"))
        run_worker(self.app, "async", limit=len(error_messages))
        return list(self.app.failures.find())
