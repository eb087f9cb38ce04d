"""The application that the cluster tests run. It is mounted into the example's image, and driven through a Redis."""

import json
import os
import socket
import time
from dataclasses import dataclass

import redis

from stampbus import App, Envelope, ReceivedStamp


@dataclass(frozen=True)
class Job:
    name: str
    blocks: bool = False
    """The handler blocks until the test calls `unblock_job`."""
    seconds: float = 0
    allocated_mebibytes: int = 0
    """The handler allocates this much memory, at about 400 MiB/s."""
    fails_with: str = ""
    """The handler raises an error with this message until the test calls `stop_failing`."""


@dataclass(frozen=True)
class Note:
    name: str


class InjectedError(Exception):
    pass


def create_app(config=None):
    app = App(config=config)
    app.message(Job, name="sample.Job")
    app.message(Note, name="sample.Note")
    app.handler(handle_job)
    app.handler(handle_note)
    return app


def handle_job(job: Job, envelope: Envelope) -> None:
    namespace = os.environ["SAMPLE_NAMESPACE"]
    with redis.Redis.from_url(os.environ["SAMPLE_REDIS"], socket_timeout=None) as event_store:

        def record_event(event):
            transport = envelope.last(ReceivedStamp).transport_name
            entry = {"job": job.name, "pod": socket.gethostname(), "transport": transport, "at": time.time()}
            entry["release"] = os.environ.get("RELEASE")
            event_store.rpush(f"{namespace}:{event}", json.dumps(entry))

        record_event("started")
        if job.blocks:
            # The token stays in its list, since a job whose broker was down is delivered again.
            key = f"{namespace}:unblock:{job.name}"
            event_store.blmove(key, key, timeout=0)
        buffers = []
        while len(buffers) < job.allocated_mebibytes:
            buffers.append(b"x" * 2**20)
            time.sleep(1 / 400)
        time.sleep(job.seconds)
        if job.fails_with and not event_store.exists(f"{namespace}:is-fixed"):
            raise InjectedError(job.fails_with)
        record_event("finished")


def handle_note(note: Note) -> None:
    pass


app = create_app()
