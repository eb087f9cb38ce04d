"""`stampbus-operator`."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from stampbus.errors import ConfigError
from stampbus_operator.api.crds import render_crds
from stampbus_operator.cli.render import render_config

cli = typer.Typer(
    help="Runs stampbus consumers on Kubernetes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@cli.command()
def run(
    namespace: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Serve this namespace. Repeatable. By default, all.")
    ] = None,
) -> None:
    """Run the operator.

    It works only in a pod, with that pod's service account.
    """
    from kubernetes.aio.config import ConfigException

    from stampbus.telemetry import configure_logging, configure_tracing
    from stampbus_operator.manager import manager
    from stampbus_operator.manager.settings import read_settings

    configure_logging()
    configure_tracing()
    # At debug level kopf logs whole objects, including the environment of users' pods. At warning level it reports that
    # it handles no signals, which is intended.
    logging.getLogger("kopf").setLevel(logging.ERROR)
    try:
        asyncio.run(manager.run_operator(namespace or [], read_settings()))
    except ConfigException as error:
        raise ConfigError(f"the operator runs in a pod: install charts/stampbus. {error}") from None


@cli.command()
def render(
    manifests: Annotated[
        Path, typer.Argument(exists=True, metavar="PATH", help="A directory of manifests, or one file.")
    ],
    app: Annotated[str | None, typer.Option(metavar="NAME", help="The MessageApp, if there are several.")] = None,
    namespace: Annotated[str, typer.Option(metavar="NAME", help="For manifests that name none.")] = "default",
    in_memory: Annotated[
        bool, typer.Option("--in-memory", help="Use in-memory:// for every broker, for tests and `stampbus debug`.")
    ] = False,
) -> None:
    """Check an app's resources and print its stampbus.yaml.

    It needs no cluster.
    """
    typer.echo(render_config(manifests, app, namespace, in_memory=in_memory), nl=False)


@cli.command()
def crds() -> None:
    """Print the CustomResourceDefinitions."""
    typer.echo(render_crds(), nl=False)


def main() -> None:
    try:
        cli()
    except ConfigError as error:
        typer.echo(f"Error: {error}", err=True)
        raise SystemExit(os.EX_CONFIG) from None
