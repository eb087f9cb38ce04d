"""PgBouncer in transaction mode. conda-forge has no package of it, so the system's apt package is unpacked."""

import fcntl
import os
import shutil
import subprocess
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import psycopg

from tests.support.servers.base import Server
from tests.support.servers.install import get_cache_directory
from tests.support.servers.postgres import PostgresServer, get_unprivileged_user


class PgBouncerServer(Server):
    """`config` holds settings of the `[pgbouncer]` section. `start`, `stop` and `kill` act on PgBouncer alone.

    `upstream` is the PostgresServer behind it. Without that argument it creates one, and destroys it with itself.
    """

    name = "pgbouncer"

    def __init__(self, upstream=None, host="127.0.0.1", config=None):
        self._owns_upstream = upstream is None
        self.upstream = upstream or PostgresServer()
        super().__init__(host, config, self.upstream.password)

    @property
    def dsn(self):
        return f"postgresql://stampbus:{quote(self.password, safe='')}@{self.address}/postgres"

    engine_url = PostgresServer.engine_url

    @cached_property
    def binaries(self):
        return Path(os.environ.get("STAMPBUS_TEST_PGBOUNCER_BIN") or _unpack_apt_package() / "usr/sbin")

    def client(self, **options):
        """Open a superuser connection through PgBouncer, in autocommit mode."""
        return psycopg.connect(self.dsn, autocommit=True, prepare_threshold=None, **options)

    def delete_queue(self, queue_name):
        self.upstream.delete_queue(queue_name)

    def start(self):
        if self._owns_upstream:
            self.upstream.start()
        super().start()

    def destroy(self):
        super().destroy()
        if self._owns_upstream:
            self.upstream.destroy()

    def _launch(self):
        settings = {"listen_addr": self.host, "listen_port": self.port, "unix_socket_dir": ""}
        settings |= {"pool_mode": "transaction", "max_client_conn": 500, "server_login_retry": 1}
        settings |= {"auth_type": "scram-sha-256", "auth_file": "users.txt", "admin_users": "stampbus"}
        settings |= {"log_connections": 0, "log_disconnections": 0}
        lines = ["[databases]", f"* = host={self.upstream.host} port={self.upstream.port}", "[pgbouncer]"]
        lines += [f"{key} = {value}" for key, value in (settings | self.config).items()]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (self.directory / "users.txt").write_text('"stampbus" "{}"\n'.format(self.password.replace('"', '""')))
        if user := get_unprivileged_user():
            for path in (self.directory, *self.directory.iterdir()):
                os.chown(path, user["user"], user["group"])
        library_path = os.pathsep.join(map(str, self.binaries.parent.glob("lib/*-linux-gnu*")))
        command = [self.binaries / "pgbouncer", "pgbouncer.ini"]
        return self._spawn(command, env={"LD_LIBRARY_PATH": library_path}, **user)

    def _is_ready(self):
        """Connect to the admin console, which is available even while `upstream` is down."""
        try:
            self.client(dbname="pgbouncer").close()
        except psycopg.OperationalError:
            return False
        return True


def _unpack_apt_package():
    """Unpack PgBouncer and its missing dependencies into the test cache, which needs no root. Returns their root."""
    directory = get_cache_directory() / "pgbouncer-apt"
    marker = directory / ".installed"
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            assert shutil.which("apt-get"), "without apt, set STAMPBUS_TEST_PGBOUNCER_BIN to pgbouncer's directory"
            shutil.rmtree(directory, ignore_errors=True)
            state_directory = directory / "apt"
            for name in ("lists", "archives"):
                (state_directory / name / "partial").mkdir(parents=True)
            apt = ["apt-get", "-qq", "-oDebug::NoLocking=1", f"-oDir::State::Lists={state_directory}/lists"]
            apt += [f"-oDir::Cache={state_directory}"]
            download = ["install", "--download-only", "--reinstall", "--no-install-recommends", "pgbouncer"]
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, *download], check=True)
            for archive in state_directory.glob("archives/*.deb"):
                subprocess.run(["dpkg-deb", "--extract", archive, directory], check=True)
            shutil.rmtree(state_directory)
            get_cache_directory().chmod(0o755)
            marker.touch()
    return directory
