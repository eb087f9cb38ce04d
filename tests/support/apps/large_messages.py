"""An app with a claim check, and a worker that receives SIGKILL after a given step."""

import functools
import os
import signal
from dataclasses import dataclass

from stampbus import App, Worker
from stampbus.claim_check.storage import BodyStorage
from stampbus.sending.endpoint import Endpoint
from stampbus.transports.redis.store import RedisStore


@dataclass(frozen=True)
class Document:
    __message_name__ = "document"
    text: str = ""


def create_app(config, handle_document):
    app = App(config)
    app.handler(handle_document, handles=Document, name="handle_document")
    return app


def kill_after(function):
    @functools.wraps(function)
    def call_and_kill(*arguments):
        function(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    return call_and_kill


def run_until_killed(config_path, step):
    def handle_document(message):
        if step in ("retry", "failure"):
            raise ValueError

    methods = {
        "read": (BodyStorage, "read_body"),
        "retry": (Endpoint, "send"),
        "failure": (Endpoint, "send"),
        "tombstone": (RedisStore, "compare_and_set"),
        "delete": (BodyStorage, "delete_bodies"),
    }
    if step in methods:
        setattr(*methods[step], kill_after(getattr(*methods[step])))
    app = create_app(config_path, kill_after(handle_document) if step == "handler" else handle_document)
    Worker(app, ["async"], time_limit=60).run()
