"""Sends one message for each tick of a schedule, regardless of how many processes run a scheduler."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count, takewhile
from typing import Protocol

from pydantic_core import to_json

from stampbus._internal.identifiers import compute_digest, generate_id, get_qualified_name
from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.threads import MonitoredThread
from stampbus.config import Config
from stampbus.config.models import ScheduleConfig
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.sender import prepare_send, send_pending
from stampbus.serialization.frame import Frame, create_header
from stampbus.stamps import ScheduledStamp
from stampbus.transports.store import read_value

_MISSED_AFTER_SECONDS = 60
_MAX_POLL_INTERVAL_SECONDS = 30
_CONTENTION_RETRY_SECONDS = 0.25
_RECORD_INTERVAL_SECONDS = 10
_CONFIG_CHECK_SECONDS = 0.5
_STATE_TTL_SECONDS = 10 * 366 * 24 * 3600


def iterate_ticks(schedule: ScheduleConfig, start: float) -> Iterator[float]:
    """Yield the tick timestamps after `start`. Intervals count from the Unix epoch, so all processes agree on them."""
    times: Iterator[float]
    if schedule.every:
        step = round(schedule.every * 1000)
        times = (milliseconds / 1000 for milliseconds in count(int(start * 1000) // step * step, step))
    else:
        from cronsim import CronSim

        datetimes = CronSim(str(schedule.cron), datetime.fromtimestamp(start, schedule.timezone or UTC))
        times = (tick_time.timestamp() for tick_time in datetimes)
    # During the repeated hour at the end of daylight saving time, the next wall-clock match can be in the past.
    return (tick for tick in times if tick > start)


def get_due_ticks(schedule: ScheduleConfig, last_tick: float, now: float) -> list[float]:
    """Return the ticks of the last minute, preceded by the latest missed tick if `catch_up` is set."""
    missed_before = start = now - _MISSED_AFTER_SECONDS
    missed_ticks: list[float] = []
    # The search window grows exponentially, to avoid iterating over every tick of a long outage.
    while schedule.catch_up and not missed_ticks and start > last_tick:
        start = max(last_tick, now - 4 * (now - start))
        missed_ticks = _list_ticks_between(schedule, start, missed_before)
    return missed_ticks[-1:] + _list_ticks_between(schedule, max(last_tick, missed_before), now)


def _list_ticks_between(schedule: ScheduleConfig, start: float, end: float) -> list[float]:
    return list(takewhile(lambda tick: tick <= end, iterate_ticks(schedule, start)))


class Scheduler:
    """Needs the configuration, but none of the application's classes."""

    def __init__(self, config: Config, endpoints: Mapping[str, Endpoint], transports: Collection[str] = ()) -> None:
        self._groups = [
            _TransportSchedules(transport, config, endpoints)
            for transport in config.work_transports
            if transport in (transports or endpoints) and config.transports[transport].store
        ]

    def run_due(self) -> float:
        """Send the due ticks, and return the seconds until the next call. Errors are logged, not raised."""
        next_run_at = min([group.run_due() for group in self._groups], default=math.inf)
        return max(0, next_run_at - time.monotonic())


class ConfigSnapshot(Protocol):
    @property
    def config(self) -> Config: ...
    @property
    def endpoints(self) -> Mapping[str, Endpoint]: ...


def start_scheduler(
    get_snapshot: Callable[[], ConfigSnapshot],
    transports: Collection[str],
    stop_requested: threading.Event,
    config_check_seconds: float = math.inf,
) -> threading.Thread:
    """Start a scheduler thread. Without `config_check_seconds`, it also ends when it has no schedule to run."""

    def run_until_stopped() -> None:
        config, delay = None, 0.0
        while math.isfinite(delay) and not stop_requested.wait(delay):
            snapshot = get_snapshot()
            if snapshot.config is not config:
                config, scheduler = snapshot.config, Scheduler(snapshot.config, snapshot.endpoints, transports)
            delay = min(scheduler.run_due(), config_check_seconds)

    thread = MonitoredThread(target=run_until_stopped, name="stampbus-schedules")
    thread.start()
    return thread


@contextmanager
def run_scheduler(get_snapshot: Callable[[], ConfigSnapshot], transports: Collection[str] = ()) -> Iterator[None]:
    """Run the schedules of `transports`, or of all transports, on a thread that follows configuration changes."""
    stop_requested = threading.Event()
    thread = start_scheduler(get_snapshot, transports, stop_requested, _CONFIG_CHECK_SECONDS)
    try:
        yield
    finally:
        stop_requested.set()
        thread.join()


class _TransportSchedules:
    """Runs one transport's schedules, and periodically records their trigger digests and a timestamp in the store.

    The record distinguishes a schedule that was removed and restored from one whose schedulers were down. Each
    configuration file has its own record, because files with different schedules may share a queue.
    """

    def __init__(self, transport: str, config: Config, endpoints: Mapping[str, Endpoint]) -> None:
        endpoint = endpoints[transport]
        self._store_endpoint = endpoints[config.get_store_name(transport, "A schedule")]
        self._runners = [
            ScheduleRunner(name, schedule, endpoint, self._store_endpoint)
            for name, schedule in config.schedules.items()
            if schedule.transport == transport
        ]
        self._key = f"timetables:{endpoint.spec.options.queue_name}:{compute_digest(transport, str(config.path))}"
        self._backoff = Backoff(f"record the schedules of {transport!r}")
        self._is_started = False
        self._next_record_at = 0.0

    def run_due(self) -> float:
        """Return the monotonic time of the next call."""
        if self._next_record_at <= time.monotonic():
            self._next_record_at = self._try_update_record() + time.monotonic()
        runners = self._runners if self._is_started else []
        for runner in runners:
            if runner.next_run_at <= time.monotonic():
                runner.run()
        return min([self._next_record_at, *(runner.next_run_at for runner in runners)])

    def _try_update_record(self) -> float:
        """Return the seconds until the next update."""
        try:
            has_record = self._update_record()
        except Exception as error:
            # A transport without schedules does not depend on its store.
            return self._backoff.record_failure(error) if self._runners else math.inf
        self._backoff.reset()
        return _RECORD_INTERVAL_SECONDS if has_record else math.inf

    def _update_record(self) -> bool:
        """Return whether there is a record. A transport that never had a schedule has none."""
        store = self._store_endpoint.store
        _, record, now = read_value(store, self._key)
        if record and not self._is_started:
            recorded_at, *trigger_digests = record.split()
            for runner in self._runners:
                if runner.trigger_digest not in trigger_digests:
                    runner.restart_if_idle_since(float(recorded_at))
        self._is_started = True
        if not record and not self._runners:
            return False
        new_record = " ".join([str(now), *(runner.trigger_digest for runner in self._runners)])
        store.compare_and_set(self._key, record, new_record, _STATE_TTL_SECONDS)
        return True


class ScheduleRunner:
    """Runs one schedule. Its state in the store is `LAST_TICK LEASE_EXPIRY`, plus a token while the lease is held."""

    def __init__(self, name: str, schedule: ScheduleConfig, endpoint: Endpoint, store_endpoint: Endpoint) -> None:
        self.next_run_at = 0.0
        self._name = name
        self._schedule = schedule
        self._endpoint = endpoint
        self._store_endpoint = store_endpoint
        self._backoff = Backoff(f"run the schedule {name!r}")
        # A changed trigger has a new key, so it does not catch up on ticks from before the change.
        self.trigger_digest = compute_digest(name, schedule.cron, str(schedule.timezone), schedule.every)
        self._key = f"schedule:{endpoint.spec.options.queue_name}:{self.trigger_digest}"

    def restart_if_idle_since(self, timestamp: float) -> None:
        """Skip the ticks up to the present, unless another process has been sending them since `timestamp`."""
        store = self._store_endpoint.store
        _, state, now = read_value(store, self._key)
        if state and max(map(float, state.split()[:2])) <= timestamp:
            store.compare_and_set(self._key, state, f"{now} 0", _STATE_TTL_SECONDS)

    def run(self) -> None:
        try:
            delay = self._send_due_ticks()
        except Exception as error:
            delay = self._backoff.record_failure(error)
        else:
            self._backoff.reset()
        self.next_run_at = time.monotonic() + min(delay, _MAX_POLL_INTERVAL_SECONDS)

    def send_ticks(self, ticks: list[float]) -> None:
        send_pending([prepare_send(self._create_frame(tick), 0, self._endpoint) for tick in ticks])

    def _send_due_ticks(self) -> float:
        store = self._store_endpoint.store
        _, state, now = read_value(store, self._key)
        if not state:
            store.compare_and_set(self._key, "", f"{now} 0", _STATE_TTL_SECONDS)
            return 0
        last_tick, leased_until = map(float, state.split()[:2])
        if due_ticks := get_due_ticks(self._schedule, last_tick, now):
            lease = f"{last_tick} {now + 2 * self._endpoint.spec.options.timeout} {generate_id()}"
            if leased_until > now or not store.compare_and_set(self._key, state, lease, _STATE_TTL_SECONDS).is_set:
                return _CONTENTION_RETRY_SECONDS
            try:
                self.send_ticks(due_ticks)
                last_tick = due_ticks[-1]
            finally:
                now = store.compare_and_set(self._key, lease, f"{last_tick} 0", _STATE_TTL_SECONDS).now
        return next(iterate_ticks(self._schedule, max(last_tick, now - _MISSED_AFTER_SECONDS)), math.inf) - now

    def _create_frame(self, tick: float) -> Frame:
        # The id is deterministic, because a crash between sending and recording a tick repeats it.
        message_id = compute_digest(self._key, tick)
        fields = {"schedule": self._name, "tick": datetime.fromtimestamp(tick, UTC).isoformat()}
        header = create_header(self._schedule.message)
        header["id"] = header["correlation_id"] = message_id
        header["stamps"] = [{"type": get_qualified_name(ScheduledStamp), "fields": fields}]
        if self._schedule.bus:
            header["bus"] = self._schedule.bus
        return Frame(header, to_json(self._schedule.fields))
