import os
import pwd
import signal
from urllib.parse import quote

import psycopg

from tests.support.servers.base import Server


class PostgresServer(Server):
    """`config` holds settings of postgresql.conf."""

    name = "postgres"
    package = "postgresql"
    stop_signal = signal.SIGINT
    # SIGQUIT exits with no checkpoint, as in a crash, and terminates the backends. SIGKILL would orphan them.
    kill_signal = signal.SIGQUIT

    @property
    def dsn(self):
        return f"postgresql://stampbus:{quote(self.password, safe='')}@{self.address}/postgres"

    @property
    def engine_url(self):
        """The DSN as a SQLAlchemy URL."""
        return self.dsn.replace("postgresql:", "postgresql+psycopg:")

    def client(self, **options):
        """Open a superuser connection in autocommit mode."""
        return psycopg.connect(self.dsn, autocommit=True, **options)

    def delete_queue(self, queue_name):
        """Deletes the rows only, because other tests' queues share the table."""
        with self.client() as client:
            client.execute("DELETE FROM stampbus_messages WHERE queue_name = %s", [queue_name])

    def create_standby(self):
        """Create a streaming replica of this server, not yet started. `SELECT pg_promote()` makes it a primary."""
        standby = PostgresServer(self.host, password=self.password)
        if user := get_unprivileged_user():
            os.chown(standby.directory, user["user"], user["group"])
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", f"--pgdata={standby.directory / 'data'}"]
        backup = standby._spawn([self.binaries / "pg_basebackup", f"--dbname={self.dsn}", *options], **user)
        assert backup.wait(120) == 0, standby.log
        return standby

    def write_file(self, name, content):
        """Write a file that only the server's user can read, as PostgreSQL requires of a private key."""
        path = self.directory / name
        path.write_bytes(content)
        path.chmod(0o600)
        if user := get_unprivileged_user():
            os.chown(path, user["user"], user["group"])
        return path

    def _launch(self):
        data = self.directory / "data"
        if not data.exists():
            self._create_cluster(data)
        settings = {"listen_addresses": self.host, "port": self.port, "unix_socket_directories": ""}
        settings |= {"max_connections": 200, "shared_buffers": "64MB", "dynamic_shared_memory_type": "mmap"}
        arguments = [f"--{key}={value}" for key, value in (settings | self.config).items()]
        return self._spawn([self.binaries / "postgres", "-D", data, *arguments], **get_unprivileged_user())

    def _create_cluster(self, data):
        if user := get_unprivileged_user():
            os.chown(self.directory, user["user"], user["group"])
        password_file = self.write_file("password", self.password.encode())
        options = ["--username=stampbus", f"--pwfile={password_file}", "--auth=scram-sha-256", "--no-sync"]
        initdb = self._spawn([self.binaries / "initdb", *options, "--encoding=UTF8", "--locale=C", data], **user)
        assert initdb.wait(120) == 0, self.log
        rules = ["host all all all", "host replication all all", "local all all"]
        (data / "pg_hba.conf").write_text("".join(f"{rule} scram-sha-256\n" for rule in rules))

    def _is_ready(self):
        try:
            self.client().close()
        except psycopg.OperationalError:
            return False
        return True


def get_unprivileged_user():
    """Return Popen options that drop root privileges, because PostgreSQL does not run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
