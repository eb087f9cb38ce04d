"""Output of the commands: text tables, JSON and progress bars."""

import enum
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

import typer

from stampbus.serialization.error_records import escape_control_characters


class Format(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


FormatOption = Annotated[Format, typer.Option("--format", metavar="text|json", help="The output format.")]


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_json_list(items: Iterable[object]) -> None:
    """Print one item per line, without holding the list in memory."""
    separator = "["
    for item in items:
        sys.stdout.write(f"{separator}\n{json.dumps(item)}")
        separator = ","
    print("[]" if separator == "[" else "\n]")


def print_note(text: str) -> None:
    """Print `text` to stderr, so that it is not mixed with piped output."""
    print(escape_control_characters(text), file=sys.stderr)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, unwrapped: Sequence[str] = ()) -> None:
    """On a terminal, long cells wrap, except in the `unwrapped` columns. In a pipe, each row is one line."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading in unwrapped)
    for row in rows:
        table.add_row(
            *(Text("-" if cell is None else escape_control_characters(str(cell), one_line=True)) for cell in row)
        )
    console = Console(width=None if sys.stdout.isatty() else 100_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


@contextmanager
def show_progress_bar(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task(label, total=total)
        yield lambda completed_count: bar.update(task, completed=completed_count)
