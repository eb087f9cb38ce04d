import json
import threading
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.apps.large_messages import create_app
from tests.support.servers.s3 import BUCKET, CLIENT_ENVIRONMENT


@dataclass
class Storage:
    config: dict
    directory: Path

    def list_objects(self):
        """Wait first for the threads that a rollback has started."""
        for name in ("stampbus-commit-marker", "stampbus-claim-check"):
            for thread in threading.enumerate():
                if thread.name == name:
                    thread.join(30)
        return sorted(self.directory.glob("*"))


@pytest.fixture(autouse=True)
def _isolate_s3_client(monkeypatch):
    for name, value in CLIENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def storage(request, tmp_path, queue_name):
    """A directory, or with the parameter "s3" a prefix on the test server."""
    if getattr(request, "param", "file") == "file":
        return Storage({"url": f"file://{tmp_path}/bodies", "threshold": "1K"}, tmp_path / "bodies")
    server = request.getfixturevalue("s3_server")
    config = {"url": f"s3://{BUCKET}/{queue_name}", "threshold": "1K", "options": server.client_options}
    return Storage(config, server.bucket_directory / queue_name)


@pytest.fixture
def make_app(storage, tmp_path, queue_name):
    """The app has the transports `async` and `other`, and records what it handles in `app.handled`.

    Its handler raises the items of `app.errors` first. `overrides` has further keys by transport name.
    """
    sqlite_dsn = f"sqlite:///{tmp_path}/bus.db"

    def create_test_app(dsn=sqlite_dsn, *, routes="async", max_retries=1, lease_seconds=30, **overrides):
        transports = {
            name: {
                "dsn": dsn,
                "options": {"queue_name": f"{queue_name}-{name}", "redeliver_timeout": lease_seconds},
                "retry_strategy": {"delay": 0, "max_retries": max_retries},
                "claim_check": storage.config,
                **overrides.get(name, {}),
            }
            for name in ("async", "other")
        }
        config = {"transports": {**transports, "sql": sqlite_dsn}, "routing": {"*": routes}, "store": "sql"}
        (tmp_path / "stampbus.yaml").write_text(json.dumps(config))

        def handle_document(message):
            if app.errors:
                raise app.errors.pop()
            app.handled.append(message)

        app = stack.enter_context(closing(create_app(config, handle_document)))
        app.handled, app.errors = [], []
        return app

    with ExitStack() as stack:
        yield create_test_app
