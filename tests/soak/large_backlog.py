"""Measures a worker's memory and speed, and the `failed` commands, under a large backlog."""

import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil

from stampbus.serialization.frame import Frame
from stampbus.transports import Outgoing
from stampbus.transports.base import BATCH_COUNT
from tests.support.apps.workload import Rejected
from tests.support.servers.brokers import BROKERS
from tests.support.worker_harness import WorkerHarness

MEMORY_LIMIT_MB = 100
HANDLED_COUNT = 30_000
CASES = {"none": 0, "ready": 1_000_000, "delayed": 100_000, "failed": 100_000}


class Measurement(NamedTuple):
    label: str
    megabytes: int
    seconds: float
    microseconds_per_message: int | None = None


def measure_backlog(name, case):
    """Fill a new broker with the backlog of `case`, and measure one worker on HANDLED_COUNT messages."""
    count = CASES[case]
    with (
        tempfile.TemporaryDirectory(prefix="stampbus-scale-") as directory,
        BROKERS[name]() as broker,
        WorkerHarness(Path(directory), broker.dsn, redeliver_timeout=30, timeout=60) as harness,
    ):
        if case == "failed":
            fill_queue(harness, "failed", generate_failed_frames(harness, count))
        else:
            fill_queue(harness, "work", generate_quick_frames(count), delay=3600 if case == "delayed" else 0)
        fill_queue(harness, "work", generate_quick_frames(HANDLED_COUNT))

        megabytes, seconds, _ = measure_command(harness, "consume", f"--limit={HANDLED_COUNT}")
        done_entries = harness.event_log.get_entries("done")
        assert len(done_entries) == HANDLED_COUNT
        microseconds_per_message = round((done_entries[-1].time - done_entries[0].time) / HANDLED_COUNT * 1e6)
        yield Measurement(
            f"consume, {count:,} {case}" if count else "consume, no backlog",
            megabytes,
            seconds,
            microseconds_per_message,
        )
        if case == "failed":
            yield from measure_failure_commands(harness, count)


def measure_failure_commands(harness, count):
    for page in (1, count // 50):
        megabytes, seconds, output = measure_command(harness, "failed", "show", f"--page={page}")
        assert output.count("Rejected") == 50
        yield Measurement(f"failed show --page={page}", megabytes, seconds)
    megabytes, seconds, output = measure_command(harness, "failed", "retry", "--all", "--force")
    assert (harness.get_transport("failed").depth().ready, harness.get_transport().depth().ready) == (0, count), output
    yield Measurement("failed retry --all", megabytes, seconds, round(seconds / count * 1e6))


def generate_quick_frames(count):
    for number in range(count):
        header = {"v": 1, "type": "tests.support.apps.workload.Quick", "id": f"{number:032}", "correlation_id": "scale"}
        yield Frame(header, b'{"number":%d}' % number)


def generate_failed_frames(harness, count):
    """Produce one real failure, and yield `count - 1` copies with distinct ids."""
    harness.send(1, Rejected)
    harness.run_cli("consume", "--limit=1")
    (failure,) = harness.list_failures()
    for number in range(1, count):
        yield failure.frame.replace_headers(failure=failure.frame.header["failure"] | {"id": f"{number:012}"})


def fill_queue(harness, name, frames, delay=0):
    endpoint = harness.app.reloader.endpoints[name]
    while batch := list(islice(frames, BATCH_COUNT)):
        endpoint.send([Outgoing(endpoint.codec.encode(frame), delay) for frame in batch])


def measure_command(harness, *arguments):
    """Run `stampbus` with `arguments`, and return its peak RSS in MB, its elapsed seconds and its output."""
    output_path, peak_bytes, start_time = harness.directory / "output", 0, time.monotonic()
    with (
        output_path.open("w") as output,
        psutil.Popen(**harness.build_cli_options(*arguments), stdout=output, stderr=output) as process,
    ):
        while process.poll() is None:
            time.sleep(0.02)
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
    if process.returncode:
        raise subprocess.SubprocessError(output_path.read_text())
    return round(peak_bytes / 1e6), time.monotonic() - start_time, output_path.read_text()
