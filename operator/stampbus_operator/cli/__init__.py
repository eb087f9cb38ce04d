"""The `stampbus-operator` command."""

from stampbus_operator.cli.commands import main

__all__ = ["main"]
