"""The versions of stampbus that a subprocess can run: the released commit and the working tree."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tests.compatibility.adapter import get_cache_directory

RELEASED_COMMIT = "b149282"
RELEASED, CURRENT = "released", "current"
DIRECTORY = Path(__file__).parent
PROGRAM_DIRECTORY = DIRECTORY / "program"
FIXTURES_DIRECTORY = DIRECTORY / "fixtures"
STAMPBUS_COMMAND = [sys.executable, "-m", "stampbus"]


def extract_released_source():
    """Return the directory of the test cache that holds the packages of RELEASED_COMMIT."""
    source_directory = get_cache_directory() / f"stampbus-{RELEASED_COMMIT}"
    with open(f"{source_directory}.lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not (source_directory / ".extracted").exists():
            command = ["git", "archive", RELEASED_COMMIT, "bus", "operator"]
            archive = subprocess.run(command, cwd=DIRECTORY.parents[1], capture_output=True)
            if archive.returncode:
                raise RuntimeError(
                    f"The compatibility tests need commit {RELEASED_COMMIT} in this repository's history. In a shallow "
                    f"clone, run `git fetch --unshallow`. git archive: {archive.stderr.decode().strip()}"
                )
            shutil.rmtree(source_directory, ignore_errors=True)
            source_directory.mkdir()
            subprocess.run(["tar", "-x", "-C", source_directory], input=archive.stdout, check=True)
            (source_directory / ".extracted").touch()
    return source_directory


def build_environment(version):
    """Return environment variables under which `import stampbus` gives `version`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("STAMPBUS_", "OTEL_"))}
    if version == CURRENT:
        return inherited
    paths = [str(extract_released_source() / package) for package in ("bus", "operator")]
    return inherited | {"PYTHONPATH": os.pathsep.join(paths)}


def get_version(package_path):
    """Return the version to which `package_path`, a value of `stampbus.__file__`, belongs."""
    return RELEASED if f"stampbus-{RELEASED_COMMIT}" in Path(package_path).parts else CURRENT


def run_command(version, command, *, cwd=None, exit_code=0):
    """Return the stdout of `command`, which must exit with `exit_code`."""
    environment = build_environment(version)
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == exit_code, f"{command} exited with {result.returncode}:\n{result.stdout}{result.stderr}"
    return result.stdout
