"""The cluster under test. It is named by STAMPBUS_TEST_KUBECONFIG, and never taken from the current context."""

import json
import os
import signal
import socket
import subprocess
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import yaml
from kubernetes.config import new_client_from_config

from stampbus_operator.cluster import kinds
from tests.support.polling import wait_until

ROOT = Path(__file__).parents[3]
OPERATOR_IMAGE = os.environ.get("STAMPBUS_TEST_OPERATOR_IMAGE", "stampbus-operator:dev")
EXAMPLE_IMAGE = os.environ.get("STAMPBUS_TEST_EXAMPLE_IMAGE", "stampbus-example:dev")
OPERATOR_NAMESPACE = "stampbus-test-system"
TEST_LABEL = "stampbus.io/test"


def build_path(kind, namespace, name=None, *subpath):
    return "/".join([kind.resource.path(name=name, namespace=namespace), *subpath])


def wait_for_cluster(condition, description=None, timeout=120):
    return wait_until(condition, timeout, interval=0.2, description=description)


class CommandError(Exception):
    pass


class Cluster:
    def __init__(self):
        self.kubeconfig = os.environ.get("STAMPBUS_TEST_KUBECONFIG")
        if not self.kubeconfig:
            raise CommandError("Set STAMPBUS_TEST_KUBECONFIG to the kubeconfig of a disposable cluster")
        self._client = new_client_from_config(self.kubeconfig, persist_config=False)

    def kubectl(self, *arguments, stdin=None):
        return self._run("kubectl", arguments, stdin)

    def helm(self, *arguments):
        return self._run("helm", arguments)

    def read(self, path, **query):
        """Return the response body for an API path, or None for 404. It is cheaper than kubectl for polling."""
        request = self._client.param_serialize(
            "GET", path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )
        response = self._client.call_api(*request, _request_timeout=60)
        text = response.read().decode()
        if response.status == 404:
            return None
        if response.status >= 400:
            raise CommandError(text)
        return text

    def get(self, kind, namespace, name):
        text = self.read(build_path(kind, namespace, name))
        return text and json.loads(text)

    def list(self, kind, namespace, **query):
        return json.loads(self.read(build_path(kind, namespace), **query))["items"]

    def apply(self, *documents, namespace="default"):
        return self.kubectl(
            "apply",
            "--server-side",
            "--force-conflicts",
            "-n",
            namespace,
            "-f",
            "-",
            stdin=yaml.safe_dump_all(documents),
        )

    def create_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted", TEST_LABEL: "true"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})

    @cached_property
    def host_address(self):
        """The address at which pods reach this machine. By default, the source address of the route to a node."""
        if configured_host := os.environ.get("STAMPBUS_TEST_BROKER_HOST"):
            return configured_host
        node = json.loads(self.read("/api/v1/nodes"))["items"][0]
        address = next(item["address"] for item in node["status"]["addresses"] if item["type"] == "InternalIP")
        with socket.socket(type=socket.SOCK_DGRAM) as route:
            route.connect((address, 1))  # Sends nothing.
            return route.getsockname()[0]

    def install(self, *settings, chart=ROOT / "charts/stampbus", image=OPERATOR_IMAGE):
        repository, _, tag = image.rpartition(":")
        values = [f"image.repository={repository}", f"image.tag={tag}", *settings]
        self.create_namespace(OPERATOR_NAMESPACE)
        self.helm(
            "upgrade",
            "--install",
            "stampbus",
            chart,
            "-n",
            OPERATOR_NAMESPACE,
            "--reset-values",
            "--wait",
            *(f"--set={value}" for value in values),
        )

    def uninstall(self):
        # Helm's own --wait sometimes fails immediately on a Deployment that is still terminating.
        self.helm("uninstall", "stampbus", "-n", OPERATOR_NAMESPACE, "--ignore-not-found")
        wait_for_cluster(lambda: not self.list_operator_pods(), "the operator to stop")

    def list_operator_pods(self):
        return self.list(kinds.POD, OPERATOR_NAMESPACE, labelSelector="app.kubernetes.io/name=stampbus-operator")

    def replace_operator(self):
        self.kubectl("delete", "pods", "--all", "-n", OPERATOR_NAMESPACE)
        # The new pod may reconcile before the kubelet reports it as running, and until then its log is unavailable.
        self.kubectl("rollout", "status", "deployment/stampbus-operator", "-n", OPERATOR_NAMESPACE, "--timeout=120s")

    def get_leader(self):
        """Return the name of the pod that holds the Lease."""
        return wait_for_cluster(
            lambda: (
                (self.get(kinds.LEASE, OPERATOR_NAMESPACE, "stampbus-operator") or {})
                .get("spec", {})
                .get("holderIdentity")
            ),
            "a leader",
        )

    def wait_for_new_leader(self, previous_leader):
        wait_for_cluster(lambda: self.get_leader() != previous_leader, "another leader")

    def signal_operator(self, pod_name, signal_number):
        script = f"import psutil; psutil.Process(1).children()[0].send_signal({int(signal_number)})"
        self.kubectl("exec", "-n", OPERATOR_NAMESPACE, pod_name, "--", "python", "-c", script)

    def kill_operator(self):
        """Send SIGKILL to the leader. Deleting its pod would cause a graceful shutdown."""
        name = self.get_leader()
        with suppress(CommandError):  # The command may be killed with its container.
            self.signal_operator(name, signal.SIGKILL)
        wait_for_cluster(
            lambda: '"exitCode":137' in self.read(build_path(kinds.POD, OPERATOR_NAMESPACE, name)),
            "the operator to be killed",
        )

    def read_operator_log(self, pod_name=None):
        return self.kubectl("logs", "-n", OPERATOR_NAMESPACE, pod_name or self.get_leader())

    def read_operator_metrics(self, pod_name=None):
        address = f"{pod_name or self.get_leader()}:9464"
        text = self.read(build_path(kinds.POD, OPERATOR_NAMESPACE, address, "proxy", "metrics"))
        samples = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}

    def _run(self, program, arguments, stdin=None):
        command = [program, "--kubeconfig", self.kubeconfig, *map(str, arguments)]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=330)
        if result.returncode:
            raise CommandError(result.stdout + result.stderr)
        return result.stdout
