"""Reads the CPU and memory limits of this process's control group, under cgroup v1 or v2."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROC_DIRECTORY = Path("/proc/self")

_V1_UNLIMITED_BYTES = 1 << 62


@dataclass(frozen=True)
class MemoryCgroup:
    """The cgroup with the lowest memory limit among those that contain this process."""

    directory: Path
    limit_bytes: int
    is_v2: bool

    def read_usage(self) -> int:
        """Return the bytes in use, without the page cache, which the kernel reclaims before it kills a process."""
        usage = int((self.directory / ("memory.current" if self.is_v2 else "memory.usage_in_bytes")).read_text())
        counters, prefix = self._read_counters("memory.stat"), "" if self.is_v2 else "total_"
        return usage - counters.get(f"{prefix}active_file", 0) - counters.get(f"{prefix}inactive_file", 0)

    def read_oom_kill_count(self) -> int:
        return self._read_counters("memory.events" if self.is_v2 else "memory.oom_control").get("oom_kill", 0)

    def _read_counters(self, file_name: str) -> dict[str, int]:
        with suppress(OSError):
            lines = (self.directory / file_name).read_text().splitlines()
            return {name: int(value) for name, value in map(str.split, lines)}
        return {}


def find_memory_cgroup() -> MemoryCgroup | None:
    """Return None if no memory limit applies."""
    cgroups = []
    for directory, is_v2 in _find_directories("memory"):
        with suppress(OSError, ValueError):  # Without a limit, v2 has the value "max", or no file.
            limit_bytes = int((directory / ("memory.max" if is_v2 else "memory.limit_in_bytes")).read_text())
            if limit_bytes < _V1_UNLIMITED_BYTES:
                cgroups.append(MemoryCgroup(directory, limit_bytes, is_v2))
    return min(cgroups, key=lambda cgroup: cgroup.limit_bytes, default=None)


def count_usable_cpus() -> int:
    """Return the CPUs in the affinity mask, or the lowest CPU quota rounded up if that is less."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for directory, is_v2 in _find_directories("cpu"):
        file_names = ["cpu.max"] if is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with suppress(OSError, ValueError):  # Without a quota, v2 has the value "max" and v1 has -1.
            quota, period = map(int, " ".join((directory / name).read_text() for name in file_names).split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _find_directories(controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield the directories of the process's cgroup and of its visible ancestors, and whether each is v2."""
    try:
        memberships = [line.split(":", 2) for line in (PROC_DIRECTORY / "cgroup").read_text().splitlines()]
        mounts = (PROC_DIRECTORY / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    # The v2 hierarchy has an empty list of controllers.
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for mount in mounts:
        mount_fields, _, filesystem_fields = mount.partition(" - ")
        root, mount_point = mount_fields.split(" ")[3:5]
        filesystem, *_, options = filesystem_fields.split(" ")
        is_v2 = filesystem == "cgroup2"
        has_controller = is_v2 or (filesystem == "cgroup" and controller in options.split(","))
        if has_controller and (path := paths.get("" if is_v2 else controller)) and path.is_relative_to(root):
            relative_path = path.relative_to(root)
            yield from ((mount_point / ancestor, is_v2) for ancestor in (relative_path, *relative_path.parents))
