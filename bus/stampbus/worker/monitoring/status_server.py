"""A worker's probes, status and metrics, over HTTP."""

import json
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric

from stampbus.concurrency.threads import MonitoredThread
from stampbus.errors import ConfigError
from stampbus.telemetry.worker_report import WorkerReport


class StatusSource(Protocol):
    @property
    def is_live(self) -> bool: ...
    @property
    def is_ready(self) -> bool: ...
    def build_document(self) -> WorkerReport | None:
        """Return None while no worker is running."""

    def collect(self) -> Iterable[Metric]: ...


@contextmanager
def serve_status(source: StatusSource, port: int) -> Iterator[None]:
    """Neither probe depends on a broker or on a handler: restarting the worker would fix neither."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def handle(self) -> None:
            # A client that disconnects is not an error, and socketserver would print a traceback into the logs.
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/livez":
                    self._send_probe_response(source.is_live)
                case "/readyz":
                    self._send_probe_response(source.is_ready)
                case "/status":
                    if (document := source.build_document()) is None:
                        self._send_probe_response(is_healthy=False)
                    else:
                        self._send_body(HTTPStatus.OK, json.dumps(document.model_dump()).encode(), "application/json")
                case "/metrics":
                    self._send_body(HTTPStatus.OK, generate_latest(source), CONTENT_TYPE_LATEST)
                case _:
                    self._send_body(HTTPStatus.NOT_FOUND, b"Try /livez, /readyz, /status or /metrics\n")

        def _send_probe_response(self, is_healthy: bool) -> None:
            status = HTTPStatus.OK if is_healthy else HTTPStatus.SERVICE_UNAVAILABLE
            self._send_body(status, f"{status.phrase}\n".encode())

        def _send_body(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    server = ThreadingHTTPServer(("", port), Handler, bind_and_activate=False)
    server.socket.close()
    try:
        is_dual_stack = socket.has_dualstack_ipv6()
        server.socket = socket.create_server(
            ("", port), family=socket.AF_INET6 if is_dual_stack else socket.AF_INET, dualstack_ipv6=is_dual_stack
        )
    except OSError as error:
        raise ConfigError(f"Cannot serve status on port {port}: {error.strerror}") from None
    MonitoredThread(target=partial(server.serve_forever, 0.25), name="stampbus-status").start()
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
