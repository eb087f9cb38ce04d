import shutil
import sqlite3
from contextlib import closing

from tests.support.servers.base import Broker


class SqliteServer(Broker):
    """A database file. It has no process, so an exclusive lock simulates an outage."""

    name = "sqlite"

    def __init__(self):
        super().__init__()
        self.path = self.directory / "bus.db"
        self.dsn = f"sqlite:///{self.path}"
        self._lock_connection = None

    def client(self):
        return closing(self._connect())

    def start(self):
        if self._lock_connection:
            self._lock_connection.close()
            self._lock_connection = None

    def stop(self):
        if not self._lock_connection:
            self._lock_connection = self._connect()
            self._lock_connection.execute("BEGIN EXCLUSIVE")

    def kill(self):
        self.stop()

    def destroy(self):
        self.start()
        shutil.rmtree(self.directory, ignore_errors=True)

    def delete_queue(self, queue_name):
        """Deletes the rows only, because other tests' queues share the table."""
        with self.client() as client:
            client.execute("DELETE FROM stampbus_messages WHERE queue_name = ?", [queue_name])

    def _connect(self):
        return sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
