"""Watches the app's files, for `--reload`."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import cache_from_source, find_spec
from pathlib import Path

import watchfiles

from stampbus.cli.app_loader import parse_app_reference
from stampbus.concurrency.threads import MonitoredThread

_START_MILLISECONDS = 100


@contextmanager
def watch_sources(app_reference: str, on_change: Callable[[set[Path]], None]) -> Iterator[None]:
    """Call `on_change` on a thread with the Python and YAML files that have changed since the block was entered."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    is_stopped = threading.Event()
    batches = watchfiles.watch(
        *_find_directories(app_reference),
        watch_filter=watchfiles.PythonFilter(extra_extensions=(".yaml", ".yml")),
        stop_event=is_stopped,
        rust_timeout=_START_MILLISECONDS,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(batches)  # The generator adds its watches in the first iteration.

    def report_changes() -> None:
        for batch in filter(None, batches):
            paths = {Path(path) for _, path in batch}
            for path in paths:
                # Cached bytecode is validated by size and by whole seconds, which a quick edit may leave unchanged.
                with suppress(OSError):
                    if path.suffix == ".py":
                        Path(cache_from_source(path)).unlink()
            on_change(paths)

    thread = MonitoredThread(target=report_changes, name="stampbus-reload")
    thread.start()
    try:
        yield
    finally:
        is_stopped.set()
        thread.join()


def _find_directories(app_reference: str) -> list[Path]:
    """Return the working directory, and the app's top-level package or module if it is elsewhere."""
    package_name = parse_app_reference(app_reference)[0].partition(".")[0]
    spec = find_spec(package_name) if package_name else None
    locations = spec.submodule_search_locations or [os.path.dirname(spec.origin or "")] if spec else []
    paths = [Path(location).resolve() for location in locations]
    return [Path.cwd(), *(path for path in paths if not path.is_relative_to(Path.cwd()))]
