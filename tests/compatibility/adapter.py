"""The only module of this directory that imports internal names. When one moves, edit this file and no other."""

import json

from stampbus_operator.api.v1alpha1 import RESOURCES
from stampbus_operator.config.applied import AppliedConfig
from tests.support.polling import wait_until as _wait_until
from tests.support.servers.brokers import BROKERS
from tests.support.servers.install import get_cache_directory as _get_cache_directory
from tests.support.servers.ports import find_free_port as _find_free_port

BROKER_NAMES = ("sqlite", "postgres", "redis", "rabbitmq")


def create_server(broker_name):
    """Return a context manager that runs a server. The `broker` fixture gives a shared one."""
    return BROKERS[broker_name]()


def get_broker_name(server):
    return server.name


def get_dsn(server):
    return server.dsn


def get_program_path(server, program_name):
    return server.binaries / program_name


def run_rabbitmqctl(server, *arguments):
    return server.ctl(*arguments)


def get_cache_directory():
    return _get_cache_directory()


def find_free_port():
    return _find_free_port()


def wait_until(condition, description, timeout=60):
    return _wait_until(condition, timeout, description=description)


def reserialize_applied_config(text):
    """Parse `accepted.json` as the operator does at startup, and return the document that it would store."""
    return json.loads(AppliedConfig.model_validate_json(text).model_dump_json())


def render_applied_config(text):
    """Validate `accepted.json`, and return the configuration and the secret files that the operator gives to pods."""
    applied_config = AppliedConfig.model_validate_json(text)
    applied_config.resolve()
    return applied_config.render_mounted_files()


def reserialize_resource(document):
    """Parse a custom resource with the operator's models, and return its `spec` and `status` serialized again."""
    model = next(model for model in RESOURCES if model.__name__ == document["kind"])
    sections = {"spec": model.model_validate(document).spec.to_json()}
    if "status" in document:
        sections["status"] = model.status_model.model_validate(document["status"]).to_json()
    return sections
