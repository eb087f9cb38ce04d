import json
import random
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from pydantic import BaseModel, Field

from stampbus import App, ConfigError, Envelope, ScheduledStamp, TransportError, Worker
from stampbus.config.cron import normalize_cron_steps
from stampbus.config.models import ScheduleConfig
from stampbus.scheduler import Scheduler, get_due_ticks, iterate_ticks
from stampbus.transports import memory
from tests.integration.conftest import reload_config
from tests.support.apps.simple import Order, browse_frames, create_queued_app
from tests.support.polling import wait_until
from tests.support.worker_harness import WorkerProcess

BERLIN = ZoneInfo("Europe/Berlin")
ORDER = "tests.support.apps.simple.Order"
EVERY_SECOND = {"tick": {"message": "tests.support.apps.feature_workload.Tick", "every": 1, "transport": "work"}}
OVERSIZED_STEPS = [
    *("*/90 * * * *", "5,10/61 * * * *", "0-30/45 * * * *", "30/45 * * * *", "0 */36 * * *"),
    *("0 0 */45 * 1", "0 0 L/2 * *", "0 0 1 */18 *", "0 0 1 JAN-DEC/13 *", "0 0 * * */14"),
    *("0 0 1 jan-mar/6 *", "0 0 * * MON-FRI/6"),
]


def create_schedule(**settings):
    return ScheduleConfig(message="m", **settings)


def parse_timestamp(time_text):
    return datetime.fromisoformat(time_text).timestamp()


def format_berlin_times(times):
    return [f"{datetime.fromtimestamp(tick, BERLIN):%d %H:%M %Z}" for tick in times]


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T00:00Z", ["27 02:30 CET", "28 03:00 CEST", "29 02:30 CEST"]),
        ("0,30 2,3 * * *", "2027-03-28T00:00Z", ["28 03:00 CEST", "28 03:30 CEST", "29 02:00 CEST"]),
        ("30 * * * *", "2027-03-28T00:00Z", ["28 01:30 CET", "28 03:30 CEST", "28 04:30 CEST"]),
        ("30 2 * * *", "2027-10-30T00:00Z", ["30 02:30 CEST", "31 02:30 CEST", "01 02:30 CET"]),
        ("30 * * * *", "2027-10-31T00:00Z", ["31 02:30 CEST", "31 02:30 CET", "31 03:30 CET"]),
    ],
)
def test_ticks_across_dst_change_do_not_depend_on_poll_time(cron, start, expected):
    schedule, start = create_schedule(cron=cron, timezone="Europe/Berlin"), parse_timestamp(start)
    all_ticks = list(islice(iterate_ticks(schedule, start), 3))
    assert format_berlin_times(all_ticks) == expected
    for offset in (0, 59.999, 60):
        for now in (second + offset for second in range(int(start), int(all_ticks[-1]), 600)):
            assert next(iterate_ticks(schedule, now)) == min(tick for tick in all_ticks if tick > now)
            missed = [tick for tick in all_ticks if tick <= now - 60]
            recent = [tick for tick in all_ticks if now - 60 < tick <= now]
            assert get_due_ticks(schedule, start, now) == missed[-1:] + recent


@pytest.mark.parametrize("every", [1, 1.001, 7, 90])
def test_polling_every_minute_yields_each_tick_once(every):
    schedule, generator = create_schedule(every=every), random.Random(7)
    start = last_tick = now = parse_timestamp("2027-01-01T00:00:00.0004Z")
    sent = []
    for _ in range(300):
        now += generator.choice([0.0001, 0.9995, 1, generator.uniform(0, 59)])
        sent += get_due_ticks(schedule, last_tick, now)
        last_tick = sent[-1] if sent else last_tick
    assert sent == list(islice(iterate_ticks(schedule, start), len(sent)))
    assert 0 <= now - last_tick < every


def test_catch_up_sends_only_latest_missed_tick():
    last_tick, now = parse_timestamp("2017-01-01T00:00Z"), parse_timestamp("2027-01-01T10:30Z")
    assert get_due_ticks(create_schedule(cron="0 * * * *"), last_tick, now) == [parse_timestamp("2027-01-01T10:00Z")]
    assert get_due_ticks(create_schedule(cron="0 * * * *", catch_up=False), last_tick, now) == []
    assert get_due_ticks(create_schedule(every=20), last_tick, now) == [now - 60, now - 40, now - 20, now]
    assert get_due_ticks(create_schedule(every=20, catch_up=False), last_tick, now) == [now - 40, now - 20, now]


@pytest.fixture
def clock(monkeypatch):
    """The clock of the in-memory stores."""

    class Clock:
        now = parse_timestamp("2027-01-01T10:30Z")

        @classmethod
        def time(cls):
            return cls.now

    monkeypatch.setattr(memory, "MemoryStore", partial(memory.MemoryStore, Clock.time))
    return Clock


def create_hourly_app(**settings):
    return create_queued_app(schedules={"report": {"message": ORDER, "cron": "0 * * * *"} | settings})


def run_scheduler_once(app, **config_changes):
    Scheduler(replace(app.reloader.config, **config_changes), app.reloader.endpoints).run_due()


def test_schedule_starts_at_first_run_and_ignores_clock_rollback(clock):
    app, calls = create_hourly_app(fields={"number": 7}), []

    @app.handler
    def report(order: Order, envelope: Envelope):
        calls.append((order, envelope.last(ScheduledStamp)))

    for time_text in ["10:30", "10:59", "11:00", "10:59", "11:00", "15:20", "15:21"]:
        clock.now = parse_timestamp(f"2027-01-01T{time_text}Z")
        run_scheduler_once(app)
    assert len(browse_frames(app)) == 2
    Worker(app, limit=2).run(handle_signals=False)
    assert calls == [(Order(7), ScheduledStamp("report", datetime(2027, 1, 1, hour, tzinfo=UTC))) for hour in (11, 15)]


@pytest.mark.parametrize("interim_schedules", [{}, {"report": create_schedule(cron="0 0 1 6 *", transport="async")}])
def test_restored_schedule_skips_ticks_while_removed(clock, interim_schedules):
    app = create_hourly_app()
    run_scheduler_once(app)
    clock.now += 60
    run_scheduler_once(app, schedules=interim_schedules)
    clock.now += 7200
    run_scheduler_once(app)
    assert browse_frames(app) == []
    clock.now += 7200
    run_scheduler_once(app)
    assert len(browse_frames(app)) == 1


def test_another_file_without_the_schedule_does_not_cancel_catch_up(clock):
    app = create_hourly_app()
    run_scheduler_once(app)
    clock.now += 7200
    run_scheduler_once(app, schedules={}, path=Path("/other/stampbus.yaml"))
    run_scheduler_once(app)
    assert len(browse_frames(app)) == 1


def test_schedule_restored_by_another_process_catches_up(clock):
    app = create_hourly_app()
    run_scheduler_once(app)
    run_scheduler_once(app, schedules={})
    clock.now += 3600
    run_scheduler_once(app, path=Path("/other/stampbus.yaml"))
    clock.now += 7200
    run_scheduler_once(app)
    assert len(browse_frames(app)) == 2


@pytest.mark.parametrize("cron", OVERSIZED_STEPS)
def test_normalized_cron_steps_match_the_same_times(cron):
    start = datetime(2027, 1, 1, tzinfo=UTC)
    expected = [run.timestamp() for run in islice(CronSim(cron, start), 30)]
    assert (
        list(islice(iterate_ticks(create_schedule(cron=normalize_cron_steps(cron)), start.timestamp()), 30)) == expected
    )


@pytest.mark.parametrize("cron", ["*/60 */24 * * *", "5/60 9-17/2 * */12 *", "*/45  * */31 * MON-FRI/2", "0 0 * * */7"])
def test_step_within_field_range_is_accepted(cron):
    assert create_schedule(cron=cron).cron == normalize_cron_steps(cron) == cron


def test_tick_is_retried_after_send_error(clock, monkeypatch, caplog):
    def fail_send(messages):
        raise TransportError("down")

    app = create_hourly_app()
    run_scheduler_once(app)
    clock.now += 3600
    with monkeypatch.context() as patch:
        patch.setattr(app.reloader.endpoints["async"].transport, "send", fail_send)
        run_scheduler_once(app)
    assert "Cannot run the schedule 'report'" in caplog.text
    run_scheduler_once(app)
    run_scheduler_once(app)
    assert len(browse_frames(app)) == 1


def test_unrecorded_tick_is_resent_with_same_id_after_lease_expiry(clock, monkeypatch):
    app = create_hourly_app()
    run_scheduler_once(app)
    clock.now += 3600
    store = app.reloader.endpoints["async"].store
    compare_and_set = store.compare_and_set
    with monkeypatch.context() as patch:
        patch.setattr(
            store, "compare_and_set", lambda *arguments: 1 / 0 if browse_frames(app) else compare_and_set(*arguments)
        )
        run_scheduler_once(app)
    run_scheduler_once(app)
    assert len(browse_frames(app)) == 1
    clock.now += 21
    run_scheduler_once(app)
    run_scheduler_once(app)
    first, second = browse_frames(app)
    assert first.header["id"] == second.header["id"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"cron": "* * *"}, "cron: Wrong number of fields"),
        ({"cron": "61 * * * *"}, "cron: Bad minute"),
        ({"cron": "0 0 30 2 *"}, "cron: Bad day-of-month"),
        *(({"cron": cron}, "cron: the step of") for cron in OVERSIZED_STEPS),
        ({"every": True, "cron": None}, "every must be a number"),
        ({"fields": {"note": object()}}, "fields: Unable to serialize"),
        ({"every": 5}, "either cron or every"),
        ({"cron": None, "every": 0.5}, "every"),
        ({"cron": None, "every": 5, "timezone": "UTC"}, "timezone requires cron"),
        *(({"timezone": name}, "timezone: unknown time zone") for name in ("Mars/Base", "Europe", "", "../x", 1)),
        ({"transport": "asnyc"}, "transport: unknown transport 'asnyc'"),
        ({"bus": "nope"}, "bus: unknown bus"),
    ],
)
def test_invalid_schedule_error_names_key(settings, reason):
    with pytest.raises(ConfigError, match=f"schedules.report.*{reason}"):
        create_hourly_app(**settings)


def test_fields_are_validated_against_message_class():
    app = create_hourly_app(fields={"number": "seven"})
    app.message(Order)
    with pytest.raises(ConfigError, match=r"schedules\.report\.fields.*number"):
        app.reloader.get_runtime()


@dataclass
class Report:
    order: Order | None = None
    page_count: Annotated[int, Field(alias="pages")] = 1


class OpenReport(BaseModel, extra="allow"):
    pass


@pytest.mark.parametrize(("fields", "path"), [({"page": 2}, "page"), ({"order": {"nmber": 7}}, "order.nmber")])
def test_unknown_field_is_rejected(fields, path):
    app = create_hourly_app(message="report", fields=fields)
    app.message(name="report")(Report)
    with pytest.raises(ConfigError, match=f"schedules.report.fields: report has no field '{path}'"):
        app.reloader.get_runtime()


@pytest.mark.parametrize(
    ("message_class", "name", "fields"),
    [
        (Report, "report", {"pages": 2}),
        (Report, "report", {"page_count": 2}),
        (Report, "App\\Report", {"pages": 2, "order": {"number": 7}}),
        (OpenReport, "report", {"anything": 2}),
    ],
)
def test_aliases_and_extra_fields_are_accepted(message_class, name, fields):
    app = create_hourly_app(message=name, fields=fields)
    app.message(name=name)(message_class)
    assert app.reloader.get_runtime().config.schedules["report"].fields == fields


def test_transport_is_required_with_several_transports():
    transports = {"a": "in-memory://", "b": "in-memory://"}
    with pytest.raises(ConfigError, match=r"schedules\.tick: name its transport"):
        App({"transports": transports, "schedules": {"tick": {"message": "m", "every": 1}}})


def test_replicas_send_each_tick_once_across_shutdowns(create_harness):
    harness = create_harness(config={"schedules": EVERY_SECOND})
    first, second = harness.start_worker(), harness.start_worker()
    first.wait_until_ready(), second.wait_until_ready()
    for worker in (first, second):
        expected_count = len(harness.event_log.get_counts("tick")) + 2
        wait_until(
            lambda expected_count=expected_count: len(harness.event_log.get_counts("tick")) >= expected_count, 90
        )
        worker.terminate()
        assert worker.wait(90) == 0
    handled = [entry.number for entry in harness.event_log.get_entries("tick")]
    assert len(handled) == len(set(handled))
    assert sorted(handled)[:3] == list(range(min(handled), min(handled) + 3))


@pytest.mark.parametrize("broker", ["redis"], indirect=True)
def test_schedule_command_runs_without_app_and_reloads_config(create_harness):
    buses = {"main": {"middleware": ["announce", "transaction"]}}
    harness = create_harness(
        config={"buses": buses, "schedules": {"tick": EVERY_SECOND["tick"] | {"every": 31_000_000}}}
    )
    options = harness.build_cli_options("schedule")
    del options["env"]["STAMPBUS_APP"]
    harness.workers.append(process := WorkerProcess(options.pop("args"), harness.directory / "schedule.log", **options))
    process.wait_for_log("Running the schedules tick")
    harness.config["schedules"] = EVERY_SECOND
    reload_config(harness)
    wait_until(lambda: harness.get_transport().depth().ready >= 2, 90)
    process.terminate()
    assert process.wait(90) == 0


@pytest.mark.parametrize("broker", ["sqlite"], indirect=True)
def test_debug_lists_next_runs(create_harness):
    new_year = EVERY_SECOND["tick"] | {"every": None, "cron": "0 0 1 1 *", "timezone": "Europe/Berlin"}
    harness = create_harness(config={"schedules": {"tick": new_year}})
    expected = [f"{datetime.now(BERLIN).year + year_offset}-01-01 00:00:00+01:00" for year_offset in (1, 2, 3)]
    assert json.loads(harness.run_cli("debug", "--format", "json"))["schedules"]["tick"]["next_runs"] == expected
    assert expected[2] in harness.run_cli("debug")
