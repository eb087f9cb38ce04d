"""Moves a backlog from one transport to another."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat

from stampbus.admin.keys import read_movable_pages
from stampbus.admin.queue_lock import lock_queue
from stampbus.config import Config
from stampbus.config.queue_identity import is_same_queue
from stampbus.errors import ConfigError, DecodeError
from stampbus.sending.deduplication import UniqueKey
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Outgoing, Stored
from stampbus.transports.keyed.base import KeyedStored


def move_backlog(
    source: str,
    destination: str,
    endpoints: Mapping[str, Endpoint],
    config: Config,
    on_progress: Callable[[int], object],
) -> int:
    """Return the number of messages moved. Each page is removed only after its copy is confirmed."""
    for name in (source, destination):
        config.validate_queue(name)
    source_endpoint, destination_endpoint = endpoints[source], endpoints[destination]
    if is_same_queue(config.transports[source], config.transports[destination]):
        raise ConfigError(f"{source!r} and {destination!r} are the same queue")
    if source_endpoint.spec.holds_failures != destination_endpoint.spec.holds_failures:
        raise ConfigError(
            "Failures move only to another failure transport. To run them again, use `failed retry --to`."
        )
    if source_endpoint.driver.durable and not destination_endpoint.driver.durable:
        raise ConfigError(f"{destination!r} is in memory, so the messages would be lost")

    moved_count = 0
    with lock_queue(source_endpoint) as renew_lock, source_endpoint.browse() as browser:
        pages = zip(browser.pages(), repeat(browser.remove))
        keyed_queue = source_endpoint.keyed_queue
        keyed_pages = zip(read_movable_pages(keyed_queue), repeat(keyed_queue.remove)) if keyed_queue else ()
        for page, remove_page in chain(pages, keyed_pages):
            renew_lock()
            destination_endpoint.validate_delay(max((stored.delay for stored in page), default=0))
            destination_endpoint.send([_copy_message(stored, source_endpoint, destination_endpoint) for stored in page])
            if store_name := config.transports[source].store:
                _release_unique_keys(page, source_endpoint, endpoints[store_name])
            remove_page(page)
            moved_count += len(page)
            on_progress(moved_count)
    return moved_count


def _release_unique_keys(page: Sequence[Stored], source: Endpoint, store_endpoint: Endpoint) -> None:
    """No worker of `source` will release these keys, and until their ttl expires they would drop new messages."""
    for stored in page:
        with suppress(DecodeError):
            header = source.codec.decode(stored.payload).header
            if "unique" in header and "id" in header:
                key = UniqueKey(store_endpoint.store, source.spec.options, header["unique"], header["id"])
                key.release()
                key.release_lock()


def _copy_message(stored: Stored, source_endpoint: Endpoint, destination_endpoint: Endpoint) -> Outgoing:
    if not isinstance(stored, KeyedStored):
        return Outgoing(_transcode_payload(stored.payload, source_endpoint, destination_endpoint), stored.delay)
    frame = source_endpoint.codec.decode(stored.payload)
    return destination_endpoint.create_outgoing(frame.header, destination_endpoint.codec.encode(frame), stored.delay)


def _transcode_payload(payload: bytes, source_endpoint: Endpoint, destination_endpoint: Endpoint) -> bytes:
    try:
        return (
            payload
            if source_endpoint.codec == destination_endpoint.codec
            else destination_endpoint.codec.encode(source_endpoint.codec.decode(payload))
        )
    except DecodeError:
        return payload
