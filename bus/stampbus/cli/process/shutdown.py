"""Ends or restarts the process of a worker, through the interpreter's own shutdown."""

import atexit
import gc
import io
import math
import os
import signal
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from stampbus.cli.process import descendants
from stampbus.worker.process.signals import STOP_SIGNALS, StopRequest

_THREAD_JOIN_SECONDS = 5
_EXIT_HOOK_SECONDS = 10
_FAILURE_EXIT_SECONDS = 10
_START_UP_GRACE_SECONDS = 2


class ShutdownTimeout(BaseException):
    """Interrupts one step of the interpreter's shutdown, which then continues with the next."""


class ProcessShutdown:
    """Create it before the app is imported, so that its exit hook runs after the app's."""

    def __init__(self) -> None:
        self._directory = os.getcwd()
        self._marker = descendants.mark_descendants()
        self._restart_command: Sequence[str] = ()
        self._replacing_pid: int | None = None
        atexit.register(self._run_last_exit_hook)

    def replace_at_exit(self, restart_command: Sequence[str], *, is_stop_requested: bool) -> None:
        """Bound the shutdown. After it, terminate all descendants, and execute `restart_command` or exit with 0."""
        self._restart_command, self._replacing_pid = restart_command, os.getpid()
        request = StopRequest(self._cancel_restart, force_exit, received_at=-math.inf if is_stop_requested else None)
        for number in STOP_SIGNALS:
            signal.signal(number, lambda number, _: request.receive_signal(number))
        # The interpreter joins the non-daemon threads, and then calls the exit hooks, the latest first.
        atexit.register(_set_step_timeout, _EXIT_HOOK_SECONDS, "An atexit hook")
        _set_step_timeout(_THREAD_JOIN_SECONDS, "A non-daemon thread")

    def _cancel_restart(self) -> None:
        self._restart_command = ()

    def _run_last_exit_hook(self) -> None:
        gc.unfreeze()  # Frozen objects, such as the files that the app opened on import, are not flushed otherwise.
        if self._replacing_pid == os.getpid():
            _set_step_timeout(_EXIT_HOOK_SECONDS, "Flushing a file")
            # A stop signal stays pending until the next worker unblocks it.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            command = [sys.executable, "-P", descendants.__file__, str(self._marker), *self._restart_command]
            # The attributes of `sys` are deleted after those of every other module.
            vars(sys)["stampbus_exec"] = _ExecOnDelete(self._directory, command)
            _unbuffer_standard_streams()
        _flush_regular_files()


class _ExecOnDelete:
    def __init__(self, directory: str, command: Sequence[str]) -> None:
        # Bound in advance, because module globals are None when `__del__` runs.
        self._steps: list[Callable[[], object]] = [
            partial(signal.setitimer, signal.ITIMER_REAL, 0),
            partial(os.chdir, os.fsencode(directory)),
            partial(os.execv, os.fsencode(command[0]), [os.fsencode(argument) for argument in command]),
        ]

    def __del__(self) -> None:
        for step in self._steps:
            step()


def force_exit(signal_number: int) -> None:
    os._exit(128 + signal_number)


def exit_on_stop_signals() -> None:
    """For start-up, when no message is held. An import could swallow SystemExit."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def schedule_start_up_exit(is_starting: Callable[[], bool]) -> None:
    """After a stop request, exit even if a provider blocks the start-up, as one that waits for its server does."""
    # The signal reader's thread calls this too. A signal handler could deadlock if it started a thread.
    if is_starting() and threading.current_thread() is not threading.main_thread():
        timer = threading.Timer(_START_UP_GRACE_SECONDS, lambda: is_starting() and os._exit(0))
        timer.daemon = True
        timer.start()


def schedule_forced_exit(_error: BaseException) -> None:
    """After a thread failure, exit even if a handler occupies the main thread or a non-daemon thread never ends."""
    timer = threading.Timer(_FAILURE_EXIT_SECONDS, os._exit, [1])
    timer.daemon = True
    timer.start()


def _set_step_timeout(seconds: float, step_name: str) -> None:
    def raise_timeout(*_: object) -> None:
        raise ShutdownTimeout(f"{step_name} did not finish within {seconds} s. The shutdown continues.")

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)


def _unbuffer_standard_streams() -> None:
    """The interpreter aborts if it stops a thread that holds the buffer lock of `sys.stdout` or `sys.stderr`."""
    for name in ("stdout", "stderr"):
        with suppress(AttributeError, OSError, ValueError):
            stream = getattr(sys, name)
            stream.flush()
            raw = io.FileIO(stream.fileno(), "w", closefd=False)
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True))


def _flush_regular_files() -> None:
    """The interpreter finalizes nothing that a running thread refers to. Flushing a pipe or a socket could block."""
    objects = gc.get_objects()
    file_classes = {object_class for object_class in set(map(type, objects)) if io.IOBase in object_class.__mro__}
    file_classes |= {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for file in [candidate for candidate in objects if type(candidate) in file_classes]:
        with suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                file.flush()
