"""An orphaned queue is one that no resource describes. It stays configured until empty, so it can be drained."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from urllib.parse import quote

from stampbus.config import Config, TransportSettings
from stampbus.config.queue_identity import get_queue_identity, is_same_queue
from stampbus.errors import ConfigError
from stampbus_operator.api import names
from stampbus_operator.config.applied import AppliedConfig, Queue

_EMPTY_SECONDS = 120
"""How long an orphaned queue must stay empty. A pod without the app's label takes about that long to reload."""


def _compute_queue_digest(settings: TransportSettings) -> str:
    return names.compute_digest(get_queue_identity(settings))


def get_queue_entry(name: str, applied: AppliedConfig, config: Config) -> Queue:
    """Return the entry that defines transport `name`. An implicit failure queue uses that of its work queue."""
    if config.transports[name].is_implicit:
        name = next(work for work, settings in config.transports.items() if settings.failure_transport == name)
    return applied.queues[name]


def find_removable_queues(
    state: AppliedConfig, removal_tokens: Collection[str], empty_for: Mapping[str, float], unchanged_for: float
) -> set[str]:
    """Return the orphaned queues whose token is in `removal_tokens`, or that stayed empty since the last change."""
    routed = {name for transports in state.routing.values() for name in transports}
    drained = {name for name, seconds in empty_for.items() if min(seconds, unchanged_for) > _EMPTY_SECONDS} - routed
    return {
        name
        for name, queue in state.queues.items()
        if queue.orphan_reason and (name in drained or queue.removal_token in removal_tokens)
    }


def update_orphaned_queues(
    before: AppliedConfig, after: AppliedConfig, removable_queues: Collection[str]
) -> AppliedConfig:
    """Add the queues that `after` lacks as orphans, and drop the unreferenced orphans in `removable_queues`."""
    old_config, new_config = before.resolve(), after.resolve()
    removable = [old_config.transports[name] for name in removable_queues if name in old_config.transports]
    described = [
        new_config.transports[name]
        for name in new_config.owned_transports
        if not get_queue_entry(name, after, new_config).orphan_reason
    ]

    for name, queue in after.queues.items():
        if queue.orphan_reason and (
            name not in new_config.owned_transports
            or _contains_queue(removable + described, new_config.transports[name])
        ):
            with suppress(ConfigError):
                remaining = after.copy_with(
                    queues={other: retained for other, retained in after.queues.items() if other != name}
                )
                remaining.resolve()
                after = remaining

    # Work queues first, because keeping one may also keep its implicit failure queue.
    new_config = after.resolve()
    for name in (*old_config.work_transports, *old_config.failure_transports):
        settings = old_config.transports[name]
        if not _contains_queue([*removable, *new_config.transports.values()], settings):
            origin = get_queue_entry(name, before, old_config)
            orphan_name = f"{name[:80]}-old-{_compute_queue_digest(settings)[:5]}"
            # A RabbitMQ queue's keyed messages are in its store.
            store = new_config.transports.get(str(settings.store))
            has_external_store = store is not None and store.driver.has_store and not settings.driver.has_store
            orphan = _build_orphan(origin, settings, orphan_name, keeps_store=has_external_store)
            after = after.copy_with(queues=after.queues | {orphan_name: orphan})
            new_config = after.resolve()
    with_tokens = {
        name: queue.copy_with(removal_token=names.compute_digest(name, before.serial, length=8))
        for name, queue in after.queues.items()
        if queue.orphan_reason and not queue.removal_token
    }
    return after.copy_with(queues=after.queues | with_tokens)


def _contains_queue(transports: Iterable[TransportSettings], settings: TransportSettings) -> bool:
    return any(is_same_queue(transport, settings) for transport in transports)


def _build_orphan(origin: Queue, settings: TransportSettings, name: str, *, keeps_store: bool) -> Queue:
    retained = {key: value for key, value in origin.settings.items() if key in ("options", "serializer")}
    if settings.spec.holds_failures:
        retained["failure_transport"] = name
    elif keeps_store:
        retained["store"] = settings.store
    # The last parameter of a DSN's query overrides every other way to name the queue.
    dsn = (
        f"{origin.dsn}{'&' if '?' in origin.dsn else '?'}queue_name={quote(settings.spec.options.queue_name, safe='')}"
    )
    return origin.copy_with(
        dsn=dsn, settings=retained, orphan_reason=origin.orphan_reason or "moved", removal_token=None
    )
