"""Runs the transport contract on the lowest and the highest driver versions that pyproject.toml allows.

Each set of versions is installed into a temporary directory that precedes the virtual environment on the path.
Command-line arguments are passed to pytest.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]
DRIVER_NAMES = {"hiredis", "pika", "psycopg", "redis"}
# The variants that use no driver, or the same driver code as another variant.
EXCLUDED_VARIANTS = "not (memory or sqlite or redis-cluster or rabbitmq-quorum)"


def read_driver_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, project["dependencies"] + project["optional-dependencies"]["postgres"])
    drivers = [requirement for requirement in requirements if requirement.name in DRIVER_NAMES]
    assert {driver.name for driver in drivers} == DRIVER_NAMES
    return drivers


def pin_to_lower_bound(requirement):
    [version] = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    pinned = Requirement(str(requirement))
    pinned.specifier = SpecifierSet(f"=={version}")
    return pinned


def run_contract(label, requirements):
    """Return pytest's exit code."""
    with tempfile.TemporaryDirectory(prefix="stampbus-drivers-") as directory:
        install_command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", directory]
        subprocess.run([*install_command, *map(str, requirements)], check=True)
        versions = sorted(f"{package.name} {package.version}" for package in distributions(path=[directory]))
        options = [
            "-q",
            "-p",
            "no:cacheprovider",
            "-n",
            "2",
            "--dist",
            "worksteal",
            "-k",
            EXCLUDED_VARIANTS,
            *sys.argv[1:],
        ]
        environment = os.environ | {"PYTHONPATH": directory}
        command = [sys.executable, "-m", "pytest", *options, "tests/contract"]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    print(f"{label} versions: {', '.join(versions)}\n{result.stdout}{result.stderr}", flush=True)
    return result.returncode


if __name__ == "__main__":
    highest = read_driver_requirements()
    lowest = list(map(pin_to_lower_bound, highest))
    # In parallel, because the contract mostly waits for timeouts.
    with ThreadPoolExecutor() as executor:
        exit_codes = list(executor.map(run_contract, ("Lowest", "Highest"), (lowest, highest)))
    sys.exit(1 if any(exit_codes) else 0)
