from pathlib import Path

import pytest

from stampbus_operator.api.crds import build_crd, render_crds
from stampbus_operator.api.v1alpha1 import RESOURCES


def find_undescribed_fields(schema, path):
    for name, part in schema.get("properties", {}).items():
        if "description" not in part:
            yield f"{path}.{name}"
        yield from find_undescribed_fields(part, f"{path}.{name}")
    for key in ("items", "additionalProperties"):
        if key in schema:
            yield from find_undescribed_fields(schema[key], path)


def test_chart_crds_match_models():
    written = (Path(__file__).parents[4] / "charts/stampbus/files/crds.yaml").read_text()
    assert written == render_crds(), "run: stampbus-operator crds > charts/stampbus/files/crds.yaml"


@pytest.mark.parametrize("resource", RESOURCES)
def test_every_field_has_description(resource):
    (version,) = build_crd(resource)["spec"]["versions"]
    parts = version["schema"]["openAPIV3Schema"]["properties"]
    assert [path for part in ("spec", "status") for path in find_undescribed_fields(parts.get(part, {}), part)] == []
