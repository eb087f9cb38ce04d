"""Labels, annotations, paths and object names that are part of the operator's public interface."""

import hashlib
import json
import re

GROUP = "stampbus.io"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"

MANAGER = "stampbus-operator"
"""The operator's field manager, and its value of MANAGED_BY_LABEL."""

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
APP_LABEL = f"{GROUP}/app"
CONSUMER_LABEL = f"{GROUP}/consumer"
TRANSPORT_LABEL = f"{GROUP}/transport"
TYPE_LABEL = f"{GROUP}/type"
ERROR_LABEL = f"{GROUP}/error"

ACTION = f"{GROUP}/action"
EXECUTION = f"{GROUP}/execution"
FORGET = f"{GROUP}/forget"
PAUSED = f"{GROUP}/paused"
REFUSED = f"{GROUP}/refused"
REPLICAS_BEFORE_PAUSE = f"{GROUP}/replicas-before-pause"
REVISION = f"{GROUP}/revision"
APP_DIGEST = f"{GROUP}/app-digest"
CONSUMER_DIGEST = f"{GROUP}/consumer-digest"
INJECT = f"{GROUP}/inject"
INJECTED = f"{GROUP}/injected"
DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"

CONFIG_DIRECTORY = "/etc/stampbus"
CONFIG_FILE = "stampbus.yaml"
ACCEPTED_FILE = "accepted.json"
CONTAINER = "consumer"
STATUS_PORT = 9464


def get_config_name(app: str) -> str:
    return f"{app}-stampbus"


def get_deployment_name(app: str, transport: str) -> str:
    return f"{app}-{transport}"


def compute_digest(*values: object, length: int = 12) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:length]


def to_label_value(text: str) -> str:
    """Convert `text` to a valid label value. A long dotted name keeps its suffix, which is the most specific part."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)[-63:].strip("_.-")
