"""An append-only file in which handlers record events. A written line survives a crash of its process."""

import os
import time
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

from stampbus import ErrorDetailsStamp, RedeliveryStamp

FILE_NAME = "event_log"


class Entry(NamedTuple):
    number: int
    pid: int
    time: float
    retries: int
    last_error: str | None


def record_event(event, envelope):
    """Append `event` for the envelope's message to the event log in the worker's working directory."""
    retry, error = envelope.last(RedeliveryStamp), envelope.last(ErrorDetailsStamp)
    retry_fields = f"{retry.retry_count if retry else 0} {error.exception_class if error else ''}"
    os.write(
        _open_log(), f"{event} {envelope.message.number} {os.getpid()} {time.time():.3f} {retry_fields}\n".encode()
    )


@cache
def _open_log():
    return os.open(FILE_NAME, os.O_WRONLY | os.O_APPEND)


class EventLog:
    def __init__(self, directory):
        self._path = directory / FILE_NAME
        self._path.touch()
        self._offset = 0
        self._entries = defaultdict(list)
        self._counts = defaultdict(Counter)

    def get_entries(self, event, number=None):
        self._read_new_lines()
        return [entry for entry in self._entries[event] if number in (None, entry.number)]

    def get_counts(self, event):
        """Return the number of occurrences of `event` by message number."""
        self._read_new_lines()
        return self._counts[event]

    def _read_new_lines(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, partial_line = file.read().decode().split("\n")
            self._offset = file.tell() - len(partial_line)
        for line in lines:
            event, number, pid, timestamp, retries, error = line.split(" ")
            self._entries[event].append(Entry(int(number), int(pid), float(timestamp), int(retries), error or None))
            self._counts[event][int(number)] += 1
