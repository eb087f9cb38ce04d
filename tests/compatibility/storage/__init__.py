"""Creates, dumps and restores an isolated namespace of each broker, with the broker's own client.

Each module has the same functions:

- `create_namespace(server, directory)` is a context manager that yields the DSN of an empty namespace.
- `insert_payload(dsn, queue_name, payload)` adds raw bytes to a queue.
- `dump_namespace(server, dsn, fixture_directory)` writes all that the namespace holds.
- `restore_namespace(server, dsn, fixture_directory, time_offset)` loads that, and adds `time_offset` seconds to the
  stored deadlines.
"""

from importlib import import_module


def get_storage_module(broker_name):
    return import_module(f"{__name__}.{broker_name}")
