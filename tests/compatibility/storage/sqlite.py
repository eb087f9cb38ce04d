import shutil
import sqlite3
from contextlib import closing, contextmanager

from tests.compatibility.storage.sql import insert_row, shift_timestamps


@contextmanager
def create_namespace(server, directory):
    yield f"sqlite:///{directory / 'bus.db'}"


def insert_payload(dsn, queue_name, payload):
    with _connect(_get_path(dsn)) as connection:
        insert_row(connection, "?", queue_name, payload)


def dump_namespace(server, dsn, fixture_directory):
    dump_file(_get_path(dsn), fixture_directory / "bus.db")


def restore_namespace(server, dsn, fixture_directory, time_offset):
    restore_file(fixture_directory / "bus.db", _get_path(dsn), time_offset)


def dump_file(database_path, fixture_path):
    with _connect(database_path) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    shutil.copyfile(database_path, fixture_path)


def restore_file(fixture_path, database_path, time_offset):
    shutil.copyfile(fixture_path, database_path)
    with _connect(database_path) as connection:
        shift_timestamps(connection, "?", time_offset)


def _get_path(dsn):
    return dsn.removeprefix("sqlite:///")


def _connect(database_path):
    return closing(sqlite3.connect(database_path, timeout=30, isolation_level=None))
