import logging
from dataclasses import replace
from queue import SimpleQueue

from stampbus.app.registry import Registry
from stampbus.app.reloader import RuntimeReloader
from stampbus.cli.app_loader import AppOption, ConfigOption, get_app_reference, load_app
from stampbus.cli.process.shutdown import force_exit
from stampbus.config import Config, ConfigSource
from stampbus.config.models import BusConfig, RetryConfig
from stampbus.errors import ConfigError
from stampbus.scheduler import run_scheduler
from stampbus.worker.process.signals import handle_stop_signals


def schedule(app: AppOption = None, config: ConfigOption = None) -> None:
    """Send scheduled messages until stopped.

    Workers do this for the transports that they consume. Run it where there may be no worker.
    """
    reloader = load_app(app, config, with_logging=True).reloader
    if not get_app_reference(app):
        reloader = RuntimeReloader(_SchedulerConfigSource(reloader.path), Registry(None))
    if not (schedules := reloader.get_runtime().config.schedules):
        raise ConfigError("The configuration has no `schedules`")
    stop_requests: SimpleQueue[None] = SimpleQueue()
    with handle_stop_signals(lambda: stop_requests.put(None), force_exit), run_scheduler(reloader.get_runtime):
        logging.getLogger("stampbus").info("Running the schedules %s", ", ".join(schedules))
        stop_requests.get()


class _SchedulerConfigSource(ConfigSource):
    """Omits the references to the app's middleware, retry strategies and classes, which schedules do not need."""

    def load(self, *, allow_empty: bool = True) -> Config:
        config = super().load(allow_empty=allow_empty)
        transports = {name: replace(settings, retry=RetryConfig()) for name, settings in config.transports.items()}
        return replace(config, buses=dict.fromkeys(config.buses, BusConfig()), transports=transports, routing={})
