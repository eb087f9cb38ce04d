import os
import socket
import subprocess
import warnings
from contextlib import closing
from urllib.parse import quote

import pika

from tests.support.servers.base import Server
from tests.support.servers.ports import find_free_port

# These flags disable the busy waiting of Erlang's schedulers.
_SCHEDULER_FLAGS = "+S 2:2 +SDcpu 1:1 +SDio 4 +sbwt none +sbwtdcpu none +sbwtdio none"

OLDEST_VERSION = "3.10"


class RabbitMQServer(Server):
    """`config` holds keys of rabbitmq.conf. `version` is a release series such as "3.10"; by default, the latest."""

    name = "rabbitmq"
    package = "rabbitmq-server"

    def __init__(self, *args, version=None, **options):
        super().__init__(*args, **options)
        if version:
            self.package = f"{self.package} {version}.*"
        self.node_name = f"rabbit{self.port}@localhost"
        self._epmd = None
        self._epmd_port = find_free_port()
        self._distribution_port = find_free_port()

    @property
    def dsn(self):
        return f"amqp://stampbus:{quote(self.password, safe='')}@{self.address}/%2f"

    def client(self, vhost="/"):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return closing(pika.BlockingConnection(pika.URLParameters(self.dsn.replace("%2f", quote(vhost, safe="")))))

    def ctl(self, *arguments, program="rabbitmqctl"):
        """Run one of RabbitMQ's command-line tools against this node, and return its output."""
        command = [self.binaries / program, "--quiet", *arguments]
        result = subprocess.run(command, env=self._build_environment(), capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def delete_queue(self, queue_name):
        with self.client() as connection:
            connection.channel().queue_delete(queue_name)

    def _build_environment(self):
        loopback_only = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
        return os.environ | {
            "PATH": f"{self.binaries}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.directory),
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.directory / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(self.directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.directory / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.directory / "data"),
            "RABBITMQ_LOG_BASE": str(self.directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_SCHEDULER_FLAGS} {loopback_only}",
            "RABBITMQ_CTL_ERL_ARGS": f"{_SCHEDULER_FLAGS} {loopback_only}",
            # Makes the start script exec the server, so that signals reach it directly.
            "RUNNING_UNDER_SYSTEMD": "true",
        }

    def _launch(self):
        settings = {"listeners.tcp.1": f"{self.host}:{self.port}", "default_user": "stampbus"}
        settings |= {"default_pass": self.password}
        lines = [f"{key} = {value}\n" for key, value in (settings | self.config).items()]
        (self.directory / "rabbitmq.conf").write_text("".join(lines))
        (self.directory / "enabled_plugins").write_text("[].\n")
        self._start_epmd()
        return self._spawn([self.binaries / "rabbitmq-server"], env=self._build_environment())

    def _is_ready(self):
        try:
            socket.create_connection((self.host, self.port)).close()
            with self.client():
                return True
        except (OSError, pika.exceptions.AMQPError):
            return False

    def _terminate(self, signal_number):
        super()._terminate(signal_number)
        self._stop_epmd()

    def _start_epmd(self):
        self._stop_epmd()
        self._epmd = self._spawn(["epmd"], env=self._build_environment())

    def _stop_epmd(self):
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()
