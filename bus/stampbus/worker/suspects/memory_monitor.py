"""Detects that a child is about to exhaust its container's memory. Under cgroup v2 the kernel would kill it all."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from stampbus._internal.cgroup import MemoryCgroup

_RESERVE_FRACTION = 0.1
_MAX_RESERVE_BYTES = 256 << 20
_MAX_BYTES_PER_SECOND = 4 << 30
"""An upper estimate of how fast a process can touch new pages."""
_MIN_INTERVAL_SECONDS = 0.002


class MemoryExhaustion(NamedTuple):
    """In bytes. The baseline and the growth refer to the time at which the child received its message."""

    limit: int
    child_baseline: int
    child_growth: int
    other_growth: int
    """Of the other processes in the cgroup."""


class MemoryMonitor:
    def __init__(self, cgroup: MemoryCgroup, pid: int) -> None:
        self._cgroup = cgroup
        self._process = psutil.Process(pid)
        self._threshold = cgroup.limit_bytes - min(cgroup.limit_bytes * _RESERVE_FRACTION, _MAX_RESERVE_BYTES)
        self._usage = self._child_usage = 0
        self.record_baseline()
        with suppress(OSError):  # If the kernel acts first and kills only one process, it must be the child.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def record_baseline(self) -> None:
        self._take_sample()
        self._baseline, self._child_baseline = self._usage, self._child_usage
        self._oom_kill_count = self._cgroup.read_oom_kill_count()

    def get_check_interval(self) -> float:
        """Return the seconds in which the usage cannot reach the threshold."""
        return max(_MIN_INTERVAL_SECONDS, (self._threshold - self._usage) / _MAX_BYTES_PER_SECOND)

    def check_threshold(self) -> MemoryExhaustion | None:
        self._take_sample()
        return self._describe_exhaustion() if self._usage > self._threshold else None

    def check_oom_kill(self) -> MemoryExhaustion | None:
        """Call after the child has received SIGKILL from elsewhere. The result is based on the last sample."""
        return self._describe_exhaustion() if self._cgroup.read_oom_kill_count() > self._oom_kill_count else None

    def _take_sample(self) -> None:
        usage = self._cgroup.read_usage()
        if child_usage := _read_private_bytes(self._process):  # 0 once the child has died.
            self._usage, self._child_usage = usage, child_usage

    def _describe_exhaustion(self) -> MemoryExhaustion:
        child_growth = self._child_usage - self._child_baseline
        with suppress(psutil.Error):
            child_growth += sum(map(_read_private_bytes, self._process.children(recursive=True)))
        other_growth = self._usage - self._baseline - child_growth
        return MemoryExhaustion(self._cgroup.limit_bytes, self._child_baseline, child_growth, other_growth)


def _read_private_bytes(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        memory = process.memory_info()
        return int(memory.rss - memory.shared)
    return 0
