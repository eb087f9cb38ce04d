"""A fake API server on loopback, for faults that a real one cannot produce on demand."""

import json
import queue
import ssl
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import trustme

from stampbus_operator.cluster.kinds import LEASE, SECRET, WATCHED, Kind

KINDS = [*WATCHED, Kind("Namespace", "namespaces"), Kind("CRD", "customresourcedefinitions", "apiextensions.k8s.io")]


class ApiServer(ThreadingHTTPServer):
    """Lists and watches the added objects, and applies writes without sending watch events."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), Handler)
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        self.ca_path = directory / "ca.crt"
        authority.cert_pem.write_to_path(self.ca_path)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.version = 1000
        self.objects = defaultdict(dict)
        self.watches = defaultdict(list)
        self.undiscovered = set()
        self.error_status = None
        """The status with which every request is answered."""
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.end_watches()
        self.shutdown()
        self.server_close()

    def add(self, kind, name, spec, **metadata):
        self.version += 1
        metadata |= {"name": name, "namespace": "prod", "uid": name, "generation": 1}
        metadata["resourceVersion"] = str(self.version)
        body = {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": spec}
        self.objects[kind.plural][name] = body
        self.send(kind, {"type": "ADDED", "object": body})

    def send(self, kind, event):
        for events in self.watches[kind.plural]:
            events.put(event)

    def end_watches(self):
        for kind in WATCHED:
            self.send(kind, None)

    def was_written(self, name):
        return any(method != "GET" and name in path.split("/") for method, path in self.requests)


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.requests.append((self.command, url.path))
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = url.path.split("/")
        if server.error_status:
            self._reply({"kind": "Status", "message": "injected error"}, server.error_status)
        elif self.command != "GET":
            self._apply_write(*parts[parts.index("namespaces") + 2 :][:2], body=json.loads(content))
        elif parts[-2] in (kind.plural for kind in (*WATCHED, SECRET, LEASE)):
            stored = server.objects[parts[-2]].get(parts[-1])
            self._reply(stored or {}, 200 if stored else 404)
        elif "watch" in parse_qs(url.query):
            self._watch(server.watches[parts[-1]])
        elif any(kind.plural == parts[-1] for kind in KINDS):
            items = list(server.objects[parts[-1]].values())
            self._reply({"metadata": {"resourceVersion": str(server.version)}, "items": items})
        else:
            self._reply(self._build_discovery(url.path))

    do_DELETE = do_PATCH = do_POST = do_PUT = do_GET

    def _apply_write(self, plural, name=None, *, body):
        objects = self.server.objects[plural]
        if name and name not in objects:
            return self._reply({}, 404)
        if self.command == "DELETE":
            return self._reply(objects.pop(name))
        if isinstance(body, list):  # A JSON patch, whose last operation sets the status.
            body = objects[name] | {"status": body[-1]["value"]}
        elif self.command == "PATCH":
            body = objects[name] | {"metadata": objects[name]["metadata"] | body["metadata"]}
        self.server.version += 1
        version = str(self.server.version)
        body["metadata"] = {"name": version, "uid": version, **body["metadata"], "resourceVersion": version}
        objects[body["metadata"]["name"]] = body
        return self._reply(body)

    def _build_discovery(self, path):
        discoverable = [kind for kind in KINDS if kind.plural not in self.server.undiscovered]
        versions = {kind.group: {"version": kind.version} for kind in discoverable if kind.group}
        verbs = {"singularName": "", "namespaced": True, "verbs": ["list", "watch", "patch"]}
        path_kinds = [kind for kind in discoverable if kind.resource.path() == f"{path}/{kind.plural}"]
        return {
            "versions": ["v1"],
            "groups": [
                {"name": name, "versions": [version], "preferredVersion": version} for name, version in versions.items()
            ],
            "resources": [{"name": kind.plural, "kind": kind.name, **verbs} for kind in path_kinds],
        }

    def _watch(self, watches):
        watches.append(events := queue.SimpleQueue())
        try:
            self.send_response(200)
            self.end_headers()
            while event := events.get():
                self.wfile.write(json.dumps(event).encode() + b"\n")
        finally:
            watches.remove(events)

    def _reply(self, body, status=200):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
