"""`stampbus debug`."""

import time
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import typer

from stampbus._internal.formatting import format_suggestion
from stampbus.app.runtime import Runtime
from stampbus.cli.app_loader import AppOption, ConfigOption, load_app
from stampbus.cli.output import Format, FormatOption, print_json, print_note, print_table
from stampbus.config import Config
from stampbus.config.models import ScheduleConfig
from stampbus.errors import EncodeError
from stampbus.handlers.registry import Handler
from stampbus.scheduler import iterate_ticks
from stampbus.serialization.schema import get_schema


def debug(output_format: FormatOption = Format.TEXT, app: AppOption = None, config: ConfigOption = None) -> None:
    """Show messages, handlers, routes, buses, topics and schedules.

    Exits 1 if a route matches no known message, or a routed message cannot be sent.
    """
    reloader = load_app(app, config, needs_code=True).reloader
    reloader.has_route_warnings = False
    runtime = reloader.get_runtime()
    types = runtime.registry.types
    message_classes = sorted({*types.list_classes(), *_get_handled_classes(runtime)}, key=types.get_wire_name)
    report: dict[str, Any] = {
        "messages": {
            types.get_wire_name(message_class): {
                "transports": runtime.router.get_transport_names(message_class),
                "handlers": [
                    _format_handler(handler)
                    for handler in runtime.registry.handlers
                    if issubclass(message_class, handler.types)
                ],
            }
            for message_class in message_classes
        },
        "dependencies": {
            handler.name: injection.describe_parameters() for handler, injection in runtime.injections.items()
        },
        "buses": {bus: runtime.get_middleware_names(bus) for bus in runtime.config.buses},
        "topics": {name: _describe_topic(name, runtime.config) for name in runtime.config.topics},
        "schedules": {name: _describe_schedule(schedule) for name, schedule in runtime.config.schedules.items()},
        "problems": [
            *map(str, runtime.router.find_unmatched_routes()),
            *filter(None, (_find_encode_error(message_class, runtime) for message_class in message_classes)),
            *(
                f"The schedule {name!r} sends the unknown message {schedule.message!r}."
                + format_suggestion(schedule.message, map(types.get_wire_name, message_classes))
                for name, schedule in runtime.config.schedules.items()
                if not types.find(schedule.message)
            ),
        ],
    }
    if output_format is Format.JSON:
        print_json(report)
    else:
        _print_report(report, runtime.config.default_bus)
    if report["problems"]:
        raise typer.Exit(1)


def _print_report(report: dict[str, Any], default_bus: str) -> None:
    rows = []
    for name, message in report["messages"].items():
        first, *remainder = message["handlers"] or ["(none)"]
        rows.append((name, ", ".join(message["transports"]) or "(synchronous)", first))
        rows += [("", "", handler) for handler in remainder]
    print_table(["Message", "Route", "Handlers"], rows)
    print()
    rows = [
        (handler_name if index == 0 else "", name, source)
        for handler_name, parameters in report["dependencies"].items()
        for index, (name, source) in enumerate(parameters.items())
    ]
    if rows:
        print_table(["Handler", "Parameter", "Receives"], rows)
        print()
    buses = [
        (f"{bus} (default)" if bus == default_bus else bus, ", ".join(names)) for bus, names in report["buses"].items()
    ]
    print_table(["Bus", "Middleware"], buses, unwrapped=["Bus"])
    if report["topics"]:
        rows = [
            (name, transport, ", ".join(patterns))
            for name, topic in report["topics"].items()
            for transport, patterns in (topic["subscriptions"] or {"(none)": ()}).items()
        ]
        print()
        print_table(["Topic", "Subscriber", "Patterns"], rows)
    if report["schedules"]:
        rows = []
        for name, schedule in report["schedules"].items():
            first, *remainder = schedule["next_runs"]
            rows += [(name, schedule["message"], first), *(("", "", run) for run in remainder)]
        print()
        print_table(["Schedule", "Message", "Next runs"], rows, unwrapped=["Next runs"])
    for problem in report["problems"]:
        print_note(f"Error: {problem}")


def _describe_topic(name: str, config: Config) -> dict[str, object]:
    """Only this configuration's subscriptions. `stats` reads those of all services from the broker."""
    subscriptions = {
        transport: settings.subscriptions[name]
        for transport, settings in config.transports.items()
        if name in settings.subscriptions
    }
    return {"dsn": str(config.transports[name].spec.dsn), "subscriptions": subscriptions}


def _describe_schedule(schedule: ScheduleConfig) -> dict[str, object]:
    runs = (
        datetime.fromtimestamp(tick, schedule.timezone or UTC)
        for tick in islice(iterate_ticks(schedule, time.time()), 3)
    )
    next_runs = [run.isoformat(" ", "seconds") for run in runs]
    return {"message": schedule.message, "transport": schedule.transport, "next_runs": next_runs}


def _get_handled_classes(runtime: Runtime) -> set[type]:
    return {message_class for handler in runtime.registry.handlers for message_class in handler.types}


def _format_handler(handler: Handler) -> str:
    options = {"bus": handler.bus, "from": handler.from_transport, "priority": handler.priority}
    summary = ", ".join(f"{name} {value}" for name, value in options.items() if value)
    return f"{handler.name} ({summary})" if summary else handler.name


def _find_encode_error(message_class: type, runtime: Runtime) -> str | None:
    has_subclasses = bool(type.__subclasses__(message_class))
    try:
        if not has_subclasses and set(runtime.router.get_transport_names(message_class)) & set(runtime.endpoints):
            get_schema(message_class)
    except EncodeError as error:
        return str(error)
    return None
