"""Terminates the processes that a worker's handlers started.

A worker executes this file as `descendants.py MARKER [COMMAND...]` under its own process id, so no blocked handler can
react to the end of its subprocess or start another. It imports nothing from stampbus, to start quickly.
"""

import os
import secrets
import sys
import time
from contextlib import suppress

import psutil

_TERMINATE_SECONDS = 2
_KILL_SECONDS = 2
_POLL_SECONDS = 0.02


def mark_descendants() -> int:
    """Return a marker that every process started from here on inherits, or 0 if the platform has none.

    Parent ids do not identify a grandchild whose parent has exited, and a subreaper would accumulate zombies. A
    resource limit survives fork, exec and setsid, and Linux does not enforce RLIMIT_LOCKS.
    """
    if sys.platform != "linux" or psutil.Process().rlimit(psutil.RLIMIT_LOCKS)[1] != psutil.RLIM_INFINITY:
        return 0
    marker = 1 << 61 | secrets.randbits(61)
    psutil.Process().rlimit(psutil.RLIMIT_LOCKS, (marker, psutil.RLIM_INFINITY))
    return marker


def terminate_descendants(marker: int) -> None:
    """Send SIGTERM, and SIGKILL after `_TERMINATE_SECONDS`. Reap the children."""
    kill_at, terminated = time.monotonic() + _TERMINATE_SECONDS, set()
    while (processes := _find_running_descendants(marker)) and time.monotonic() < kill_at + _KILL_SECONDS:
        for process in processes:
            with suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in terminated:
                    terminated.add(process)
                    process.terminate()
        time.sleep(_POLL_SECONDS)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _find_running_descendants(marker: int) -> list[psutil.Process]:
    descendants = []
    for process in psutil.process_iter() if marker else psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            is_descendant = not marker or process.rlimit(psutil.RLIMIT_LOCKS)[0] == marker
            if is_descendant and process.pid != os.getpid() and _is_running(process):
                descendants.append(process)
    return descendants


def _is_running(process: psutil.Process) -> bool:
    # A process is listed as a zombie once its main thread has exited, but cannot be reaped before the others have.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


if __name__ == "__main__":
    terminate_descendants(int(sys.argv[1]))
    if command := sys.argv[2:]:
        os.execv(command[0], command)
