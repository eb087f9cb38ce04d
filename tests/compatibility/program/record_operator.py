"""Records the operator's fixtures. Only the released commit runs this, so its internal imports never change."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import yaml
from stampbus.codecs.frame import raw_frame
from stampbus.failures import Failure

from stampbus_operator.config.acceptance import Desired, accept
from stampbus_operator.config.accepted import Accepted, Findings, Rejection
from stampbus_operator.mirrors import mirror
from stampbus_operator.resources import RESOURCES, MessageApp, MessageRoute, MessageTransport

SECRET_VALUES = {
    "rabbitmq": "amqps://shop:example-password@rabbitmq",
    "redis": "redis://:example-password@redis",
    "ca.crt": "-----BEGIN CERTIFICATE-----\nZXhhbXBsZQ==\n-----END CERTIFICATE-----\n",
}
CONDITION = {
    "type": "Ready",
    "status": "False",
    "reason": "Invalid",
    "message": "example",
    "observedGeneration": 3,
    "lastTransitionTime": "2026-03-04T05:06:07Z",
}
STATUSES = {
    "MessageApp": {
        "revision": "2-abcdef",
        "transports": 5,
        "replicas": 2,
        "failed": 1,
        "topErrors": [{"type": "shop.order", "errorClass": "RuntimeError", "count": 1}],
        "unroutedMessages": ["shop.Report"],
        "stranded": [{"transport": "legacy", "messages": 4, "ticket": "0123abcd", "advice": "example"}],
    },
    "MessageTransport": {
        "queue": "orders",
        "ready": 1,
        "inFlight": 2,
        "delayed": 3,
        "failed": 4,
        "replicas": 5,
        "readyReplicas": 4,
    },
    "MessageRoute": {"unmatched": [{"message": "shop.events.*", "nearest": "shop.order"}]},
    "FailedMessageRetry": {"phase": "Succeeded", "matched": 3, "processed": 2},
}
MODELS = {model.__name__: model for model in RESOURCES}
MANIFESTS_PATH = Path(__file__).with_name("manifests.yaml")


def build_applied_config(app, transports, routes):
    """Apply the resources twice, so that the result has a deleted transport and one that moved to another broker."""
    secrets = {ref: SECRET_VALUES[ref.key] for transport in transports for ref in transport.secret_refs}
    spec = {"app": "shop", "dsn": "redis://previous"}
    removed = [
        MessageTransport(metadata={"name": name, "namespace": "prod"}, spec=spec) for name in ("legacy", "state")
    ]
    applied_config = Accepted()
    for applied in ([transport for transport in transports if transport.name != "state"] + removed, transports):
        applied_config, problems = accept(Desired(app, applied, routes, secrets), applied_config)
        assert not problems, problems
    unmatched = {"shop.events.*": "shop.order"}
    findings = Findings(about="0123456789", buses=applied_config.buses, unmatched=unmatched, unrouted=["shop.Report"])
    return applied_config.but(findings=findings, rejection=Rejection(generation=4, error="unknown middleware"))


def build_failed_message(app):
    failed_at = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
    identity = ("3f9c2a71d0be", "id-failed", "shop.order", "orders")
    error = ("RuntimeError", "example", "Traceback (most recent call last):\nRuntimeError: example")
    return mirror(app, "dead", Failure(*identity, *error, 4, failed_at, "order-7", "a" * 32, raw_frame(b'{"id":7}')))


def serialize_resource(document, resource):
    status = {"observedGeneration": 3, "conditions": [CONDITION], **STATUSES[document["kind"]]}
    return document | {"spec": resource.spec.to_json(), "status": resource.status_model(**status).to_json()}


def run_operator_cli(*arguments):
    command = [sys.executable, "-c", "from stampbus_operator.cli import main; main()", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def record_fixtures(output_directory):
    documents = list(yaml.safe_load_all(MANIFESTS_PATH.read_text()))
    resources = [MODELS[document["kind"]].model_validate(document) for document in documents]
    [app], transports, routes = (
        [resource for resource in resources if isinstance(resource, model)]
        for model in (MessageApp, MessageTransport, MessageRoute)
    )
    applied_config = build_applied_config(app, transports, routes)
    stored_resources = [*map(serialize_resource, documents, resources), build_failed_message(app)]
    (output_directory / "accepted.json").write_text(applied_config.model_dump_json())
    (output_directory / "mounted.json").write_text(json.dumps(applied_config.mounted(), indent=1) + "\n")
    (output_directory / "resources.yaml").write_text(yaml.safe_dump_all(stored_resources, sort_keys=False))
    (output_directory / "rendered.yaml").write_text(run_operator_cli("render", output_directory / "resources.yaml"))
    (output_directory / "crds.yaml").write_text(run_operator_cli("crds"))


record_fixtures(Path(sys.argv[1]))
