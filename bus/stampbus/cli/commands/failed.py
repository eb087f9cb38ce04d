"""`stampbus failed show`, `retry` and `remove`."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Annotated

import typer

from stampbus.admin.failures import Failure, FailureFilter, Failures, Progress
from stampbus.cli.app_loader import AppOption, ConfigOption, load_app
from stampbus.cli.output import (
    Format,
    FormatOption,
    format_count,
    print_json,
    print_json_list,
    print_note,
    print_table,
    show_progress_bar,
)
from stampbus.errors import StampbusError
from stampbus.serialization.error_records import escape_control_characters, truncate

_NO_MATCH_MESSAGE = "No failed messages match"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def _parse_time(text: str) -> datetime:
    try:
        if age := re.fullmatch(r"(\d+)([smhd])", text):
            return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise typer.BadParameter(f"{text!r} is neither an age, such as 30m or 2d, nor an ISO 8601 time") from None


IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="ID", help="Ids of failures, or of messages.")]
AllOption = Annotated[bool, typer.Option("--all", help="All that match the filters.")]
ForceOption = Annotated[bool, typer.Option("--force", help="Do not ask for confirmation.")]
TypeOption = Annotated[
    str | None, typer.Option("--type", metavar="NAME", help="Only this message type. * matches any text.")
]
ErrorOption = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only errors whose class or message has this text.")
]
SinceOption = Annotated[
    datetime | None,
    typer.Option(parser=_parse_time, metavar="TIME", help="Only after this time: 30m, 2h, 7d or an ISO time."),
]
TransportOption = Annotated[str | None, typer.Option(metavar="NAME", help="Only those that failed on this transport.")]


def show(
    ids: IdsArgument = None,
    verbose: Annotated[
        int, typer.Option("--verbose", "-v", count=True, show_default=False, help="-v: payloads. -vv: tracebacks too.")
    ] = 0,
    stats: Annotated[bool, typer.Option("--stats", help="Count them by type and error.")] = False,
    page_size: Annotated[
        int | None, typer.Option("--max", min=1, metavar="N", help="Failures on a page.  [default: 50; JSON: all]")
    ] = None,
    page: Annotated[int, typer.Option(min=1, metavar="N", help="The page to show, oldest first.")] = 1,
    type_name: TypeOption = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    transport: TransportOption = None,
    output_format: FormatOption = Format.TEXT,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """List failed messages, or show some in full."""
    failures = load_app(app, config).failures
    failure_filter = FailureFilter(set(ids) if ids else None, type_name, error, since, transport=transport)
    matches = _find_failures(failures, failure_filter)
    empty_message = "No failed messages" if failure_filter == FailureFilter() else _NO_MATCH_MESSAGE
    if stats:
        return _print_stats(matches, output_format, empty_message)
    verbosity = max(verbose, 1) if ids and output_format is Format.TEXT else verbose
    if output_format is Format.JSON and not page_size and page == 1:
        return print_json_list(_describe_failure(failure, verbosity) for failure in matches)

    row_count = page_size or 50
    records = [
        _describe_failure(failure, verbosity) for failure in islice(matches, (page - 1) * row_count, page * row_count)
    ]
    if output_format is Format.JSON:
        print_json(records)
    elif not records:
        print(empty_message if page == 1 else f"{empty_message} on page {page}")
    elif ids or verbose:
        print("\n\n".join(map(_format_details, records)))
    else:
        rows: list[tuple[object, ...]] = [
            (row["id"], _format_age(row), row["type"], row["attempts"], truncate(str(row["error"]), 160))
            for row in records
        ]
        titles = ["Id", "Age", "Type", "Attempts", "Error"]
        if any("blocked_key" in record for record in records):
            titles.append("Blocked key")
            rows = [(*row, record.get("blocked_key", "")) for row, record in zip(rows, records, strict=True)]
        print_table(titles, rows, unwrapped=["Id", "Age", "Attempts"])
    if next(matches, None):
        print_note(f"There are more. See --page {page + 1}, or --stats.")
    return None


def retry(
    ids: IdsArgument = None,
    select_all: AllOption = False,
    type_name: TypeOption = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    transport: TransportOption = None,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Override the original transport.")] = None,
    rate: Annotated[float | None, typer.Option(min=0.001, metavar="N", help="At most N a second.")] = None,
    force: ForceOption = False,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Send failed messages back, with their attempt count reset."""
    failures = load_app(app, config).failures
    failure_filter = FailureFilter(_select_ids(ids, select_all), type_name, error, since, transport=transport)
    failures.validate_retry_destination(to)
    total = None
    if ids or rate or not force:  # Counting takes half as long as retrying, so it is skipped if unused.
        failure_filter, total = _confirm_action("Retry", failures, failure_filter, force)
    _run_action("Retry", partial(failures.retry, to=to, rate=rate), failure_filter, total)


def remove(
    ids: IdsArgument = None,
    select_all: AllOption = False,
    type_name: TypeOption = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    transport: TransportOption = None,
    force: ForceOption = False,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Delete failed messages permanently."""
    failures = load_app(app, config).failures
    failure_filter = FailureFilter(_select_ids(ids, select_all), type_name, error, since, transport=transport)
    _run_action("Remove", failures.remove, *_confirm_action("Remove", failures, failure_filter, force))


def _select_ids(ids: list[str] | None, select_all: bool) -> set[str] | None:
    if bool(ids) == select_all:
        raise typer.BadParameter("give either ids or --all")
    return set(ids) if ids else None


def _confirm_action(
    verb: str, failures: Failures, failure_filter: FailureFilter, force: bool
) -> tuple[FailureFilter, int]:
    """Count the matches and ask for confirmation. The returned filter excludes later failures."""
    failure_filter = failures.resolve_filter(failure_filter)
    total, latest_failed_at = 0, datetime.fromtimestamp(0, UTC)
    for failure in _find_failures(failures, failure_filter):
        total, latest_failed_at = total + 1, max(latest_failed_at, failure.failed_at)
    if not total:
        print(_NO_MATCH_MESSAGE)
        raise typer.Exit
    if not force:
        try:
            typer.confirm(f"{verb} {format_count(total, 'failed message')}?", abort=True, err=True)
        except typer.Abort:
            raise StampbusError(
                "Nothing was changed." + ("" if sys.stdin.isatty() else " --force skips the confirmation.")
            ) from None
    return replace(failure_filter, until=latest_failed_at), total


def _run_action(verb: str, action: Callable[..., Progress], failure_filter: FailureFilter, total: int | None) -> None:
    with show_progress_bar(verb, total) as update_bar:
        progress = action(failure_filter, on_progress=lambda progress: update_bar(progress.done))
    if progress == Progress():
        return print(_NO_MATCH_MESSAGE)
    print(f"{'Retried' if verb == 'Retry' else 'Removed'} {format_count(progress.done, 'message')}")
    for reason, count in progress.skipped.items():
        print_note(f"Error: Skipped {format_count(count, 'message')}, because {reason}. Choose a transport with --to.")
    if progress.skipped:
        raise typer.Exit(1)
    return None


def _find_failures(failures: Failures, failure_filter: FailureFilter) -> Iterator[Failure]:
    """Like `Failures.find`, but raise StampbusError for an id that matches no failure."""
    missing_ids = set(failure_filter.ids or ())
    for failure in failures.find(failure_filter):
        missing_ids -= {failure.id, failure.message_id}
        yield failure
    if missing_ids:
        raise StampbusError(f"No failed message matches the id {', '.join(sorted(missing_ids))}")


def _print_stats(matches: Iterator[Failure], output_format: Format, empty_message: str) -> None:
    groups = Counter((failure.type, failure.transport, failure.error_class) for failure in matches)
    rows = [(count, *group) for group, count in groups.most_common()]
    if output_format is Format.JSON:
        print_json([dict(zip(("count", "type", "transport", "error"), row, strict=True)) for row in rows])
    elif not rows:
        print(empty_message)
    else:
        print_table(["Count", "Type", "Transport", "Error"], rows)


def _describe_failure(failure: Failure, verbosity: int) -> dict[str, object]:
    record: dict[str, object] = {
        "id": failure.id,
        "type": failure.type,
        "transport": failure.transport,
        "error": failure.error,
        "attempts": failure.attempts,
        "failed_at": failure.failed_at.isoformat(timespec="milliseconds"),
        "correlation_id": failure.correlation_id,
        "trace_id": failure.trace_id,
    }
    if failure.blocked_key:
        record["blocked_key"] = failure.blocked_key
    if verbosity >= 1:
        record |= {"message_id": failure.message_id, "payload": failure.payload.decode(errors="backslashreplace")}
    if verbosity >= 2:
        record["traceback"] = failure.traceback
    return record


def _format_details(record: dict[str, object]) -> str:
    traceback = record.pop("traceback", None)
    lines = [f"{name.replace('_', ' ').capitalize():<16}{value}" for name, value in record.items() if value is not None]
    lines = [line.replace("\n", "\n" + " " * 16) for line in lines]
    return escape_control_characters("\n".join([*lines, *(["", str(traceback).rstrip()] if traceback else [])]))


def _format_age(record: dict[str, object]) -> str:
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(str(record["failed_at"]))).total_seconds()))
    units = (("d", 86400), ("h", 3600), ("m", 60))
    return next((f"{seconds // size}{unit}" for unit, size in units if seconds >= 2 * size), f"{seconds}s")
