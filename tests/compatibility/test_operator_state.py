"""The working tree's operator reads what the released operator stored in a cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

from tests.compatibility.adapter import render_applied_config, reserialize_applied_config, reserialize_resource
from tests.compatibility.assertions import assert_contains
from tests.compatibility.versions import CURRENT, FIXTURES_DIRECTORY, run_command

OPERATOR_FIXTURES = FIXTURES_DIRECTORY / "operator"
OPERATOR_PROGRAM = Path(sys.executable).with_name("stampbus-operator")


def load_documents(file_name):
    return list(yaml.safe_load_all((OPERATOR_FIXTURES / file_name).read_text()))


def test_accepted_json_keeps_every_key():
    text = (OPERATOR_FIXTURES / "accepted.json").read_text()
    assert_contains(reserialize_applied_config(text), json.loads(text))


def test_accepted_json_gives_pods_the_same_configuration():
    rendered = render_applied_config((OPERATOR_FIXTURES / "accepted.json").read_text())
    assert_contains(list(rendered), json.loads((OPERATOR_FIXTURES / "mounted.json").read_text()))


@pytest.mark.parametrize(
    "resource",
    load_documents("resources.yaml"),
    ids=lambda resource: f"{resource['kind']}-{resource['metadata']['name']}",
)
def test_resource_keeps_every_field(resource):
    expected = {section: resource[section] for section in ("spec", "status") if section in resource}
    assert_contains(reserialize_resource(resource), expected)


def test_resources_render_the_same_configuration():
    output = run_command(CURRENT, [OPERATOR_PROGRAM, "render", OPERATOR_FIXTURES / "resources.yaml"])
    assert_contains([yaml.safe_load(output)], load_documents("rendered.yaml"))


def test_crds_serve_v1alpha1_and_prune_no_field():
    output = run_command(CURRENT, [OPERATOR_PROGRAM, "crds"])
    crds = {crd["metadata"]["name"]: crd["spec"] for crd in yaml.safe_load_all(output)}
    for released_crd in load_documents("crds.yaml"):
        name, released_spec = released_crd["metadata"]["name"], released_crd["spec"]
        assert_contains(crds[name], {key: released_spec[key] for key in ("group", "names", "scope")}, name)
        [released_version] = released_spec["versions"]
        [version] = [version for version in crds[name]["versions"] if version["name"] == "v1alpha1"]
        assert version["served"]
        assert_schema_accepts(version["schema"]["openAPIV3Schema"], released_version["schema"]["openAPIV3Schema"], name)


def assert_schema_accepts(schema, released_schema, path):
    """`schema` has every field, type and enum value of `released_schema`, and requires no further field."""
    for keyword in ("type", "x-kubernetes-preserve-unknown-fields"):
        assert schema.get(keyword) == released_schema.get(keyword), f"{path}: {keyword}"
    assert set(schema.get("required", ())) <= set(released_schema.get("required", ())), path
    if "enum" in schema:
        assert "enum" in released_schema, path
        assert set(schema["enum"]) >= set(released_schema["enum"]), path
    for name, released_property in released_schema.get("properties", {}).items():
        assert name in schema["properties"], f"{path}.{name}"
        assert_schema_accepts(schema["properties"][name], released_property, f"{path}.{name}")
    for keyword in ("items", "additionalProperties"):
        if isinstance(released_schema.get(keyword), dict):
            assert_schema_accepts(schema[keyword], released_schema[keyword], f"{path}[]")
