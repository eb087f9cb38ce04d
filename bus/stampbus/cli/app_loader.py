"""Loads the app from `--app`, or creates one from the configuration alone."""

import os
import sys
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from stampbus._internal.formatting import format_suggestion
from stampbus.app.app import App
from stampbus.config.settings import read_environment
from stampbus.errors import ConfigError
from stampbus.sending.endpoint import Endpoint
from stampbus.telemetry import configure_logging, configure_tracing

AppOption = Annotated[
    str | None, typer.Option("--app", "-a", metavar="MODULE:NAME", help="The app, as in shop:app. Or set STAMPBUS_APP.")
]
ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", "-c", metavar="FILE", help="The configuration file. Or set STAMPBUS_CONFIG."),
]

TransportsArgument = Annotated[list[str] | None, typer.Argument(help="Transport names. The default is all of them.")]


@dataclass
class _GlobalOptions:
    """The options that precede the command's name."""

    app: str | None = None
    config: Path | None = None


_global_options = _GlobalOptions()


def set_global_options(app: str | None, config: Path | None) -> None:
    _global_options.app, _global_options.config = app, config


def get_app_reference(app_option: str | None) -> str | None:
    """Return the app's `MODULE:NAME`, or None if the command has only a configuration."""
    return app_option or _global_options.app or read_environment().app


def require_app_reference(app_option: str | None) -> str:
    if reference := get_app_reference(app_option):
        return reference
    raise ConfigError("This command needs your app. Give --app MODULE:NAME, or set STAMPBUS_APP.")


def parse_app_reference(reference: str) -> tuple[str, str]:
    """Return the module's name and the attribute's."""
    module_name, _, attribute = reference.partition(":")
    return module_name.removesuffix(".py").replace("/", ".").strip("."), attribute or "app"


def load_app(
    app_option: str | None, config_option: Path | None, *, needs_code: bool = False, with_logging: bool = False
) -> App:
    config_path = config_option or _global_options.config
    if reference := require_app_reference(app_option) if needs_code else get_app_reference(app_option):
        if config_path:
            # The app's module calls App() itself, also in each child process that imports it again.
            os.environ["STAMPBUS_CONFIG"] = str(config_path)
        app = _import_app(reference)
        if config_path and app.reloader.path != config_path.absolute():
            raise ConfigError(f"--config has no effect, because {reference} passes its own configuration to App()")
    elif (app := App(config_path)).reloader.path is None:
        raise ConfigError("The working directory has no stampbus.yaml. Give --config FILE or --app MODULE:NAME.")
    if with_logging:
        configure_logging()  # After the app, which may configure logging, and before tracing, which may log a warning.
    configure_tracing()
    return app


def select_endpoints(app: App, names: list[str] | None) -> dict[str, Endpoint]:
    """Return the endpoints of the transports in `names`, or all of them if it is empty."""
    for name in names or ():
        app.reloader.config.validate_queue(name)
    return {name: app.reloader.endpoints[name] for name in names or app.reloader.config.owned_transports}


def _import_app(reference: str) -> App:
    module_name, attribute = parse_app_reference(reference)
    sys.path.insert(0, os.getcwd())
    try:
        module = import_module(module_name or "?")
    except ModuleNotFoundError as error:
        if not f"{module_name or '?'}.".startswith(f"{error.name}."):
            raise  # A module that the app imports is missing. The traceback shows the import.
        raise ConfigError(f"Cannot find the module {module_name!r} from {os.getcwd()}") from None
    try:
        app = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        app_names = [name for name, value in vars(module).items() if isinstance(value, App)]
        raise ConfigError(
            f"The module {module_name!r} has no {attribute!r}.{format_suggestion(attribute, app_names)}"
        ) from None
    if not isinstance(app, App):
        raise ConfigError(f"{reference} is {type(app).__name__}, not a stampbus.App")
    return app
