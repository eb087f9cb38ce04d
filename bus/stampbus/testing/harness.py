import heapq
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from itertools import chain, groupby, repeat, takewhile
from operator import itemgetter
from typing import Any, Self, TypeVar, overload

from stampbus.admin.failures import Failure
from stampbus.app.app import App
from stampbus.concurrency.greenlet_bridge import run_blocking, run_in_greenlet
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError
from stampbus.handlers.signature import format_hint
from stampbus.scheduler import ScheduleRunner, iterate_ticks
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import clock_offset
from stampbus.serialization.serializer import to_envelope
from stampbus.stamps import DelayStamp, SentStamp
from stampbus.testing.brokers import SimulatedBrokers, SimulatedClock
from stampbus.testing.worker import Consumer, SimulatedWorker
from stampbus.transports import Delivery
from stampbus.worker.attempt import decode_delivery

M = TypeVar("M")

_ROUNDING_SECONDS = 1e-4
"""A sum of delays may exceed an equal duration by a floating-point error, which is less than this."""


class Harness:
    """Inside its `with`, each transport of the apps is an in-memory queue. Messages are still encoded and decoded.

    The simulated clock starts at `start_time`, by default the present. `overrides` has the objects to inject in
    place of providers, by type.
    """

    def __init__(
        self,
        app: App,
        *other_apps: App,
        overrides: Mapping[Any, object] | None = None,
        start_time: datetime | None = None,
    ) -> None:
        if start_time and start_time.utcoffset() is None:
            raise ValueError(f"start_time must have a time zone, got {start_time!r}")
        self._apps = [*dict.fromkeys([app, *other_apps])]
        self._clock = SimulatedClock(start_time.timestamp() if start_time else math.floor(time.time()))
        self._brokers = SimulatedBrokers(self._clock)
        self._endpoints: dict[App, dict[str, Endpoint]] = {}
        self._exit_stack = ExitStack()
        self._overrides = dict(overrides or {})
        self._is_entered = False

    def __enter__(self) -> Self:
        with ExitStack() as exit_stack:
            for app in self._apps:
                self._endpoints[app] = self._brokers.create_endpoints(app.reloader.config)
                exit_stack.enter_context(app.reloader.substitute_endpoints(self._endpoints[app]))
                exit_stack.enter_context(app.reloader.substitute_dependencies(self._overrides))
            self._validate_overrides()
            self._exit_stack = exit_stack.pop_all()
        self._is_entered = True
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_entered = False
        self._exit_stack.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        """Unlike `__exit__`, wait until the dependencies that are bound to the running loop have closed."""
        await run_in_greenlet(run_blocking, self.__exit__)

    @property
    def now(self) -> datetime:
        """The simulated time, in UTC."""
        return datetime.fromtimestamp(self._clock.now, UTC)

    @overload
    def sent(self, kind: type[M], *, transport: str | None = None) -> list[M]: ...
    @overload
    def sent(self, *, transport: str | None = None) -> list[Any]: ...
    def sent(self, kind: type = object, *, transport: str | None = None) -> list[Any]:
        """Return the sent messages in order, whether or not they have been drained since. Retries do not count."""
        messages = (envelope.message for envelope in self.envelopes(transport=transport))
        return [message for message in messages if isinstance(message, kind)]

    def envelopes(self, *, transport: str | None = None) -> list[Envelope[Any]]:
        """As `sent`, with the serialized stamps, a SentStamp and any DelayStamp."""
        runtimes = {app: app.reloader.get_runtime() for app in self._apps}
        app_types = [runtime.registry.types.copy_with_sent_types() for runtime in runtimes.values()]
        readers = {
            id(endpoint.transport): (runtimes[app], endpoint)
            for app in reversed(self._apps)
            for name, endpoint in self._endpoints[app].items()
            if transport in (None, name)
        }
        envelopes = []
        for index, (queue, outgoing) in enumerate(self._brokers.sent):
            if not (reader := readers.get(id(queue))) or (transport is None and index in self._brokers.copy_indexes):
                continue
            frame = self._brokers.resolve_reference(decode_delivery(*reader, Delivery("", outgoing.payload)).frame)
            if "error" not in frame.header:
                types = next((types for types in app_types if types.find_cached(frame.header["type"])), app_types[0])
                delay_stamps = [DelayStamp(outgoing.delay * 1000)] if outgoing.delay else []
                envelopes.append(to_envelope(frame, types, SentStamp(reader[1].name), *delay_stamps))
        return envelopes

    @property
    def failures(self) -> list[Failure]:
        # Apps that share a failure transport each find its failures.
        return [*{failure.id: failure for app in self._apps for failure in app.failures.find()}.values()]

    def drain(self, *transports: str, raise_failures: bool = True, max_attempts: int = 10_000) -> int:
        """Handle all that is queued and all that follows from it, retries too, in order of due time, without waiting.

        Returns the number of attempts. A message that reaches the failure transport raises its handler's error.
        """
        consumers = self._create_consumers(transports)
        attempt_count = 0
        while (due_time := _get_next_due_time(consumers)) < math.inf:
            if attempt_count >= max_attempts:
                raise AssertionError(f"The queues are not empty after {max_attempts} attempts")
            attempt_count += 1
            self._handle_next(consumers, due_time, raise_failures)
        return attempt_count

    async def adrain(self, *transports: str, raise_failures: bool = True, max_attempts: int = 10_000) -> int:
        """`drain`, with async handlers on the running loop."""
        return await run_in_greenlet(
            lambda: self.drain(*transports, raise_failures=raise_failures, max_attempts=max_attempts)
        )

    def advance_time(
        self, duration: timedelta | float, *, raise_failures: bool = True, max_attempts: int = 10_000
    ) -> int:
        """Advance the clock by `duration`, a timedelta or seconds, and handle what is due, in order of due time.

        Schedules send their ticks. Returns the number of attempts, of which `max_attempts` may have one due time.
        """
        seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
        if not 0 <= seconds < math.inf:
            raise ValueError(f"duration must be finite and not negative, got {duration!r}")
        consumers, end_time = self._create_consumers(), self._clock.now + seconds
        attempt_count = 0
        for tick, runners in self._iterate_ticks(end_time + _ROUNDING_SECONDS):
            attempt_count += self._handle_until(consumers, tick - _ROUNDING_SECONDS, raise_failures, max_attempts)
            self._clock.advance_to(tick)
            for runner in runners:
                runner.send_ticks([tick])
        attempt_count += self._handle_until(consumers, end_time + _ROUNDING_SECONDS, raise_failures, max_attempts)
        self._clock.advance_to(end_time)
        return attempt_count

    async def aadvance_time(
        self, duration: timedelta | float, *, raise_failures: bool = True, max_attempts: int = 10_000
    ) -> int:
        """`advance_time`, with async handlers on the running loop."""
        return await run_in_greenlet(
            lambda: self.advance_time(duration, raise_failures=raise_failures, max_attempts=max_attempts)
        )

    def _validate_overrides(self) -> None:
        """With a wrong key, a test would use the real dependency."""
        for key in self._overrides:
            if not any(key in app.reloader.get_runtime().injector.requested_keys for app in self._apps):
                raise ConfigError(f"overrides has {format_hint(key)}, which no handler, listener or provider names")

    def _create_consumers(self, transports: Sequence[str] = ()) -> list[Consumer]:
        """Return the consumers of `transports`, or of all work transports, in order of priority."""
        if not self._is_entered:
            raise RuntimeError("A Harness handles messages only inside its `with` block")
        consumers = [consumer for app in self._apps for consumer in SimulatedWorker(app).iterate_consumers()]
        selected = []
        for name in transports:
            if not (matches := [consumer for consumer in consumers if consumer.transport_name == name]):
                self._apps[0].reloader.config.validate_work_queue(name, "Harness.drain")
            selected += [other for match in matches for other in consumers if other.queue is match.queue]
        return selected if transports else consumers

    def _iterate_ticks(self, end_time: float) -> Iterator[tuple[float, list[ScheduleRunner]]]:
        """Yield each tick time up to `end_time` with its schedules. One that several apps declare is sent once."""
        ticks_by_schedule = {}
        for app, endpoints in self._endpoints.items():
            for name, schedule in app.reloader.config.schedules.items():
                endpoint = endpoints[str(schedule.transport)]
                runner = ScheduleRunner(name, schedule, endpoint, endpoint)
                ticks = zip(iterate_ticks(schedule, self._clock.now), repeat(runner))
                ticks_by_schedule[endpoint.transport, runner.trigger_digest] = ticks
        merged = heapq.merge(*ticks_by_schedule.values(), key=itemgetter(0))
        for tick, pairs in groupby(takewhile(lambda pair: pair[0] <= end_time, merged), itemgetter(0)):
            yield tick, [runner for _, runner in pairs]

    def _handle_until(
        self, consumers: Sequence[Consumer], end_time: float, raise_failures: bool, max_attempts: int
    ) -> int:
        attempt_count = count_before_now = 0
        while (due_time := _get_next_due_time(consumers)) <= end_time:
            if due_time > self._clock.now:
                count_before_now = attempt_count
            if attempt_count - count_before_now >= max_attempts:
                raise AssertionError(f"Messages are still due at {self.now} after {max_attempts} attempts")
            attempt_count += 1
            self._handle_next(consumers, due_time, raise_failures)
        return attempt_count

    def _handle_next(self, consumers: Sequence[Consumer], due_time: float, raise_failures: bool) -> None:
        """Handle one message of the first queue that has one at `due_time`."""
        self._clock.advance_to(due_time)
        queue = next(consumer.queue for consumer in consumers if consumer.queue.get_next_due_time() <= due_time)
        for delivery in queue.fetch_next():
            # A real worker requeues a type that it does not know, until another app's worker receives it.
            candidates = [consumer for consumer in consumers if consumer.queue is queue]
            consumer = next(chain((other for other in candidates if other.has_handler(delivery)), candidates))
            token = clock_offset.set(self._clock.now - time.time())
            try:
                error = consumer.worker.complete_attempt(consumer.create_attempt(delivery))
            finally:
                clock_offset.reset(token)
            if error is not None and raise_failures:
                raise error


def _get_next_due_time(consumers: Sequence[Consumer]) -> float:
    return min((consumer.queue.get_next_due_time() for consumer in consumers), default=math.inf)
