"""`stampbus stats`."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import typer

from stampbus.cli.app_loader import AppOption, ConfigOption, TransportsArgument, load_app, select_endpoints
from stampbus.cli.output import (
    Format,
    FormatOption,
    print_json,
    print_note,
    print_table,
)
from stampbus.errors import ConfigError, StampbusError, TransportError
from stampbus.sending.endpoint import Endpoint
from stampbus.topics.endpoint import TopicEndpoint, get_topic
from stampbus.transports import Depth

_COLUMNS = {
    "ready": "Ready",
    "in_flight": "In flight",
    "delayed": "Delayed",
    "parked": "Parked",
    "blocked_keys": "Blocked keys",
}


class _TopicStats(NamedTuple):
    unmatched: int
    subscriptions: dict[str, tuple[str, ...]]
    """The patterns of each queue_name."""


def stats(
    transports: TransportsArgument = None,
    output_format: FormatOption = Format.TEXT,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Count the messages in each transport, and list the subscriptions to each topic."""
    application = load_app(app, config)
    all_topics = application.reloader.config.topics
    topic_names = [name for name in all_topics if not transports or name in transports]
    queue_names = [name for name in transports or () if name not in all_topics]
    endpoints = select_endpoints(application, queue_names) if queue_names or not transports else {}
    topic_endpoints = [get_topic(application.reloader.endpoints, name) for name in topic_names]
    with ThreadPoolExecutor(16) as pool:
        topics = dict(zip(topic_names, pool.map(_try_describe_topic, topic_endpoints), strict=True))
        depths = dict(zip(endpoints, pool.map(_try_get_depth, endpoints.values()), strict=True))
    counts = {}
    for name, depth in depths.items():
        if (
            transports
            or not application.reloader.config.transports[name].is_implicit
            or (isinstance(depth, Depth) and depth.ready)
        ):
            counts[name] = [getattr(depth, field) if isinstance(depth, Depth) else None for field in _COLUMNS]
    if output_format is Format.JSON:
        report: dict[str, object] = {name: dict(zip(_COLUMNS, row, strict=True)) for name, row in counts.items()}
        for name, topic in topics.items():
            report[name] = topic._asdict() if isinstance(topic, _TopicStats) else dict.fromkeys(_TopicStats._fields)
        print_json(report)
    else:
        column_count = len(_COLUMNS) if any(any(row[3:]) for row in counts.values()) else 3
        titles = list(_COLUMNS.values())[:column_count]
        if counts or not topics:
            print_table(["Transport", *titles], [(name, *row[:column_count]) for name, row in counts.items()])
        if counts and topics:
            print()
        if topics:
            print_table(["Topic", "Unmatched", "Queue", "Patterns"], _build_topic_rows(topics))
    if errors := [
        f"Error: {name}: {error}"
        for name, error in (depths | topics).items()
        if (name in counts or name in topics) and isinstance(error, StampbusError)
    ]:
        print_note("\n".join(errors))
        raise typer.Exit(1)


def _try_get_depth(endpoint: Endpoint) -> Depth | StampbusError:
    try:
        return endpoint.get_depth()
    except (ConfigError, TransportError) as error:
        return error


def _try_describe_topic(topic: TopicEndpoint) -> _TopicStats | StampbusError:
    try:
        subscriptions = topic.registry.read_snapshot().subscriptions
        patterns = {name: subscriptions[name].patterns for name in sorted(subscriptions)}
        return _TopicStats(topic.unmatched.read_total(), patterns)
    except (ConfigError, TransportError) as error:
        return error


def _build_topic_rows(topics: Mapping[str, _TopicStats | StampbusError]) -> Iterator[tuple[object, ...]]:
    for name, topic in topics.items():
        if not isinstance(topic, _TopicStats):
            yield name, None, None, None
            continue
        for queue_name, patterns in (topic.subscriptions or {"(none)": ()}).items():
            yield name, topic.unmatched, queue_name, ", ".join(patterns)
