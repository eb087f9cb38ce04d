"""Merges the sends of one event loop: those that arrive during a round trip form the next batch."""

import asyncio
import time
from collections.abc import Callable, Sequence

from stampbus.concurrency.greenlet_bridge import create_isolated_context, run_in_greenlet, wait_for
from stampbus.errors import TransportError
from stampbus.transports import Outgoing

BrokerIds = list[str | None]
_Request = tuple[Sequence[Outgoing], asyncio.Future[BrokerIds]]

_BISECT_SECONDS = 1
"""The time limit for bisecting a rejected batch to find the request that caused the error."""


class SendCoalescer:
    def __init__(self, send_batch: Callable[[Sequence[Outgoing]], BrokerIds]) -> None:
        self._send_batch = send_batch
        self._requests_by_loop: dict[asyncio.AbstractEventLoop, list[_Request]] = {}
        """Has an entry for each loop with a send in progress."""
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, messages: Sequence[Outgoing]) -> BrokerIds:
        """Call under `adispatch`."""
        loop = asyncio.get_running_loop()
        if loop in self._requests_by_loop:
            future: asyncio.Future[BrokerIds] = loop.create_future()
            self._requests_by_loop[loop].append((messages, future))
            return wait_for(future)
        self._requests_by_loop[loop] = []
        try:
            return self._send_batch(messages)
        finally:
            self._start_next_batch(loop)

    def _start_next_batch(self, loop: asyncio.AbstractEventLoop) -> None:
        """The batch runs in its own task, so that cancelling one caller does not cancel it for the others."""
        if _filter_pending(self._requests_by_loop[loop]) and not loop.is_closed():
            task = loop.create_task(run_in_greenlet(self._flush_requests, loop), context=create_isolated_context())
            self._tasks.add(task)
            task.add_done_callback(self._on_batch_done)
        else:
            del self._requests_by_loop[loop]

    def _on_batch_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._start_next_batch(task.get_loop())

    def _flush_requests(self, loop: asyncio.AbstractEventLoop) -> None:
        requests, self._requests_by_loop[loop] = self._requests_by_loop[loop], []
        try:
            self._send_requests(_filter_pending(requests), time.monotonic() + _BISECT_SECONDS)
        finally:
            for _, future in requests:
                future.cancel()

    def _send_requests(self, requests: list[_Request], bisect_deadline: float) -> None:
        """A rejected batch is resent in halves, so that one caller's message does not fail the other callers."""
        try:
            ids = iter(self._send_batch([message for messages, _ in requests for message in messages]))
            for messages, future in requests:
                request_ids = [next(ids) for _ in messages]
                if not future.done():
                    future.set_result(request_ids)
        except Exception as error:
            is_unsent = isinstance(error, TransportError) and not error.outcome_unknown
            if is_unsent and len(requests) > 1 and time.monotonic() < bisect_deadline:
                middle = len(requests) // 2
                self._send_requests(_filter_pending(requests[:middle]), bisect_deadline)
                self._send_requests(_filter_pending(requests[middle:]), bisect_deadline)
            else:
                for _, future in _filter_pending(requests):
                    future.set_exception(error)


def _filter_pending(requests: list[_Request]) -> list[_Request]:
    return [request for request in requests if not request[1].done()]
