"""One test's namespace, with the sample application in it."""

import json
import time
import uuid
from functools import cached_property
from pathlib import Path

import redis

from stampbus.admin.failures import Failures
from stampbus.config import resolve_config
from stampbus.sending.endpoint import create_endpoints
from stampbus.serialization.frame import Frame
from stampbus.transports import Outgoing
from stampbus_operator.cluster import kinds
from tests.e2e.kubernetes import sample_app
from tests.e2e.kubernetes.cluster import EXAMPLE_IMAGE, wait_for_cluster


def build_resource(kind, resource_name, /, **spec):
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": {"name": resource_name}, "spec": spec}


def build_transport(resource_name="async", /, key="dsn", **spec):
    source = {} if "dsn" in spec else {"dsnFrom": {"secretKeyRef": {"name": "brokers", "key": key}}}
    consumer = {"idleSeconds": 3, "maxReplicas": 3, **spec.pop("consumer", {})}
    return build_resource(kinds.TRANSPORT, resource_name, **{"app": "sample", **source, "consumer": consumer, **spec})


def build_route(name="jobs", messages=("sample.Job",), transports=("async",)):
    return build_resource(kinds.ROUTE, name, app="sample", messages=list(messages), transports=list(transports))


def build_secret(**values):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "brokers"}, "stringData": values}


def get_condition(body, type="Ready"):
    """Return the condition of the current generation, or an empty dict."""
    conditions = (body or {}).get("status", {}).get("conditions", [])
    current = (item for item in conditions if item["observedGeneration"] == body["metadata"]["generation"])
    return next((item for item in current if item["type"] == type), {})


def add_failures(endpoint, count, age_seconds=60, message_type="sample.Job"):
    """Every fourth is a KeyError."""
    started_at = int(time.time() * 1000) - age_seconds * 1000 - count

    def build_payload(number):
        header = {
            "v": 1,
            "type": message_type,
            "id": f"message-{number}",
            "attempts": 4,
            "error": {"type": "OSError" if number % 4 else "KeyError", "message": str(number)},
            "failure": {
                "id": uuid.uuid4().hex[:12],
                "transport": "async",
                "failed_at": started_at + number,
                "traceback": "x" * 800,
            },
        }
        return endpoint.codec.encode(Frame(header, json.dumps({"name": str(number)}).encode()))

    endpoint.send([Outgoing(build_payload(number)) for number in range(count)])


class NamespaceFixture:
    def __init__(self, cluster, event_store_dsn):
        self.cluster = cluster
        self.namespace = f"test-{uuid.uuid4().hex[:8]}"
        self._event_store_dsn = event_store_dsn
        self._to_close = []
        cluster.create_namespace(self.namespace)
        code = {"sample.py": Path(sample_app.__file__).read_text()}
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": code})

    def close(self):
        for item in self._to_close:
            item.close()
        self.kubectl("delete", "namespace", self.namespace, "--wait=false", "--ignore-not-found")

    def build_app(self, **spec):
        pod = {
            "containers": [{"name": "consumer", "volumeMounts": [{"name": "code", "mountPath": "/sample"}]}],
            "volumes": [{"name": "code", "configMap": {"name": "code"}}],
        }
        variables = {"PYTHONPATH": "/sample", "SAMPLE_NAMESPACE": self.namespace, "SAMPLE_REDIS": self._event_store_dsn}
        env = [{"name": name, "value": value} for name, value in variables.items()]
        defaults = {"image": EXAMPLE_IMAGE, "entrypoint": "sample:app", "env": env, "podTemplate": {"spec": pod}}
        return build_resource(kinds.APP, "sample", **defaults | spec)

    def build_user_pod(self, script, app="sample"):
        """A pod of the user's that mounts the configuration, as a web server would."""
        sources = [{"configMap": {"name": f"{app}-stampbus"}}, {"secret": {"name": f"{app}-stampbus"}}]
        container = {
            "name": "user",
            "image": EXAMPLE_IMAGE,
            "args": ["python", "-c", script],
            "env": [
                *self.build_app()["spec"]["env"],
                {"name": "STAMPBUS_CONFIG", "value": "/etc/stampbus/stampbus.yaml"},
            ],
            "volumeMounts": [{"name": "code", "mountPath": "/sample"}, {"name": "bus", "mountPath": "/etc/stampbus"}],
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }
        spec = {
            "containers": [container],
            "volumes": [
                {"name": "code", "configMap": {"name": "code"}},
                {"name": "bus", "projected": {"sources": sources}},
            ],
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "terminationGracePeriodSeconds": 0,
        }
        metadata = {"name": "user", "labels": {"stampbus.io/app": app}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}

    def kubectl(self, *arguments):
        return self.cluster.kubectl("-n", self.namespace, *arguments)

    def apply(self, *documents):
        return self.cluster.apply(*documents, namespace=self.namespace)

    def get(self, kind, name):
        return self.cluster.get(kind, self.namespace, name)

    def list(self, kind, **query):
        return self.cluster.list(kind, self.namespace, **query)

    def get_status(self, kind=kinds.TRANSPORT, name="async"):
        return (self.get(kind, name) or {}).get("status", {})

    def wait_for_status(self, kind=kinds.TRANSPORT, name="async", **fields):
        wait_for_cluster(lambda: fields.items() <= self.get_status(kind, name).items(), f"{name} to show {fields}")

    def wait_for_reason(self, kind, name, reason, type="Ready"):
        """Return the condition's message."""

        def get_matching_condition():
            condition = get_condition(self.get(kind, name), type)
            return condition.get("reason") == reason and condition

        return wait_for_cluster(get_matching_condition, f"{type} of {name} to be {reason}")["message"]

    def get_replica_count(self, name="async"):
        deployment = self.get(kinds.DEPLOYMENT, f"sample-{name}")
        return deployment and deployment["spec"]["replicas"]

    def get_restart_counts(self, name="async"):
        """The restart count of each consumer that is not being stopped."""
        items = self.list(kinds.POD, labelSelector=f"stampbus.io/consumer={name}")
        return {
            pod["metadata"]["name"]: sum(item["restartCount"] for item in pod["status"].get("containerStatuses", []))
            for pod in items
            if "deletionTimestamp" not in pod["metadata"]
        }

    def wait_until_scaled_to_zero(self, name="async"):
        """Wait until a worker has validated the routes and its pod is deleted."""
        self.wait_for_reason(kinds.ROUTE, "jobs", "Matched", type="Matched")
        self.wait_for_status(name=name, replicas=0)
        wait_for_cluster(
            lambda: not self.list(kinds.POD, labelSelector=f"stampbus.io/consumer={name}"), "the pods to be deleted"
        )

    def build_config(self, dsn, name="async"):
        options = {"queue_name": f"{self.namespace}.{name}"}
        return {"transports": {name: {"dsn": dsn, "options": options}}, "routing": {"*": name}}

    def create_producer(self, dsn, name="async"):
        self._to_close.append(app := sample_app.create_app(self.build_config(dsn, name)))
        return app

    def open_queues(self, dsn):
        """The endpoints of `async` and its failure queue, and the failures."""
        config = resolve_config(self.build_config(dsn))
        endpoints = create_endpoints(config)
        self._to_close += endpoints.values()
        return endpoints, Failures(endpoints, config)

    @cached_property
    def event_store(self):
        self._to_close.append(client := redis.Redis.from_url(self._event_store_dsn))
        return client

    def get_events(self, event):
        return [json.loads(entry) for entry in self.event_store.lrange(f"{self.namespace}:{event}", 0, -1)]

    def wait_for_job(self, name, event="finished"):
        return wait_for_cluster(
            lambda: next((item for item in self.get_events(event) if item["job"] == name), None), f"{name} {event}"
        )

    def unblock_job(self, name):
        self.event_store.rpush(f"{self.namespace}:unblock:{name}", "go")

    def stop_failing(self):
        self.event_store.set(f"{self.namespace}:is-fixed", 1)
