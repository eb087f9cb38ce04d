"""kopf's watches. Event handlers alone are used, so it adds no finalizer and stores nothing.

kopf runs on a thread and an event loop of its own. On the main one it would take over the signals, and an error in one
watch would have it cancel every task, the controllers' too.
"""

import asyncio
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import kopf
from kubernetes.aio.client import Configuration

from stampbus._internal.formatting import format_error
from stampbus_operator.api import names
from stampbus_operator.cluster.client import PAGE_SIZE, TIMEOUT_SECONDS
from stampbus_operator.cluster.kinds import WATCHED, Kind

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 3
_SHUTDOWN_TIMEOUT_SECONDS = 8


async def run_watches(
    connection: Configuration, namespaces: Sequence[str | None], on_event: Callable[[Kind, kopf.RawEvent], None]
) -> None:
    """Return when kopf begins to stop. `on_event` is called on the caller's event loop."""
    main_loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def call_on_main_loop(callback: Callable[..., object], *arguments: object) -> None:
        with suppress(RuntimeError):  # The operator has stopped.
            main_loop.call_soon_threadsafe(callback, *arguments)

    async def forward_event(kind: Kind, /, event: kopf.RawEvent, **_: Any) -> None:
        call_on_main_loop(on_event, kind, event)

    registry = kopf.OperatorRegistry()
    kopf.on.login(id="login", registry=registry)(partial(_log_in, connection))
    for kind in WATCHED:
        kopf.on.event(kind.group, kind.version, kind.plural, id=kind.plural, registry=registry)(
            partial(forward_event, kind)
        )

    def run_thread() -> None:
        try:
            asyncio.run(_run_kopf(registry, namespaces, partial(call_on_main_loop, ended.set)))
        except Exception as error:
            logger.warning("The watches ended and are restarted: %s", format_error(error))
        finally:
            call_on_main_loop(ended.set)

    threading.Thread(target=run_thread, name="watches", daemon=True).start()
    await ended.wait()


async def _run_kopf(
    registry: kopf.OperatorRegistry, namespaces: Sequence[str | None], on_stopping: Callable[[], None]
) -> None:
    """When one watch fails, kopf runs its cleanup handlers, waits 5 s, and cancels the other watches once.

    A watch that is connecting ignores that cancellation, and kopf then waits for it forever. So the cleanup handler
    reports the end, and sets a timeout after which `asyncio.run` cancels the remaining tasks again.
    """
    async with asyncio.timeout(None) as shutdown_timeout:

        @kopf.on.cleanup(registry=registry)
        async def begin_shutdown(**_: Any) -> None:
            shutdown_timeout.reschedule(asyncio.get_running_loop().time() + _SHUTDOWN_TIMEOUT_SECONDS)
            on_stopping()

        await kopf.operator(
            registry=registry,
            settings=_build_settings(),
            standalone=True,
            # Without one, kopf looks up the user's name, and a pod's user may have none.
            identity=cast(Any, "stampbus-operator"),
            clusterwide=None in namespaces,
            namespaces=list(filter(None, namespaces)),
        )


def _build_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need rights over the cluster's namespaces and CRDs.
    settings.scanning.disabled = True
    # kopf removes its finalizer from objects that do not need it. The default name may be another operator's.
    settings.persistence.finalizer = f"{names.GROUP}/unused"
    settings.networking.request_timeout = TIMEOUT_SECONDS
    settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)
    settings.watching.chunk_size = PAGE_SIZE
    for kind in WATCHED:
        if kind.selector:
            settings.watching.label_selectors[kind.group, kind.version, kind.plural] = kind.selector
    return settings


async def _log_in(connection: Configuration, /, **_: Any) -> kopf.ConnectionInfo:
    """Log in with the client's address and current token. kopf's own login would depend on the cluster's DNS."""
    scheme, token = str(await connection.get_api_key_with_prefix("BearerToken")).split()
    return kopf.ConnectionInfo(server=connection.host, ca_path=connection.ssl_ca_cert, scheme=scheme, token=token)
