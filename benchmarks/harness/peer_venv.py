"""The virtual environment of the peer libraries."""

import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
VENV_DIRECTORY = REPOSITORY_ROOT / ".venv-peers"
_REQUIREMENTS = REPOSITORY_ROOT / "benchmarks" / "requirements.txt"


@cache
def install_peers() -> Path:
    """Install the pinned peers unless they are installed, and return the path of the interpreter."""
    interpreter, marker_file = VENV_DIRECTORY / "bin" / "python", VENV_DIRECTORY / "installed.txt"
    expected = f"{sys.version}\n{_REQUIREMENTS.read_text()}"
    if not marker_file.exists() or marker_file.read_text() != expected:
        print(f"Installing the peers into {VENV_DIRECTORY.name}", file=sys.stderr)
        venv.create(VENV_DIRECTORY, clear=True, symlinks=True, with_pip=True)
        install_command = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile", "-r", _REQUIREMENTS]
        subprocess.run(install_command, check=True, stdout=sys.stderr)
        marker_file.write_text(expected)
    return interpreter


def get_pinned_version(distribution: str) -> str:
    return dict(line.split("==") for line in _REQUIREMENTS.read_text().splitlines() if "==" in line)[distribution]
