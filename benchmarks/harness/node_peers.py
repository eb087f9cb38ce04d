"""The peers that run on Node.js, and their npm packages."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.harness.peer_venv import REPOSITORY_ROOT

SCRIPT_DIRECTORY = REPOSITORY_ROOT / "benchmarks" / "libraries" / "node"
_INSTALL_DIRECTORY = REPOSITORY_ROOT / ".venv-node"
_MANIFEST = SCRIPT_DIRECTORY / "package.json"


@cache
def install_packages() -> Path:
    """Install the pinned packages unless they are installed, and return the value for NODE_PATH."""
    marker_file = _INSTALL_DIRECTORY / "installed.json"
    if not marker_file.exists() or marker_file.read_text() != _MANIFEST.read_text():
        print(f"Installing the Node.js peers into {_INSTALL_DIRECTORY.name}", file=sys.stderr)
        _INSTALL_DIRECTORY.mkdir(exist_ok=True)
        shutil.copy(_MANIFEST, _INSTALL_DIRECTORY)
        command = ["npm", "install", "--silent", "--no-package-lock", "--ignore-scripts"]
        subprocess.run(command, cwd=_INSTALL_DIRECTORY, check=True, stdout=sys.stderr)
        shutil.copy(_MANIFEST, marker_file)
    return _INSTALL_DIRECTORY / "node_modules"


def get_pinned_version(package: str) -> str:
    return json.loads(_MANIFEST.read_text())["dependencies"][package]
