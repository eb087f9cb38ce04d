"""Generates the CustomResourceDefinitions from the resource models."""

from typing import Any

import yaml
from pydantic import BaseModel

from stampbus_operator.api import names
from stampbus_operator.api.v1alpha1 import RESOURCES, Json, Resource


def render_crds() -> str:
    header = "# Written by `stampbus-operator crds` from the models in operator/stampbus_operator/api/v1alpha1.\n"
    return header + yaml.safe_dump_all(map(build_crd, RESOURCES), sort_keys=False, width=120)


def build_crd(resource: type[Resource[Any]]) -> Json:
    kind = resource.__name__
    spec: Any = resource.model_fields["spec"].annotation
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {
            "type": "object",
            "properties": {"name": {"type": "string", "maxLength": resource.max_name_length}},
        },
        "spec": {"description": f"The desired state of the {kind}.", **build_structural_schema(spec)},
    }
    version: Json = {"name": names.VERSION, "served": True, "storage": True}
    if resource.status_model:
        properties["status"] = {
            "description": "The state that the operator last observed.",
            **build_structural_schema(resource.status_model),
        }
        version["subresources"] = {"status": {}}
    if resource.selectable:
        version["selectableFields"] = [{"jsonPath": path} for path in resource.selectable]
    version["additionalPrinterColumns"] = [
        {"name": column.name, "type": column.type, "jsonPath": column.path, "priority": int(column.wide)}
        for column in resource.columns
    ]
    root = {"description": resource.__doc__, "type": "object", "required": ["spec"], "properties": properties}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{names.GROUP}", "annotations": {"helm.sh/resource-policy": "keep"}},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": resource.plural,
                "singular": kind.lower(),
                "shortNames": [resource.short_name],
                "categories": ["stampbus"],
            },
            "versions": [{**version, "schema": {"openAPIV3Schema": root}}],
        },
    }


def build_structural_schema(model: type[BaseModel]) -> Json:
    schema = model.model_json_schema()
    return _convert_to_structural(schema, schema.pop("$defs", {}))


def _convert_to_structural(schema: Json, definitions: Json) -> Json:
    """Convert `schema` to the subset of JSON Schema that Kubernetes accepts: no references, unions or null."""
    schema = {key: value for key, value in schema.items() if key != "title" and value is not None}
    if options := schema.pop("anyOf", None):
        (non_null,) = (option for option in options if option != {"type": "null"})
        return _convert_to_structural(non_null | schema, definitions)
    if reference := schema.pop("$ref", None):
        # An empty default lets the API server fill in the defaults of the fields.
        default: Json = {"default": {}} if "default" in schema else {}
        return _convert_to_structural(definitions[reference.rpartition("/")[2]] | schema | default, definitions)

    match schema.pop("additionalProperties", False):
        case True:
            schema["x-kubernetes-preserve-unknown-fields"] = True
        case dict(values):
            schema["additionalProperties"] = _convert_to_structural(values, definitions)
    if "items" in schema:
        schema["items"] = _convert_to_structural(schema["items"], definitions)
    if "properties" in schema:
        schema["properties"] = {
            name: _convert_to_structural(property_schema, definitions)
            for name, property_schema in schema["properties"].items()
        }
    return schema
