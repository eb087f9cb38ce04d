"""`stampbus move`."""

from typing import Annotated

import typer

from stampbus.admin.move import move_backlog
from stampbus.cli.app_loader import AppOption, ConfigOption, load_app
from stampbus.cli.output import (
    format_count,
    print_note,
    show_progress_bar,
)
from stampbus.transports import SupportsDepth


def move(
    source: Annotated[str, typer.Argument(metavar="FROM", help="The source transport.")],
    destination: Annotated[str, typer.Argument(metavar="TO", help="The destination transport.")],
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Move a backlog to another transport.

    Delays and attempt counts are preserved. In-flight messages are not moved.
    """
    reloader = load_app(app, config).reloader
    with show_progress_bar("Moving", None) as update_bar:
        moved_count = move_backlog(source, destination, reloader.endpoints, reloader.config, update_bar)
    print(f"Moved {format_count(moved_count, 'message')} from {source} to {destination}")
    if not isinstance(reloader.endpoints[source].transport, SupportsDepth):
        return
    depth = reloader.endpoints[source].get_depth()
    if depth.blocked_keys:
        print_note(
            f"{source} has {format_count(depth.blocked_keys, 'blocked key')}, whose messages were not moved. "
            "Retry or remove their failures, and run this again."
        )
    if remaining_count := depth.ready + (depth.in_flight or 0) + (depth.delayed or 0):
        print_note(
            f"{source} still has {format_count(remaining_count, 'message')}. "
            "Stop its producers and workers, and run this again."
        )
    if depth.delayed is None:
        print_note(f"Delayed messages cannot be listed in {source}. Run this again once they are due.")
