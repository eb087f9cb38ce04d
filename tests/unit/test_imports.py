"""Checks of the import graph, which includes imports inside functions and under TYPE_CHECKING."""

import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions

import grimp
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PACKAGES = ("stampbus", "stampbus_operator")


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph(*PACKAGES, include_external_packages=True, cache_dir=None)


@pytest.fixture(scope="module")
def distributions_by_package():
    return packages_distributions()


def test_no_module_import_cycle(graph):
    sorter = TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules})
    assert "stampbus.app.app" in list(sorter.static_order())  # Raises CycleError, which lists the modules.


@pytest.mark.parametrize(
    ("package", "extras"),
    [
        ("stampbus", ["claim-check", "dishka", "django", "postgres", "testing"]),
        ("stampbus_operator", ["postgres", "operator"]),
    ],
)
def test_every_imported_package_is_declared(graph, distributions_by_package, pytestconfig, package, extras):
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    imported = {
        name.partition(".")[0]
        for module in {package, *graph.find_descendants(package)}
        for name in graph.find_modules_directly_imported_by(module)
    }
    third_party = imported - {*PACKAGES, *sys.stdlib_module_names}
    assert "pydantic" in third_party
    undeclared = [
        name for name in third_party if declared.isdisjoint(map(canonicalize_name, distributions_by_package[name]))
    ]
    assert undeclared == []
