"""`stampbus failed keys`."""

from dataclasses import asdict
from typing import Annotated

import typer

from stampbus.admin.keys import list_blocked_keys, unblock_keys
from stampbus.cli.app_loader import AppOption, ConfigOption, TransportsArgument, load_app, select_endpoints
from stampbus.cli.output import Format, FormatOption, format_count, print_json, print_table
from stampbus.errors import StampbusError


def show_blocked_keys(
    transports: TransportsArgument = None,
    unblock: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Run the message that blocks KEY again, if its failure no longer exists."),
    ] = None,
    output_format: FormatOption = Format.TEXT,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """List the ordering keys that failures block."""
    endpoints = select_endpoints(load_app(app, config), transports)
    if unblock:
        unblocked = [blocked.key for endpoint in endpoints.values() for blocked in unblock_keys(endpoint, unblock)]
        print(f"Unblocked {format_count(len(unblocked), 'key')}")
        if missing_keys := set(unblock).difference(unblocked):
            raise StampbusError(f"These keys are not blocked: {', '.join(map(repr, sorted(missing_keys)))}")
        return
    records = [
        {"transport": name, **asdict(blocked)}
        for name, endpoint in endpoints.items()
        for blocked in list_blocked_keys(endpoint)
    ]
    if output_format is Format.JSON:
        print_json(records)
    elif records:
        rows = [list(record.values()) for record in records]
        print_table(["Transport", "Key", "Message id", "Type"], rows, unwrapped=["Message id"])
    else:
        print("No blocked keys")
