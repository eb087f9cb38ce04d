"""Statements on SQL schema 1 that SQLite and PostgreSQL share."""

from tests.compatibility.storage.clock import shift_store_value


def insert_row(connection, placeholder, queue_name, payload):
    statement = "INSERT INTO stampbus_messages (queue_name, payload, due_at) VALUES (?, ?, 0)"
    connection.execute(statement.replace("?", placeholder), [queue_name, payload])


def shift_timestamps(connection, placeholder, time_offset):
    for statement in (
        "UPDATE stampbus_messages SET due_at = due_at + ?",
        "UPDATE stampbus_messages SET leased_until = leased_until + ? WHERE leased_until > 0",
        "UPDATE stampbus_messages_state SET expires_at = expires_at + ?",
    ):
        connection.execute(statement.replace("?", placeholder), [time_offset])
    for key, value in connection.execute("SELECT name, value FROM stampbus_messages_state").fetchall():
        statement = "UPDATE stampbus_messages_state SET value = ? WHERE name = ?"
        connection.execute(statement.replace("?", placeholder), [shift_store_value(key, value, time_offset), key])
