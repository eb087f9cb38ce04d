"""A log of when keyed handlers start and end, in one total order over all processes, and the checks of that history."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

FILE_NAME = "key_history"


class Event(NamedTuple):
    kind: str
    """started, done, raised, or killed for a worker that no longer runs."""
    pid: int
    number: int = -1
    ordering_key: str = "-"
    concurrency_key: str = "-"


def append_event(event, directory="."):
    with Path(directory, FILE_NAME).open("ab", buffering=0) as file:
        file.write(" ".join(map(str, event)).encode() + b"\n")


def record_handler_event(kind, message):
    append_event(Event(kind, os.getpid(), message.number, message.ordering_key, message.concurrency_key))


def read_history(directory):
    path = Path(directory, FILE_NAME)
    rows = map(str.split, path.read_text().splitlines() if path.exists() else [])
    return [Event(kind, int(pid), int(number), *keys) for kind, pid, number, *keys in rows]


def find_early_starts(history, sent_numbers):
    """Return the starts that precede the first success of the key's previous message. Lost leases excuse none."""
    numbers_by_key, done_numbers, early_starts = defaultdict(set), set(), []
    events = [event for event in history if event.number in sent_numbers]
    for event in events:
        numbers_by_key[event.ordering_key].add(event.number)
    previous_numbers = {}
    for numbers in map(sorted, numbers_by_key.values()):
        previous_numbers.update(zip(numbers[1:], numbers, strict=False))
    for event in events:
        if event.kind == "done":
            done_numbers.add(event.number)
        elif event.number in previous_numbers and previous_numbers[event.number] not in done_numbers:
            early_starts.append(event)
    return early_starts


def find_late_starts(history):
    """Return the starts that follow a start of a later message with the same ordering key."""
    latest_numbers, late_starts = {}, []
    for event in history:
        if event.kind == "started":
            if event.number < latest_numbers.get(event.ordering_key, -1):
                late_starts.append(event)
            latest_numbers[event.ordering_key] = event.number
    return late_starts


def compute_peak_running_count(history, get_key):
    """Return the most handlers that ran at once with one key."""
    running_by_key, peak_count = defaultdict(list), 0
    for event in history:
        running = running_by_key[get_key(event)]
        if event.kind == "started":
            running.append(event.pid)
            peak_count = max(peak_count, len(running))
        elif event.kind == "killed":
            for pids in running_by_key.values():
                pids[:] = [pid for pid in pids if pid != event.pid]
        elif event.pid in running:
            running.remove(event.pid)
    return peak_count
