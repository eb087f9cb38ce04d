"""The command tree of `stampbus`. A command function's name is the command's name."""

from typing import Annotated

import typer

from stampbus.cli.app_loader import AppOption, ConfigOption, set_global_options
from stampbus.cli.commands import blocked_keys, consume, debug, dispatch, failed, move, schedule, setup, stats

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
failed_cli = typer.Typer(help="List, retry or discard failed messages.", no_args_is_help=True)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("stampbus"))
        raise typer.Exit


@cli.callback()
def stampbus(
    app: AppOption = None,
    config: ConfigOption = None,
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run and inspect a stampbus application."""
    set_global_options(app, config)


for command in (
    consume.consume,
    schedule.schedule,
    debug.debug,
    stats.stats,
    dispatch.dispatch,
    setup.setup,
    move.move,
):
    cli.command()(command)
for subcommand in (failed.show, failed.retry, failed.remove):
    failed_cli.command()(subcommand)
failed_cli.command("keys")(blocked_keys.show_blocked_keys)
cli.add_typer(failed_cli, name="failed")
