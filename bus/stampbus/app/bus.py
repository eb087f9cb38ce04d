from collections.abc import AsyncIterable, Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar, overload

from stampbus.app.runtime import Runtime
from stampbus.app.submission import Submitter
from stampbus.concurrency.greenlet_bridge import run_in_greenlet, yield_to_event_loop
from stampbus.envelope import Envelope
from stampbus.jobs.handles import Group, Job
from stampbus.jobs.results import get_result_schema
from stampbus.sending.sender import SendBatch, current_send_batch, end_spans_with_error, run_pipeline, send_pending
from stampbus.stamps import Stamp
from stampbus.transports.jobs.base import JobStore

M = TypeVar("M")
R = TypeVar("R")

_MESSAGES_PER_YIELD = 250


class Bus:
    def __init__(self, runtime: Callable[[], Runtime], name: str | None = None) -> None:
        self._get_runtime = runtime
        self._name = name

    @overload
    def dispatch(self, message: Envelope[M], *stamps: Stamp) -> Envelope[M]: ...
    @overload
    def dispatch(self, message: M, *stamps: Stamp) -> Envelope[M]: ...
    def dispatch(self, message: Any, *stamps: Stamp) -> Envelope[Any]:
        """Send the message if it has a route, and otherwise handle it. Return the final envelope."""
        return run_pipeline(self._get_runtime().get_pipeline(self._name), Envelope.wrap(message, *stamps))

    @overload
    async def adispatch(self, message: Envelope[M], *stamps: Stamp) -> Envelope[M]: ...
    @overload
    async def adispatch(self, message: M, *stamps: Stamp) -> Envelope[M]: ...
    async def adispatch(self, message: Any, *stamps: Stamp) -> Envelope[Any]:
        """`dispatch`, without blocking the event loop."""
        return await run_in_greenlet(self.dispatch, message, *stamps)

    def dispatch_many(self, messages: Iterable[object], *stamps: Stamp) -> list[Envelope[Any]]:
        """Dispatch each message or envelope, and send in batches at the end. If one is rejected, none is sent."""
        pipeline = self._get_runtime().get_pipeline(self._name)
        batch = SendBatch([])
        pending_sends, envelopes, offsets = batch.pending_sends, [], [0]
        token = current_send_batch.set(batch)
        try:
            for message in messages:
                envelopes.append(pipeline(Envelope.wrap(message, *stamps)))
                offsets.append(len(pending_sends))
                if len(envelopes) % _MESSAGES_PER_YIELD == 0:
                    yield_to_event_loop()
        except BaseException as error:
            end_spans_with_error(pending_sends, error)
            raise
        finally:
            batch.is_open = False
            current_send_batch.reset(token)
        send_pending(pending_sends)
        for index, (start, end) in enumerate(pairwise(offsets)):
            for pending_send in pending_sends[start:end]:
                envelopes[index] = envelopes[index].with_stamps(*pending_send.result_stamps)
        return envelopes

    async def adispatch_many(self, messages: Iterable[object], *stamps: Stamp) -> list[Envelope[Any]]:
        """`dispatch_many`, without blocking the event loop."""
        return await run_in_greenlet(self.dispatch_many, messages, *stamps)

    @overload
    def submit_job(self, message: object, *stamps: Stamp, result_type: type[R]) -> Job[R]: ...
    @overload
    def submit_job(self, message: object, *stamps: Stamp, result_type: Any = ...) -> Job[Any]: ...
    def submit_job(self, message: object, *stamps: Stamp, result_type: Any = Any) -> Job[Any]:
        """Dispatch the message, and store its status and result. An unrouted message is handled before this returns."""
        get_result_schema(result_type)
        return self.get_job(
            self._create_submitter().submit_job(Envelope.wrap(message, *stamps)), result_type=result_type
        )

    @overload
    async def asubmit_job(self, message: object, *stamps: Stamp, result_type: type[R]) -> Job[R]: ...
    @overload
    async def asubmit_job(self, message: object, *stamps: Stamp, result_type: Any = ...) -> Job[Any]: ...
    async def asubmit_job(self, message: object, *stamps: Stamp, result_type: Any = Any) -> Job[Any]:
        """`submit_job`, without blocking the event loop."""
        return await run_in_greenlet(partial(self.submit_job, result_type=result_type), message, *stamps)

    @overload
    def get_job(self, job_id: str, *, result_type: type[R]) -> Job[R]: ...
    @overload
    def get_job(self, job_id: str, *, result_type: Any = ...) -> Job[Any]: ...
    def get_job(self, job_id: str, *, result_type: Any = Any) -> Job[Any]:
        """Return the job with this id, from any process. This does no I/O."""
        return Job(job_id, partial(self._find_job_store, "job", job_id), result_type)

    @overload
    def submit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: type[R],
    ) -> Group[R]: ...
    @overload
    def submit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: Any = ...,
    ) -> Group[Any]: ...
    def submit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: Any = Any,
    ) -> Group[Any]:
        """Dispatch `messages` in batches, each with `stamps`, and send `on_complete` when all have an outcome."""
        get_result_schema(result_type)
        return self.get_group(
            self._create_submitter().submit_group(messages, stamps, on_complete), result_type=result_type
        )

    @overload
    async def asubmit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: type[R],
    ) -> Group[R]: ...
    @overload
    async def asubmit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: Any = ...,
    ) -> Group[Any]: ...
    async def asubmit_group(
        self,
        messages: Iterable[object] | AsyncIterable[object],
        *stamps: Stamp,
        on_complete: object = None,
        result_type: Any = Any,
    ) -> Group[Any]:
        """`submit_group`, without blocking the event loop."""
        submit = partial(self.submit_group, on_complete=on_complete, result_type=result_type)
        return await run_in_greenlet(submit, messages, *stamps)

    @overload
    def get_group(self, group_id: str, *, result_type: type[R]) -> Group[R]: ...
    @overload
    def get_group(self, group_id: str, *, result_type: Any = ...) -> Group[Any]: ...
    def get_group(self, group_id: str, *, result_type: Any = Any) -> Group[Any]:
        """Return the group with this id, from any process. This does no I/O."""
        return Group(group_id, partial(self._find_job_store, "group", group_id), result_type)

    def _create_submitter(self) -> Submitter:
        return Submitter(self, self._get_runtime().get_workflow_dispatcher(self._name))

    def _find_job_store(self, kind: str, job_id: str) -> JobStore | None:
        return self._get_runtime().job_stores.find_store(job_id) if job_id.startswith(kind) else None
