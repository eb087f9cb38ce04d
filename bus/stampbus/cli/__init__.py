"""The `stampbus` command."""

import io
import os
import sys

from stampbus.cli.process.interpreter import freeze_imported_objects
from stampbus.errors import ConfigError, StampbusError
from stampbus.serialization.error_records import escape_control_characters


def main() -> None:
    with freeze_imported_objects():
        from stampbus.cli.command_group import cli

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be unable to encode a message's text.
    try:
        cli(prog_name="stampbus")
    except StampbusError as error:
        print(f"Error: {escape_control_characters(str(error), one_line=True)}", file=sys.stderr)
        sys.exit(os.EX_CONFIG if isinstance(error, ConfigError) else 1)
