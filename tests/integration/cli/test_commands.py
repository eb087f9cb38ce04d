import json
import re

import pytest
from typer.testing import CliRunner

from stampbus import DelayStamp
from stampbus.cli.command_group import cli
from tests.support.apps.simple import Order, Receipt, browse_frames, get_depth

APP = ("--app", "shop:app")


@pytest.mark.parametrize(
    "command",
    ["", "consume", "schedule", "debug", "stats", "dispatch", "setup", "move", "failed"]
    + [f"failed {action}" for action in ("show", "retry", "remove")],
)
def test_help_fits_80_columns(command):
    result = CliRunner().invoke(cli, [*command.split(), "--help"], terminal_width=80)
    assert result.exit_code == 0
    assert max(map(len, result.output.splitlines())) <= 80


@pytest.mark.parametrize(
    ("arguments", "status", "reason"),
    [
        (["stats", "asink"], 78, "Did you mean 'async'"),
        (["stats", "--config", "missing.yaml"], 78, "cannot read"),
        (["consume", "async"], 78, "STAMPBUS_APP"),
        (["debug", "--app", "shop:ap"], 78, "Did you mean 'app'"),
        (["failed", "retry", "--all", "--to", "otter"], 78, "Invalid retry destination: unknown transport 'otter'"),
        (["dispatch", *APP, "shop.Ordre"], 1, "Did you mean 'shop.Order'"),
        (["dispatch", *APP, "shop.Order", '{"number": "x"}'], 1, "number: Input should be a valid integer"),
        (["dispatch", *APP, "shop.Order", '{"number": 1, "wait_fro": "."}'], 1, "Did you mean 'wait_for'"),
        (["dispatch", "shop.Order", "{number: 1}"], 1, "not valid JSON"),
        (["failed", "show", "nothing"], 1, "No failed message matches the id nothing"),
    ],
)
def test_error_is_one_line_without_traceback(project, arguments, status, reason):
    result = project.run(*arguments, status=status)
    assert re.fullmatch(rf"Error: .*{re.escape(reason)}.*\n", result.stderr)
    assert result.stdout == ""


def test_debug_lists_messages_and_buses_and_fails_on_unmatched_route(project):
    report = project.run_json("debug", *APP)
    assert report["messages"] == {"shop.Order": {"transports": ["async"], "handlers": ["shop.place"]}}
    middleware = report["buses"]["messenger.bus.default"]
    assert middleware.index("correlation") < middleware.index("dispatch_after_current_bus")
    assert middleware[-2:] == ["send_message", "handle_message"]
    with (project.directory / "stampbus.yaml").open("a") as config:
        config.write("  shop.Ordre: async\n")
    result = project.run("debug", *APP, status=1)
    assert re.search(r"shop\.Order +async +shop\.place", result.stdout)
    assert "Did you mean 'shop.Order'?" in result.stderr


def test_setup_stats_and_move_need_only_the_configuration(project):
    (project.directory / "shop.py").unlink()
    assert project.run("setup").stdout == "async is ready\nother is ready\nfailed is ready\n"
    project.app.dispatch(Order(1))
    project.app.dispatch(Order(2), DelayStamp(600_000))
    frames_before = browse_frames(project.app)
    assert project.run("move", "async", "other").stdout == "Moved 2 messages from async to other\n"
    assert browse_frames(project.app, "other") == frames_before
    empty = {"ready": 0, "in_flight": 0, "delayed": 0, "parked": 0, "blocked_keys": 0}
    assert project.run_json("stats") == {"async": empty, "other": empty | {"ready": 1, "delayed": 1}, "failed": empty}


@pytest.mark.parametrize("app", [APP, ()], ids=["with the app", "with the configuration"])
def test_dispatch_sends_one_message_and_prints_its_id(project, app):
    options = ("--delay=600000", "--correlation-id=c", "--transport=other")
    output = project.run("dispatch", *app, "shop.Order", "-", *options, stdin='\ufeff{"number": 7}\r\n').stdout
    (frame,) = browse_frames(project.app, "other")
    assert (frame.header["id"], frame.header["correlation_id"]) == (output.strip(), "c")
    assert (json.loads(frame.body)["number"], get_depth(project.app, "other").delayed) == (7, 1)


def test_dispatch_rejects_unknown_nested_field(project):
    with (project.directory / "shop.py").open("a") as shop:
        shop.write("@app.message\n@dataclass\nclass Basket:\n    orders: dict[str, list[Order]]\n")
    command = ("dispatch", *APP, "shop.Basket")
    result = project.run(*command, '{"orders": {"a": [{"number": 1}, {"number": 2, "wait": "."}]}}', status=1)
    assert "Basket.orders.a.1 has no field 'wait'" in result.stderr
    assert project.run(*command, '{"orders": {"a": [{"number": 1}]}}').stderr == ""
    assert get_depth(project.app).ready == 1


def test_dispatch_accepts_set_of_floats_in_any_order(project):
    with (project.directory / "shop.py").open("a") as shop:
        shop.write("@app.message\n@dataclass\nclass Rates:\n    values: set[float]\n")
    project.run("dispatch", *APP, "shop.Rates", '{"values": [2.0, 1.0, 0.1]}')
    assert set(json.loads(browse_frames(project.app)[0].body)["values"]) == {2.0, 1.0, 0.1}


def test_options_before_command_name_select_app_and_config(project):
    (project.directory / "stampbus.yaml").rename(project.directory / "other.yaml")
    assert project.run_json(*APP, "--config=other.yaml", "debug")["messages"]["shop.Order"]["transports"] == ["async"]
    assert "async" in project.run_json("--config=other.yaml", "stats")


def test_dispatch_reports_unrouted_message(project):
    (project.directory / "stampbus.yaml").write_text("routing: {}")
    result = project.run("dispatch", *APP, "shop.Order", '{"number": 1}')
    assert result.stderr == "shop.Order has no route, so it was handled in this process.\n"
    assert project.read_lines("started") == ["1"]


@pytest.fixture
def failures(project):
    control_text = "\x1b[2J[bold]café\nforged " + "long " * 60
    return project.add_failures((Order(1), "card declined"), (Order(2), "card declined"), (Receipt(3), control_text))


def test_failed_show_lists_pages_groups_and_details(project, failures):
    records = project.run_json("failed", "show")
    assert len(records) == 3
    assert records[0] == {
        "id": failures[0].id,
        "type": "shop.Order",
        "transport": "async",
        "error": "UnrecoverableError: card declined",
        "attempts": 1,
        "failed_at": failures[0].failed_at.isoformat(timespec="milliseconds"),
        "correlation_id": "order-7",
        "trace_id": failures[0].trace_id,
    }
    assert project.run_json("failed", "show", "--max=2", "--page=2") == records[2:]
    groups = project.run_json("failed", "show", "--stats")
    assert [(group["count"], group["type"]) for group in groups] == [(2, "shop.Order"), (1, "shop.Receipt")]
    details = project.run("failed", "show", failures[0].id, "-vv").stdout
    assert re.search(r'(?s)Attempts +1\n.*Payload +\{"number":1\}.*Traceback.*in fail_permanently', details)


@pytest.mark.parametrize("view", [(), ("--stats",)])
def test_failed_show_distinguishes_no_match_from_no_failures(project, view):
    assert project.run("failed", "show", *view).stdout == "No failed messages\n"
    assert project.run("failed", "show", "--transport=asink", *view).stdout == "No failed messages match\n"


def test_table_wraps_on_terminal_only_and_escapes_control_characters(project, failures):
    terminal_output = project.run_on_terminal("failed", "show")
    assert max(map(len, terminal_output.splitlines())) <= 80
    assert all(failure.id in terminal_output for failure in failures)
    assert "\x1b[2J" not in terminal_output
    piped_output = project.run("failed", "show", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert len(piped_output.splitlines()) == 4
    assert r"\x1b[2J[bold]caf\xe9 forged" in piped_output


def test_retry_requires_confirmation_and_applies_filters(project, failures):
    assert "Nothing was changed" in project.run("failed", "retry", "--all", status=1).stderr
    filters = ("--type=Order", "--error=DECLINED", "--since=1h", "--rate=100")
    assert project.run("failed", "retry", "--all", *filters, stdin="y\n").stdout.strip() == "Retried 2 messages"
    assert [frame.header["id"] for frame in browse_frames(project.app)] == [
        failure.message_id for failure in failures[:2]
    ]
    project.run("failed", "retry", failures[2].id, "--to=other", "--force")
    assert (get_depth(project.app, "other").ready, list(project.app.failures.find())) == (1, [])


def test_forced_retry_applies_filters_and_reports_no_match(project, failures):
    forced_retry = ("failed", "retry", "--all", "--type=Order", "--force")
    assert project.run(*forced_retry).stdout == "Retried 2 messages\n"
    assert project.run(*forced_retry).stdout == "No failed messages match\n"
    assert project.run(*forced_retry[:-1]).stdout == "No failed messages match\n"
    assert list(project.app.failures.find()) == failures[2:]


def test_remove_deletes_only_matching_failures(project, failures):
    assert "either ids or --all" in project.run("failed", "remove", "--force", status=2).stderr
    assert project.run("failed", "remove", "--all", "--type=*.Receipt", "--force").stdout == "Removed 1 message\n"
    assert list(project.app.failures.find()) == failures[:2]
