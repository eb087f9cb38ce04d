import gc
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from stampbus._internal.cgroup import count_usable_cpus
from stampbus.cli.app_loader import AppOption, ConfigOption, load_app, require_app_reference
from stampbus.cli.process.interpreter import freeze_imported_objects, tune_interpreter
from stampbus.cli.process.shutdown import (
    ProcessShutdown,
    exit_on_stop_signals,
    force_exit,
    schedule_forced_exit,
    schedule_start_up_exit,
)
from stampbus.concurrency.threads import listen_for_thread_failures
from stampbus.config.models import Size
from stampbus.errors import ConfigError
from stampbus.worker import StopReason, Worker
from stampbus.worker.limits import Limits
from stampbus.worker.process.child import Command, ParentLink, connect_to_parent
from stampbus.worker.process.context import ProcessContext
from stampbus.worker.process.shared_limit import SharedAttemptLimit
from stampbus.worker.process.signals import handle_stop_signals
from stampbus.worker.suspects.child import ParentClient
from stampbus.worker.suspects.protocol import SUSPECT_ROLE

_MAX_PROCESS_COUNT = 1024


def _parse_size(text: str) -> int:
    try:
        return int(TypeAdapter(Size).validate_python(text))
    except ValidationError:
        raise typer.BadParameter(f"{text!r} is not a size, such as 128M or 1G") from None


def _parse_process_count(text: str) -> int:
    if text == "auto":
        return count_usable_cpus()
    with suppress(ValueError):
        if 1 <= int(text) <= _MAX_PROCESS_COUNT:
            return int(text)
    raise typer.BadParameter(f"{text!r} is neither 'auto' nor a number from 1 to {_MAX_PROCESS_COUNT}")


def consume(
    transports: Annotated[list[str] | None, typer.Argument(help="Earlier ones are served first.")] = None,
    consume_all: Annotated[
        bool, typer.Option("--all", help="Consume every transport but the failure transports.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="N", help="Messages at once in a process.")
    ] = 1,
    processes: Annotated[
        int | None,
        typer.Option(parser=_parse_process_count, metavar="N|auto", help="Supervise N workers, or one for each CPU."),
    ] = None,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a Python source file changes.")] = False,
    limit: Annotated[int | None, typer.Option("--limit", "-l", metavar="N", help="Stop after N attempts.")] = None,
    failure_limit: Annotated[
        int | None, typer.Option("--failure-limit", "-f", metavar="N", help="Stop after N failed attempts.")
    ] = None,
    memory_limit: Annotated[
        int | None,
        typer.Option("--memory-limit", "-m", parser=_parse_size, metavar="SIZE", help="Stop above SIZE, as 128M."),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option("--time-limit", "-t", metavar="SECONDS", help="Stop after this long.")
    ] = None,
    recycle: Annotated[bool, typer.Option("--recycle", help="At a limit, restart instead of exiting.")] = False,
    sleep: Annotated[float, typer.Option(metavar="SECONDS", help="Poll interval, if a broker cannot push.")] = 0.1,
    status_port: Annotated[
        int | None, typer.Option(min=1, max=65535, metavar="PORT", help="Serve probes and metrics here.")
    ] = None,
    tuning: Annotated[bool, typer.Option(help="Tune the garbage collector and the thread switch interval.")] = True,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Handle messages until stopped.

    SIGTERM or Ctrl-C lets running handlers finish. A second one ends the worker at once.
    """
    exit_on_stop_signals()
    parent, command = connect_to_parent(), Command()
    limits = Limits(limit, failure_limit, memory_limit, time_limit)
    if not parent and (processes or reload):
        from stampbus.cli.supervisor.supervisor import Supervisor

        app_reference = require_app_reference(app)
        supervisor = Supervisor(command, processes or 1, Limits() if recycle else limits)
        raise typer.Exit(supervisor.run(status_port, reloaded_app=app_reference if reload else None))

    started_at, shutdown = time.monotonic(), ProcessShutdown()
    parent_client = ParentClient(parent.channel) if parent and parent.role == SUSPECT_ROLE else None
    if parent_client:
        concurrency, limits = 1, Limits()
    elif parent and not recycle:
        limits.time_limit = None  # The supervisor measures it.

    loaded_app = load_app(app, config, needs_code=True, with_logging=True)
    work_transports = loaded_app.reloader.config.work_transports
    if consume_all and transports:
        raise ConfigError("Name transports or give --all, not both")
    if not consume_all and not transports and len(work_transports) > 1:
        raise ConfigError(f"Name the transports to consume, or give --all. There are {', '.join(work_transports)}.")
    worker = Worker(
        loaded_app,
        transports or (),
        concurrency=concurrency,
        limit=limits.limit,
        failure_limit=limits.failure_limit,
        memory_limit=limits.memory_limit,
        time_limit=limits.time_limit,
        sleep=sleep,
        status_port=None if parent else status_port,
        _process_context=_create_process_context(command, parent, parent_client),
    )
    status_reporting: AbstractContextManager[None] = nullcontext()
    if parent_client:
        parent_client.attach_worker(worker)
    elif parent:
        from stampbus.cli.supervisor.reporter import report_to_supervisor

        status_reporting = report_to_supervisor(worker, parent.channel, has_failure_limit=bool(failure_limit))
    with freeze_imported_objects():  # Full collections would spend up to a third of a busy worker's time on them.
        for name in transports or work_transports:
            _ = loaded_app.reloader.endpoints[name].transport  # Imports the driver.
    if tuning:
        tune_interpreter(concurrency)
    else:
        gc.unfreeze()

    def stop_worker() -> None:
        worker.stop()
        schedule_start_up_exit(lambda: worker.is_starting)

    with (
        listen_for_thread_failures(schedule_forced_exit),
        handle_stop_signals(stop_worker, force_exit),
        status_reporting,
    ):
        reason = worker.run(handle_signals=False)
    reason = worker.stop_reason or reason  # A signal may have arrived in between.

    restart_command: list[str] = []
    is_replaced_by_parent = parent is not None and reason is not StopReason.REQUESTED
    if not parent and recycle and reason is not StopReason.REQUESTED:
        restart_command = _build_restart_command([])
    elif not parent and reason in (StopReason.STUCK_HANDLER, StopReason.RECONFIGURED):
        # Only a new process ends a thread that cannot be cancelled. It gets the remainder of each limit.
        usage = {
            "limit": worker.counts.finished,
            "failure-limit": worker.counts.failed,
            "time-limit": time.monotonic() - started_at,
        }
        values = {"limit": limit, "failure-limit": failure_limit, "time-limit": time_limit}
        remaining_limits = {name: value - usage[name] for name, value in values.items() if value}
        if all(value > 0 for value in remaining_limits.values()):
            restart_command = _build_restart_command([f"--{name}={value}" for name, value in remaining_limits.items()])
    if restart_command or is_replaced_by_parent or worker.has_timed_out_handler:
        shutdown.replace_at_exit(restart_command, is_stop_requested=reason is StopReason.REQUESTED)
        loaded_app.close()
        raise typer.Exit(1)  # The exit status only if the process cannot be replaced.
    loaded_app.close()


def _create_process_context(command: Command, parent: ParentLink | None, client: ParentClient | None) -> ProcessContext:
    if client:
        return ProcessContext(get_parent_source=client.get_source)
    descriptor = parent.descriptors.get("attempt_limit") if parent else None
    return ProcessContext(command, shared_attempt_limit=None if descriptor is None else SharedAttemptLimit(descriptor))


def _build_restart_command(extra_arguments: list[str]) -> list[str]:
    replaced_prefixes = tuple(argument.partition("=")[0] + "=" for argument in extra_arguments)
    arguments = [argument for argument in sys.orig_argv[1:] if not argument.startswith(replaced_prefixes)]
    return [sys.executable, *arguments, *extra_arguments]
