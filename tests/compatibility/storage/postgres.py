import subprocess
import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg

from tests.compatibility.adapter import get_dsn, get_program_path
from tests.compatibility.storage.sql import insert_row, shift_timestamps


@contextmanager
def create_namespace(server, directory):
    database_name = f"compatibility_{uuid.uuid4().hex}"
    with psycopg.connect(get_dsn(server), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {database_name}")
        try:
            yield urlsplit(get_dsn(server))._replace(path=f"/{database_name}").geturl()
        finally:
            connection.execute(f"DROP DATABASE {database_name} WITH (FORCE)")


def insert_payload(dsn, queue_name, payload):
    with psycopg.connect(dsn) as connection:
        insert_row(connection, "%s", queue_name, payload)


def dump_namespace(server, dsn, fixture_directory):
    command = [get_program_path(server, "pg_dump"), "--no-owner", "--file", fixture_directory / "dump.sql", dsn]
    subprocess.run(command, check=True, timeout=60)


def restore_namespace(server, dsn, fixture_directory, time_offset):
    options = ["--quiet", "--no-psqlrc", "--set", "ON_ERROR_STOP=1", "--file", fixture_directory / "dump.sql"]
    subprocess.run([get_program_path(server, "psql"), *options, dsn], check=True, timeout=60)
    with psycopg.connect(dsn) as connection:
        shift_timestamps(connection, "%s", time_offset)
