"""`Thread.start` waits until the new thread runs. For a thousand queues, that would block the event loop too long."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

logger = logging.getLogger(__name__)

_executor = ThreadPoolExecutor(1, thread_name_prefix="thread-starter")


def start_in_background(start: Callable[[], object], stop_requested: threading.Event) -> None:
    """Call `start`, which starts a thread, unless `stop_requested` is set first."""

    def start_unless_stopped() -> None:
        try:
            if not stop_requested.is_set():
                start()
        except RuntimeError:
            logger.exception("Cannot start a thread")

    _executor.submit(start_unless_stopped)
