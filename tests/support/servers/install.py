"""Installs the programs that tests need from conda-forge, once per user."""

import asyncio
import fcntl
import os
import re
import shutil
from pathlib import Path


def get_cache_directory():
    """Return the cache directory. It is outside $HOME, because under root PostgreSQL runs as `nobody` and reads it."""
    directory = Path(os.environ.get("STAMPBUS_TEST_CACHE", f"/var/tmp/stampbus-tests-{os.getuid()}")).absolute()
    directory.mkdir(parents=True, exist_ok=True)
    if directory.stat().st_uid != os.getuid():
        raise PermissionError(f"{directory} belongs to another user. Set STAMPBUS_TEST_CACHE to your own directory")
    return directory


def install(*packages):
    """Install `packages`, such as "postgresql" or "redis-server 8.*", and return the environment's `bin` directory."""
    prefix = get_cache_directory() / re.sub(r"\W+", "-", " ".join(packages)).strip("-")
    marker_file = prefix / ".installed"
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker_file.exists():
            shutil.rmtree(prefix, ignore_errors=True)
            umask = os.umask(0o022)
            try:
                get_cache_directory().chmod(0o755)
                asyncio.run(_solve_and_install(packages, prefix))
            finally:
                os.umask(umask)
            marker_file.touch()
    return prefix / "bin"


async def _solve_and_install(packages, prefix):
    import rattler

    download_directory = get_cache_directory() / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=download_directory / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=download_directory / "packages", show_progress=False)
