from typing import Any, NamedTuple

from kubernetes.aio import dynamic

from stampbus_operator.api import names, v1alpha1
from stampbus_operator.api.v1alpha1 import Json, Resource


class Kind(NamedTuple):
    name: str
    plural: str
    group: str = ""
    version: str = "v1"
    selector: str = ""
    """Only objects with this label are watched."""

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}".lstrip("/")

    @property
    def resource(self) -> dynamic.Resource:
        """The dynamic client's description of this kind, which otherwise comes from discovery."""
        status = {"kind": self.name, "name": f"{self.plural}/status", "namespaced": True}
        return dynamic.Resource(  # type: ignore[no-untyped-call]
            prefix="apis" if self.group else "api",
            group=self.group,
            api_version=self.version,
            kind=self.name,
            name=self.plural,
            namespaced=True,
            subresources={"status": status},
        )

    def get_app_name(self, body: Json) -> str:
        if self.selector:
            return str(body["metadata"].get("labels", {}).get(names.APP_LABEL, ""))
        return str(body["metadata"]["name"] if self == APP else body["spec"]["app"])


def create_kind(resource: type[Resource[Any]]) -> Kind:
    return Kind(resource.__name__, resource.plural, names.GROUP, names.VERSION)


APP = create_kind(v1alpha1.MessageApp)
TRANSPORT = create_kind(v1alpha1.MessageTransport)
TOPIC = create_kind(v1alpha1.MessageTopic)
ROUTE = create_kind(v1alpha1.MessageRoute)
FAILED = create_kind(v1alpha1.FailedMessage)
RETRY = create_kind(v1alpha1.FailedMessageRetry)

CONFIG_MAP = Kind("ConfigMap", "configmaps", selector=names.APP_LABEL)
DEPLOYMENT = Kind("Deployment", "deployments", "apps", selector=names.APP_LABEL)
POD = Kind("Pod", "pods", selector=names.APP_LABEL)
SECRET = Kind("Secret", "secrets")
LEASE = Kind("Lease", "leases", "coordination.k8s.io")
EVENT = Kind("Event", "events")

WATCHED = [*map(create_kind, v1alpha1.RESOURCES), CONFIG_MAP, DEPLOYMENT, POD]
